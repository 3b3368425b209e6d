"""Refuses the call of a thread that a debugger or a profiler is already tracing.

A thread has one tracer, and only that tracer may write its registers. Nor can it be waited for: strace and gdb stay,
and py-spy leaves only after the thread has stopped for it, and lets it run on into the driver. So the debugger is
stopped for about a millisecond, and makes our three ptrace requests in front of its own next system call.
"""

import contextlib
import ctypes
import errno
import os
import signal
import time
from collections.abc import AsyncIterator, Callable

from watchdogd.base import libc, proc
from watchdogd.daemon.tracer.threads import MemoryAccess, Threads, tracer_of, until
from watchdogd.kernel import ptrace
from watchdogd.kernel.layout import Hold

# Each step takes microseconds, unless the debugger is starved of CPU or makes no system call.
_WITHIN_S = 5.0
_FOR_EVER_S = float("inf")  # `math` would add 300 KiB to the tracer
_POLL_EVERY_S = 0.001  # only the debugger is told when its tracee stops
_RED_ZONE_BYTES = 128  # below the stack pointer, which x86-64 lets a function use
# Programs ignore these unless they ask for them, and gdb passes them on without a word.
_QUIET_SIGNALS = (signal.SIGURG, signal.SIGWINCH, signal.SIGCHLD)
# glibc lets no thread block or handle this one, and its own handler ignores it when another process sends it.
_GLIBC_SETXID_SIGNAL = 33


class Debuggers:
    """Makes ptrace requests through the debuggers of held threads.

    Several held threads may have one debugger, and on Linux 6.1 one of them can even block another in the probe.
    So the debugger stays stopped for as long as any of them needs it, and they take turns for each request.
    """

    def __init__(self, threads: Threads, memory: MemoryAccess) -> None:
        self._threads = threads
        self._memory = memory
        self._in_use: set[int] = set()

    async def refuse(self, debugger: int, hold: Hold, park: Callable[[], bool]) -> None:
        """Make the held call fail. `park` lets its thread leave the probe. Raises OSError if it cannot be done."""
        tracee_id = _id_as_seen_by(hold.tid, debugger)
        with contextlib.ExitStack() as cleanup:
            async with self._turn(debugger):
                if not self._threads.seize(debugger):
                    raise OSError(errno.EPERM, "it cannot be traced")
                cleanup.callback(self._threads.release, debugger)
                await self._await_stop(debugger, _WITHIN_S)
                signature_mask = ptrace.signature_mask(debugger)
                await self._interrupt(debugger, tracee_id, hold)
            if not park():
                return
            await until(lambda: _is_stopped_or_gone(hold.tid), _FOR_EVER_S, _POLL_EVERY_S)
            async with self._turn(debugger):
                registers = ptrace.Registers()
                await self._transfer(debugger, ptrace.GETREGSET, tracee_id, registers)
                registers.fail_call(hold, signature_mask)
                await self._transfer(debugger, ptrace.SETREGSET, tracee_id, registers)

    @contextlib.asynccontextmanager
    async def _turn(self, debugger: int) -> AsyncIterator[None]:
        """Have the debugger to ourselves."""
        await until(lambda: debugger not in self._in_use, _FOR_EVER_S, _POLL_EVERY_S)
        self._in_use.add(debugger)
        try:
            yield
        finally:
            self._in_use.remove(debugger)

    async def _interrupt(self, debugger: int, tracee_id: int, hold: Hold) -> None:
        """See to it that the held thread stops for the debugger as soon as it leaves the probe."""
        await self._enter_syscall(debugger)
        try:
            await self._request(debugger, ptrace.INTERRUPT, tracee_id)
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            # gdb attaches in the older way, which cannot interrupt. But any signal stops a traced thread.
            number = await self._unnoticed_signal(debugger, hold.tid)
            libc.syscall("tgkill", hold.pid, hold.tid, number)

    async def _unnoticed_signal(self, debugger: int, tid: int) -> int:
        """Choose a signal that stops a traced thread, and which reaches none of the program's own handlers."""
        status = f"/proc/{tid}/status"
        blocked = proc.signal_mask(status, b"SigBlk")
        handled = proc.signal_mask(status, b"SigCgt")
        for number in _QUIET_SIGNALS:
            if not (blocked | handled) & (1 << number):
                return number
        # It would end a process that has no handler for it. glibc installs one with the second thread, as at cuInit.
        is_harmless = handled & ~blocked & (1 << _GLIBC_SETXID_SIGNAL)
        # gdb stops the program at it, unless it has loaded this library.
        if is_harmless and await self._memory.has_mapped(debugger, b"/libthread_db"):
            return _GLIBC_SETXID_SIGNAL
        raise OSError(errno.EIO, "it has no way to stop the thread")

    async def _transfer(self, debugger: int, what: int, tracee_id: int, registers: ptrace.Registers) -> None:
        """Have the tracee's registers read or written, by way of the free part of the debugger's stack."""
        await self._enter_syscall(debugger)
        size = ctypes.sizeof(registers.words)
        words_at = ptrace.Registers.of(debugger).stack_pointer - _RED_ZONE_BYTES - size
        vector = (ctypes.c_uint64 * 2)(words_at, size)
        vector_at = words_at - ctypes.sizeof(vector)
        await self._memory.copy(debugger, vector_at, vector, write=True)
        await self._memory.copy(debugger, words_at, registers.words, write=True)
        await self._request(debugger, what, tracee_id, ptrace.GENERAL, vector_at)
        if what == ptrace.GETREGSET:
            await self._memory.copy(debugger, words_at, registers.words, write=False)

    async def _enter_syscall(self, debugger: int) -> None:
        """Let the debugger run as far as the entry of its next system call."""
        deadline = time.monotonic() + _WITHIN_S
        await self._await_stop(debugger, _WITHIN_S)
        while not ptrace.is_entering_syscall(debugger):
            self._threads.run_to_syscall(debugger)
            await self._await_stop(debugger, deadline - time.monotonic())

    async def _request(self, debugger: int, what: int, tracee_id: int, address: int = 0, data: int = 0) -> None:
        """Make a request in place of the system call that is being entered, and set that one to be made again."""
        own = ptrace.Registers.of(debugger)
        ptrace.replace_syscall(debugger, libc.number_of("ptrace"), (what, tracee_id, address, data))
        self._threads.run_to_syscall(debugger)
        await self._await_stop(debugger, _FOR_EVER_S)  # it must not be let go with our registers
        result = ptrace.Registers.of(debugger).result
        own.rewind_syscall()
        own.write_to(debugger)
        if result < 0:
            raise OSError(-result, os.strerror(-result))

    async def _await_stop(self, debugger: int, within_s: float) -> None:
        if within_s <= 0 or not await self._threads.await_stop(debugger, within_s):
            raise OSError(errno.ETIMEDOUT, "it did not answer")


def _is_stopped_or_gone(tid: int) -> bool:
    """Tell whether the thread has left the probe. One that has lost its debugger meanwhile runs on."""
    stat = proc.stat(tid)
    return not stat or stat.state in "tZX" or not tracer_of(tid)


def _id_as_seen_by(tid: int, observer_tid: int) -> int:
    """Return the thread's id in the PID namespace of its tracer, which is its own or one above it."""
    ids = proc.status_field(f"/proc/{tid}/status", b"NSpid")
    depth = len(proc.status_field(f"/proc/{observer_tid}/status", b"NSpid"))
    if not 0 < depth <= len(ids):
        raise OSError(errno.ESRCH, "it has gone")
    return int(ids[depth - 1])
