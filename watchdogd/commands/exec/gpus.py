"""Reads the memory of the GPUs that a job can see, for --need. The arithmetic is in host/room.py."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from watchdogd.base import proc
from watchdogd.base.errors import WatchdogError
from watchdogd.config import Config
from watchdogd.host.room import Allowance, Grant, free_on_device, free_on_host, grant
from watchdogd.host.sensors import jetson, nvmap, nvml, platform
from watchdogd.host.sensors.host import Host
from watchdogd.host.thresholds import Thresholds
from watchdogd.protocol.control import status_if_any
from watchdogd.protocol.status import Status
from worker_shim import visible

# NVML blocks while the driver is busy or short of memory, and a job that waits anyway can afford to be patient.
NVML_DEADLINE_S = 20.0
HOST = "the host"  # the one pool of unified memory


class Pool(NamedTuple):
    """One reading of the host's RAM, or of a discrete GPU or MIG device."""

    name: str  # in messages
    free_bytes: int
    grant: Grant  # what the job may have of that, under the limits that it shares
    job_bytes: int | None  # what the job holds, if the driver can tell


class VisibleGpus:
    """The job's GPUs. On unified memory they share one pool, and otherwise each device is a pool."""

    def __init__(
        self,
        config: Config,
        program: str,
        status: Status | None,
        reading: nvml.Reading,
        env: Mapping[str, str],
        pick_count: int | None,
    ) -> None:
        """With `pick_count`, the job gets that many of the devices, and otherwise all of them."""
        self._config = config
        self.program = program
        self.pick_count = pick_count
        self._devices = reading.devices
        self._host = Host(config.proc_root)
        board = platform.read_board(platform.sys_root(config.proc_root))
        # A running daemon knows best, since a container has no copy of the daemon's config.
        if status:
            self._unified = board.is_unified(reading.devices, status["host"]["memory_model"])
            self._reserve_bytes = status["host"]["reserve_bytes"]
        else:
            self._unified = board.is_unified(reading.devices, config.memory_model)
            self._reserve_bytes = Thresholds.of(config, self._host.total, self._unified).reserve_bytes
        self._host.unified = self._unified
        if reading.error and not self._unified:
            raise WatchdogError(f"--need cannot read the GPUs: {reading.error}", "Check that nvidia-smi works.")

        choices = _visible_choices(reading, env)
        if pick_count and pick_count > len(choices):
            raise WatchdogError(f"--gpus {pick_count} can never be met: this process sees {len(choices)}")
        self._choices = {choice.uuid: choice for choice in choices}
        self.guaranteed_bytes = status["room"]["others_guarantees_bytes"] if status and status["room"] else 0
        # A limit counts all of a job's GPUs. But a job that merely sees every GPU of a server mostly uses one.
        self.used_count = 1
        if not self._unified and (pick_count or visible.VARIABLE in env):
            self.used_count = pick_count or len(choices)
        if self._unified:
            self.total_bytes = self._host.total
            usable_bytes = self.total_bytes - self._reserve_bytes - self.guaranteed_bytes
        else:
            self.total_bytes = self._smallest_device_bytes(reading)
            usable_bytes = self.total_bytes
        unused_limits = [replace(limit, used_bytes=0) for limit in _shared_limits(status)]
        # What the job could have with nothing else running.
        self.largest_grant = grant(usable_bytes, unused_limits, self.used_count)

    def read(self, job_pids: Collection[int] = ()) -> dict[str, Pool]:
        """Read each pool, by its device's UUID or by HOST. Return none while a discrete GPU's NVML does not answer."""
        status = status_if_any(self._config.runtime_dir, self.program)
        limits = _shared_limits(status)
        if self._unified:
            free = self._free_ram_bytes(status)
            return {HOST: Pool(HOST, free, grant(free, limits), self._job_ram_bytes(job_pids))}
        pools = {}
        for device in self._visible_devices(nvml.read_once(NVML_DEADLINE_S)):
            name = _pool_name(self._choices[device.uuid])
            free = free_on_device(device)
            pools[device.uuid] = Pool(name, free, grant(free, limits, self.used_count), _job_bytes(device, job_pids))
        return pools

    def devices_of(self, pools: Collection[str]) -> list[str]:
        """List the UUIDs of the devices that draw on these pools, in CUDA's order."""
        return [uuid for uuid in self._choices if uuid in pools or HOST in pools]

    def gpus_of(self, pools: Collection[str]) -> list[str]:
        """List the UUIDs of the whole GPUs behind these pools."""
        return sorted({self._choices[uuid].gpu.uuid for uuid in self.devices_of(pools)})

    def _visible_devices(self, reading: nvml.Reading) -> list[nvml.Device | nvml.Instance]:
        devices: list[nvml.Device | nvml.Instance] = list(reading.devices)
        for gpu in reading.devices:
            devices.extend(gpu.instances)
        return [device for device in devices if device.uuid in self._choices]

    def _smallest_device_bytes(self, reading: nvml.Reading) -> int:
        smallest = min(device.total_bytes or 0 for device in self._visible_devices(reading))
        if not smallest:
            raise WatchdogError("--need cannot read the GPU's memory", 'If it is RAM, set memory.model = "unified".')
        return smallest

    def _free_ram_bytes(self, status: Status | None) -> int:
        """Take the daemon's figure, which also counts the driver's page pools. With no daemon, measure it."""
        if status and status["room"]:
            return status["room"]["free_bytes"]
        return free_on_host(self._host.level(), self._reserve_bytes, pooled_bytes=0)

    def _job_ram_bytes(self, job_pids: Collection[int]) -> int | None:
        if not job_pids:
            return None
        jetson_sizes = jetson.sizes(self._config.proc_root, self._devices)
        if jetson_sizes is not None:
            return sum(jetson_sizes.get(pid, 0) for pid in job_pids)
        # On a Jetson up to Orin, NVML lists no process.
        if nvmap.replaces_nvml(self._devices):
            return None
        devices = self._visible_devices(nvml.read_once(NVML_DEADLINE_S))
        if len(devices) != 1:
            return None
        return _job_bytes(devices[0], job_pids)


