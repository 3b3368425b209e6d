"""The libbpf that the product carries. The host's is never used: Ubuntu 22.04's is too old for the probes."""

import ctypes
import os

from watchdogd import ARCH_DIR


def open_libbpf() -> ctypes.CDLL:
    """Load the carried libbpf. Raises OSError."""
    # libbpf asks for libelf by name, and the dynamic linker then takes the one that is already loaded.
    ctypes.CDLL(os.path.join(ARCH_DIR, "libelf.so.1"))
    return ctypes.CDLL(os.path.join(ARCH_DIR, "libbpf.so.1"), use_errno=True)
