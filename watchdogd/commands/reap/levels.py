"""Measures how much memory is in use on each target GPU."""

import msgspec

from watchdogd.base.units import Size
from watchdogd.commands.reap import causes
from watchdogd.commands.reap.survey import Survey
from watchdogd.commands.reap.targets import Targets
from watchdogd.host.attribution import unnamed_bytes
from watchdogd.host.sensors import nvml
from watchdogd.host.sensors.host import Host
from worker_shim import visible


class GpuLevel(msgspec.Struct, frozen=True):
    """How full one GPU or MIG device is. A size is None where NVML gives none."""

    label: str
    uuid: str | None = None
    total_bytes: int | None = None
    used_bytes: int | None = None
    listed_bytes: int = 0  # the part of the used memory that has a PID

    def is_below(self, limit: Size) -> bool:
        if self.used_bytes is None or not self.total_bytes:
            return False
        return self.used_bytes == 0 or self.used_bytes < limit.of(self.total_bytes)


def measure(survey: Survey, targets: Targets, unified_host: Host | None) -> list[GpuLevel]:
    """Measure each target. `unified_host` is given where the GPU's memory is the host's RAM."""
    devices: dict[str, nvml.Device | nvml.Instance] = {}
    for gpu in survey.reading.devices:
        devices[gpu.uuid] = gpu
        for instance in gpu.instances:
            devices[instance.uuid] = instance
    levels = [_level_by_nvml(choice, devices.get(choice.uuid)) for choice in targets.choices]
    if not levels:
        # Without NVML there is still a GPU, though it has no name.
        levels = [GpuLevel("The GPU")]
    if unified_host:
        levels = [_level_in_ram(level, survey, unified_host) for level in levels]
    return levels


def _level_by_nvml(choice: visible.Choice, device: nvml.Device | nvml.Instance | None) -> GpuLevel:
    label = f"GPU {choice.gpu.number} ({choice.gpu.name})"
    if choice.mig:
        label += f" {choice.mig.uuid}"
    if not device:
        return GpuLevel(label, choice.uuid)
    listed = sum(size or 0 for size in device.processes.values())
    total = device.total_bytes
    used = device.used_bytes
    # Under MIG the whole GPU answers only a privileged caller, so add up its MIG devices.
    if used is None and isinstance(device, nvml.Device):
        instances = device.instances
        if instances and all(instance.used_bytes is not None for instance in instances):
            total = sum(instance.total_bytes or 0 for instance in instances)
            used = sum(instance.used_bytes or 0 for instance in instances)
    return GpuLevel(label, choice.uuid, total, used, listed)


def _level_in_ram(level: GpuLevel, survey: Survey, host: Host) -> GpuLevel:
    """Measure a GPU on unified memory, where NVML has no total and MemAvailable follows every other program too."""
    counted = sum(process.gpu_bytes for process in survey.processes.values())
    listed = max(level.listed_bytes, counted)
    # The processes' GPU pages are among those that meminfo does not name, so the two are not added.
    used = max(listed, unnamed_bytes(host.meminfo()))
    return GpuLevel(level.label, level.uuid, host.total, used, listed)


def explain_unlisted(level: GpuLevel, limit: Size, survey: Survey, unified: bool) -> causes.Cause | None:
    """Say why a GPU is not clean. Return None if the listed processes account for that."""
    if level.used_bytes is None or not level.total_bytes:
        return causes.unmeasured(survey.reading.error or "not supported, or no permission")
    unlisted = level.used_bytes - level.listed_bytes
    if unlisted <= 0:
        return None
    if unlisted < limit.of(level.total_bytes) and unlisted <= level.listed_bytes:
        return None
    return causes.DRIVER if unified else causes.UNLISTED
