"""--need: waiting for memory, and holding the start-up lock until the job has taken that memory."""

import time
from pathlib import Path

from watchdogd.base.errors import WatchdogError
from watchdogd.base.units import format_duration, format_room, format_size
from watchdogd.commands.exec.gpus import Pool, VisibleGpus
from watchdogd.commands.exec.messages import say
from watchdogd.commands.exec.tree import descendants
from watchdogd.commands.render import describe_limit
from worker_shim.gpu_lock import GpuLock

# People round a job's size up, so a job that stops growing at this share of its --need has loaded.
# A pause at a smaller size does not count, since servers compile for minutes between their weights and their cache.
_LOADED_SHARE = 0.9
# The time between two readings of the memory, each of which may start an NVML process.
_POLL_S = 0.5
# A long wait is mentioned again this often, so that a log shows why the job has not started.
_REMIND_S = 60.0


class Need:
    def __init__(self, gpus: VisibleGpus, size: int, runtime_dir: Path, load_timeout_s: float) -> None:
        _check_possible(gpus, size)
        self._gpus = gpus
        self._size = size
        self._load_timeout_s = load_timeout_s
        self._pools_at_start: dict[str, Pool] = {}
        self._lock = GpuLock(str(runtime_dir), gpus.uuids)

    @property
    def lock_variables(self) -> dict[str, str]:
        """The environment that tells the job's own workers that the lock is held on their behalf."""
        return self._lock.variables

    def wait(self, timeout_s: float) -> None:
        """Wait until the memory is available, and return with the lock held.

        The lock is not held while memory is short, so a smaller job can go first.
        """
        deadline = time.monotonic() + timeout_s
        size = format_size(self._size)
        last_said_at: dict[str, float] = {}
        while True:
            pause_s = self._lock.retry_s
            if self._lock.try_acquire():
                self._pools_at_start = self._gpus.read()
                obstacle = self._describe_shortage(self._pools_at_start)
                if not obstacle:
                    break
                self._lock.release()
                waiting_for = "memory"
                pause_s += _POLL_S
            else:
                obstacle = "another job is loading"
                waiting_for = "lock"

            now = time.monotonic()
            left_s = deadline - now
            if left_s <= 0:
                problem = f"gave up waiting for {size} after {format_duration(timeout_s)}: {obstacle}"
                raise WatchdogError(problem, "See `gpu-watchdogd status`, or raise --need-timeout.")
            if waiting_for not in last_said_at or now - last_said_at[waiting_for] >= _REMIND_S:
                last_said_at[waiting_for] = now
                say(f"waiting up to {format_duration(left_s)} for {size}: {obstacle}.")
            time.sleep(min(left_s, pause_s))
        if last_said_at:
            say(f"{size} is available, so the job starts.")

    def release_when_loaded(self, keeper_pid: int) -> None:
        """Release the lock once the job has taken its memory, or at --load-timeout."""
        deadline = time.monotonic() + self._load_timeout_s
        previous = 0
        try:
            while time.monotonic() < deadline:
                time.sleep(_POLL_S)
                taken = self._taken_bytes(keeper_pid)
                nearly_all = taken >= self._size * _LOADED_SHARE
                if taken >= self._size or (nearly_all and taken <= previous):
                    return
                previous = taken
            say(
                f"the job has taken {format_size(previous)} of its --need {format_size(self._size)} after "
                f"{format_duration(self._load_timeout_s)}, so other jobs may now start."
            )
        finally:
            self._lock.release()

    def _describe_shortage(self, pools: dict[str, Pool]) -> str:
        """Say why the job cannot start yet. Return "" if it can."""
        if not pools:
            return "NVML is not answering"
        shortages = []
        for name, pool in pools.items():
            size, limit = pool.grant
            if size >= self._size:
                continue
            if not limit:
                shortage = f"{name} has {format_room(size)} to give"
            else:
                shortage = f"{describe_limit(limit.name)} has {format_room(size)} left"
                if self._gpus.pool_count > 1:
                    shortage += " for each GPU"
            if shortage not in shortages:
                shortages.append(shortage)
        return ", ".join(shortages)

    def _taken_bytes(self, keeper_pid: int) -> int:
        """Measure the job's memory in the pool where it has least."""
        job_pids = {stat.pid for stat in descendants(keeper_pid)}
        job_pids.add(keeper_pid)
        sizes = []
        for name, pool in self._gpus.read(job_pids).items():
            if pool.job_bytes is not None:
                sizes.append(pool.job_bytes)
            else:
                # The driver cannot tell, as in some containers, so the fall since the start stands in.
                sizes.append(self._pools_at_start[name].free_bytes - pool.free_bytes)
        return max(0, min(sizes, default=0))


def _check_possible(gpus: VisibleGpus, size: int) -> None:
    """Fail at once if the job would not fit even with nothing else running."""
    most, limit = gpus.largest_grant
    if size <= most:
        return
    problem = f"--need {format_size(size)} can never be met: the most is {format_room(most)}"
    if limit:
        problem += f", by {describe_limit(limit.name)}"
    raise WatchdogError(problem)
