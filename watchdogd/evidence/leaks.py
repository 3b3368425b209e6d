"""What a leak watch found. It is stored with an incident as leaks.json."""

import logging
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from watchdogd.base.units import MIB, format_duration, format_size
from watchdogd.evidence.incidents import Line
from watchdogd.evidence.stored import read_json

LEAKS = "leaks.json"
FORMAT_VERSION = 1
# How long a watch may take.
SHORTEST_S = 1
LONGEST_S = 120
ENOUGH_ROUNDS = 10  # of the job's loop, to say that it does not leak
NOISE_BYTES = MIB  # less than this in a whole watch is too little to judge
# Memory that gains less than the noise in this time has settled. Healthy Lightning jobs creep up at a quarter to a half
# of that pace, with their bookkeeping and the garbage that waits for a full collection.
SETTLED_AFTER_S = 20
_DAY_S = 86400
_WORTH_TELLING_SHARE = 0.1  # of what a leak keeps. Beside it, less unexplained growth is left to the JSON.
_MOST_FRAMES = 256  # twice what the probes record of a stack
log = logging.getLogger(__name__)

Memory = Literal["gpu", "pinned", "host", "shared"]
MEMORY_NAMES = {"gpu": "GPU memory", "pinned": "pinned memory", "host": "host memory", "shared": "shared memory"}
# What will end a line's growth: the end of its input, as in a load, or of a buffer that it fills. Empty for a leak.
Bound = Literal["", "input", "buffer"]
_BOUNDS = {
    "input": "The job reads as much, so this looks like a load, which ends with its input.",
    "buffer": "That was allocated before the watch, so this looks like a buffer, which stops growing once it is full.",
}
# What may lie behind steady growth that no line explains.
_ADVICE = {
    "gpu": "If a longer watch finds no line, look for streams, graphs, handles or kernels that are made repeatedly.",
    "host": "If malloc's heap is fragmented, MALLOC_MMAP_THRESHOLD_=65536 ends it. Otherwise try memray.",
    "shared": "Look for batches that are kept from DataLoader workers, and for open memfds and files in /dev/shm.",
}


class Stack(msgspec.Struct):
    bytes: int
    frames: list[int]  # of the watch's `frames`, the innermost first
    own: int  # the place of the site's line among them


class Site(msgspec.Struct):
    line: Line  # with the bytes that it allocated during the watch, and keeps
    blocks: int  # an estimate for those under 32 KiB, which are sampled
    growth_bytes_per_s: int  # 0 unless it leaks
    stacks: list[Stack]  # the largest first
    memory: Memory = "gpu"
    allocator: str = ""  # torch, pool, cuda, numpy, malloc, mmap, or pages that the line was first to touch
    pid: int = 0  # the process in which it keeps most
    library: Line | None = None  # the library's function that the line calls, and that allocates
    modules: list[str] = []  # the classes of the torch modules that were running, the innermost first
    bound: Bound = ""


class Balance(msgspec.Struct, kw_only=True):
    """How one kind of the job's memory was measured to grow. Pinned memory counts with the GPU's."""

    memory: Memory
    pid: int  # the process with most that is unexplained, or else with most growth
    grown_bytes: int
    growth_bytes_per_s: int  # 0 unless it grew steadily
    unexplained_bytes: int  # what the lines that leak do not account for


