"""The part of `status` that differs for each client: how much it could allocate now."""

from collections.abc import Sequence

from watchdogd.base.text import printable
from watchdogd.daemon.gate.newcomers import Terms
from watchdogd.daemon.view.view import HostView
from watchdogd.host.room import free_on_device, free_on_host, grant
from watchdogd.host.sensors.nvml import Device, Instance
from watchdogd.protocol.status import RoomStatus


def room_for(uid: int, terms: Terms, view: HostView) -> RoomStatus | None:
    """None while a discrete GPU's memory is unknown."""
    if (free := _free_bytes(view, terms.margin_bytes)) is None:
        return None
    granted = grant(free, terms.allowances)
    return {
        "uid": max(0, uid),
        "bytes": granted.bytes,
        "free_bytes": free,
        "limit": printable(granted.allowance.name) if granted.allowance else None,
        "limits": [
            {"name": printable(each.name), "limit_bytes": each.limit_bytes, "used_bytes": each.used_bytes}
            for each in terms.allowances
        ],
        "process_limit_bytes": terms.process_limit_bytes or None,
    }


def _free_bytes(view: HostView, margin_bytes: int) -> int | None:
    if view.thresholds.unified:
        kept = view.thresholds.reserve_bytes + margin_bytes + max(0, view.in_flight_bytes)
        return free_on_host(view.trend.level, kept, view.breakdown.pooled_bytes())
    free = []
    for gpu in view.devices.discrete:
        free += [free_on_device(part) for part in _parts(gpu) if part.total_bytes]
    return max(free, default=None)


def _parts(gpu: Device) -> Sequence[Device | Instance]:
    return gpu.instances or [gpu]
