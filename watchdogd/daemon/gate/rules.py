"""The arithmetic of whether a held call fits. It reads nothing and changes nothing."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from watchdogd.host.room import Allowance, tightest_of
from watchdogd.host.thresholds import Thresholds

# The kernel's name for a process that runs a private daemon. An exec can never give a name that has a slash.
STAGE_NAME = "watchdogd/stage"
_GROWING_PERCENT_OF_MARGIN = 75  # less than all, so that a job of low priority is refused first


class Outcome(enum.Enum):
    """What to do with a held call. After RECLAIM, EVICT and WAIT it is judged again.

    REFUSE is final only if no other job gives way, which judge.py tries first.
    """

    ADMIT = "admit"
    REFUSE = "refuse"
    RECLAIM = "reclaim"
    EVICT = "evict"  # from the ARC, or to swap, which is slow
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

    def with_own_pool(self, own_bytes: int, host_size: int, must_leave_bytes: int) -> "Headroom":
        """Add what the caller's async pools may hold. A call that they can serve is not growth, and always fits."""
        room = self.bytes + own_bytes
        if own_bytes >= host_size:
            room = max(room, host_size + must_leave_bytes)
        return replace(self, bytes=room, at_most=self.at_most + own_bytes)


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    allowance: Allowance | None = None  # the limit that refused, if it was not the host
    left_bytes: int = 0  # what the job could still have had of the host
    kept_for: Mapping[str, int] = field(default_factory=dict)  # what others' guarantees keep from it, by their names


def margin_bytes(priority: str, growing: bool, thresholds: Thresholds) -> int:
    """Return how far before the reserve a job is refused, so that a flat neighbour's next small call still fits."""
    if priority == "low":
        return thresholds.margin_bytes
    if priority == "normal" and growing:
        return thresholds.margin_bytes * _GROWING_PERCENT_OF_MARGIN // 100
    return 0


def verdict(
    size: int,
    host_size: int,
    must_leave_bytes: int,
    headroom: Headroom,
    allowances: Sequence[Allowance],
    can_wait: bool,
) -> Verdict:
    """Judge a call of `size` bytes against its limits, and the `host_size` that it takes of RAM against the host."""
    tightest = tightest_of(allowances)
    if tightest and size > tightest.left_bytes:
        return Verdict(Outcome.REFUSE, tightest)
    need = host_size + must_leave_bytes
    if not host_size or need <= headroom.bytes:
        return Verdict(Outcome.ADMIT)
    if headroom.reclaimable and need <= headroom.at_most + headroom.reclaimable + headroom.evictable:
        return Verdict(Outcome.RECLAIM)
    if need <= headroom.bytes + headroom.pooled:
        return Verdict(Outcome.ADMIT)
    if can_wait and need <= headroom.at_most:
        return Verdict(Outcome.WAIT)
    if need <= headroom.bytes + headroom.pooled + headroom.evictable:
        return Verdict(Outcome.EVICT)
    return Verdict(Outcome.REFUSE)