class Watch(msgspec.Struct, kw_only=True):
    version: int = FORMAT_VERSION
    pid: int
    pids: list[int] = []  # the processes that were probed
    seconds: float
    rounds: int = 0  # of the job's loop, at least
    tensors: int  # how many were allocated on the GPU while the probes were in
    driver_calls: int  # allocations that were not for torch's pool
    notes: list[str] = []
    books: list[Balance] | None = None  # the kinds that grew, the largest first. The first release did not measure.
    creep_bytes: int = 0  # growth that went on, but was too little for the books
    settled: list[Balance] = []  # growth that has ended, or is as slow as a healthy job's. It is not in the books.
    sites: list[Site] = []  # those that leak first, the fastest at the top
    frames: list[Line] = []

    @property
    def leak(self) -> Site | None:
        return next((site for site in self.sites if site.growth_bytes_per_s), None)

    def in_brief(self) -> "Watch":
        """Return a copy that has only the first site, and no stacks."""
        return replace(self, sites=[replace(site, stacks=[]) for site in self.sites[:1]], frames=[])

    def verdict(self) -> str:
        """Say what was found, and what grew with no line to explain it."""
        least_bytes = (self.leak.line.bytes or 0) * _WORTH_TELLING_SHARE if self.leak else 0
        books = self.books or ()
        unexplained = [self._unexplained(balance) for balance in books if balance.unexplained_bytes > least_bytes]
        if self.leak:
            rate = format_size(self.leak.growth_bytes_per_s)
            found = f"found a line that keeps {rate}/s of {MEMORY_NAMES[self.leak.memory]}."
            if self.leak.bound:
                found += f" {_BOUNDS[self.leak.bound]}"
        elif self.seconds < SHORTEST_S:
            found = "was too short to tell."
            unexplained = []
        elif unexplained:
            found = "could not name a line."
        elif self.books is None:
            found = "found no line that keeps GPU memory."
        elif self.creep_bytes:
            found = f"saw the job creep up by {format_size(self.creep_bytes)}, too little to judge. Watch for longer."
        elif self.settled:
            found = " ".join(["found that the job has settled.", *map(self._settled, self.settled)])
        elif self.rounds < ENOUGH_ROUNDS:
            found = "saw no growth, but too few rounds of a loop to be sure. Watch for longer, while the job works."
        else:
            found = f"found no leak: each process grew by less than {format_size(NOISE_BYTES)} in that time."
        return " ".join([f"A watch of {format_duration(self.seconds)}", found, *unexplained, *self.notes])

    def _settled(self, balance: Balance) -> str:
        memory = MEMORY_NAMES[balance.memory]
        if not balance.growth_bytes_per_s:
            grown = format_size(balance.grown_bytes)
            return f"Its {memory} grew by {grown}, and then stayed level. Watch again to see if that recurs."
        creeps = f"Its {memory} still creeps up by {format_size(balance.growth_bytes_per_s * _DAY_S)} a day."
        if self.seconds < LONGEST_S:
            return f"{creeps} If that matters, look for its line with --for={LONGEST_S}s."
        return f"{creeps} {_ADVICE.get(balance.memory, '')}"

    def _unexplained(self, balance: Balance) -> str:
        grew = f"The job's {MEMORY_NAMES[balance.memory]} grew by {format_size(balance.grown_bytes)}"
        if balance.unexplained_bytes < balance.grown_bytes:
            grew += f", of which {format_size(balance.unexplained_bytes)} is unexplained"
        else:
            grew += ", which is unexplained"
        if len(self.pids) > 1 or balance.pid != self.pid:
            grew += f", most of it in PID {balance.pid}"
        if balance.pid not in self.pids:
            return f"{grew}. That process was not probed, so watch again from its PID."
        if not balance.growth_bytes_per_s:
            return f"{grew}. The growth was not steady, so watch for longer to see if it comes again."
        return f"{grew}. {_ADVICE.get(balance.memory, '')}"


def read(folder: Path) -> Watch | None:
    """Read the watch that is stored with an incident, if any. A damaged one is reported and left out."""
    path = folder / LEAKS
    if not path.exists():
        return None
    try:
        record = read_json(path)
        if record.get("version") != FORMAT_VERSION:
            log.warning(f"Skipped: {path} has version {record.get('version')!r}. Read it with a newer release.")
            return None
        watch = msgspec.convert(record, Watch)
        _check_stacks(watch)
    except (OSError, ValueError) as error:
        log.warning(f"Skipped: {path} is damaged: {error}")
        return None
    return watch


def _check_stacks(watch: Watch) -> None:
    """Raise ValueError if a stack could not be printed or drawn."""
    for site in watch.sites:
        if not site.stacks:
            raise ValueError("a site has no stack")
        for stack in site.stacks:
            if stack.bytes <= 0 or not 0 <= stack.own < len(stack.frames) <= _MOST_FRAMES:
                raise ValueError("a stack's size or length is out of range")
            if not all(0 <= number < len(watch.frames) for number in stack.frames):
                raise ValueError("a stack names a frame that is not there")
