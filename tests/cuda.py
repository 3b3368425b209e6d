"""A client for all the CUDA driver's memory calls, on the stand-in libcuda or on NVIDIA's."""

import ctypes
import os
from ctypes import c_int, c_size_t, c_uint, c_uint64, c_void_p
from enum import IntEnum

from watchdogd.demo import cuda
from watchdogd.demo.cuda import OUT_OF_MEMORY, CudaError  # noqa: F401

_POSIX_FILE_DESCRIPTOR = 1


class Kind(IntEnum):
    """The stand-in's kinds of allocation, as in native/driver.h."""

    DEVICE = 0
    PINNED = 1
    MANAGED = 2
    ASYNC = 3
    CREATED = 4
    ARRAY = 5


class Properties(ctypes.Structure):
    """CUmemPoolProps, which also serves as the shorter CUmemAllocationProp."""

    _fields_ = (
        ("type", c_int),
        ("handle_types", c_int),
        ("location_type", c_int),
        ("location_id", c_int),
        ("reserved", c_uint64 * 9),
    )


class IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_char * 64),)


class ArrayShape(ctypes.Structure):
    _fields_ = (("width", c_size_t), ("height", c_size_t), ("format", c_uint), ("channels", c_uint))


class ArrayShape3D(ctypes.Structure):
    _fields_ = (
        ("width", c_size_t),
        ("height", c_size_t),
        ("depth", c_size_t),
        ("format", c_uint),
        ("channels", c_uint),
        ("flags", c_uint),
    )


class AllocNodeParameters(ctypes.Structure):
    _fields_ = (
        ("pool", Properties),
        ("access", c_void_p),
        ("access_count", c_size_t),
        ("size", c_size_t),
        ("address", c_uint64),
    )


# Addresses and handles are all 64-bit integers here, and anything passed by reference is a void pointer.
_REF, _U64 = c_void_p, c_uint64
_SIGNATURES = {
    "cuInit": (c_uint,),
    "cuDeviceGetCount cuCtxGetCurrent cuCtxPopCurrent_v2 cuStreamSynchronize": (_REF,),
    "cuDeviceGet cuDeviceTotalMem_v2 cuDevicePrimaryCtxRetain cuDeviceGetDefaultMemPool": (_REF, c_int),
    "cuMemGetInfo_v2 cuMemPoolCreate cuArrayCreate_v2 cuArray3DCreate_v2 cuGraphLaunch": (_REF, _REF),
    "cuMemGetDefaultMemPool cuMemGetMemPool": (_REF, _REF, c_int),
    "cuCtxCreate_v2": (_REF, c_uint, c_int),
    "cuCtxSynchronize": (),
    "cuCtxSetCurrent cuCtxPushCurrent_v2 cuCtxDestroy cuCtxDestroy_v2": (_U64,),
    "cuDevicePrimaryCtxReset cuDevicePrimaryCtxReset_v2 cuDeviceGraphMemTrim": (c_int,),
    "cuDevicePrimaryCtxRelease cuDevicePrimaryCtxRelease_v2": (c_int,),
    "cuMemAlloc_v2 cuMemAllocHost_v2": (_REF, c_size_t),
    "cuMemAllocPitch_v2": (_REF, _REF, c_size_t, c_size_t, c_uint),
    "cuMemAllocManaged cuMemHostAlloc": (_REF, c_size_t, c_uint),
    "cuMemFree_v2 cuMemFreeHost cuMemHostUnregister cuMemRelease cuMemPoolDestroy": (_U64,),
    "cuIpcCloseMemHandle cuArrayDestroy cuMipmappedArrayDestroy": (_U64,),
    "cuMemHostRegister_v2": (_U64, c_size_t, c_uint),
    "cuMemAllocAsync cuMemAllocAsync_ptsz": (_REF, c_size_t, _REF),
    "cuMemAllocFromPoolAsync cuMemAllocFromPoolAsync_ptsz": (_REF, c_size_t, _U64, _REF),
    "cuMemFreeAsync cuMemFreeAsync_ptsz": (_U64, _REF),
    "cuMemPoolTrimTo cuMemUnmap cuMemAddressFree": (_U64, c_size_t),
    "cuMemPoolSetAttribute": (_U64, c_int, _REF),
    "cuMemCreate": (_REF, c_size_t, _REF, _U64),
    "cuMemMap": (_U64, c_size_t, c_size_t, _U64, _U64),
    "cuMemRetainAllocationHandle": (_REF, _U64),
    "cuMemExportToShareableHandle": (_REF, _U64, c_int, _U64),
    "cuMemImportFromShareableHandle": (_REF, _U64, c_int),
    "cuMemAddressReserve": (_REF, c_size_t, c_size_t, _U64, _U64),
    "cuIpcOpenMemHandle cuIpcOpenMemHandle_v2": (_REF, IpcHandle, c_uint),
    "cuMemPoolImportPointer": (_REF, _U64, _REF),
    "cuMipmappedArrayCreate": (_REF, _REF, c_uint),
    "cuGraphAddMemAllocNode": (_REF, _REF, _REF, c_size_t, _REF),
    "cuGraphAddMemFreeNode": (_REF, _REF, _REF, c_size_t, _U64),
}
SIGNATURES = {name: arguments for names, arguments in _SIGNATURES.items() for name in names.split()}


