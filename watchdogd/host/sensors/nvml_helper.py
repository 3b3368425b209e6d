"""The helper process that asks NVML: one JSON line out for each line in.

NVML can block for minutes, uninterruptibly, while the driver allocates. This process stays for as long as a GPU is in
use, so it imports next to nothing: pynvml would add 5 MiB to it, and json or typing 1 MiB each.
"""

import ctypes
import sys
from ctypes import byref, c_uint, c_ulonglong, c_void_p

# From nvml.h.
_UNINITIALIZED = 1
_INSUFFICIENT_SIZE = 7
_DRIVER_NOT_LOADED = 9
_LIBRARY_NOT_FOUND = 12
_FUNCTION_NOT_FOUND = 13
_GPU_IS_LOST = 15
_TEXT_BYTES = 96
_NO_FIGURE = 2**64 - 1

_SPARE_ROWS = 16  # for processes that start between the call that counts and the call that lists

Fields = dict[str, object]
Sizes = dict[int, int | None]  # bytes by PID


class _Memory(ctypes.Structure):
    _fields_ = [("total", c_ulonglong), ("free", c_ulonglong), ("used", c_ulonglong)]


class _ProcessInfo(ctypes.Structure):
    _fields_ = [("pid", c_uint), ("used", c_ulonglong), ("gpu_instance", c_uint), ("compute_instance", c_uint)]


class NvmlError(Exception):
    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class Session:
    """Holds the library, and keeps it initialised only while it lists a process."""

    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL("libnvidia-ml.so.1")
        except OSError as error:
            raise NvmlError(_LIBRARY_NOT_FOUND, str(error)) from None
        self._library.nvmlErrorString.restype = ctypes.c_char_p
        self._initialised = False

    def read(self) -> Fields:
        if not self._initialised:
            self._require("nvmlInitWithFlags", 0)
        devices = [self._device(index) for index in range(self._number("nvmlDeviceGetCount_v2"))]
        driver = self._text("nvmlSystemGetDriverVersion")
        # An open NVML blocks a GPU reset and the unloading of the driver.
        self._initialised = any(device["processes"] for device in devices)
        if not self._initialised:
            self._require("nvmlShutdown")
        return {"driver": driver, "devices": devices}

    def _device(self, index: int) -> Fields:
        handle = c_void_p()
        self._require("nvmlDeviceGetHandleByIndex_v2", index, byref(handle))
        processes: Sizes = {}
        instances = []
        for part in self._mig_devices(handle):
            own = self._processes(part)
            processes |= own  # under MIG the whole GPU answers only a privileged caller
            instance = self._usage(part, own)
            instance["gpu_instance"] = self._number("nvmlDeviceGetGpuInstanceId", part)
            instance["compute_instance"] = self._number("nvmlDeviceGetComputeInstanceId", part)
            instances.append(instance)
        device = self._usage(handle, processes | self._processes(handle))
        device["index"] = index
        device["name"] = self._text("nvmlDeviceGetName", handle)
        device["instances"] = instances
        device["graphics_pids"] = [row.pid for row in self._list("Graphics", handle)]
        minor = c_uint()
        if self._attempt("nvmlDeviceGetMinorNumber", handle, byref(minor)) == 0:
            device["minor"] = minor.value
        return device

    def _mig_devices(self, handle: c_void_p) -> list[c_void_p]:
        enabled = c_uint()
        if self._attempt("nvmlDeviceGetMigMode", handle, byref(enabled), byref(c_uint())) or not enabled.value:
            return []
        parts = []
        for place in range(self._number("nvmlDeviceGetMaxMigDeviceCount", handle)):
            part = c_void_p()
            if self._attempt("nvmlDeviceGetMigDeviceHandleByIndex", handle, place, byref(part)) == 0:
                parts.append(part)
        return parts

    def _usage(self, handle: c_void_p, processes: Sizes) -> Fields:
        """Read the memory after the processes, so that an idle GPU's figure has no bytes of one that just ended."""
        usage: Fields = {"uuid": self._text("nvmlDeviceGetUUID", handle), "processes": processes}
        memory = _Memory()
        if self._attempt("nvmlDeviceGetMemoryInfo", handle, byref(memory)) == 0:
            usage["total_bytes"] = memory.total
            usage["used_bytes"] = memory.used
        return usage

    def _processes(self, handle: c_void_p) -> Sizes:
        sizes: Sizes = {}
        for kind in ("Compute", "Graphics", "MPSCompute"):
            for row in self._list(kind, handle):
                known = sizes.setdefault(row.pid, None)
                # Each list repeats a process's whole figure, so they are merged and not added.
                if row.used != _NO_FIGURE:
                    sizes[row.pid] = max(row.used, known or 0)
        return sizes

    def _list(self, kind: str, handle: c_void_p) -> list[_ProcessInfo]:
        function = f"nvmlDeviceGet{kind}RunningProcesses_v3"
        count = c_uint()
        if self._attempt(function, handle, byref(count), None) != _INSUFFICIENT_SIZE:
            return []
        count.value = 2 * count.value + _SPARE_ROWS
        rows = (_ProcessInfo * count.value)()
        if self._attempt(function, handle, byref(count), rows):
            return []
        return rows[: count.value]

    def _number(self, function: str, *arguments: object) -> int:
        number = c_uint()
        self._require(function, *arguments, byref(number))
        return number.value

    def _text(self, function: str, *arguments: object) -> str:
        text = ctypes.create_string_buffer(_TEXT_BYTES)
        self._require(function, *arguments, text, _TEXT_BYTES)
        return text.value.decode(errors="replace")

    def _require(self, function: str, *arguments: object) -> None:
        if code := self._attempt(function, *arguments):
            raise self._error(code)

    def _attempt(self, function: str, *arguments: object) -> int:
        """Return NVML's code, where 0 is success. Raise only for what spoils the whole reading."""
        if not hasattr(self._library, function):
            return _FUNCTION_NOT_FOUND
        code: int = getattr(self._library, function)(*arguments)
        if code in (_GPU_IS_LOST, _UNINITIALIZED):
            raise self._error(code)
        return code

    def _error(self, code: int) -> NvmlError:
        return NvmlError(code, self._library.nvmlErrorString(code).decode(errors="replace"))


def to_json(value: object) -> str:
    """Encode the dicts, lists, strings, integers, booleans and None that a reading is made of."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{to_json(str(key))}:{to_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(to_json, value)) + "]"
    if isinstance(value, str):
        escapes = {code: f"\\u{code:04x}" for code in (*range(ord(" ")), ord('"'), ord("\\"))}
        return f'"{value.translate(escapes)}"'
    if value is None:
        return "null"
    return str(value).lower()


def _answer(fields: Fields) -> None:
    sys.stdout.buffer.write(to_json(fields).encode(errors="replace") + b"\n")
    sys.stdout.buffer.flush()


def main() -> None:
    try:
        session = Session()
        for _ in sys.stdin.buffer:
            _answer(session.read())
    except NvmlError as error:
        # The library is never unloaded, so only a new process recovers from a driver upgrade.
        _answer({"error": str(error), "absent": error.code in (_LIBRARY_NOT_FOUND, _DRIVER_NOT_LOADED)})


if __name__ == "__main__":
    main()
