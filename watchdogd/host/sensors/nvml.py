"""NVML's figures, from a helper process that is never waited for."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Sequence

import msgspec

from watchdogd.base.children import ChildFailed, module_command, output_of, spawn
from watchdogd.host.sensors.poller import Poller
from worker_shim import visible

_HELPER = "watchdogd.host.sensors.nvml_helper"
# `site` and `-m` would add 1 MiB to a process that stays.
_STANDING_HELPER = [sys.executable, "-ES", "-c", f"from {_HELPER} import main; main()"]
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
    driver: str = ""
    devices: list[Device] = []
    error: str = ""
    absent: bool = False  # the error says that this host has no NVIDIA driver


def catalogue(devices: Sequence[Device]) -> list[visible.Gpu]:
    """The devices as the resolver of --gpus and CUDA_VISIBLE_DEVICES takes them."""
    return [
        visible.Gpu(
            device.index,
            device.uuid,
            device.name,
            tuple(visible.Mig(part.uuid, part.gpu_instance, part.compute_instance) for part in device.instances),
        )
        for device in devices
    ]


def _decode(line: bytes) -> Reading:
    try:
        return msgspec.json.decode(line, type=Reading)
    except ValueError:
        return Reading(error="its helper process ended")


def read_once(deadline_s: float) -> Reading:
    try:
        return _decode(output_of(module_command(_HELPER), deadline_s, feed=b"\n"))
    except ChildFailed as error:
        return Reading(error=str(error))


class Nvml(Poller[Reading]):
    def __init__(self) -> None:
        super().__init__("nvml", self._converse)
        self._helper: subprocess.Popen[bytes] | None = None
        self._retry_s = 1.0
        self.reading = Reading(error="it has not answered yet")
        self.failures = 0  # in a row

    @property
    def helper_pid(self) -> int | None:
        return self._helper.pid if self._helper else None

    def is_due(self, now: float, age_s: float) -> bool:
        return super().is_due(now, max(age_s, bool(self.reading.error) * self._retry_s))

    async def ask(self) -> Reading:
        self.reading = await super().ask()
        self._retry_s = min(2 * self._retry_s, _LONGEST_RETRY_S) if self.reading.error else 1.0
        self.failures = self.failures + 1 if self.reading.error else 0
        return self.reading

    def dismiss_helper(self) -> None:
        """End the helper once it has answered what it was asked. The next question starts another."""
        if self._helper:
            self._worker.submit(self._end_helper)

    def close(self) -> None:
        if helper := self._helper:
            helper.kill()

    def _converse(self) -> Reading:
        try:
            helper = self._helper or spawn(_STANDING_HELPER, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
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
