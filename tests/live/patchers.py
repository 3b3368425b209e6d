"""Starts real UCX and real comfy-aimdo inside a worker, on a libcuda that has no device."""

import ctypes
from pathlib import Path

from watchdogd.base.libc import MACHINE
from watchdogd.base.units import MIB
from watchdogd.kernel.elf import Elf
from watchdogd.kernel.placement.stubs import ARCHITECTURES
from watchdogd.kernel.placement.symbols import SYMBOLS

FETCHED = Path(__file__).parents[2] / ".cache/ucx"
UCX = FETCHED / "libucx/lib"
AIMDO = FETCHED / "comfy_aimdo/aimdo.so"


class Patchers:
    """Each start returns its status, 0 for success, and the names of the exports that now begin with a jump."""

    def __init__(self, libcuda):
        self._driver = ctypes.CDLL(libcuda, ctypes.RTLD_GLOBAL)

    def load_ucx(self):
        return ctypes.CDLL("libucp.so.0")

    def start_ucx(self):
        before = self._first_bytes()
        wants_tags = (ctypes.c_uint64 * 32)(1, 1)
        context = ctypes.c_void_p()
        status = self.load_ucx().ucp_init_version(1, 22, wants_tags, None, ctypes.byref(context))
        return ctypes.c_int8(status).value, self._changed_since(before)

    def load_aimdo(self):
        return ctypes.CDLL(AIMDO, ctypes.RTLD_GLOBAL)

    def start_aimdo(self):
        """Start aimdo. It wipes its table of the driver's functions when cuInit finds no device, so put that back."""
        before = self._first_bytes()
        aimdo = self.load_aimdo()
        with open(AIMDO, "rb") as file:
            symbols = Elf(file.fileno(), MIB).symbols(exported_only=True)
            size = next(symbol.size for symbol in symbols if symbol.name == "g_cuda")
        functions = (ctypes.c_char * size).in_dll(aimdo, "g_cuda")
        copies = []
        self._on_log = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p)(lambda *_: copies.append(functions.raw))
        aimdo.set_log_callback(self._on_log)
        aimdo.plat_init.restype = ctypes.c_bool
        started = aimdo.plat_init()
        if not started:
            functions.raw = copies[-1]
            started = aimdo.plat_init()
        status = 0 if started else 1
        return status, self._changed_since(before)

    def _first_bytes(self):
        """Read the start of each export, without the bytes that a breakpoint may change meanwhile."""
        skipped = ARCHITECTURES[MACHINE].breakpoint_bytes
        names = [name for name in SYMBOLS if hasattr(self._driver, name)]
        return {name: ctypes.string_at(getattr(self._driver, name), 8)[skipped:] for name in names}

    def _changed_since(self, before):
        return sorted(name for name, code in self._first_bytes().items() if code != before[name])
