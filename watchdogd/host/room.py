"""How much a job could allocate now. `status`, `exec --need` and the answers that jobs get all go by these rules."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from watchdogd.host.memory import room_for_call
from watchdogd.host.model import Process
from watchdogd.host.sensors.host import Level
from watchdogd.host.sensors.nvml import Device, Instance


@dataclass(frozen=True)
class Allowance:
    """A limit on GPU memory, and how much of it is in use."""

    name: str
    limit_bytes: int
    used_bytes: int
    processes: Sequence[Process] = field(default=(), compare=False)  # those that share it
    counts_ram: bool = False  # ordinary RAM counts against it too, as against a cgroup's memory.max

    @property
    def left_bytes(self) -> int:
        return self.limit_bytes - self.used_bytes


class Grant(NamedTuple):
    """How much a job may allocate."""

    bytes: int
    allowance: Allowance | None = None  # the limit that binds, if the free memory does not


def tightest_of(allowances: Iterable[Allowance]) -> Allowance | None:
    return min(allowances, key=lambda allowance: allowance.left_bytes, default=None)


def free_on_host(level: Level, kept_bytes: int, pooled_bytes: int) -> int:
    """Compute the free RAM on unified memory, less `kept_bytes` for the host itself.

    `pooled_bytes` is what the driver's page pools hold. From driver 590, an ended job's pages stay out of
    MemAvailable, yet serve the next job. Swap and orphans are left out: the gate turns to them too, but at a cost
    to others, and they may not deliver.
    """
    return max(0, room_for_call(level) + level.arc + pooled_bytes - kept_bytes)


def free_on_device(device: Device | Instance) -> int:
    """Compute the free memory of a discrete GPU or a MIG device. Return 0 if NVML gives no total."""
    total = device.total_bytes or 0
    used = device.used_bytes or 0
    return max(0, total - used)


def grant(free_bytes: int, allowances: Iterable[Allowance], gpus: int = 1) -> Grant:
    """Work out how much a job may allocate on each of its GPUs. A limit counts all of them together."""
    tightest = tightest_of(allowances)
    if tightest:
        share_bytes = max(0, tightest.left_bytes) // gpus
        if share_bytes <= free_bytes:
            return Grant(share_bytes, tightest)
    return Grant(free_bytes)
