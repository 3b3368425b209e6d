"""The tracer's process. It keeps each held thread until the daemon's verdict, carries that out, and freezes jobs.

A hold goes like this, in `Holds.handle`:

1. The probe keeps the thread, and reports it on a ring.
2. We seize the thread with ptrace and send the probe PARK. The thread leaves the probe, and parks in a ptrace stop.
3. We send the daemon a HeldCall, and wait for the Reply with its verdict. link.py is the daemon's end.
4. To refuse the call, we set its result and send the thread to a `ret`. Either way we then detach.

A thread whose answer from the driver is to be corrected is not seized. It stays in the probe, in `Holds.correct`.

The tracer is not a thread of the daemon, because only its death frees the threads that a stuck tracer has stopped.
A kernel timer sees to that. It schedules its own coroutines, because importing asyncio adds 8 MiB to the 11 MiB
that it locks in memory.
"""

import contextlib
import ctypes
import os
import select
import signal
import time
from collections.abc import Callable, Coroutine

from watchdogd.base import libc, proc
from watchdogd.daemon.tracer.debugger import Debuggers
from watchdogd.daemon.tracer.messages import LEASE_S, MAX_BYTES, READY, Freeze, HeldCall, Reply, encode, from_daemon
from watchdogd.daemon.tracer.threads import MemoryAccess, Threads, next_turn, tracer_of, until
from watchdogd.kernel import bpf, layout, ptrace
from watchdogd.kernel.layout import Command, Event, Flag, Hold, Turn

_LONGEST_HOLD_S = 150.0  # the daemon answers within its own deadlines, which the config caps well below this
_DEBUGGER_EXIT_S = 1.0  # a debugger that is being killed lets go of its thread only at the end of its exit
_STUCK_AFTER_S = 1.5  # the kernel kills the tracer if a turn of its loop is this late
_IDLE_TURN_S = 1.0  # an idle turn only sets that timer again
_TASKS_PER_TIMER = 16  # the timer is also set within a turn, since a long turn on a slow host is not a stuck one
_FINISH_WITHIN_S = 0.5  # less than the daemon waits for our exit
_NICENESS_STEP = -5  # ahead of the daemon, since a held thread uses a CPU until it is seized
_SIGNAL_INFO_BYTES = 4096  # enough to empty the signalfd

Task = Coroutine[float, None, None]  # it yields how long it may be left waiting
Writes = dict[int, int]  # 64-bit values to write into a process, by address


