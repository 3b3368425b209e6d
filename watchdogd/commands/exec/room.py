"""How much memory a job's GPUs have available, and how much of it the job has taken."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from watchdogd.base import proc
from watchdogd.base.errors import WatchdogError
from watchdogd.config import Config
from watchdogd.host.room import Allowance, free_on_host
from watchdogd.host.sensors import jetson, nvmap, nvml, platform
from watchdogd.host.sensors.host import Host
from watchdogd.host.thresholds import Thresholds
from watchdogd.protocol.control import status_if_any
from watchdogd.protocol.status import Status
from worker_shim import visible

NVML_DEADLINE_S = 20.0
HOST = "the host"


class Pool(NamedTuple):
    available: int
    taken: int | None = None  # by the job, if the driver can tell
    limits: Sequence[Allowance] = ()  # on all the job's pools together


class Room:
    """One pool on unified memory, and otherwise one for each visible device."""

    def __init__(self, config: Config, status: Status | None, reading: nvml.Reading, env: Mapping[str, str]) -> None:
        self._config, self._host = config, Host(config.proc_root)
        self._devices = reading.devices
        board = platform.read_board(platform.sys_root(config.proc_root))
        # A running daemon knows best: a container has no copy of its config.
        model = status["host"]["memory_model"] if status else config.memory_model
        self.unified = self._host.unified = board.is_unified(reading.devices, model)
        own_reserve = Thresholds.of(config, self._host.total, self.unified).reserve_bytes
        self._reserve: int = status["host"]["reserve_bytes"] if status else own_reserve
        if reading.error and not self.unified:
            raise WatchdogError(f"--need cannot read the GPUs: {reading.error}", "Check that nvidia-smi works.")
        gpus = nvml.catalogue(reading.devices)
        chosen = None if reading.error else visible.from_environment(gpus, env)
        if chosen is None:
            chosen = [visible.Choice(gpu, mig) for gpu in gpus for mig in gpu.migs or (None,)]
        if not chosen and not reading.error:
            raise WatchdogError("--need found no visible GPU", f"Check {visible.VARIABLE}.")
        self.uuids = sorted({choice.gpu.uuid for choice in chosen})
        self._names = {c.uuid: c.uuid if c.mig else f"GPU {c.gpu.number}" for c in chosen}
        totals = [part.total_bytes or 0 for part in self._parts(reading)]
        if not self.unified and not all(totals):
            raise WatchdogError("--need cannot read the GPU's memory", 'If it is RAM, set memory.model = "unified".')
        self.total = self._host.total if self.unified else min(totals)
        self.most = self.total - self._reserve * self.unified
        self.gpus = 1 if self.unified else len(self._names)
        self.limits = _limits(status)

    def read(self, job: Collection[int] = ()) -> dict[str, Pool]:
        """Empty while a discrete GPU's NVML does not answer."""
        status = status_if_any(self._config.runtime_dir)
        limits = _limits(status)
        if self.unified:
            return {HOST: Pool(self._free_on_host(status), self._taken_of_ram(job) if job else None, limits)}
        parts = self._parts(nvml.read_once(NVML_DEADLINE_S))
        return {
            self._names[p.uuid]: Pool((p.total_bytes or 0) - (p.used_bytes or 0), _taken(p, job), limits) for p in parts
        }

    def _taken_of_ram(self, job: Collection[int]) -> int | None:
        if (sizes := jetson.sizes(self._config.proc_root, self._devices)) is not None:
            return sum(sizes.get(pid, 0) for pid in job)
        parts = self._parts(nvml.read_once(NVML_DEADLINE_S))
        # Up to Orin, NVML lists nobody.
        return _taken(parts[0], job) if len(parts) == 1 and not nvmap.replaces_nvml(self._devices) else None

    def _parts(self, reading: nvml.Reading) -> list[nvml.Device | nvml.Instance]:
        parts: list[nvml.Device | nvml.Instance] = [*reading.devices]
        parts += [instance for device in reading.devices for instance in device.instances]
        return [part for part in parts if part.uuid in self._names]

    def _free_on_host(self, status: Status | None) -> int:
        if status and (room := status.get("room")):
            return room["free_bytes"]
        # From driver 590 an ended job's pages stay out of MemAvailable, yet serve the next job.
        pooled = status["host"]["breakdown"].get("driver_pool", 0) if status else 0
        return free_on_host(self._host.level(), self._reserve, pooled)


def _limits(status: Status | None) -> list[Allowance]:
    room = status.get("room") if status else None
    return [Allowance(each["name"], each["limit_bytes"], each["used_bytes"]) for each in room["limits"]] if room else []


def _taken(part: nvml.Device | nvml.Instance, job: Collection[int]) -> int | None:
    sizes = [size for pid, size in part.processes.items() if pid in job]
    # In a container, some drivers list the host's PIDs.
    if None in sizes or not (sizes or proc.in_host_pid_namespace()):
        return None
    return sum(filter(None, sizes))
