"""The shim's thread, which stays connected to the daemon, reports torch's counters, and answers requests."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from . import torch_cache, torch_state
from .channel import Channel, Connection
from .dump import dump_locally, write_dump
from .log import guarded, say
from .signals import DumpSignal, RescueSignal
from .threads import ShimThread, worker_is_in_kernel

_TICK_S = 0.25  # How late a plain kill, or a device that needs its cap, can be noticed.
_RECONNECT_S = 1.0  # The protocol's retry interval: see channel.py.
_STATS_INTERVAL_S = 2.0  # Also the protocol's.
_DAEMON_ANSWER_S = 2.0  # After a plain kill, the daemon has this long to ask for the dump. Then it is written locally.
_OOM_DUMP_WAIT_S = 8.0  # The longest that torch's out-of-memory error is delayed for a dump.
_NOTE_WAIT_S = 0.5  # The longest that it is delayed for a refusal note that is still in the socket.
_NOTE_LIFETIME_S = 2.0  # The daemon sends the note just before the call fails, so an older one is about another error.
_IDLE_POLL_S = 0.005  # Short, because the worker's own thread is waiting.


class Agent(ShimThread):
    def __init__(
        self,
        runtime_dir: str,
        dump_signal: DumpSignal | None,
        rescue_signal: RescueSignal,
        on_tick: Callable[[], None],
    ) -> None:
        super().__init__("worker_shim")
        self._connection = Connection(runtime_dir)
        self._dump_signal = dump_signal
        self._rescue_signal = rescue_signal
        self._on_tick = on_tick
        self._first_connect_done = threading.Event()
        self._channel: Channel | None = None
        self._is_serving = False
        self._next_connect = 0.0
        self._next_stats = 0.0
        self._sent_stats: dict[str, int] | None = None
        self._local_dump_due: float | None = None
        self._note = ""
        self._note_expires = 0.0

    # Called on the worker's threads.

    def start(self) -> None:
        """Start the thread, and connect from the caller's, so that the daemon knows the worker when arm() returns."""
        super().start()
        try:
            self._connect()
        finally:
            self._first_connect_done.set()

    def stop(self, timeout_s: float) -> None:
        self.stopping.set()
        self._connection.hang_up()
        super().stop(timeout_s)

    def report_oom(self, size_bytes: int) -> None:
        """Tell the daemon of a failed allocation, and wait for the dump that it asked for if it refused the call."""
        self._connection.send(type="oom", size=size_bytes)
        started = time.monotonic()
        self._wait_until_idle(_OOM_DUMP_WAIT_S)
        if self._note_expires > started:  # The note must not expire during a long dump.
            self._note_expires += time.monotonic() - started

    def refusal_note(self) -> str:
        """Return the daemon's explanation of a call that it has just refused, or "" if it refused none."""
        self._wait_until_idle(_NOTE_WAIT_S)
        if time.monotonic() < self._note_expires:
            return self._note
        return ""

    def close_inherited_sockets(self) -> None:
        """Close a forked child's copies of its parent's sockets."""
        self._connection.close()
        if self._channel is not None:
            self._channel.close()

    def _wait_until_idle(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while self._has_request() and self.is_alive() and time.monotonic() < deadline:
            time.sleep(_IDLE_POLL_S)

    def _has_request(self) -> bool:
        # The order matters: a request leaves the socket only while _is_serving is set.
        return self._connection.wait_readable(0) or self._is_serving

    # The thread itself.

    def run(self) -> None:
        self._first_connect_done.wait()
        while not self.stopping.is_set():
            with guarded("talking to the daemon"):
                self._serve_daemon()
            with guarded("dumping"):
                self._answer_plain_kill()
            with guarded("reading torch's counters"):
                self._report_stats()
            with guarded("following the worker's devices"):
                self._on_tick()
            if self._connection.is_connected() and not self.stopping.is_set():
                self._connection.wait_readable(_TICK_S)
            else:
                self.stopping.wait(_TICK_S)
        self._connection.close()

    def _connect(self) -> None:
        self._next_connect = time.monotonic() + _RECONNECT_S
        self._sent_stats = None
        self._connection.connect(tid=self.native_id or 0)

    def _serve_daemon(self) -> None:
        if not self._connection.is_connected() and time.monotonic() >= self._next_connect:
            self._connect()
        self._is_serving = True
        try:
            self._handle_next_message()
        finally:
            self._is_serving = False

    def _handle_next_message(self) -> None:
        """Act on one message from the daemon, if one is waiting. A descriptor that came with it is then closed."""
        with self._connection.receive() as (message, fd):
            kind = message.get("type")
            if kind == "refused":
                self._note = str(message.get("note", ""))
                self._note_expires = time.monotonic() + _NOTE_LIFETIME_S
            elif kind == "welcome" and fd is not None:  # a file for stacks, in case this thread cannot answer
                signum = self._rescue_signal.write_to(fd)
                self._connection.send(type="rescue", signal=signum)
            elif kind == "dump" and fd is not None:
                self._dump_to_daemon(fd, full=bool(message.get("full")))
            elif kind == "empty":
                self._empty_cache()

    def _empty_cache(self) -> None:
        with guarded("emptying torch's cache"):
            torch_cache.empty()
            self._next_stats = 0.0
            self._report_stats()
        self._connection.send(type="emptied")

    def _dump_to_daemon(self, fd: int, full: bool) -> None:
        answers_plain_kill = self._local_dump_due is not None
        channel = Channel(fd)
        self._channel = channel
        try:
            if answers_plain_kill:
                channel.line("signal 0")  # The process has had its signal already.
            else:
                self._accept_daemon_signal(channel)
            write_dump(channel, full)
            channel.line("done")
        finally:
            self._channel = None
            channel.close()
        if answers_plain_kill:
            self._local_dump_due = None
            say("dump sent to gpu-watchdogd; see `gpu-watchdogd show`")

    def _accept_daemon_signal(self, channel: Channel) -> None:
        """Tell the daemon which signal it may send, or 0 for none, and wait for that signal."""
        if self._dump_signal and self._dump_signal.is_ours_alone():
            self._dump_signal.discard_pending()
            channel.line(f"signal {self._dump_signal.signum}")
            self._dump_signal.wait_for_daemon()
        else:
            channel.line("signal 0")

    def _answer_plain_kill(self) -> None:
        """Offer the dump for a `kill -USR1` to the daemon, and write it locally if the daemon does not ask for it."""
        if self._dump_signal is None:
            return
        if self._dump_signal.has_fired() and self._local_dump_due is None:
            daemon_was_told = self._connection.send(type="signalled")
            self._local_dump_due = time.monotonic()
            if daemon_was_told:
                self._local_dump_due += _DAEMON_ANSWER_S
        if self._local_dump_due is not None and time.monotonic() >= self._local_dump_due:
            self._local_dump_due = None
            dump_locally(self._dump_signal.folder)

    def _report_stats(self) -> None:
        """Send torch's counters to the daemon when they have changed."""
        if time.monotonic() < self._next_stats or not self._connection.is_connected():
            return
        if not torch_state.is_available() or worker_is_in_kernel():
            return
        self._next_stats = time.monotonic() + _STATS_INTERVAL_S
        counters = torch_state.counters()
        stats = {"allocated": counters["allocated"], "reserved": counters["reserved"]}
        if stats == self._sent_stats:
            return
        if self._connection.send(type="stats", **stats):
            self._sent_stats = stats