def _visible_choices(reading: nvml.Reading, env: Mapping[str, str]) -> list[visible.Choice]:
    """List the devices that CUDA_VISIBLE_DEVICES names, or else every GPU or MIG device."""
    gpus = nvml.catalogue(reading.devices)
    choices = None
    if not reading.error:
        choices = visible.from_environment(gpus, env)
    if choices is None:
        choices = []
        for gpu in gpus:
            if gpu.migs:
                choices.extend(visible.Choice(gpu, mig) for mig in gpu.migs)
            else:
                choices.append(visible.Choice(gpu))
    if not choices and not reading.error:
        raise WatchdogError("--need found no visible GPU", f"Check {visible.VARIABLE}.")
    return choices


def _pool_name(choice: visible.Choice) -> str:
    if choice.mig:
        return choice.uuid
    return f"GPU {choice.gpu.number}"


def _shared_limits(status: Status | None) -> list[Allowance]:
    """List the daemon's limits that a job started from this process would come under."""
    if not status or not status["room"]:
        return []
    return [Allowance(limit["name"], limit["limit_bytes"], limit["used_bytes"]) for limit in status["room"]["limits"]]


def _job_bytes(device: nvml.Device | nvml.Instance, job_pids: Collection[int]) -> int | None:
    """Add up what NVML lists for the job on a device. Return None if NVML cannot tell."""
    sizes = [size for pid, size in device.processes.items() if pid in job_pids]
    if None in sizes:
        return None
    # In a container, some drivers list the host's PIDs, so finding none of ours proves nothing.
    if not sizes and not proc.in_host_pid_namespace():
        return None
    return sum(size or 0 for size in sizes)
