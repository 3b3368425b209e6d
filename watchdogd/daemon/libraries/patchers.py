"""Probes functions that UCX and comfy-aimdo would overwrite, in each process that has neither of them."""

import contextlib
import os
import threading
from functools import partial

from watchdogd.base import proc
from watchdogd.base.libc import MACHINE
from watchdogd.base.workers import start_thread
from watchdogd.kernel.ledger import Ledger
from watchdogd.kernel.placement.points import Exposed, Points
from watchdogd.kernel.placement.stubs import ARCHITECTURES

# Parts of their paths. Wheels add a hash to a library's name. UCX patches from the constructor of a module that it
# loads, which is too late to act on, so the sign is the library that it needs before that.
PATCHER_NAMES = (b"/libucm.so", b"/libucm-", b"/aimdo.so")
# Each takes descriptors of ours, and the library may be any user's.
MAX_PROCESSES = 128
_MAX_PIDS_SHOWN = 20
REMEDY = "If no job here starts UCX (as NIXL and Open MPI do) or ComfyUI, switch off probes.spare_ucx and restart."


def is_patched(task: int, base: int, functions: list[Exposed]) -> bool:
    """Compare a process's code with the file's, which is mapped at `base`. This finds patchers of any name."""
    skipped = ARCHITECTURES[MACHINE].breakpoint_bytes  # our own probe may be there
    with contextlib.suppress(OSError, OverflowError), open(f"/proc/{task}/mem", "rb", buffering=0) as memory:
        for function in functions:
            code = os.pread(memory.fileno(), len(function.code), base + function.offset)
            if len(code) == len(function.code) and code[skipped:] != function.code[skipped:]:
                return True
    return False


def describe_exposed(path: str, functions: list[Exposed]) -> str:
    names = ", ".join(function.name for function in functions)
    return f"In {path}, a process that loads UCX or comfy-aimdo, or patches libcuda, passes the gate in {names}."


def describe_ungated(path: str, functions: list[Exposed], pids: list[int]) -> str:
    shown = ", ".join(map(str, pids[:_MAX_PIDS_SHOWN]))
    if len(pids) > _MAX_PIDS_SHOWN:
        shown += f" and {len(pids) - _MAX_PIDS_SHOWN} more"
    overflow = f"So does one that starts while {MAX_PROCESSES} others are probed there."
    return f"Not gated: PID {shown}. {describe_exposed(path, functions)} {overflow} {REMEDY}"


class ExposedProbes:
    """One library's probes on its exposed functions, and the processes that go without them.

    Their links must not be handed to systemd, since its copies would keep the probes in a process that starts patching.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._lock = threading.Lock()
        self._links: dict[int, list[int]] = {}  # by PID
        self._starts: dict[int, int] = {}  # of every process seen, by PID
        self._patchers: set[int] = set()
        self._ungated: dict[int, int] = {}  # starts, by PID

    @property
    def in_use(self) -> bool:
        return bool(self._links)

    def ungated(self) -> list[int]:
        """List the running processes that have no probes. Does not wait."""
        return sorted(pid for pid, start in list(self._ungated.items()) if proc.is_running(pid, start))

    def update(self, fd: int, points: Points, process: proc.Stat, patches: bool) -> None:
        """Attach to a process, or withdraw from it for good. A slow scan must not undo what a later one found."""
        pid = process.pid
        with self._lock:
            if self._starts.get(pid, process.start) != process.start:  # the PID has been reused
                self._forget(pid)
            if len(self._links) >= MAX_PROCESSES:
                self._forget_ended()
            self._starts[pid] = process.start
            if patches:
                self._patchers.add(pid)
            try:
                needs_probes = pid not in self._patchers and pid not in self._links
                if needs_probes and len(self._links) < MAX_PROCESSES:
                    self._links[pid] = self._ledger.attach(fd, points.for_exposed(), pid)[0]
            finally:
                if pid in self._patchers:  # perhaps only since the attachment began
                    self._detach(pid)
                if pid in self._links:
                    self._ungated.pop(pid, None)
                else:
                    self._ungated[pid] = process.start

    def withdraw(self, pid: int) -> None:
        """Start to remove the probes from a process that is about to patch. Does not wait."""
        self._patchers.add(pid)
        self._detach(pid)

    def forget_ended(self) -> None:
        with self._lock:
            self._forget_ended()

    def close(self) -> None:
        for pid in list(self._links):
            self._detach(pid)

    def _detach(self, pid: int) -> None:
        """Close the links in parallel, and not in the order that `Ledger.attach` gives.

        Each takes a grace period, and a breakpoint stays until its last link has gone, which could be after the patch.
        No order would save the return of a call that is in the driver meanwhile. The probes refund that call at its
        thread's next call or exit. Only one caller can pop the links, so none is closed twice, even without the lock.
        """
        for link in self._links.pop(pid, ()):
            start_thread("detach", partial(os.close, link))

    def _forget_ended(self) -> None:
        never_scanned = self._patchers.copy() - self._starts.keys()
        for pid in never_scanned:
            if not proc.stat(pid):
                self._patchers.discard(pid)
        for pid, start in list(self._starts.items()):
            if not proc.is_running(pid, start):
                self._forget(pid)

    def _forget(self, pid: int) -> None:
        self._detach(pid)
        self._patchers.discard(pid)
        self._ungated.pop(pid, None)
        del self._starts[pid]
