"""One watch, from attaching to the result. Reading a process may block, so launch.py runs it as a child."""

import contextlib
import resource
import socket
import sys
import time
from collections import Counter

import msgspec

from watchdogd.base import proc, sandbox
from watchdogd.base.errors import WatchdogError
from watchdogd.base.text import printable
from watchdogd.base.units import GIB
from watchdogd.daemon.incidents.collect.native import OpenImage
from watchdogd.daemon.leaks import result
from watchdogd.daemon.leaks.balance_rules import Books
from watchdogd.daemon.leaks.frames import UNREAD, Record
from watchdogd.daemon.leaks.job import Opened, WatchedJob
from watchdogd.daemon.leaks.launch import START_WITHIN_S, check_owner
from watchdogd.daemon.leaks.layer_rules import Layer
from watchdogd.daemon.leaks.messages import MAX_MESSAGE_BYTES, Order, Update
from watchdogd.daemon.leaks.meters import open_files
from watchdogd.daemon.leaks.pace_rules import has_seen_enough
from watchdogd.daemon.leaks.probes import EVENT, MAX_PROCESSES, Probes
from watchdogd.daemon.leaks.program import read_program
from watchdogd.daemon.leaks.result import ProcessBooks
from watchdogd.daemon.leaks.rules import Origin
from watchdogd.daemon.leaks.switch import Switch, Watched
from watchdogd.evidence.leaks import Watch

_DRAIN_EVERY_S = 0.02  # often, since a Python frame can be read only while its code object lives
_JUDGE_EVERY_S = 0.25
_JUDGING_SHARE = 0.1  # of the time, at most
_SOURCE_LINES_WITHIN_S = 2.0
_MEMORY_BYTES = GIB  # BCC's compiler inherits the cap
_OOM_SCORE_ADJ = 1000  # the kernel kills a watch before any job
_RARE_STACK_SHARE = 0.1  # the loop has gone round as often as all but this share of its stacks have come again
_LAYERS = list(Layer)


class _Watcher:
    """Feeds the probes' records and the daemon's figures to the job's members, and judges them."""

    def __init__(self, order: Order, channel: socket.socket, probes: Probes, job: WatchedJob) -> None:
        self._order = order
        self._probes = probes
        self._job = job
        self._members = job.members
        self._channel = channel
        self._origins: dict[int, Origin] = {}  # by the stack's id
        self._start = time.monotonic()
        self._member_books: dict[int, list[Books]] = {}
        self._books: list[ProcessBooks] = []  # those that count
        self._is_over = False

    def run(self) -> Watch:
        judge_at = self._start
        found = self._result(self._start)
        last_leak = None
        while not self._is_over:
            time.sleep(_DRAIN_EVERY_S)
            now = time.monotonic()
            self._drain()
            self._read_updates(now)
            if self._job.has_ended:
                # A process frees everything as it ends, which says nothing of a leak.
                found = last_leak or found
                found.notes.append("The process ended meanwhile.")
                break
            self._is_over |= now - self._start >= self._order.seconds
            if now >= judge_at or self._is_over:
                found = self._judge(now)
                last_leak = found if found.leak else last_leak
                judge_at = now + max(_JUDGE_EVERY_S, (time.monotonic() - now) / _JUDGING_SHARE)
            for member in self._job.living:
                member.pace(now, self._member_books.get(member.pid, ()), self._start + self._order.seconds)
        self._add_details(found)
        return found

    def _add_details(self, found: Watch) -> None:
        """Add what is worth finding only once: the source lines of native code, and a hint where no line was found."""
        now = time.monotonic()
        lines = [site.line for site in found.sites] + found.frames
        for member in self._members.values():
            member.frames.add_source_lines(lines, now + _SOURCE_LINES_WITHIN_S)
        for balance in found.books or ():
            grower = self._members.get(balance.pid)
            is_unexplained = balance.memory == "host" and balance.unexplained_bytes and not found.leak
            if grower and is_unexplained and (frame := grower.heap_grower(now)):
                found.notes.append(f"The heap grows while {frame.as_line()} runs, though another line may keep it.")

    def _drain(self) -> None:
        events = self._probes.events.drain()
        # After the events, since each stack is sent before its event.
        for record in map(Record.parse, self._probes.stacks.drain()):
            if member := self._members.get(record.pid):
                self._origins[record.id] = member.frames.read(record)
        for time_ns, address, stack_id, size, total, pid, layer, device, is_pinned in map(EVENT.unpack, events):
            member = self._members.get(pid)
            if not member:
                continue
            at = time_ns / 1e9
            origin = self._origins.get(stack_id, UNREAD)
            if stack_id % 2 == 0:  # a native stack's id, which is used only once
                self._origins.pop(stack_id, None)
            member.record(_LAYERS[layer], at, address, size, origin)
            if layer == Layer.TENSORS:
                member.record_tensor_total(at, device, total)
            elif is_pinned:
                member.pinned.add(origin)

    def _read_updates(self, now: float) -> None:
        """Measure the job whenever the daemon has, so that both sets of figures are of the same moment."""
        update = _latest_update(self._channel)
        self._is_over |= update.finish
        if update.members is not None:
            self._job.sample(now, update.members)

    def _judge(self, now: float) -> Watch:
        """Balance the books, tell the result so far, and end the watch if it has seen enough."""
        living = self._job.living
        self._member_books = {member.pid: member.books(now) for member in living}
        judged = [member for member in living if not self._job.is_on_trial(member, now)]
        self._books = self._job.books_of_others(now)
        for member in judged:
            books = self._member_books[member.pid]
            self._books.append(ProcessBooks(member.pid, books, frozenset(member.pinned), member.signs(now)))
        found = self._result(now)
        all_books = [books for process in self._books for books in process.books]
        if self._order.until_enough and has_seen_enough(all_books, found.rounds, judged == living, found.seconds):
            self._is_over = True
        with contextlib.suppress(OSError):
            self._channel.send(msgspec.json.encode(found.in_brief()))
        return found

    def _result(self, now: float) -> Watch:
        tensors = 0
        driver_calls = 0
        rounds = 0
        notes = []
        for member in self._members.values():
            counts = {layer: trace.counts() for layer, trace in member.traces.items()}
            tensor_counts, _ = counts[Layer.TENSORS]
            driver_counts, _ = counts[Layer.DRIVER]
            tensors += sum(tensor_counts.values())
            driver_calls += sum(count for origin, count in driver_counts.items() if origin not in tensor_counts)
            rounds = max(rounds, _rounds([by_stack for _, by_stack in counts.values()]))
            notes += member.notes
        watch = Watch(
            pid=self._order.pid,
            pids=list(self._members),
            seconds=round(min(now - self._start, self._order.seconds), 1),
            rounds=rounds,
            tensors=tensors,
            driver_calls=driver_calls,
            notes=list(dict.fromkeys(notes)),
        )
        result.add_books(watch, self._books)
        result.add_sites(watch, self._books)
        return watch


