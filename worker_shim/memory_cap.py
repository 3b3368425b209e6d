"""TORCH_MEM_FRACTION. When CUDA initialises, the worker has usually not chosen its device yet."""

from __future__ import annotations

import functools
import re

from .log import guarded
from .torch_state import devices_in_use, torch

# The oldest release known to set the cap with no CUDA call. No feature test can tell without making one.
_CONTEXT_FREE_SINCE = (2, 13)


class MemoryCap:
    def __init__(self, fraction: float) -> None:
        self._fraction = fraction
        self._capped: set[int] = set()
        self._is_following = False

    def watch_set_device(self) -> None:
        """Call before CUDA is initialised, since set_device is often the call that does it."""
        set_device = getattr(torch()._C, "_cuda_setDevice", None)  # CPU builds have none.
        if set_device is None or _is_context_free():
            return

        @functools.wraps(set_device)
        def set_device_and_cap(index: int) -> None:
            set_device(index)
            self.catch_up()

        torch()._C._cuda_setDevice = set_device_and_cap

    def apply(self, device: int | None) -> None:
        """Call once CUDA is initialised, or from torch's queue of calls that wait for that."""
        with guarded("TORCH_MEM_FRACTION"):
            count = torch().cuda.device_count()
            if device is not None:
                if device >= count:
                    raise ValueError(f"there is no device {device}")
                self._cap(device)
            elif count == 1 or _is_context_free():
                for index in range(count):
                    self._cap(index)
            else:
                self._is_following = True
        self.catch_up()

    def catch_up(self) -> None:
        """Cap the devices that came into use without set_device, where they could not be capped ahead."""
        if self._is_following:
            with guarded("TORCH_MEM_FRACTION"):
                for index in devices_in_use():
                    self._cap(index)

    def _cap(self, index: int) -> None:
        if index in self._capped:
            return
        cuda = torch().cuda
        if _is_context_free():
            cuda.set_per_process_memory_fraction(self._fraction, index)
        else:
            with cuda.device(index):  # These versions switch to the device and stay there.
                cuda.set_per_process_memory_fraction(self._fraction, index)
        self._capped.add(index)


def _is_context_free() -> bool:
    version = tuple(int(part) for part in re.findall(r"[0-9]+", str(torch().__version__))[:2])
    return version >= _CONTEXT_FREE_SINCE and bool(torch().cuda.get_allocator_backend() == "native")