def _properties(device: int | None, shareable: bool = False, managed: bool = False) -> Properties:
    location = (2, 0) if device is None else (1, device)
    return Properties(1 + managed, _POSIX_FILE_DESCRIPTOR if shareable else 0, *location)


class Cuda(cuda.Cuda):
    """Each method makes exactly one driver call."""

    def __init__(self, path: str | os.PathLike[str] = "libcuda.so.1") -> None:
        super().__init__(path)
        for name, arguments in SIGNATURES.items():
            if hasattr(self.lib, name):  # older drivers lack CUDA 13's
                getattr(self.lib, name).argtypes = arguments

    def create_context(self, device: int = 0) -> int:
        return self.get("cuCtxCreate_v2", 0, device)

    def destroy_context(self, context: int) -> None:
        self.call("cuCtxDestroy_v2", context)

    def synchronize(self) -> None:
        self.call("cuCtxSynchronize")

    def memory_info(self) -> tuple[int, int]:
        """Free and total bytes."""
        total = c_size_t()
        return self.get("cuMemGetInfo_v2", ctypes.byref(total)), total.value

    def pitched(self, width: int, height: int) -> tuple[int, int]:
        """The address and the pitch."""
        pitch = c_size_t()
        return self.get("cuMemAllocPitch_v2", ctypes.byref(pitch), width, height, 4), pitch.value

    def managed(self, size: int) -> int:
        return self.get("cuMemAllocManaged", size, 1)

    def pinned(self, size: int) -> int:
        return self.get("cuMemHostAlloc", size, 0)

    def free_pinned(self, address: int) -> None:
        self.call("cuMemFreeHost", address)

    def alloc_async(self, size: int, pool: int | None = None) -> int:
        if pool is None:
            return self.get("cuMemAllocAsync", size, None)
        return self.get("cuMemAllocFromPoolAsync", size, pool, None)

    def free_async(self, address: int) -> None:
        self.call("cuMemFreeAsync", address, None)

    def default_pool(self, device: int = 0) -> int:
        return self.get("cuDeviceGetDefaultMemPool", device)

    def create_pool(self, device: int | None = 0, *, managed: bool = False) -> int:
        """On a device, or on the host for None."""
        return self.get("cuMemPoolCreate", ctypes.byref(_properties(device, managed=managed)))

    def located_pool(self, device: int | None, *, managed: bool = False, call: str = "cuMemGetDefaultMemPool") -> int:
        location = ctypes.byref(_properties(device), Properties.location_type.offset)
        return self.get(call, location, 1 + managed)

    def trim(self, pool: int, keep: int = 0) -> None:
        self.call("cuMemPoolTrimTo", pool, keep)

    def create(self, size: int, device: int | None = 0, *, shareable: bool = False) -> int:
        """Physical memory on a device, or on the host for None."""
        return self.get("cuMemCreate", size, ctypes.byref(_properties(device, shareable)), 0)

    def release(self, handle: int) -> None:
        self.call("cuMemRelease", handle)

    def reserve(self, size: int) -> int:
        return self.get("cuMemAddressReserve", size, 0, 0, 0)

    def map(self, address: int, size: int, handle: int) -> None:
        self.call("cuMemMap", address, size, 0, handle, 0)

    def unmap(self, address: int, size: int) -> None:
        self.call("cuMemUnmap", address, size)

    def retain(self, address: int) -> int:
        return self.get("cuMemRetainAllocationHandle", address)

    def export_handle(self, handle: int) -> int:
        """A file descriptor that keeps the memory alive."""
        return self.get("cuMemExportToShareableHandle", handle, _POSIX_FILE_DESCRIPTOR, 0)

    def import_handle(self, fd: int) -> int:
        return self.get("cuMemImportFromShareableHandle", fd, _POSIX_FILE_DESCRIPTOR)

    def touch(self, address: int, size: int, bytes_per_s: int = 0) -> None:
        """Stand-in only: takes the pages of this part of a managed range. With a rate, a guest's kernel thread does."""
        self.call("simTouch", c_uint64(address), c_size_t(size), c_uint64(bytes_per_s))

    def fail_next(self, code: int) -> None:
        """Stand-in only: this thread's next call fails with the code."""
        self.lib.simFailNext(code)

    def live_bytes(self, *kinds: Kind) -> int:
        """Stand-in only: the bytes asked for by live allocations. By default all but arrays count."""
        self.lib.simLiveBytes.restype = c_uint64
        return sum(self.lib.simLiveBytes(kind) for kind in kinds or set(Kind) - {Kind.ARRAY})
