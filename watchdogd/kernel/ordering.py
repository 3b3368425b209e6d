"""Ordered loads and stores, for the ring buffers that the kernel shares. aarch64 reorders plain ones."""

import ctypes

from watchdogd import ARCH_DIR


class Ordering:
    """The two functions of ordering.c, since Python has no such accesses of its own. Both take a 64-bit word."""

    def __init__(self) -> None:
        library = ctypes.PyDLL(f"{ARCH_DIR}/ordering.so")
        self.load_acquire = library.load_acquire
        self.load_acquire.argtypes = [ctypes.c_void_p]
        self.load_acquire.restype = ctypes.c_uint64
        self.store_release = library.store_release
        self.store_release.argtypes = [ctypes.c_void_p, ctypes.c_uint64]