class Holds:
    """The calls that the probes are holding."""

    def __init__(
        self, threads: Threads, memory: MemoryAccess, send: Callable[[bytes], bool], ledger_fds: list[int]
    ) -> None:
        """`send` gives the daemon a message, and returns False if the channel is full."""
        shared, ring, calls, commands = ledger_fds
        self._threads = threads
        self._memory = memory
        self._debuggers = Debuggers(threads, memory)
        self._send = send
        self._shared = layout.map_shared(shared)
        self._calls = bpf.Map(calls, layout.ID.size, layout.CALL.size)
        self._commands = commands
        self._verdicts: dict[tuple[int, int], Reply | None] = {}  # by thread and time. None until it has come.
        self.ring = bpf.Ring(ring, layout.HOLD_RING_BYTES)

    def new_holds(self) -> list[Hold]:
        return [Hold(*layout.HOLD.unpack(record)) for record in self.ring.drain()]

    def take_verdict(self, verdict: Reply) -> None:
        key = (verdict.tid, verdict.time_ns)
        if key in self._verdicts:
            self._verdicts[key] = verdict

    def end_lease(self) -> None:
        """Let every call go, once the daemon has gone."""
        self._shared.lease_until_ns = 0

    async def handle(self, hold: Hold) -> None:
        """Keep the thread until the daemon has judged its call. Unless that is a refusal, the call runs."""
        refused = False
        with contextlib.ExitStack() as cleanup:
            try:
                if await self._park(hold, cleanup):
                    call = HeldCall(hold, ptrace.thread_pointer(hold.tid))
                    refused = await self._is_refused(call)
                    if refused:
                        await self._refuse_parked(hold)
                elif self._is_waiting(hold):
                    refused = await self._handle_unparked(hold, cleanup)
            finally:
                if not refused:
                    self._command(Command.LET_GO, hold)

    async def _park(self, hold: Hold, cleanup: contextlib.ExitStack) -> bool:
        """Move the thread from the probe, where it uses a CPU, to a ptrace stop. Return False if that fails."""
        if not self._is_waiting(hold):
            return False
        seized = self._threads.seize(hold.tid)
        if not seized and not tracer_of(hold.tid):
            seized = self._threads.seize(hold.tid)  # its debugger may have died in between
        if not seized:
            return False
        cleanup.callback(self._threads.release, hold.tid)
        if not self._command(Command.PARK, hold):
            return False
        return await self._threads.await_stop(hold.tid, _LONGEST_HOLD_S)

    async def _refuse_parked(self, hold: Hold) -> None:
        """Make the call of a thread in a ptrace stop return an error, without entering the driver."""
        await self._write(hold, _null_result(hold))
        with contextlib.suppress(ProcessLookupError):  # it was killed meanwhile
            registers = ptrace.Registers.of(hold.tid)
            registers.fail_call(hold, ptrace.signature_mask(hold.tid))
            registers.write_to(hold.tid)

    async def _handle_unparked(self, hold: Hold, cleanup: contextlib.ExitStack) -> bool:
        """Get a verdict for a thread that we cannot seize, which waits in the probe. Return whether it was refused."""
        if self._shared.flags & Flag.REPORT_ONLY:
            self._command(Command.LET_GO, hold)  # a report is not worth a busy CPU
        call = _describe_unparked(hold)
        while await self._is_refused(call):
            failure = await self._refuse_unparked(call)
            if not failure:
                return True
            if await self._park(hold, cleanup):  # its debugger has gone
                await self._refuse_parked(hold)
                return True
            # We are its tracer if the call has escaped, and the thread is already held in its next one.
            if tracer_of(hold.tid) in (call.debugger, 0, os.getpid()):
                obstacle = f"PID {call.debugger} is already tracing it, and could not be used: {failure}"
                call = call._replace(obstacle=obstacle)  # the daemon may have to end the job instead
            else:
                call = _describe_unparked(hold)
        return False

    async def _refuse_unparked(self, call: HeldCall) -> str:
        """Have the probe or the thread's debugger make the call fail. Return what went wrong, if anything did."""
        hold = call.hold
        await self._write_while_kept(hold, _null_result(hold))
        if hold.probe_can_refuse:
            self._command(Command.REFUSE, hold)
            return ""
        if tracer_of(hold.tid) != call.debugger:
            return "it has left"
        try:
            await self._debuggers.refuse(call.debugger, hold, lambda: self._command(Command.PARK, hold))
        except OSError as error:
            await until(lambda: tracer_of(hold.tid) != call.debugger, _DEBUGGER_EXIT_S)
            return str(error.strerror)
        return ""

    async def correct(self, hold: Hold) -> None:
        """Write the daemon's figures over the driver's answer to a thread that waits in the return probe."""
        try:
            verdict = await self._ask(HeldCall(hold))
            if verdict and verdict.answer:
                await self._write_while_kept(hold, _corrections(hold, verdict.answer))
        finally:
            self._command(Command.LET_GO, hold)

    async def _write_while_kept(self, hold: Hold, writes: Writes) -> None:
        """Write to a thread that waits in a probe, and keep it there meanwhile, so that no write lands late."""
        if writes and self._keep(hold):
            await self._write(hold, writes, meanwhile=lambda: self._keep(hold))
            self._command(Command.STOP_KEEPING, hold)

    async def _write(self, hold: Hold, writes: Writes, meanwhile: Callable[[], object] = lambda: None) -> None:
        """Write into the caller's variables. A bad address is the caller's own affair."""
        for address, value in writes.items():
            word = (ctypes.c_uint64 * 1)(value)
            with contextlib.suppress(OSError):
                await self._memory.copy(hold.tid, address, word, write=True, meanwhile=meanwhile)

    def _keep(self, hold: Hold) -> bool:
        """Keep a thread in its probe for longer than we can be stuck and live. Return False if it has gone on."""
        until_ns = time.monotonic_ns() + int(LEASE_S * 1e9)
        return layout.run_command(self._commands, Command.KEEP, hold.pid, hold.tid, hold.time_ns, until_ns)

    async def _is_refused(self, call: HeldCall) -> bool:
        verdict = await self._ask(call)
        return verdict is not None and verdict.refused

    async def _ask(self, call: HeldCall) -> Reply | None:
        """Ask the daemon. Return None if it does not judge the call in time."""
        key = (call.hold.tid, call.hold.time_ns)
        message = encode(call)
        self._verdicts[key] = None

        def try_to_send() -> bool:
            return not self._is_leased() or self._send(message)

        def is_settled() -> bool:
            return not self._is_leased() or self._verdicts[key] is not None

        await until(try_to_send, _LONGEST_HOLD_S)
        await until(is_settled, _LONGEST_HOLD_S)
        return self._verdicts.pop(key)

    def _is_leased(self) -> bool:
        """Tell whether the daemon is alive and judging. It renews its lease at each pass."""
        return bool(time.monotonic_ns() < self._shared.lease_until_ns)

    def _is_waiting(self, hold: Hold) -> bool:
        """Tell whether the thread is still in the probe."""
        return layout.turn_of(self._calls, hold) == Turn.WAITING

    def _command(self, command: Command, hold: Hold) -> bool:
        return layout.run_command(self._commands, command, hold.pid, hold.tid, hold.time_ns)


