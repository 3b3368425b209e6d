"""The few CUDA driver calls that the demo and `doctor` make."""

import ctypes
import os
from ctypes import c_uint64

OUT_OF_MEMORY = 2  # CUDA_ERROR_OUT_OF_MEMORY
_ATTACH_GLOBAL = 1  # CU_MEM_ATTACH_GLOBAL
_NO_FLAGS = 0


class CudaError(Exception):
    def __init__(self, code: int, call: str = "a CUDA call") -> None:
        super().__init__(code, call)
        self.code = code
        self.call = call

    def __str__(self) -> str:
        message = f"{self.call} failed with error {self.code}"
        if self.code == OUT_OF_MEMORY:
            message += " (out of memory)"
        return message


class Cuda:
    """A loaded libcuda, whose methods raise CudaError. Loading it makes no call.

    `lib` has the raw functions, which return their error code instead.
    """

    def __init__(self, path: str | os.PathLike[str] = "libcuda.so.1") -> None:
        self.lib = ctypes.CDLL(os.fspath(path))
        self.lib.cuCtxSetCurrent.argtypes = [c_uint64]
        self.lib.cuMemFree_v2.argtypes = [c_uint64]
        self.lib.cuMemAlloc_v2.argtypes = [ctypes.c_void_p, c_uint64]

    def call(self, name: str, *arguments: object) -> None:
        code = getattr(self.lib, name)(*arguments)
        if code:
            raise CudaError(code, name)

    def get(self, name: str, *arguments: object) -> int:
        """Make a call whose first argument receives the result, and return that result."""
        result = c_uint64()
        self.call(name, ctypes.byref(result), *arguments)
        return result.value

    def init(self, device: int = 0) -> int:
        """Start the driver and make the device's primary context current, in three calls. Return the context."""
        self.call("cuInit", _NO_FLAGS)
        context = self.get("cuDevicePrimaryCtxRetain", device)
        self.call("cuCtxSetCurrent", context)
        return context

    def alloc(self, size: int) -> int:
        return self.get("cuMemAlloc_v2", size)

    def free(self, address: int) -> None:
        self.call("cuMemFree_v2", address)

    def managed(self, size: int) -> int:
        return self.get("cuMemAllocManaged", c_uint64(size), _ATTACH_GLOBAL)

    def pinned(self, size: int) -> int:
        return self.get("cuMemHostAlloc", c_uint64(size), _NO_FLAGS)

    def free_pinned(self, address: int) -> None:
        self.call("cuMemFreeHost", c_uint64(address))

    def fill(self, address: int, size: int) -> None:
        """Have the GPU write to memory of any kind, and wait until it has."""
        self.call("cuMemsetD8_v2", c_uint64(address), 1, c_uint64(size))
        self.call("cuCtxSynchronize")
