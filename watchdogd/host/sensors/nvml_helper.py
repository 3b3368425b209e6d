"""The helper process that asks NVML: one JSON line out for each line in.

NVML can block for minutes, uninterruptibly, while the driver allocates. This process stays for as long as a GPU is in
use, so it imports next to nothing: pynvml would add 5 MiB to it, and json or typing 1 MiB each.
"""

import ctypes
import os
import sys
from ctypes import byref, c_uint, c_ulonglong, c_void_p

# From nvml.h.
_SUCCESS = 0
_UNINITIALIZED = 1
_INSUFFICIENT_SIZE = 7
_DRIVER_NOT_LOADED = 9
_LIBRARY_NOT_FOUND = 12
_FUNCTION_NOT_FOUND = 13
_GPU_IS_LOST = 15
_TEXT_BYTES = 96
_VALUE_NOT_AVAILABLE = 2**64 - 1

_SPARE_ROWS = 16  # for processes that start between the call that counts and the call that lists
_JSON_ESCAPES = {code: f"\\u{code:04x}" for code in (*range(ord(" ")), ord('"'), ord("\\"))}

Fields = dict[str, object]
Sizes = dict[int, int | None]  # bytes by PID


class Memory(ctypes.Structure):
    """nvmlMemory_t."""

    _fields_ = [("total", c_ulonglong), ("free", c_ulonglong), ("used", c_ulonglong)]


class ProcessInfo(ctypes.Structure):
    """nvmlProcessInfo_t."""

    _fields_ = [("pid", c_uint), ("used", c_ulonglong), ("gpu_instance", c_uint), ("compute_instance", c_uint)]