def _null_result(hold: Hold) -> Writes:
    """Return the write that clears the caller's pointer, as the driver does when it fails. It may be clear already."""
    return {hold.result_pointer: 0} if hold.result_pointer else {}


def _corrections(hold: Hold, answer: tuple[int, int]) -> Writes:
    """Return the writes that turn the driver's answer into this one."""
    writes = {}
    for pointer, figure, drivers in zip(hold.answer_pointers, answer, hold.driver_answer, strict=True):
        if pointer and figure != drivers:
            writes[pointer] = figure
    return writes


def _describe_unparked(hold: Hold) -> HeldCall:
    """Say how the call of a thread that we cannot seize could be refused: by the probe, its debugger, or not at all."""
    if hold.probe_can_refuse:
        return HeldCall(hold)
    debugger = tracer_of(hold.tid)
    if not debugger:
        return HeldCall(hold, obstacle="ptrace is not permitted")
    return HeldCall(hold, debugger=debugger)


class Tracer:
    """The tracer's loop. Each turn waits for news, and then runs every task as far as its next wait."""

    def __init__(self, channel: int, ledger_fds: list[int]) -> None:
        """A daemon with no probes gives no descriptors, and asks only for freezes."""
        self._channel = channel
        self._threads = Threads()
        self._memory = MemoryAccess()
        self._stops = libc.signal_fd(signal.SIGCHLD)  # a handler would interrupt us for each thread that we seize
        self._timer = libc.SignalTimer(signal.SIGKILL)
        self._poll = select.poll()
        self._wait_s = _IDLE_TURN_S
        self._holds = Holds(self._threads, self._memory, self._send, ledger_fds) if ledger_fds else None
        self._tasks: list[Task] = []
        self._to_freeze: set[proc.Identity] = set()
        self._frozen: set[proc.Identity] = set()
        self._thaw_at = 0.0

    def run(self) -> None:
        """Serve until the daemon's end of the channel closes. Our exit then lets every thread go."""
        for fd in (self._stops, self._memory.wake_fd, self._channel):
            self._poll.register(fd, select.POLLIN)
        if self._holds:
            self._poll.register(self._holds.ring.fd, select.POLLIN)
        self._send(READY)
        while True:
            self._wait_for_news()
            if not self._read_messages():
                break
            self._step_tasks()
        self._finish()

    def _finish(self) -> None:
        """Let the tasks end by themselves, so that no debugger is left in the middle of our request."""
        self._poll.unregister(self._channel)
        self._to_freeze.clear()
        if self._holds:
            self._holds.end_lease()
        deadline = time.monotonic() + _FINISH_WITHIN_S
        self._step_tasks()
        while self._tasks and time.monotonic() < deadline:
            self._wait_for_news()
            self._step_tasks()

    def _wait_for_news(self) -> None:
        self._timer.set(self._wait_s + _STUCK_AFTER_S)
        ready = dict(self._poll.poll(self._wait_s * 1000))
        if self._memory.wake_fd in ready:
            os.eventfd_read(self._memory.wake_fd)
        if self._stops in ready:
            os.read(self._stops, _SIGNAL_INFO_BYTES)
            self._threads.collect_stops()
        if self._holds and self._holds.ring.fd in ready:
            for hold in self._holds.new_holds():
                if hold.type == Event.ANSWERED:
                    self._tasks.append(self._holds.correct(hold))
                else:
                    self._tasks.append(self._holds.handle(hold))

    def _step_tasks(self) -> None:
        """Run each task as far as its next wait, and note how soon the next turn is due."""
        self._wait_s = _IDLE_TURN_S
        waiting = []
        for index, task in enumerate(self._tasks, 1):
            if index % _TASKS_PER_TIMER == 0:
                self._timer.set(_STUCK_AFTER_S)
            with contextlib.suppress(StopIteration):
                may_wait_s = task.send(None)
                self._wait_s = min(self._wait_s, may_wait_s)
                waiting.append(task)
        self._tasks = waiting

    def _send(self, message: bytes) -> bool:
        try:
            os.write(self._channel, message)
        except OSError:
            return False
        return True

    def _read_messages(self) -> bool:
        """Take every message that has come. Return False once the daemon has gone."""
        try:
            while data := os.read(self._channel, MAX_BYTES):
                self._take(from_daemon(data))
        except BlockingIOError:
            return True
        except ConnectionError:
            pass
        return False

    def _take(self, message: Reply | Freeze) -> None:
        if isinstance(message, Freeze):
            self._to_freeze = set(message.processes)
            self._thaw_at = time.monotonic() + LEASE_S
            for process in self._to_freeze - self._frozen:
                self._frozen.add(process)
                self._tasks.append(self._freeze(process))
        elif self._holds:
            self._holds.take_verdict(message)

    async def _freeze(self, process: proc.Identity) -> None:
        """Keep every thread of the process stopped, new ones too, for as long as the daemon asks."""
        pid, start = process
        seized: set[int] = set()
        while process in self._to_freeze and time.monotonic() < self._thaw_at and proc.is_running(pid, start):
            for tid in proc.threads(pid):
                if tid not in seized and self._threads.seize(tid):
                    seized.add(tid)
            await next_turn()
        self._frozen.remove(process)
        for tid in seized:
            self._threads.release(tid)


def main(channel: int, *ledger_fds: int) -> None:
    libc.prctl(libc.PR_SET_NAME, b"gpu-wd-tracer")
    # It outlives the daemon's own SIGTERM, and leaves when the daemon does.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it were inherited as ignored, stops would not send it
    with contextlib.suppress(OSError):
        libc.lock_memory()
    with contextlib.suppress(OSError):
        os.nice(_NICENESS_STEP)
    os.set_blocking(channel, False)
    Tracer(channel, list(ledger_fds)).run()
