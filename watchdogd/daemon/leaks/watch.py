"""One watch, from attaching to the result. Reading a process may block, so launch.py runs it as a child."""

import select
import sys
import time
from collections import defaultdict
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import astuple, replace

from watchdogd.base import libc, proc, sandbox
from watchdogd.base.errors import WatchdogError
from watchdogd.base.text import printable
from watchdogd.base.units import GIB
from watchdogd.daemon.incidents.collect.native import OpenImage
from watchdogd.daemon.incidents.collect.stacks import own_frame
from watchdogd.daemon.leaks.frames import Frame, Frames
from watchdogd.daemon.leaks.launch import START_WITHIN_S, check_owner
from watchdogd.daemon.leaks.probes import EVENT, Probes
from watchdogd.daemon.leaks.python import Unsupported, find_interpreter
from watchdogd.daemon.leaks.rules import TICKS, Holder, Tally, Tick, growth_per_tick, kept
from watchdogd.evidence.incidents import Line
from watchdogd.evidence.leaks import Site, Stack, Watch

_DRAIN_EVERY_S = 0.02  # often, since a Python frame can be read only while its code object lives
_MAX_STACKS = 8192  # any more are counted together, as unknown
_MAX_SITES = 20  # in the result, which the daemon keeps in its locked memory
_MAX_STACKS_OF_A_SITE = 24
_MEMORY_BYTES = GIB  # BCC's compiler inherits the cap
_UNKNOWN = Line("?", 0, "a stack that was not read")


class _Follower:
    """Feeds the probes' records to a tally."""

    def __init__(self, probes: Probes, frames: Frames, seconds: float) -> None:
        self._probes = probes
        self._frames = frames
        self.tally = Tally()
        self.holders: dict[tuple[Frame, ...], Holder] = {(): self.tally.unknown}
        self._by_id: dict[int, Holder] = {}
        self._tick_ns = int(seconds * 1e9 / TICKS)
        self._next_tick_ns = time.monotonic_ns() + self._tick_ns

    def catch_up(self) -> None:
        now_ns = time.monotonic_ns()
        events = self._probes.events.drain()
        self._read_stacks()  # after the events, since each stack is sent before its event
        for time_ns, address, stack_id, size, is_tensor in map(EVENT.unpack, events):
            if time_ns >= self._next_tick_ns:
                self._tick_until(time_ns)
            if size > 0:
                self.tally.allocated(address, size, is_tensor, self._holder_of(stack_id))
            elif address:
                self.tally.freed(address, -size, is_tensor)
        self._tick_until(now_ns)

    def _read_stacks(self) -> None:
        for record in self._probes.stacks.drain():
            stack_id, frames = self._frames.read(record)
            if frames not in self.holders and len(self.holders) < _MAX_STACKS:
                self.holders[frames] = self.tally.new_holder()
            self._by_id[stack_id] = self.holders.get(frames, self.tally.unknown)

    def _holder_of(self, stack_id: int) -> Holder:
        if stack_id % 2 == 0:  # a native stack's id, which is used only once
            return self._by_id.pop(stack_id, self.tally.unknown)
        return self._by_id.get(stack_id, self.tally.unknown)

    def _tick_until(self, time_ns: int) -> None:
        while time_ns >= self._next_tick_ns:
            self._next_tick_ns += self._tick_ns
            if self.tally.ticks < TICKS:
                self.tally.tick()


