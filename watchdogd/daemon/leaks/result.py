"""Puts the books of a job's processes together, as the result of a watch."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

from msgspec.structs import replace

from watchdogd.daemon.incidents.collect.stacks import own_frame
from watchdogd.daemon.leaks.balance_rules import Books
from watchdogd.daemon.leaks.bound_rules import Signs, bound_of
from watchdogd.daemon.leaks.layer_rules import ALLOCATORS, LEVELS, Layer
from watchdogd.daemon.leaks.python import Frame
from watchdogd.daemon.leaks.rules import Finding, Origin
from watchdogd.evidence.leaks import Balance, Memory, Site, Stack, Watch

_MAX_SITES = 20  # the daemon keeps the result in its locked memory
_MAX_STACKS_OF_A_SITE = 24
_MAX_MODULES = 3


class ProcessBooks(NamedTuple):
    pid: int
    books: Sequence[Books]
    pinned: frozenset[Origin] = frozenset()  # the stacks that ask for pinned memory
    signs: Signs = Signs()


class _Share(NamedTuple):
    """What a line keeps in one process."""

    pid: int
    layer: Layer
    finding: Finding
    signs: Signs

    @property
    def rank(self) -> tuple[float, int]:
        return self.finding.bytes_per_s, sum(self.finding.kept.values())


def add_books(watch: Watch, processes: Sequence[ProcessBooks]) -> None:
    """Add the balance of each kind of memory that grew, with the growth that has settled apart."""
    growing = []
    settled = []
    for process in processes:
        for books in process.books:
            if books.measured.is_settled and not books.leaks:
                settled.append((process.pid, books))
            else:
                growing.append((process.pid, books))
                watch.creep_bytes += books.measured.creep.gain
    watch.books = _by_kind([_balance(pid, books) for pid, books in growing])
    watch.settled = _by_kind([_balance(pid, books) or _creep(pid, books) for pid, books in settled])


def _balance(pid: int, books: Books) -> Balance | None:
    measured = books.measured
    if not measured.grown_bytes:
        return None
    return Balance(
        memory=books.memory,
        pid=pid,
        grown_bytes=measured.grown_bytes,
        growth_bytes_per_s=int(measured.trend.bytes_per_s) if measured.trend.is_steady else 0,
        unexplained_bytes=books.unexplained_bytes,
    )


def _creep(pid: int, books: Books) -> Balance | None:
    creep = books.measured.creep
    if not creep.gain:
        return None
    rate = int(creep.bytes_per_s)
    return Balance(
        memory=books.memory, pid=pid, grown_bytes=creep.gain, growth_bytes_per_s=rate, unexplained_bytes=creep.gain
    )


def _by_kind(of_processes: Sequence[Balance | None]) -> list[Balance]:
    """Add up the processes' balances for each kind of memory, and put the largest first."""
    totals = []
    for memory in LEVELS:
        parts = [part for part in of_processes if part and part.memory == memory]
        if parts:
            total = Balance(
                memory=memory,
                pid=max(parts, key=lambda part: (part.unexplained_bytes, part.grown_bytes)).pid,
                grown_bytes=sum(part.grown_bytes for part in parts),
                growth_bytes_per_s=sum(part.growth_bytes_per_s for part in parts),
                unexplained_bytes=sum(part.unexplained_bytes for part in parts),
            )
            totals.append(total)
    return sorted(totals, key=lambda total: -total.grown_bytes)


def add_sites(watch: Watch, processes: Sequence[ProcessBooks]) -> None:
    """Add the lines that keep memory: the fastest leak first, and then the largest. Ranks that share a line add up."""
    shares: dict[tuple[Memory, Frame], list[_Share]] = defaultdict(list)
    for pid, all_books, pinned, signs in processes:
        for books in all_books:
            for layer, finding in books.lines:
                is_pinned = layer is Layer.DRIVER and pinned.issuperset(finding.kept)
                memory = "pinned" if is_pinned else books.memory
                shares[memory, cast(Frame, finding.site)].append(_Share(pid, layer, finding, signs))

    def rank(key: tuple[Memory, Frame]) -> tuple[float, ...]:
        return tuple(map(sum, zip(*(share.rank for share in shares[key]), strict=True)))

    numbers: dict[Frame, int] = {}
    for memory, frame in sorted(shares, key=rank, reverse=True)[:_MAX_SITES]:
        watch.sites.append(_site(memory, frame, shares[memory, frame], numbers))
    watch.frames = [frame.as_line() for frame in numbers]


def _site(memory: Memory, frame: Frame, shares: Sequence[_Share], numbers: dict[Frame, int]) -> Site:
    kept: Counter[tuple[Frame, ...]] = Counter()
    for share in shares:
        for origin, size in share.finding.kept.items():
            kept[cast(tuple[Frame, ...], origin.frames)] += size
    largest = max(shares, key=lambda share: share.rank)
    stacks = sorted(kept.items(), key=lambda stack: -stack[1])[:_MAX_STACKS_OF_A_SITE]
    frames, _ = stacks[0]
    called = frames[: frames.index(frame)]
    return Site(
        line=replace(frame.as_line(), bytes=kept.total()),
        blocks=sum(share.finding.blocks for share in shares),
        growth_bytes_per_s=int(sum(share.finding.bytes_per_s for share in shares)),
        stacks=_numbered(dict(stacks), frame, numbers),
        memory=memory,
        allocator=ALLOCATORS[largest.layer],
        pid=largest.pid,
        library=own_frame([frame.as_line() for frame in called]),
        modules=_modules(frames),
        bound=bound_of(largest.layer, largest.finding.bytes_per_s, largest.signs),
    )


def _modules(frames: Sequence[Frame]) -> list[str]:
    """Name the classes of the innermost torch modules on a stack."""
    owners = [frame.owner for frame in frames if frame.function == "forward" and frame.owner]
    return owners[:_MAX_MODULES]


def _numbered(kept: Mapping[tuple[Frame, ...], int], own: Frame, numbers: dict[Frame, int]) -> list[Stack]:
    """List stacks with their frames as numbers. A new frame is added to `numbers`."""
    stacks = []
    for frames, size in kept.items():
        indices = [numbers.setdefault(frame, len(numbers)) for frame in frames]
        stacks.append(Stack(size, indices, frames.index(own)))
    return stacks
