"""How much a job that starts now could allocate. `status` and `exec --need` both go by this."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from watchdogd.host.memory import room_for_call
from watchdogd.host.sensors.host import Level


@dataclass(frozen=True)
class Allowance:
    name: str
    limit_bytes: int
    used_bytes: int

    @property
    def left_bytes(self) -> int:
        return self.limit_bytes - self.used_bytes


def tightest_of(allowances: Iterable[Allowance]) -> Allowance | None:
    return min(allowances, key=lambda allowance: allowance.left_bytes, default=None)


class Grant(NamedTuple):
    bytes: int
    allowance: Allowance | None = None  # the limit that binds, if the memory itself does not


def free_on_host(level: Level, kept_bytes: int, pooled_bytes: int) -> int:
    """Swap and orphans are left out. The gate turns to them too, but at a cost to others, and they may not deliver."""
    return max(0, room_for_call(level) + level.arc + pooled_bytes - kept_bytes)


def grant(free_bytes: int, allowances: Iterable[Allowance], gpus: int = 1) -> Grant:
    """On each of that many GPUs, since a limit counts them all together."""
    tightest = tightest_of(allowances)
    if tightest and (share := max(0, tightest.left_bytes) // gpus) <= free_bytes:
        return Grant(share, tightest)
    return Grant(free_bytes)
