"""A scene that is running on a simulated GPU of its own: its steps, its phase and its memory."""

import contextlib
import itertools
import statistics
import time

import psutil

from tests.live.rig import wait_for
from tests.real.bench import DEADLINE_S
from tests.real.public_leaks import catalogue
from watchdogd.base.units import KIB

# Allocators, workers and caches have settled by then, as in a job that somebody has begun to wonder about.
WARM_UP_S = 6


def _sum_fields(path, *names):
    """Add up some fields of a file in the format of /proc/meminfo, in bytes."""
    with open(path) as lines:
        return KIB * sum(int(line.split()[1]) for line in lines if line.split(":")[0] in names)


class RunningScene:
    def __init__(self, leak, bench, built):
        self._bench = bench
        (bench.folder / "steps").write_text("")
        self._job = catalogue.start(leak, bench, built)
        self._phase = "cured"
        self._warm_up()
        (self._main,) = psutil.Process(self._job.process.pid).children()
        self.pid = self._main.pid

    @property
    def errors(self):
        return self._job.errors

    @property
    def has_ended(self):
        return self._job.process.poll() is not None

    def start_leaking(self):
        (self._bench.folder / "leak").touch()
        self._phase = "leaking"
        self._warm_up()

    def _warm_up(self):
        wait_for(lambda: self.has_ended or self._step_times(), "the first step", DEADLINE_S)
        time.sleep(WARM_UP_S)
        assert not self.has_ended, f"the scene ended while nothing watched it:\n{self.errors[-3000:]}"

    def _step_times(self):
        """Return when each step of this phase ended, on the monotonic clock."""
        *whole_lines, _ = (self._bench.folder / "steps").read_text().split("\n")
        steps = [line.split() for line in whole_lines]
        return [float(ended) for phase, ended in steps if phase == self._phase]

    def longest_delay_s(self, since):
        """Return by how much the longest step since then, the unfinished one included, exceeded the median step."""
        steps = list(itertools.pairwise([*self._step_times(), time.monotonic()]))
        usual_s = statistics.median(end - start for start, end in steps)
        return max(end - start for start, end in steps if end > since) - usual_s

    def memory_bytes(self):
        """Measure what the job's processes take of the simulated GPU and of real RAM, without asking the daemon."""
        meminfo = self._bench.gpu.proc_root / "meminfo"
        total = _sum_fields(meminfo, "MemTotal") - _sum_fields(meminfo, "MemAvailable")
        for process in [self._main, *self._main.children(recursive=True)]:
            # A compiler that JAX has started may be gone by now.
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                total += _sum_fields(f"/proc/{process.pid}/smaps_rollup", "Pss_Anon", "Pss_Shmem")
        return total
