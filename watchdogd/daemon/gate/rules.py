"""What to do with a call that the probe held."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace

from watchdogd.host.model import Process
from watchdogd.host.room import Allowance, tightest_of
from watchdogd.host.thresholds import Thresholds

# The kernel's name for a process that runs a private daemon. An exec can never give a name that has a slash.
STAGE_NAME = "watchdogd/stage"


class Outcome(enum.Enum):
    ADMIT = "admit"
    REFUSE = "refuse"
    RECLAIM = "reclaim"  # then look again
    EVICT = "evict"  # from the ARC, or to swap, which is slow. Then look again
    WAIT = "wait"  # for calls in flight, whose pages may have been counted twice
    LET_GO = "let go"  # it is no longer held, or no longer the daemon's to judge


@dataclass(frozen=True)
class Headroom:
    """Available RAM above the reserve."""

    bytes: int
    at_most: int  # if every call in flight has already taken its pages
    reclaimable: int = 0
    pooled: int = 0  # in the driver's pools, which serve calls without moving MemAvailable
    evictable: int = 0

    def with_own_pool(self, own_bytes: int, host_size: int, margin: int) -> "Headroom":
        """Adds what the caller's async pools may hold. A call that they can serve is not growth, and always fits."""
        room = max(self.bytes + own_bytes, host_size + margin) if own_bytes >= host_size else self.bytes + own_bytes
        return replace(self, bytes=room, at_most=self.at_most + own_bytes)


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    allowance: Allowance | None = None  # the limit that refused, if it was not the host


def margin_bytes(priority: str, growing: bool, thresholds: Thresholds) -> int:
    """How far before the reserve a job is refused, so that a flat neighbour's next small call still fits."""
    if priority == "low":
        return thresholds.margin_bytes
    return thresholds.margin_bytes * 3 // 4 if growing and priority == "normal" else 0


def settle(previous: int, low: int, high: int) -> int:
    """A meter's next ceiling. With calls in flight a reading gives only bounds, so move as little as they allow."""
    return max(low, min(previous, high))


def verdict(
    size: int,
    host_size: int,
    margin: int,
    headroom: Headroom,
    allowances: Sequence[Allowance],
    can_wait: bool,
) -> Verdict:
    tightest = tightest_of(allowances)
    if tightest and size > tightest.left_bytes:
        return Verdict(Outcome.REFUSE, tightest)
    need = host_size + margin
    if not host_size or need <= headroom.bytes:
        return Verdict(Outcome.ADMIT)
    if can_wait and headroom.reclaimable and need <= headroom.at_most + headroom.reclaimable + headroom.evictable:
        return Verdict(Outcome.RECLAIM)
    if need <= headroom.bytes + headroom.pooled:
        return Verdict(Outcome.ADMIT)
    if can_wait and need <= headroom.at_most:
        return Verdict(Outcome.WAIT)
    return Verdict(Outcome.EVICT if need <= headroom.bytes + headroom.pooled + headroom.evictable else Outcome.REFUSE)


def stage_above(process: Process) -> Process | None:
    """Find the ancestor that has the name of a stage. Any user's program could give itself that name."""
    return next((above for above in process.ancestors() if above.stat.comm == STAGE_NAME), None)
