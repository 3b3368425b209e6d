"""For how long a leak that was found holds, and how it is stored."""

import itertools
import time
from types import SimpleNamespace

import pytest

from tests.unit.policy_host import new_process
from watchdogd.base import proc
from watchdogd.base.units import GIB, MIB
from watchdogd.daemon.incidents.known_leaks import KnownLeaks
from watchdogd.daemon.incidents.leak_rules import Progress
from watchdogd.evidence import known_leaks
from watchdogd.evidence.incidents import Line
from watchdogd.evidence.leaks import Site, Watch
from watchdogd.host import model

RATE = 20 * MIB


class Job:
    def __init__(self):
        self.now = 0
        self.size = 10 * GIB
        self.leak = Progress(RATE, 5, found_at=0, start_bytes=self.size - 5 * RATE, held_at=0, mark_bytes=self.size)

    def holds_through(self, seconds, *changes):
        """Change the size each second, by each of the changes in turn."""
        for change in itertools.islice(itertools.cycle(changes), seconds):
            self.now += 1
            self.size += change
            self.leak.follow(self.now, self.size, 64 * MIB)
            if not self.leak.holds(self.now):
                return False
        return True


@pytest.mark.parametrize("changes", [[RATE], [RATE // 2], [0, 0, 3 * RATE], [GIB + RATE, RATE - GIB]])
def test_a_leak_holds_while_its_job_grows_on(changes):
    assert Job().holds_through(3600, *changes)


@pytest.mark.parametrize("changes", [[0], [RATE // 20], [-RATE]])
def test_a_load_is_forgotten_soon_after_it_has_ended(changes):
    job = Job()
    assert job.holds_through(30, RATE)
    assert not job.holds_through(15, *changes)


def test_memory_that_only_comes_and_goes_does_not_keep_a_leak():
    assert not Job().holds_through(60, 256 * MIB, -256 * MIB)


def test_an_old_leak_outlasts_a_checkpoint_and_an_evaluation():
    job = Job()
    assert job.holds_through(1800, RATE)
    assert job.holds_through(2, 20 * GIB, -20 * GIB)
    assert job.holds_through(300, 0)
    assert job.holds_through(1800, RATE)


def test_a_refused_leak_holds_until_the_memory_is_given_back():
    job = Job()
    assert job.holds_through(30, RATE)
    job.leak.blocked_bytes = job.size
    assert job.holds_through(30, 0)
    job.size -= GIB
    assert not job.holds_through(20, 0)


def test_a_load_that_got_past_a_refusal_is_forgotten():
    job = Job()
    job.leak.blocked_bytes = job.size
    assert job.holds_through(30, RATE)
    assert not job.holds_through(15, 0)


def test_an_old_leak_is_soon_forgotten_once_the_memory_is_given_back():
    job = Job()
    assert job.holds_through(3600, RATE)
    job.size = GIB
    assert not job.holds_through(15, 0)


class Sweep:
    """A job whose driver runs one trial after another. The first trial has been found to leak, and then refused."""

    def __init__(self, state_dir):
        self.driver = new_process("sweep")
        self.driver.job = model.Job(self.driver, [self.driver])
        self.trial = self.start_trial()
        view = SimpleNamespace(size_of=lambda job: 10 * GIB, thresholds=SimpleNamespace(noise_bytes=64 * MIB))
        mode = SimpleNamespace(config=SimpleNamespace(state_dir=state_dir))
        self.leaks = KnownLeaks(mode, view, SimpleNamespace(submit=lambda write: write() or True))
        self.leaks.update(time.monotonic())
        site = Site(Line("/srv/trial.py", 4, "step"), 1, RATE, [], pid=self.trial.pid)
        watch = Watch(pid=self.driver.pid, seconds=5, tensors=1, driver_calls=0, sites=[site])
        self.leaks.remember(self.driver, 0, watch)
        self.leaks.record_wall(self.trial)

    def start_trial(self):
        job = self.driver.job
        trial = new_process("trial", self.driver, gpu=True)
        trial.stat = trial.stat._replace(start=job.members[-1].stat.start + 1)
        trial.job = job
        job.members.append(trial)
        return trial


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_leak_passes_to_a_later_process_of_its_job_only_while_its_own_process_runs(tmp_path, has_ended):
    sweep = Sweep(tmp_path)
    sweep.trial.alive = not has_ended
    assert sweep.leaks.leak_of(sweep.trial)
    assert sweep.leaks.leak_of(sweep.driver)
    assert (sweep.leaks.leak_of(sweep.start_trial()) is None) == has_ended


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_refused_leak_is_kept_only_while_its_process_runs(tmp_path, has_ended):
    sweep = Sweep(tmp_path)
    sweep.trial.alive = not has_ended
    sweep.leaks.update(time.monotonic() + 60)
    assert (known_leaks.read(tmp_path, proc.boot_id()) == []) == has_ended


def test_stored_leaks_are_private_and_are_of_one_boot(tmp_path):
    site = Site(Line("/srv/train.py", 4, "step"), 1, RATE, [])
    watch = Watch(pid=7, seconds=5, tensors=1, driver_calls=0, sites=[site])
    leaks = [known_leaks.KnownLeak(7, 1, 7, 0, 1.0, GIB, 0, watch)]
    known_leaks.write(tmp_path, "one", leaks)
    (file,) = tmp_path.iterdir()
    assert file.stat().st_mode & 0o077 == 0
    assert known_leaks.read(tmp_path, "one") == leaks
    assert known_leaks.read(tmp_path, "other") == []
    file.write_bytes(file.read_bytes()[:-9])
    assert known_leaks.read(tmp_path, "one") == []