class NvmlError(Exception):
    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class Session:
    """The loaded library, which is kept initialised only while some process uses a GPU."""

    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL("libnvidia-ml.so.1")
        except OSError as error:
            raise NvmlError(_LIBRARY_NOT_FOUND, str(error)) from None
        self._library.nvmlErrorString.restype = ctypes.c_char_p
        self._initialised = False

    def read(self) -> Fields:
        """Read the driver's version, and every GPU with its processes."""
        if not self._initialised:
            self._require("nvmlInitWithFlags", 0)
        count = self._number("nvmlDeviceGetCount_v2")
        devices = [self._device(index) for index in range(count)]
        driver = self._text("nvmlSystemGetDriverVersion")
        # An open NVML blocks a GPU reset and the unloading of the driver.
        self._initialised = any(device["processes"] for device in devices)
        if not self._initialised:
            self._require("nvmlShutdown")
        return {"driver": driver, "devices": devices}

    def _device(self, index: int) -> Fields:
        """Read one GPU, with its MIG devices and the processes on any of them."""
        handle = c_void_p()
        self._require("nvmlDeviceGetHandleByIndex_v2", index, byref(handle))
        processes: Sizes = {}
        instances = []
        for mig_device in self._mig_devices(handle):
            own = self._processes(mig_device)
            processes |= own  # under MIG the whole GPU answers only a privileged caller
            instance = self._usage(mig_device, own)
            instance["gpu_instance"] = self._number("nvmlDeviceGetGpuInstanceId", mig_device)
            instance["compute_instance"] = self._number("nvmlDeviceGetComputeInstanceId", mig_device)
            instances.append(instance)
        processes |= self._processes(handle)
        device = self._usage(handle, processes)
        device["index"] = index
        device["name"] = self._text("nvmlDeviceGetName", handle)
        device["instances"] = instances
        device["graphics_pids"] = [row.pid for row in self._list("Graphics", handle)]
        minor = c_uint()
        if self._attempt("nvmlDeviceGetMinorNumber", handle, byref(minor)) == _SUCCESS:
            device["minor"] = minor.value
        return device

    def _mig_devices(self, handle: c_void_p) -> list[c_void_p]:
        """List the handles of a GPU's MIG devices, or none if MIG is off."""
        enabled = c_uint()
        pending = c_uint()
        code = self._attempt("nvmlDeviceGetMigMode", handle, byref(enabled), byref(pending))
        if code != _SUCCESS or not enabled.value:
            return []
        mig_devices = []
        for index in range(self._number("nvmlDeviceGetMaxMigDeviceCount", handle)):
            mig_device = c_void_p()
            if self._attempt("nvmlDeviceGetMigDeviceHandleByIndex", handle, index, byref(mig_device)) == _SUCCESS:
                mig_devices.append(mig_device)
        return mig_devices

    def _usage(self, handle: c_void_p, processes: Sizes) -> Fields:
        """Read a device's UUID and memory.

        The caller lists the processes first, so that an idle GPU's figure has no bytes of one that has just ended.
        """
        usage: Fields = {"uuid": self._text("nvmlDeviceGetUUID", handle), "processes": processes}
        memory = Memory()
        if self._attempt("nvmlDeviceGetMemoryInfo", handle, byref(memory)) == _SUCCESS:
            usage["total_bytes"] = memory.total
            usage["used_bytes"] = memory.used
        return usage

    def _processes(self, handle: c_void_p) -> Sizes:
        """Return the bytes of each process on a device, with None where the driver gives no figure."""
        sizes: Sizes = {}
        for kind in ("Compute", "Graphics", "MPSCompute"):
            for row in self._list(kind, handle):
                known = sizes.setdefault(row.pid, None)
                # Each list repeats a process's whole figure, so they are merged and not added.
                if row.used != _VALUE_NOT_AVAILABLE:
                    sizes[row.pid] = max(row.used, known or 0)
        return sizes

    def _list(self, kind: str, handle: c_void_p) -> list[ProcessInfo]:
        """List one kind of process on a device. The first call counts them, and the second fetches them."""
        function = f"nvmlDeviceGet{kind}RunningProcesses_v3"
        if not hasattr(self._library, function):  # before driver 510. The rows are the same.
            function = f"nvmlDeviceGet{kind}RunningProcesses_v2"
        count = c_uint()
        if self._attempt(function, handle, byref(count), None) != _INSUFFICIENT_SIZE:
            return []
        count.value = 2 * count.value + _SPARE_ROWS
        rows = (ProcessInfo * count.value)()
        if self._attempt(function, handle, byref(count), rows) != _SUCCESS:
            return []
        return rows[: count.value]

    def _number(self, function: str, *arguments: object) -> int:
        """Call a function whose last argument receives a number, and return that."""
        number = c_uint()
        self._require(function, *arguments, byref(number))
        return number.value

    def _text(self, function: str, *arguments: object) -> str:
        """Call a function whose last arguments are a buffer and its size, and return the text."""
        text = ctypes.create_string_buffer(_TEXT_BYTES)
        self._require(function, *arguments, text, _TEXT_BYTES)
        return text.value.decode(errors="replace")

    def _require(self, function: str, *arguments: object) -> None:
        """Call a function, and raise NvmlError unless it succeeds."""
        code = self._attempt(function, *arguments)
        if code != _SUCCESS:
            raise self._error(code)

    def _attempt(self, function: str, *arguments: object) -> int:
        """Call a function, and return NVML's code. Raise NvmlError only for what spoils the whole reading."""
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
        members = [f"{to_json(str(key))}:{to_json(item)}" for key, item in value.items()]
        return "{" + ",".join(members) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(to_json, value)) + "]"
    if isinstance(value, str):
        return f'"{value.translate(_JSON_ESCAPES)}"'
    if value is None:
        return "null"
    return str(value).lower()


def _answer(fields: Fields) -> None:
    try:
        sys.stdout.buffer.write(to_json(fields).encode(errors="replace") + b"\n")
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        os._exit(0)  # the daemon has gone, and an orderly exit would flush again and log a traceback


def main() -> None:
    try:
        session = Session()
        for _ in sys.stdin.buffer:
            _answer(session.read())
    except NvmlError as error:
        # The library is never unloaded, so only a new process recovers from a driver upgrade.
        absent = error.code in (_LIBRARY_NOT_FOUND, _DRIVER_NOT_LOADED)
        _answer({"error": str(error), "absent": absent})


if __name__ == "__main__":
    main()
