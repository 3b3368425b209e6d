"""What counts as a leak, from a job's allocations and frees and its measured growth."""

import itertools
import os
import random
from collections import deque
from pathlib import Path

import pytest

from watchdogd.base import libc
from watchdogd.daemon.incidents.open_incidents import Draft
from watchdogd.daemon.leaks.balance_rules import Evidence, balance, measure
from watchdogd.daemon.leaks.bound_rules import Signs, bound_of
from watchdogd.daemon.leaks.floor_rules import Account, FloorTrend
from watchdogd.daemon.leaks.layer_rules import Layer
from watchdogd.daemon.leaks.pace_rules import Need, Spent, has_seen_enough, need_of, should_probe
from watchdogd.daemon.leaks.ram_files import RamFiles, list_open, ram_devices
from watchdogd.daemon.leaks.result import ProcessBooks, add_books
from watchdogd.daemon.leaks.rules import Finding, Origin, Tally
from watchdogd.evidence.incidents import Incident, Line
from watchdogd.evidence.leaks import Balance, Watch

MIB = 1 << 20
ORIGINS = {name: Origin(name) for name in ("step", "scratch", "buffer")}


class Job:
    """Its loop runs `step` beside a larger tensor that it soon drops."""

    def __init__(self):
        self.now = 0
        self.tally = Tally(0)
        self._addresses = itertools.count(1 << 40, 1 << 32)

    def make(self, size, site="step"):
        address = next(self._addresses)
        self.tally.allocated(self.now, address, size, ORIGINS[site])
        return address, size

    def made_earlier(self, size):
        return next(self._addresses), size

    def drop(self, block):
        self.tally.freed(self.now, *block)

    def growth(self, step, rounds=60, round_s=1):
        for _ in range(rounds):
            scratch = self.make(500 * MIB, "scratch")
            step()
            self.now += round_s
            self.drop(scratch)
        return {found.site: found.bytes_per_s for found in self.tally.findings(self.now) if found.bytes_per_s}


@pytest.mark.parametrize(("rounds", "round_s"), [(600, 0.01), (60, 1), (6, 3)])
def test_blocks_that_pile_up_leak_at_their_rate(rounds, round_s):
    job = Job()
    assert job.growth(lambda: job.make(MIB), rounds, round_s) == {"step": pytest.approx(MIB / round_s, rel=0.1)}


@pytest.mark.parametrize("gains", [[MIB], [MIB, 2048, 512]], ids=["alone", "beside small ones"])
def test_a_block_that_is_replaced_by_ever_larger_ones_leaks(gains):
    job = Job()
    blocks = {gain: job.made_earlier(100 * gain) for gain in gains}

    def step():
        for gain, old in blocks.items():
            blocks[gain] = job.make(old[1] + gain)
            job.drop(old)

    assert job.growth(step) == {"step": pytest.approx(MIB, rel=0.1)}


