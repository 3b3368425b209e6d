"""NVML's figures, from a helper process that is never waited for."""

import contextlib
import os
import subprocess
from collections.abc import Sequence

import msgspec

from watchdogd.base.children import ChildFailed, module_command, output_of, spawn_standing
from watchdogd.host.sensors.poller import Poller
from worker_shim import visible

_HELPER = "watchdogd.host.sensors.nvml_helper"
# After a failure, the wait before the next question doubles from the first of these to the second.
_FIRST_RETRY_S = 1.0
_LONGEST_RETRY_S = 120.0


class Instance(msgspec.Struct, frozen=True):
    """A MIG device."""

    uuid: str
    gpu_instance: int
    compute_instance: int
    total_bytes: int | None = None
    used_bytes: int | None = None
    processes: dict[int, int | None] = {}


class Device(msgspec.Struct, frozen=True):
    """A GPU. `processes` has the bytes of each PID. A size is None where the driver does not give it."""

    index: int
    uuid: str
    name: str
    minor: int | None = None
    total_bytes: int | None = None
    used_bytes: int | None = None
    processes: dict[int, int | None] = {}
    instances: list[Instance] = []
    graphics_pids: list[int] = []


class Reading(msgspec.Struct, frozen=True):
    """One answer of the helper."""

    driver: str = ""
    devices: list[Device] = []
    error: str = ""
    absent: bool = False  # the error says that this host has no NVIDIA driver


def catalogue(devices: Sequence[Device]) -> list[visible.Gpu]:
    """Convert devices to the form in which --gpus and CUDA_VISIBLE_DEVICES are resolved."""
    gpus = []
    for device in devices:
        migs = tuple(visible.Mig(part.uuid, part.gpu_instance, part.compute_instance) for part in device.instances)
        gpus.append(visible.Gpu(device.index, device.uuid, device.name, migs))
    return gpus


def _decode(line: bytes) -> Reading:
    try:
        return msgspec.json.decode(line, type=Reading)
    except ValueError:
        return Reading(error="its helper process ended")


def read_once(deadline_s: float) -> Reading:
    """Get one reading from a helper that then ends, as the commands do."""
    try:
        return _decode(output_of(module_command(_HELPER), deadline_s, feed=b"\n"))
    except ChildFailed as error:
        return Reading(error=str(error))


class Nvml(Poller[Reading]):
    """Keeps a helper running between questions, and remembers its last answer."""

    def __init__(self) -> None:
        super().__init__("nvml", self._ask_helper)
        self._helper: subprocess.Popen[bytes] | None = None
        self._retry_s = _FIRST_RETRY_S
        self.reading = Reading(error="it has not answered yet")
        self.failures = 0  # in a row

    @property
    def helper_pid(self) -> int | None:
        return self._helper.pid if self._helper else None

    def is_due(self, now: float, age_s: float) -> bool:
        if self.reading.error:
            age_s = max(age_s, self._retry_s)
        return super().is_due(now, age_s)

    async def ask(self) -> Reading:
        self.reading = await super().ask()
        if self.reading.error:
            self._retry_s = min(2 * self._retry_s, _LONGEST_RETRY_S)
            self.failures += 1
        else:
            self._retry_s = _FIRST_RETRY_S
            self.failures = 0
        return self.reading

    def dismiss_helper(self) -> None:
        """End the helper once it has answered what it was asked. The next question starts another."""
        if self._helper:
            self._worker.submit(self._end_helper)

    def close(self) -> None:
        if helper := self._helper:
            helper.kill()

    def _ask_helper(self) -> Reading:
        """Get one reading, starting the helper if need be. This blocks, and runs on the poller's thread."""
        try:
            helper = self._helper or spawn_standing(_HELPER, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        except OSError as error:
            return Reading(error=f"its helper cannot start: {error}")
        self._helper = helper
        assert helper.stdin and helper.stdout
        with contextlib.suppress(BrokenPipeError):
            os.write(helper.stdin.fileno(), b"\n")
        reading = _decode(helper.stdout.readline())
        if reading.error:
            self._end_helper()
        return reading

    def _end_helper(self) -> None:
        if helper := self._helper:
            helper.kill()
            helper.communicate()
            self._helper = None
