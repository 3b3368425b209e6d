"""The memory model against drawn hosts, whose every byte is known, and which it sees only as the sensors would."""

import mmap
import random
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.unit.policy_host import new_process
from watchdogd.base.proc import Usage
from watchdogd.base.units import GIB, MIB
from watchdogd.daemon.gate import limits
from watchdogd.daemon.gate.rules import Headroom, Outcome, verdict
from watchdogd.daemon.view import managed
from watchdogd.daemon.view.residency import rest_s
from watchdogd.host import attribution, memory
from watchdogd.host.model import Accounting
from watchdogd.host.sensors import smaps
from watchdogd.host.sensors.cgroups import Placement, memory_max
from watchdogd.host.sensors.host import Host
from watchdogd.kernel.layout import Account

RESERVE = GIB
LIBRARIES = 300 * MIB  # that each job has mapped


@dataclass
class TrueJob:
    device: int
    context: int
    pinned: int
    untouched: int
    touched: int
    anonymous: int
    locked: int
    shared: int
    may_swap: bool

    @property
    def ram(self):
        return self.device + self.context + self.pinned + self.touched + self.anonymous + self.locked + self.shared


class TrueHost:
    """Written from the kernel's and the drivers' accounting, and with none of the model's code."""

    def __init__(self, rng):
        def some(most_gib, least=0):
            """Draw a size, which half of the time is the least."""
            return least + rng.choice([0, rng.randrange(most_gib * 1024)]) * MIB

        def some_job():
            return TrueJob(
                device=some(20, 64 * MIB),
                context=some(1),
                pinned=some(6),
                untouched=some(100),
                touched=some(8),
                anonymous=some(8),
                locked=some(8),
                shared=some(4),
                may_swap=rng.random() < 0.7,
            )

        self.accounting = rng.choice(list(Accounting))
        self.pins_shared = rng.random() < 0.5
        self.jobs = [some_job() for _ in range(rng.randrange(4))]
        self.free = some(30, GIB)
        self.cache = some(20)
        self.tmpfs = some(9)
        self.huge = some(4)
        self.firmware = some(3)
        self.cma = some(9)
        self.arc_min = some(4)
        self.arc_spare = some(56)
        self.zram = some(4)
        self.zram_free = some(8)
        self.disk_free = some(64)
        others = self.tmpfs + self.huge + self.firmware + self.arc_min + self.arc_spare + self.zram
        self.total = self.free + self.cma + self.cache + others + sum(job.ram for job in self.jobs)

    def user_pins(self, job):
        return job.pinned if self.pins_shared else 0

    def nvml(self, job):
        return job.device + job.context + job.pinned - self.user_pins(job)

    def most_for_a_call(self):
        movable = self.tmpfs + sum(job.anonymous + job.shared for job in self.jobs if job.may_swap)
        return self.free + self.cache + self.arc_spare + min(self.disk_free, movable) - RESERVE

    def write_proc(self, root):
        shmem = self.tmpfs + sum(job.shared + self.user_pins(job) for job in self.jobs)
        anonymous = sum(job.anonymous for job in self.jobs)
        locked = sum(job.locked for job in self.jobs)
        swap = self.zram_free + self.disk_free
        fields = {
            "MemTotal": self.total,
            "MemFree": self.free + self.cma,
            "CmaTotal": self.cma,
            "CmaFree": self.cma,
            "MemAvailable": self.free + self.cma + self.cache,
            "Cached": self.cache + shmem,
            "Shmem": shmem,
            "Active(anon)": anonymous,
            "Inactive(anon)": shmem,
            "Inactive(file)": self.cache,
            "AnonPages": anonymous + locked,
            "Unevictable": locked,
            "Hugetlb": self.huge,
            "SwapTotal": swap + 3 * self.zram,
            "SwapFree": swap,
        }
        used = (3 * self.zram) >> 10
        arc = self.arc_min + self.arc_spare
        files = {
            "meminfo": "".join(f"{name}: {size >> 10} kB\n" for name, size in fields.items()),
            "vmstat": f"nr_zspages {self.zram // mmap.PAGESIZE}\n",
            "swaps": f"Name\n/dev/zram0 p {used + (self.zram_free >> 10)} {used} 5\n/s f {self.disk_free >> 10} 0 1\n",
            "spl/kstat/zfs/arcstats": f"l2_size 4 7\nc_min 4 {self.arc_min}\nsize 4 {arc}\ndata_size 4 9\n",
        }
        for name, text in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)

    def write_cgroup(self, job, folder):
        listed = job.anonymous + job.shared + self.user_pins(job)
        charged = job.touched
        if self.accounting is Accounting.SHARED:
            charged += self.nvml(job)
        folder.mkdir()
        (folder / "memory.max").write_text(str(self.total))
        (folder / "memory.current").write_text(str(listed + job.locked + charged))
        (folder / "memory.stat").write_text(f"kernel {charged}\ninactive_anon {listed}\nunevictable {job.locked}\n")

    def usage(self, job):
        added = {self.accounting: self.nvml(job)}
        return Usage(
            anonymous=job.anonymous + job.locked + added.get(Accounting.ANONYMOUS, 0),
            shared=job.shared + self.user_pins(job) + added.get(Accounting.SHARED, 0),
            file=LIBRARIES + job.touched,
            locked=job.locked,
        )

    def smaps(self, job):
        own = job.anonymous + job.locked
        mappings = [("[heap]", own, own), ("/lib/libtorch.so", LIBRARIES, 0), ("/dev/nvidia-uvm", job.touched, 0)]
        mappings += [("/dev/zero (deleted)", job.shared + self.user_pins(job), 0)]
        text = "".join(
            f"7f00-7f01 rw-s 0 00:05 9 {name}\nRss: {rss >> 10} kB\nPss: 1 kB\nAnonymous: {anon >> 10} kB\n"
            for name, rss, anon in mappings
        )
        return smaps.Reading(self.usage(job), smaps.parse(text.encode().splitlines()), self.usage(job))