def test_a_short_watch_finds_a_leak_that_has_not_had_time_to_gain_a_mebibyte():
    job = Job()
    assert list(job.growth(lambda: job.make(MIB // 32), rounds=20, round_s=0.1)) == ["step"]
    assert growing(MIB // 3, seconds=2).grown_bytes


def test_a_load_that_ends_is_no_leak():
    job = Job()
    left = iter(range(30))
    assert job.growth(lambda: next(left, None) is None or job.make(MIB)) == {}


@pytest.mark.parametrize("length", [1, 8, 500])
@pytest.mark.parametrize("spread", [0, MIB, 100 * MIB])
def test_a_full_buffer_that_turns_over_is_no_leak(length, spread):
    for seed in range(40):
        job = Job()
        rng = random.Random(seed)
        buffer = deque(job.made_earlier(MIB + rng.randint(0, spread)) for _ in range(length))

        def step(job=job, rng=rng, buffer=buffer):
            buffer.append(job.make(MIB + rng.randint(0, spread)))
            job.drop(buffer.popleft())

        assert job.growth(step) == {}, seed


def test_a_leak_is_told_from_a_larger_buffer_that_turns_over_beside_it():
    job = Job()
    buffer = deque(job.made_earlier(16 * MIB) for _ in range(500))

    def step():
        buffer.append(job.make(16 * MIB, "buffer"))
        job.drop(buffer.popleft())
        job.make(MIB)

    assert job.growth(step) == {"step": pytest.approx(MIB)}


def measured(level_at, seconds=10):
    account = Account(0, level_at(0))
    for tenth in range(1, 10 * seconds + 1):
        account.record(tenth / 10, int(level_at(tenth / 10)))
    return measure([account], seconds)


def growing(bytes_per_s, seconds=10):
    return measured(lambda now: now * bytes_per_s, seconds)


def leak(site, bytes_per_s):
    return Evidence([Finding(site, {ORIGINS[site]: MIB}, 1, bytes_per_s, True)])


def leaking(books):
    return [found.site for found in books.leaks]


def test_the_line_that_grows_a_pool_is_not_blamed_for_what_another_keeps_in_it():
    evidence = {Layer.TENSORS: leak("step", 9 * MIB), Layer.DRIVER: leak("scratch", 10 * MIB)}
    books = balance("gpu", growing(10 * MIB), evidence)
    assert (leaking(books), books.unexplained_bytes) == (["step"], 0)


def test_nor_is_it_blamed_while_tensors_grow_at_a_line_that_is_not_yet_known():
    evidence = {Layer.TENSORS: Evidence(handed_out=growing(9 * MIB)), Layer.DRIVER: leak("scratch", 10 * MIB)}
    books = balance("gpu", growing(10 * MIB), evidence)
    assert (leaking(books), books.unexplained_bytes) == ([], pytest.approx(100 * MIB, rel=0.05))


def test_no_line_leaks_in_a_process_that_does_not_grow():
    assert leaking(balance("host", growing(0), {Layer.ARRAYS: leak("buffer", MIB)})) == []


def test_what_a_small_leak_leaves_unexplained_is_counted_and_searched_for():
    books = balance("host", growing(10 * MIB), {Layer.ARRAYS: leak("step", 2 * MIB)})
    assert books.unexplained_bytes == pytest.approx(80 * MIB, rel=0.05)
    assert need_of(Layer.MALLOC, books) is Need.SEARCH


@pytest.mark.parametrize("bytes_per_s", [0, MIB])
def test_malloc_is_left_alone_unless_growth_is_unexplained(bytes_per_s):
    books = balance("host", growing(bytes_per_s), {Layer.ARRAYS: leak("step", MIB)})
    assert need_of(Layer.MALLOC, books) is Need.NOTHING


@pytest.mark.parametrize("at", [0.5, 5, 9.9])
def test_one_step_up_is_growth_whenever_it_comes(at):
    assert measured(lambda now: 100 * MIB * (now >= at)).grown_bytes == 100 * MIB


@pytest.mark.parametrize("is_held", [lambda now: now % 1 > 0.5, lambda now: now != 3], ids=["half", "nearly always"])
def test_a_loops_own_memory_is_not_growth(is_held):
    assert measured(lambda now: 100 * MIB * is_held(now)).grown_bytes == 0


@pytest.mark.parametrize(
    ("level_at", "rounds", "enough_s"),
    [
        (lambda now: 0, 100, 10),
        (lambda now: 0, 0, 30),
        (lambda now: 0, 3, None),
        (lambda now: 100 * MIB * (now >= 2), 100, 22),
        (lambda now: now * MIB, 100, None),
    ],
    ids=["flat", "idle", "slow steps", "one step up", "unexplained"],
)
def test_a_watch_with_no_leak_goes_on_while_more_could_come(level_at, rounds, enough_s):
    def is_enough(seconds):
        return has_seen_enough([balance("host", measured(level_at, seconds), {})], rounds, True, seconds)

    assert next(filter(is_enough, range(1, 60)), None) == enough_s


@pytest.mark.parametrize(
    ("level_at", "seconds", "is_enough", "words"),
    [
        (lambda now: now * 1000, 10, True, "found no leak"),
        (lambda now: 500_000 * (now > 4), 10, True, "found no leak"),
        (lambda now: now * 80_000, 10, False, "too little to judge"),
        (lambda now: now * 80_000, 30, False, "unexplained"),
        (lambda now: now * 13_000, 10, True, "has settled. Its host memory still creeps up by 1.0 GiB a day."),
        (lambda now: now * 13_000, 120, True, "has settled. Its host memory still creeps up by 1.0 GiB a day."),
        (lambda now: min(now // 4, 4) * 16 * MIB, 30, False, "unexplained"),
        (lambda now: min(now // 4, 4) * 16 * MIB, 37, True, "has settled. Its host memory grew by 64.0 MiB, and then"),
        (lambda now: now // 30 * 16 * MIB, 115, False, "unexplained"),
    ],
    ids=[
        "a few pages",
        "a small step",
        "slow leak",
        "later",
        "creep",
        "long creep",
        "warming up",
        "warm",
        "rare steps",
    ],
)
def test_growth_that_has_ended_or_only_creeps_is_told_as_such_and_never_as_no_leak(level_at, seconds, is_enough, words):
    books = [balance("host", measured(level_at, seconds), {})]
    watch = Watch(pid=1, pids=[1], seconds=seconds, rounds=500, tensors=0, driver_calls=0)
    add_books(watch, [ProcessBooks(1, books)])
    assert has_seen_enough(books, 500, True, seconds) == is_enough
    assert words in watch.verdict()


@pytest.mark.parametrize(
    ("layer", "kept", "read", "mapped", "bound"),
    [
        (Layer.TENSORS, 100 * MIB, 110 * MIB, 0, "input"),
        (Layer.TENSORS, 10 * MIB, 110 * MIB, 0, ""),
        (Layer.PAGES, MIB, 0, 0, "buffer"),
        (Layer.PAGES, MIB, 0, MIB, ""),
        (Layer.PAGES, MIB // 8, 0, 0, ""),
        (Layer.PAGES, MIB, 0, None, ""),
    ],
    ids=["load", "leak beside a dataset", "buffer", "new pages", "within one arena", "a fork's copies"],
)
def test_growth_is_bounded_only_if_it_matches_the_input_or_needs_no_new_address_space(layer, kept, read, mapped, bound):
    def trend(bytes_per_s):
        return FloorTrend(4 * bytes_per_s, bytes_per_s, rising_parts=3 if bytes_per_s else 0, start=1, end=5)

    assert bound_of(layer, kept, Signs(trend(read), None if mapped is None else trend(mapped))) == bound


def test_an_open_file_in_ram_counts_once_in_a_job_and_only_for_what_is_written_and_not_mapped():
    with open(libc.memfd_create("kept"), "wb", buffering=0) as memfd, open(os.dup(memfd.fileno()), "wb"):
        memfd.write(bytes(4 * MIB))
        memfd.truncate(100 * MIB)
        info = os.fstat(memfd.fileno())
        files = [file for file in list_open(os.getpid()) if file.inode == info.st_ino]
    devices = ram_devices(Path("/proc/self/mountinfo").read_bytes())
    assert os.stat("/dev/shm").st_dev in devices
    job = RamFiles()
    assert job.unmapped_bytes(1, files, devices, {}) == 4 * MIB
    assert job.unmapped_bytes(2, files, devices, {}) == 0
    assert job.unmapped_bytes(1, files, devices, {(info.st_dev, info.st_ino): MIB}) == 3 * MIB
    assert job.unmapped_bytes(1, [], devices, {}) == 0
    assert job.unmapped_bytes(2, files, devices, {}) == 4 * MIB


@pytest.mark.parametrize("need", [Need.LOOKOUT, Need.SEARCH])
@pytest.mark.parametrize("slowdown", [0.3, 3])
def test_probes_that_slow_a_job_take_under_a_twentieth_of_a_watch(need, slowdown):
    cost_s = 0
    is_probing = True
    for tick in range(1000):
        is_probing = should_probe(need, is_probing, Spent(cost_s, tick * 0.02, 20))
        if is_probing:
            cost_s += 0.02 * slowdown / (1 + slowdown)
    assert 0.4 < cost_s < 0.75


@pytest.mark.parametrize(
    ("rounds", "books", "words"),
    [
        (50, [], "found no leak: each process grew by less than 1.0 MiB in that time."),
        (2, [], "saw no growth, but too few rounds"),
        (
            50,
            [Balance(memory="host", pid=1, grown_bytes=MIB, growth_bytes_per_s=0, unexplained_bytes=MIB)],
            "could not",
        ),
        (0, None, "found no line that keeps GPU memory."),
    ],
)
def test_no_leak_is_said_only_of_a_job_that_worked_and_did_not_grow(rounds, books, words):
    watch = Watch(pid=1, pids=[1], seconds=10, rounds=rounds, tensors=0, driver_calls=0, books=books)
    assert watch.verdict().startswith(f"A watch of 10 s {words}")


@pytest.mark.parametrize(("details", "function"), [({"leak_bytes_per_s": MIB}, "leak"), ({}, "sleep")])
def test_a_late_dump_does_not_replace_the_line_that_leaks(details, function):
    record = Incident(id="1", kind="warning", pid=1, uid=0, time=0, summary="", details=details)
    record.line = Line("train.py", 1, "leak")
    Draft(record, None, None).found(Line("train.py", 2, "sleep"))
    assert record.line.function == function
