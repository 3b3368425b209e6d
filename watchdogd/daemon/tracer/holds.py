"""Keeps a held thread until its verdict, and carries the verdict out. docs/gate.md describes the protocol."""

import contextlib
import ctypes
import time
from collections.abc import Callable

from watchdogd.daemon.tracer.debugger import Debuggers
from watchdogd.daemon.tracer.memory import Memory
from watchdogd.daemon.tracer.messages import HeldCall, Verdict, encode
from watchdogd.daemon.tracer.threads import Threads, tracer_of, until
from watchdogd.kernel import bpf, layout, ptrace
from watchdogd.kernel.layout import Command, Flag, Hold, Turn

# The daemon answers within its own deadlines, which the config caps well below this.
_LONGEST_HOLD_S = 150.0
_EXIT_WITHIN_S = 1.0


class Holds:
    """`send` gives the daemon a message, and returns False if the channel is full."""

    def __init__(self, threads: Threads, memory: Memory, send: Callable[[bytes], bool], ledger_fds: list[int]) -> None:
        shared, ring, calls, commands = ledger_fds
        self._threads = threads
        self._memory = memory
        self._debuggers = Debuggers(threads, memory)
        self._send = send
        self._shared = layout.map_shared(shared)
        self._calls = bpf.Map(calls, layout.ID.size, layout.CALL.size)
        self._commands = commands
        self._verdicts: dict[tuple[int, int], bool | None] = {}  # by thread and time. None until it has come.
        self.ring = bpf.Ring(ring, layout.HOLD_RING_BYTES)

    def new_holds(self) -> list[Hold]:
        return [Hold(*layout.HOLD.unpack(record)) for record in self.ring.drain()]

    def take_verdict(self, verdict: Verdict) -> None:
        key = (verdict.tid, verdict.time_ns)
        if key in self._verdicts:
            self._verdicts[key] = verdict.refused

    def end_lease(self) -> None:
        """Let every call go, once the daemon has gone."""
        self._shared.lease_until_ns = 0

    async def see_through(self, hold: Hold) -> None:
        """Keep the thread until the daemon has judged its call. Unless that is a refusal, the call runs."""
        refused = False
        with contextlib.ExitStack() as kept:
            try:
                if await self._park(hold, kept):
                    refused = await self._is_refused(HeldCall(hold, ptrace.thread_pointer(hold.tid)))
                    if refused:
                        await self._refuse_parked(hold)
                elif self._is_waiting(hold):
                    refused = await self._see_through_unparked(hold, kept)
            finally:
                if not refused:
                    self._command(Command.LET_GO, hold)

    async def _park(self, hold: Hold, kept: contextlib.ExitStack) -> bool:
        """Move the thread from the probe, where it uses a CPU, to a ptrace stop. False if it cannot be seized."""
        if not self._is_waiting(hold):
            return False
        # If nobody traces it after all, its debugger may have died in between.
        if not self._threads.seize(hold.tid) and (tracer_of(hold.tid) or not self._threads.seize(hold.tid)):
            return False
        kept.callback(self._threads.release, hold.tid)
        if not self._command(Command.PARK, hold):
            return False
        return await self._threads.await_stop(hold.tid, _LONGEST_HOLD_S)

    async def _refuse_parked(self, hold: Hold) -> None:
        await self._zero_result(hold)
        with contextlib.suppress(ProcessLookupError):  # it was killed meanwhile
            registers = ptrace.Registers.of(hold.tid)
            registers.fail_call(hold, ptrace.signature_mask(hold.tid))
            registers.write_to(hold.tid)

    async def _see_through_unparked(self, hold: Hold, kept: contextlib.ExitStack) -> bool:
        """Get a verdict for a thread that we cannot seize, which waits in the probe. Returns whether it was refused."""
        if self._shared.flags & Flag.REPORT_ONLY:
            self._command(Command.LET_GO, hold)  # a report is not worth a busy CPU
        call = _describe_unparked(hold)
        while await self._is_refused(call):
            failure = await self._refuse_unparked(call)
            if not failure:
                return True
            if await self._park(hold, kept):  # its debugger has gone
                await self._refuse_parked(hold)
                return True
            if tracer_of(hold.tid) in (call.debugger, 0):
                obstacle = f"PID {call.debugger} is already tracing it, and could not be used: {failure}"
                call = call._replace(obstacle=obstacle)  # the daemon may have to end the job instead
            else:
                call = _describe_unparked(hold)
        return False

    async def _refuse_unparked(self, call: HeldCall) -> str:
        """Have the probe or the thread's debugger make the call fail. Returns what went wrong, if anything did."""
        hold = call.hold
        if self._is_waiting(hold):
            await self._zero_result(hold)
        if hold.steerable:
            self._command(Command.REFUSE, hold)
            return ""
        if tracer_of(hold.tid) != call.debugger:
            return "it has left"
        try:
            await self._debuggers.refuse(call.debugger, hold, lambda: self._command(Command.PARK, hold))
        except OSError as error:
            # One that is being killed lets go of the thread only at the end of its exit.
            await until(lambda: tracer_of(hold.tid) != call.debugger, _EXIT_WITHIN_S)
            return str(error.strerror)
        return ""

    async def _zero_result(self, hold: Hold) -> None:
        """Clear the caller's pointer, as the driver does when it fails. A bad address is the caller's own affair."""
        if hold.result_pointer:
            with contextlib.suppress(OSError):
                await self._memory.copy(hold.tid, hold.result_pointer, (ctypes.c_uint64 * 1)(), write=True)

    async def _is_refused(self, call: HeldCall) -> bool:
        """Ask the daemon. A call that it does not judge in time is not refused."""
        key = (call.hold.tid, call.hold.time_ns)
        message = encode(call)
        self._verdicts[key] = None
        await until(lambda: not self._is_leased() or self._send(message), _LONGEST_HOLD_S)
        await until(lambda: not self._is_leased() or self._verdicts[key] is not None, _LONGEST_HOLD_S)
        return bool(self._verdicts.pop(key))

    def _is_leased(self) -> bool:
        return bool(time.monotonic_ns() < self._shared.lease_until_ns)

    def _is_waiting(self, hold: Hold) -> bool:
        return layout.turn_of(self._calls, hold) == Turn.WAITING

    def _command(self, command: Command, hold: Hold) -> bool:
        return layout.run_command(self._commands, command, hold.pid, hold.tid, hold.time_ns)


def _describe_unparked(hold: Hold) -> HeldCall:
    if hold.steerable:
        return HeldCall(hold)
    debugger = tracer_of(hold.tid)
    if not debugger:
        return HeldCall(hold, obstacle="ptrace is not permitted")
    return HeldCall(hold, debugger=debugger)
