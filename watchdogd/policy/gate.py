"""The second look at a call that the probe held."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from watchdogd.policy.thresholds import Thresholds


class Outcome(enum.Enum):
    ADMIT = "admit"
    REFUSE = "refuse"
    RECLAIM = "reclaim"  # then look again
    WAIT = "wait"  # for calls in flight, whose pages may have been counted twice


@dataclass(frozen=True)
class Allowance:
    name: str
    limit_bytes: int
    used_bytes: int

    @property
    def left_bytes(self) -> int:
        return self.limit_bytes - self.used_bytes


@dataclass(frozen=True)
class Headroom:
    """Available RAM above the reserve."""

    bytes: int
    at_most: int  # if every call in flight has already taken its pages
    reclaimable: int = 0
    pooled: int = 0  # in the driver's pools, which serve calls without moving MemAvailable


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    allowance: Allowance | None = None  # the limit that refused, if it was not the host


def margin_bytes(priority: str, growing: bool, limits: Thresholds) -> int:
    """How far before the reserve a job is refused, so that a flat neighbour's next small call still fits."""
    if priority == "low":
        return limits.margin_bytes
    return limits.margin_bytes * 3 // 4 if growing and priority == "normal" else 0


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
    tightest = min(allowances, key=lambda allowance: allowance.left_bytes, default=None)
    if tightest and size > tightest.left_bytes:
        return Verdict(Outcome.REFUSE, tightest)
    need = host_size + margin
    if not host_size or need <= headroom.bytes:
        return Verdict(Outcome.ADMIT)
    if can_wait and headroom.reclaimable and need <= headroom.at_most + headroom.reclaimable:
        return Verdict(Outcome.RECLAIM)
    if need <= headroom.bytes + headroom.pooled:
        return Verdict(Outcome.ADMIT)
    return Verdict(Outcome.WAIT if can_wait and need <= headroom.at_most else Outcome.REFUSE)
