"""How full each target is."""

import msgspec

from watchdogd.base.units import Size
from watchdogd.commands.reap import causes
from watchdogd.commands.reap.survey import Survey
from watchdogd.commands.reap.targets import Targets
from watchdogd.host.attribution import unnamed_bytes
from watchdogd.host.sensors import nvml
from watchdogd.host.sensors.host import Host


class GpuFill(msgspec.Struct, frozen=True):
    label: str
    uuid: str | None = None
    total_bytes: int | None = None
    used_bytes: int | None = None
    listed_bytes: int = 0  # the part that has a PID

    def is_below(self, limit: Size) -> bool:
        if self.used_bytes is None or not self.total_bytes:
            return False
        return self.used_bytes == 0 or self.used_bytes < limit.of(self.total_bytes)


def measure(survey: Survey, targets: Targets, host: Host | None) -> list[GpuFill]:
    """`host` is given on unified memory, where NVML has no total and MemAvailable also follows everyone else."""
    parts: dict[str, nvml.Device | nvml.Instance] = {device.uuid: device for device in survey.reading.devices}
    parts |= {instance.uuid: instance for device in survey.reading.devices for instance in device.instances}
    levels = []
    for choice in targets.choices:
        label = f"GPU {choice.gpu.number} ({choice.gpu.name})" + (f" {choice.mig.uuid}" if choice.mig else "")
        if not (part := parts.get(choice.uuid)):
            levels.append(GpuFill(label, choice.uuid))
            continue
        listed = sum(size or 0 for size in part.processes.values())
        total, used = part.total_bytes, part.used_bytes
        # Under MIG the whole GPU answers only a privileged caller.
        instances = part.instances if used is None and isinstance(part, nvml.Device) else []
        if instances and all(instance.used_bytes is not None for instance in instances):
            total = sum(instance.total_bytes or 0 for instance in instances)
            used = sum(instance.used_bytes or 0 for instance in instances)
        levels.append(GpuFill(label, choice.uuid, total, used, listed))
    levels = levels or [GpuFill("The GPU")]
    return [_in_ram(level, survey, host) for level in levels] if host else levels


def _in_ram(level: GpuFill, survey: Survey, host: Host) -> GpuFill:
    counted = sum(process.gpu_bytes for process in survey.processes.values())
    listed = max(level.listed_bytes, counted)
    # The processes' pages are among those that meminfo does not name, so the two are not added.
    return GpuFill(level.label, level.uuid, host.total, max(listed, unnamed_bytes(host.meminfo())), listed)


def unexplained(level: GpuFill, limit: Size, survey: Survey, unified: bool) -> causes.Cause | None:
    """Why it is dirty, where the listed processes do not account for that."""
    if level.used_bytes is None or not level.total_bytes:
        return causes.unmeasured(survey.reading.error or "not supported, or no permission")
    rest = level.used_bytes - level.listed_bytes
    if rest > 0 and (rest >= limit.of(level.total_bytes) or rest > level.listed_bytes):
        return causes.DRIVER if unified else causes.UNLISTED
    return None
