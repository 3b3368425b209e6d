"""One watch, from attaching to the result. Reading a process may block, so launch.py runs it as a child."""

import select
import sys
import time
from collections import defaultdict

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
from watchdogd.daemon.leaks.rules import TICKS, Holder, Tally, growth_per_tick, kept
from watchdogd.evidence.incidents import Line
from watchdogd.evidence.leaks import Site, Stack, Watch

_DRAIN_EVERY_S = 0.02
_MOST_STACKS, _MOST_SITES, _MOST_STACKS_OF_A_SITE = 8192, 20, 24
_MEMORY_BYTES = GIB  # BCC's compiler inherits the cap
_UNKNOWN = Line("?", 0, "a stack that was not read")


class _Follower:
    """Feeds the probes' records to a tally."""

    def __init__(self, probes: Probes, frames: Frames, seconds: float) -> None:
        self._probes, self._frames, self.tally = probes, frames, Tally()
        self.holders: dict[tuple[Frame, ...], Holder] = {(): self.tally.unknown}
        self._by_id: dict[int, Holder] = {}
        self._tick_ns = int(seconds * 1e9 / TICKS)
        self._next_tick_ns = time.monotonic_ns() + self._tick_ns

    def catch_up(self) -> None:
        now_ns, events, tally = time.monotonic_ns(), self._probes.events.drain(), self.tally
        # After the events, since each stack is sent before its event.
        for number, frames in map(self._frames.read, self._probes.stacks.drain()):
            if frames not in self.holders and len(self.holders) < _MOST_STACKS:
                self.holders[frames] = tally.new_holder()
            self._by_id[number] = self.holders.get(frames, tally.unknown)
        for time_ns, address, stack, size, is_tensor in map(EVENT.unpack, events):
            if time_ns >= self._next_tick_ns:
                self._tick_until(time_ns)
            if size > 0:
                # A native stack's id is even, and is used once.
                holder = self._by_id.get(stack) if stack & 1 else self._by_id.pop(stack, None)
                tally.allocated(address, size, is_tensor, holder or tally.unknown)
            elif address:
                tally.freed(address, -size, is_tensor)
        self._tick_until(now_ns)

    def _tick_until(self, time_ns: int) -> None:
        while time_ns >= self._next_tick_ns:
            self._next_tick_ns += self._tick_ns
            if self.tally.ticks < TICKS:
                self.tally.tick()


def watch(pid: int, seconds: float, loader: str, owner: int) -> Watch:
    """Attach the probes, give up the rights that this takes, and follow them. Raises WatchdogError and OSError."""
    sandbox.cap(seconds + START_WITHIN_S, _MEMORY_BYTES)
    if not (stat := proc.stat(pid)) or stat.ended:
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
        interpreter, notes = None, [str(reason)]
    probes, frames = Probes(pid, image, interpreter, loader), Frames(image, interpreter)
    with probes.attached():
        sandbox.drop_rights(keep=sandbox.CAP_BPF)  # before Linux 5.19, even reading an open map needs it
        follower = _Follower(probes, frames, seconds)
        tally, ticks = follower.tally, 0
        while ticks < TICKS and not _has_ended(pidfd):
            time.sleep(_DRAIN_EVERY_S)
            follower.catch_up()
            if probes.lost_events:
                notes.append("The watch was cut short, since the job allocates faster than it could be followed.")
                break
            ticks = tally.ticks
    if _has_ended(pidfd):
        ticks, notes = tally.ticks_to_peak(), [*notes, "The process ended meanwhile."]
    result = Watch(
        pid=pid,
        seconds=round(seconds * ticks / TICKS, 3),
        tensors=tally.tensors,
        driver_calls=tally.driver_calls,
        notes=notes + probes.notes,
    )
    _add_sites(result, [([*map(frames.line, stack)], holder) for stack, holder in follower.holders.items()], ticks)
    return result


def _has_ended(pidfd: int) -> bool:
    return bool(select.select([pidfd], [], [], 0)[0])


def _add_sites(result: Watch, stacks: list[tuple[list[Line], Holder]], ticks: int) -> None:
    """Groups the stacks by the user's own frame."""
    by_site = defaultdict(list)
    for lines, holder in stacks:
        lines = lines or [_UNKNOWN]
        own = own_frame(lines) or lines[0]
        by_site[astuple(own)].append((kept(holder, ticks), lines, lines.index(own), holder))
    growth = growth_per_tick({site: [entry[3] for entry in entries] for site, entries in by_site.items()}, ticks)
    held = {site: sum(entry[0].low for entry in entries) for site, entries in by_site.items()}
    numbers: dict[tuple[object, ...], int] = {}
    for site in sorted(filter(held.get, held), key=lambda site: (-growth.get(site, 0), -held[site]))[:_MOST_SITES]:
        largest = sorted(by_site[site], key=lambda entry: -entry[0].low)[:_MOST_STACKS_OF_A_SITE]
        result.sites.append(
            Site(
                replace(Line(*site), bytes=held[site]),
                sum(entry[0].blocks for entry in by_site[site]),
                int(growth.get(site, 0) * ticks / result.seconds),
                [
                    Stack(tick.low, [numbers.setdefault(astuple(line), len(numbers)) for line in lines], own)
                    for tick, lines, own, _ in largest
                    if tick.low
                ],
            )
        )
    result.frames = [Line(*fields) for fields in numbers]  # type: ignore[arg-type]


if __name__ == "__main__":
    try:
        answer: Watch | str = watch(*msgspec.json.decode(sys.stdin.buffer.read()))
    except (WatchdogError, OSError) as error:
        answer = printable(str(error))
    sys.stdout.buffer.write(msgspec.json.encode(answer))