def observed(truth, job, number, pins_shared=True):
    """Build a job's process as the daemon has it once smaps and NVML have each answered twice."""
    process = new_process("job", gpu=True)
    gpu = process.gpu
    process.usage = truth.usage(job)
    process.placement = Placement(f"/{number}", f"/{number}", may_swap=job.may_swap)
    gpu.account = Account(
        device=job.device, pinned=job.pinned, managed=job.untouched + job.touched, counted=job.device + job.pinned
    )
    gpu.touched = managed.confirm(gpu, process.usage.file, truth.smaps(job))
    gpu.nvml_bytes = truth.nvml(job)
    for _ in range(2):
        gpu.accounting = memory.accounting_of(truth.smaps(job), memory.driver_held(gpu))
        found = memory.pins_shared(process)
        gpu.pins_shared = pins_shared if found is None else found
        gpu.other_bytes = memory.other_bytes(process, gpu.account, True)
    return process


def drawn(seed):
    truth = TrueHost(random.Random(seed))
    # An earlier job has pinned more than its context and its shared memory, which settles where this host has it.
    pins_shared = observed(truth, TrueJob(GIB, GIB // 2, 4 * GIB, 0, 0, GIB, 0, GIB, True), 0).gpu.pins_shared
    processes = [observed(truth, job, number, pins_shared) for number, job in enumerate(truth.jobs)]
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        truth.write_proc(root)
        for number, job in enumerate(truth.jobs):
            truth.write_cgroup(job, root / str(number))
        host = Host(root)
        host.unified = True
        maxes = {f"/{number}": memory_max(f"/{number}", root) for number in range(len(processes))}
        return truth, processes, host.meminfo(), host.level(), maxes


@pytest.fixture(scope="module")
def hosts():
    return list(map(drawn, range(200)))


def test_each_job_holds_what_it_really_holds_whatever_the_driver_counts(hosts):
    for truth, processes, _, _, maxes in hosts:
        groups = limits.groups(processes, (), truth.total, maxes).values()
        for job, process, group in zip(truth.jobs, processes, groups, strict=True):
            assert process.gpu.accounting is truth.accounting
            assert memory.footprint(process, True).total == job.ram
            assert group.charged_bytes + limits.used_bytes(process) == job.ram


def test_the_parts_sum_to_memtotal_and_only_the_firmware_is_unexplained(hosts):
    for truth, processes, meminfo, _, _ in hosts:
        parts = attribution.breakdown(meminfo, processes, True)
        assert sum(parts.values()) == truth.total
        assert (parts["unexplained"], parts["cache"]) == (truth.firmware, truth.cache + truth.arc_spare)
        gpu_parts = [size for name, size in parts.items() if name.startswith("gpu_")]
        assert sum(gpu_parts) == sum(process.gpu_bytes for process in processes)
        assert attribution.unheld(meminfo, parts, processes) == {
            "tmpfs": truth.tmpfs,
            "huge_pages": truth.huge,
            "driver_pool": 0,
            "kernel": parts["kernel"] - truth.huge,
            "unexplained": truth.firmware,
        }


def test_a_call_that_fits_is_admitted_or_has_room_made_and_one_that_cannot_is_refused(hosts):
    outcomes = set()
    for truth, processes, _, level, _ in hosts:
        level = memory.without_unswappable(level, sum(map(memory.unswappable, processes)))
        room = memory.room_for_call(level) - RESERVE
        headroom = Headroom(room, room, evictable=level.arc + memory.swap_room(level))
        at_once = truth.free + truth.cache - RESERVE
        most = truth.most_for_a_call()
        assert verdict(at_once, at_once, 0, headroom, [], True).outcome == Outcome.ADMIT
        assert verdict(most + 1, most + 1, 0, headroom, [], True).outcome == Outcome.REFUSE
        outcome = verdict(most, most, 0, headroom, [], True).outcome
        outcomes.add(outcome)
        assert outcome == (Outcome.ADMIT if most == at_once else Outcome.EVICT)
    assert outcomes == {Outcome.ADMIT, Outcome.EVICT}


@pytest.mark.parametrize(("took_s", "calm_s"), [(0.001, 0.1), (0.1, 5), (1, 10), (20, 20)])
def test_a_slow_reading_of_smaps_does_not_leave_the_figures_stale_for_long(took_s, calm_s):
    assert rest_s(took_s, is_urgent=False) == calm_s
    assert rest_s(took_s, is_urgent=True) == max(0.1, took_s)