def _latest_update(channel: socket.socket) -> Update:
    """Take all that the daemon has sent, and return the last. It has no members if nothing has come."""
    update = Update(None)
    with contextlib.suppress(BlockingIOError):
        while message := channel.recv(MAX_MESSAGE_BYTES):
            update = msgspec.json.decode(message, type=Update)
        update.finish = True  # the daemon has gone
    return update


def _rounds(by_layer: list[Counter[Origin]]) -> int:
    """Estimate how often a process's outermost loop has gone round, by the layer that has seen most of it."""
    rounds = 0
    for by_stack in by_layer:
        repeats = sorted(count for count in by_stack.values() if count > 1)
        if repeats:
            rounds = max(rounds, repeats[int(len(repeats) * _RARE_STACK_SHARE)])
    return rounds


def watch(order: Order) -> Watch:
    """Attach the probes, give up the rights that this takes, and follow them. Raises WatchdogError and OSError."""
    longest_s = order.seconds + START_WITHIN_S
    sandbox.cap(longest_s, _MEMORY_BYTES, _OOM_SCORE_ADJ)
    if not proc.in_host_pid_namespace():
        raise WatchdogError("the probes need the host's PID namespace", "Run on the host, or with --pid=host.")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # each process's libraries are kept open
    channel = socket.socket(fileno=order.socket_fd)
    channel.setblocking(False)
    # Starting takes a while. If the host has run short meanwhile, take no more memory and leave the job alone.
    nothing_seen = Watch(pid=order.pid, seconds=0, tensors=0, driver_calls=0, books=[])
    if _latest_update(channel).finish:
        return nothing_seen
    probes = Probes(order.means.loader, order.means.has_return_probes)
    opened = {order.pid: _open_member(order.pid, order.owner, probes)}
    for pid in order.members:
        if pid not in opened and len(opened) < MAX_PROCESSES:
            with contextlib.suppress(WatchdogError, OSError):  # it is still measured, as one of the others
                opened[pid] = _open_member(pid, order.owner, probes)
    if _latest_update(channel).finish:
        return nothing_seen
    by_importance = [opened.pop(pid) for pid in (*order.members, order.pid) if pid in opened]
    watched = {stat.pid: Watched(stat.start, program) for stat, program, _ in by_importance}
    for pid, (_, program) in watched.items():
        probes.add_target(pid, program.interpreter)
    with contextlib.closing(Switch(probes, watched, order.owner, longest_s)) as switch:
        sandbox.drop_rights(keep=sandbox.CAP_BPF)  # before Linux 5.19, even reading an open map needs it
        return _Watcher(order, channel, probes, WatchedJob(by_importance, probes, switch)).run()


def _open_member(pid: int, owner: int, probes: Probes) -> Opened:
    stat = proc.stat(pid)
    if not stat or stat.ended:
        raise WatchdogError(f"there is no process {pid}", "`status` lists the GPU processes.")
    image = OpenImage(pid)
    files = open_files(pid)
    check_owner(pid, owner)  # only now, since the open files stay those of the program that was running
    return Opened(stat, read_program(image, probes.has_return_probes), files)


if __name__ == "__main__":
    try:
        answer: Watch | str = watch(msgspec.json.decode(sys.stdin.buffer.read(), type=Order))
    except (WatchdogError, OSError) as error:
        answer = printable(str(error))
    sys.stdout.buffer.write(msgspec.json.encode(answer))