def watch(pid: int, seconds: float, loader: str, owner: int) -> Watch:
    """Attach the probes, give up the rights that this takes, and follow them. Raises WatchdogError and OSError."""
    sandbox.cap(seconds + START_WITHIN_S, _MEMORY_BYTES)
    stat = proc.stat(pid)
    if not stat or stat.ended:
        raise WatchdogError(f"there is no process {pid}", "`status` lists the GPU processes.")
    if not proc.in_host_pid_namespace():
        raise WatchdogError("the probes need the host's PID namespace", "Run on the host, or with --pid=host.")
    pidfd = libc.pidfd_open(pid)
    image = OpenImage(pid)
    check_owner(pid, owner)  # only now, since the image stays that of the program that was running
    notes = []
    try:
        interpreter = find_interpreter(image)
    except Unsupported as reason:
        interpreter = None
        notes.append(str(reason))
    probes = Probes(pid, image, interpreter, loader)
    frames = Frames(image, interpreter)

    with probes.attached():
        sandbox.drop_rights(keep=sandbox.CAP_BPF)  # before Linux 5.19, even reading an open map needs it
        follower = _Follower(probes, frames, seconds)
        tally = follower.tally
        ticks = 0  # those in which no event was lost
        while ticks < TICKS and not _has_ended(pidfd):
            time.sleep(_DRAIN_EVERY_S)
            follower.catch_up()
            if probes.lost_events:
                notes.append("The watch was cut short, since the job allocates faster than it could be followed.")
                break
            ticks = tally.ticks
    if _has_ended(pidfd):
        ticks = tally.ticks_to_peak()
        notes.append("The process ended meanwhile.")

    result = Watch(
        pid=pid,
        seconds=round(seconds * ticks / TICKS, 3),
        tensors=tally.tensors,
        driver_calls=tally.driver_calls,
        notes=notes + probes.notes,
    )
    _add_sites(result, _group_by_site(follower, frames, ticks), ticks)
    return result


def _has_ended(pidfd: int) -> bool:
    readable, _, _ = select.select([pidfd], [], [], 0)
    return bool(readable)


class _NamedStack(NamedTuple):
    lines: list[Line]  # the innermost first
    own: int  # the index of the user's own line
    holder: Holder
    kept: Tick


_LineKey = tuple[Any, ...]  # a Line's fields, since a Line cannot be hashed


def _group_by_site(follower: _Follower, frames: Frames, ticks: int) -> dict[_LineKey, list[_NamedStack]]:
    """Name the frames of each stack, and group the stacks by the user's own line."""
    by_site = defaultdict(list)
    for stack, holder in follower.holders.items():
        lines = [frames.line(frame) for frame in stack] or [_UNKNOWN]
        own = own_frame(lines) or lines[0]
        by_site[astuple(own)].append(_NamedStack(lines, lines.index(own), holder, kept(holder, ticks)))
    return by_site


def _add_sites(result: Watch, by_site: dict[_LineKey, list[_NamedStack]], ticks: int) -> None:
    """Add the sites that kept memory to the result: the fastest leak first, and then the largest."""
    holders = {}
    kept_bytes = {}
    for site, stacks in by_site.items():
        holders[site] = [stack.holder for stack in stacks]
        kept_bytes[site] = sum(stack.kept.low for stack in stacks)
    growth = growth_per_tick(holders, ticks)
    ranked = [site for site in by_site if kept_bytes[site]]
    ranked.sort(key=lambda site: (-growth.get(site, 0), -kept_bytes[site]))

    frame_numbers: dict[_LineKey, int] = {}
    for site in ranked[:_MAX_SITES]:
        line = replace(Line(*site), bytes=kept_bytes[site])
        blocks = sum(stack.kept.blocks for stack in by_site[site])
        bytes_per_s = int(growth.get(site, 0) * ticks / result.seconds)
        result.sites.append(Site(line, blocks, bytes_per_s, _largest_stacks(by_site[site], frame_numbers)))
    result.frames = [Line(*fields) for fields in frame_numbers]


def _largest_stacks(stacks: list[_NamedStack], frame_numbers: dict[_LineKey, int]) -> list[Stack]:
    """List the stacks that kept most, with their frames as numbers. A new frame is added to `frame_numbers`."""
    largest = sorted(stacks, key=lambda stack: -stack.kept.low)[:_MAX_STACKS_OF_A_SITE]
    numbered = []
    for stack in largest:
        if stack.kept.low:
            numbers = [frame_numbers.setdefault(astuple(line), len(frame_numbers)) for line in stack.lines]
            numbered.append(Stack(stack.kept.low, numbers, stack.own))
    return numbered


if __name__ == "__main__":
    try:
        answer: Watch | str = watch(*msgspec.json.decode(sys.stdin.buffer.read()))
    except (WatchdogError, OSError) as error:
        answer = printable(str(error))
    sys.stdout.buffer.write(msgspec.json.encode(answer))
