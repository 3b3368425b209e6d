"""A host of any size on a clock of its own, driven through the real policy as the daemon's loop drives it."""

import dataclasses
import itertools

from watchdogd.base.proc import Stat, Usage
from watchdogd.config import Config
from watchdogd.daemon.gate.rules import Headroom, Outcome, margin_bytes, verdict
from watchdogd.daemon.stop.blame import RANKS, Standing, largest, runs
from watchdogd.daemon.stop.judge import Scene, StopJudge
from watchdogd.daemon.view.forecast import is_growing
from watchdogd.daemon.view.trend import Trend
from watchdogd.host.memory import footprint
from watchdogd.host.model import Footprint, GpuUse, Job, Process
from watchdogd.host.sensors.host import Level, Pressure
from watchdogd.host.series import Series
from watchdogd.host.thresholds import Thresholds

SPARK_BYTES = 127600524 * 1024
_pids = itertools.count(100)


def new_process(name, parent=None, gpu=False):
    pid = next(_pids)
    stat = Stat(pid, name, "S", parent.pid if parent else 1, pid, pid, -1, 0, 1, 0, False)
    return Process(stat, parent, usage=Usage(), gpu=GpuUse() if gpu else None, growth=Series())


class Host:
    def __init__(self, available, total=SPARK_BYTES, swap=0, zram=0, unified=True, **settings):
        self.thresholds = Thresholds.of(dataclasses.replace(Config(), **settings), total, unified)
        self.available = available
        self.swap = swap
        self.zram = zram
        self.swappable = 0
        self.trend = Trend(self.thresholds, self._level(), Pressure(0.0, 0))
        self.judge = StopJudge(self.trend)
        self.longest_pause_s = Config.stop_pause_s
        self.standings = {}
        self.idle = set()
        self.paused = []
        self.paused_at_once = []
        self.passes = 0
        self.reclaims = 0
        self.gated = True
        self.stall_share = 0.0
        self.reclaiming = True
        self.now = 1000.0
        self.jobs = []
        self.log = []
        self._pressure = Pressure(0.0, 0)
        self._due = self.now
        self._counted = {}

    def job(self, name, gpu=True, device=0, anonymous=0, rank="normal", may_end=True):
        """Add a job of one process. What it starts with was there before the daemon, and so is no growth."""
        process = new_process(name, gpu=gpu)
        process.usage = Usage(anonymous=anonymous)
        self.swappable += anonymous
        if gpu:
            process.gpu.account = process.gpu.account._replace(device=device)
        self._counted[process] = process.footprint = footprint(process, self.thresholds.unified)
        process.job = Job(process, [process])
        self.jobs.append(process.job)
        self.standings[process.job] = Standing(may_end, RANKS.index(rank))
        return process

    def child(self, parent, name):
        process = new_process(name, parent)
        process.job = parent.job
        process.job.members.append(process)
        return process

    def allocate(self, process, size, kind="device", **headroom):
        """Make a call through the gate, and return its outcome."""
        thresholds = self.thresholds
        host_size = size if thresholds.unified or kind == "pinned" else 0
        margin = margin_bytes("normal", is_growing(self.now, process.job, thresholds), thresholds)
        room = self.available - thresholds.reserve_bytes
        outcome = verdict(size, host_size, margin, Headroom(room, room, **headroom), [], True).outcome
        if outcome == Outcome.ADMIT:
            account = process.gpu.account
            process.gpu.account = account._replace(**{kind: getattr(account, kind) + size})
            self.available -= host_size
            self._due = min(self._due, self.now)  # the probe wakes the loop
        elif outcome == Outcome.REFUSE:
            self._count()
            process.job.record_refusal(largest(runs(process.job.growth.peaks, self.now)), size)
        return outcome

    def fault(self, process, size, locked=False):
        """Grow by anonymous memory. Once RAM is gone, it pushes out whatever is not locked."""
        if process.job in self.paused:
            return
        process.usage = process.usage._replace(anonymous=process.usage.anonymous + size)
        if not locked:
            self.swappable += size
        spilled = min(self.swap, self.swappable, max(0, size - self.available))
        self.available += spilled - size
        self.swap = self.swap - spilled
        self.swappable = self.swappable - spilled

    def take_unseen(self, process, size):
        """Grow where no figure shows. With no process, the cause is outside all jobs."""
        if not process or process.job not in self.paused:
            self.available -= size

    def run(self, seconds, step=lambda: None, every=0.01):
        """Call `step` at each interval, until it returns true. Return early with a ruling that has a verdict."""
        for _ in range(round(seconds / every)):
            if self.now >= self._due and (ruling := self._pass()) and ruling.verdict:
                return ruling
            self.now += every
            stalled_s, reclaims, *_ = self._pressure
            if self.stall_share:
                if self.reclaiming:
                    reclaims += 1
                self._pressure = Pressure(stalled_s + every * self.stall_share, reclaims)
            if step() is True:
                break
        return None

    def victim(self, *arguments, **options):
        """Run, and return the job that is to be ended, if any."""
        ruling = self.run(*arguments, **options)
        return ruling.verdict.victim if ruling else None

    def end(self, job, returned_bytes):
        self.jobs.remove(job)
        self.available += returned_bytes
        self.trend.observe(self.now, self._level(), self._pressure)
        self.judge.start_afresh(self.now)

    def let_go(self):
        self.judge.let_go(self.now)
        self.paused = []

    def sense(self):
        """Bring the host's trend and the jobs' growth up to date."""
        self.trend.observe(self.now, self._level(), self._pressure)
        self._count()

    def _level(self):
        return Level(self.available, self.swap + self.zram, self.swap, swappable=self.swappable)

    def _count(self):
        for job in self.jobs:
            for process in job.members:
                process.footprint = footprint(process, self.thresholds.unified)
                change = process.footprint.minus(self._counted.get(process, Footprint()))
                self._counted[process] = process.footprint
                job.growth.add(self.now, change)
                if change.total:
                    process.growth.record(self.now, process.growth.latest + change.total)

    def _pass(self):
        self.passes += 1
        self.sense()
        self.reclaims += self.judge.falls.claim_reclaim(self.now)
        work = {job: 0 if job in self.idle else 1 for job in self.jobs}
        scene = Scene(
            self.now, self.jobs, self.gated, self.standings.get, lambda: work, self.longest_pause_s, lambda: True
        )
        self.paused_at_once = self.judge.observe(scene)
        ruling = self.judge.rule(scene)
        self.paused = ruling.paused if ruling else []
        assert set(self.paused_at_once) <= set(self.paused), "a job was frozen only to be thawed by the ruling"
        self._due = self.now + (0 if ruling else self.trend.sleep_s(self.now))
        if ruling:
            self.log.append(ruling)
        return ruling
