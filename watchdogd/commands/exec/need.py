"""--need: waiting for memory in the daemon's queue, and holding the start-up lock until the job has taken it."""

import time
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from watchdogd.base.errors import WatchdogError
from watchdogd.base.units import format_duration, format_room, format_size
from watchdogd.commands.exec.gpus import Pool, VisibleGpus
from watchdogd.commands.exec.messages import say
from watchdogd.commands.exec.tree import descendants
from watchdogd.commands.render import describe_limit
from watchdogd.host.room import Grant
from watchdogd.protocol.control import Request, ask
from worker_shim import visible
from worker_shim.gpu_lock import GpuLock

# People round a job's size up, so a job that stops growing at this share of its --need has loaded.
# A pause at a smaller size does not count, since servers compile for minutes between their weights and their cache.
_LOADED_SHARE = 0.9
# The time between two readings of the memory, each of which may start an NVML process.
_POLL_S = 0.5
# A long wait is mentioned again this often, so that a log shows why the job has not started.
_REMIND_S = 60.0
_QUEUE_DEADLINE_S = 3.0


class _Obstacle(NamedTuple):
    """Why the job cannot start yet."""

    kind: str  # memory, turn or lock
    text: str


class Need:
    def __init__(self, gpus: VisibleGpus, size: int, runtime_dir: Path, load_timeout_s: float) -> None:
        _check_possible(gpus, size)
        self._gpus = gpus
        self.size = size
        self._runtime_dir = runtime_dir
        self._load_timeout_s = load_timeout_s
        self._began_at = time.monotonic()
        self._pools: dict[str, Pool] = {}  # those that the job would get, as last read
        self._lock = GpuLock(str(runtime_dir), ())

    @property
    def variables(self) -> dict[str, str]:
        """The environment that gives the job its GPUs, and tells its workers that the lock is held on their behalf."""
        if not self._gpus.pick_count:
            return self._lock.variables
        picked = self._gpus.devices_of(self._pools)[: self._gpus.pick_count]
        return self._lock.variables | {visible.VARIABLE: ",".join(picked)}

    def wait(self, timeout_s: float) -> None:
        """Wait until the memory is available and it is this job's turn, and return with the lock held."""
        size = format_size(self.size)
        last_said_at: dict[str, float] = {}
        while obstacle := self._try_to_start():
            now = time.monotonic()
            left_s = self._began_at + timeout_s - now
            if left_s <= 0:
                self._tell_queue("give_up")
                problem = f"gave up waiting for {size} after {format_duration(timeout_s)}: {obstacle.text}"
                raise WatchdogError(problem, "See `gpu-watchdogd status`, or raise --need-timeout.")
            if obstacle.kind not in last_said_at or now - last_said_at[obstacle.kind] >= _REMIND_S:
                last_said_at[obstacle.kind] = now
                say(f"waiting up to {format_duration(left_s)} for {size}: {obstacle.text}.")
            time.sleep(min(left_s, _POLL_S + self._lock.retry_s))
        self._tell_queue("start")
        if last_said_at:
            say(f"{size} is available, so the job starts.")

    def _try_to_start(self) -> _Obstacle | None:
        """Take the lock if the job can start now, or else say why it cannot."""
        self._pools = self._choose(self._gpus.read())
        behind = self._tell_queue("wait").get("behind")
        if shortage := self._describe_shortage():
            return _Obstacle("memory", shortage)
        if behind:
            return _Obstacle("turn", f"it is the turn of {behind}")
        self._lock = self._lock_for(self._pools)
        if not self._lock.try_acquire():
            return _Obstacle("lock", "another job is loading")
        # A job that was loading until just now may have taken the memory.
        self._pools = {uuid: pool for uuid, pool in self._gpus.read().items() if uuid in self._pools}
        if shortage := self._describe_shortage():
            self._lock.release()
            return _Obstacle("memory", shortage)
        return None

    def _choose(self, pools: dict[str, Pool]) -> dict[str, Pool]:
        """Choose the job's pools. With --gpus they are the emptiest that have room and where no job is loading."""
        if not self._gpus.pick_count:
            return pools

        def merit(uuid: str) -> tuple[bool, int]:
            is_ready = pools[uuid].grant.bytes >= self.size and not self._is_locked(uuid)
            return is_ready, pools[uuid].free_bytes

        best = sorted(pools, key=merit, reverse=True)[: self._gpus.pick_count]
        return {uuid: pools[uuid] for uuid in best}

    def _is_locked(self, uuid: str) -> bool:
        lock = self._lock_for([uuid])
        is_free = lock.try_acquire()
        lock.release()
        return not is_free

    def _lock_for(self, pools: Collection[str]) -> GpuLock:
        return GpuLock(str(self._runtime_dir), self._gpus.gpus_of(pools))

    def _tell_queue(self, command: str) -> dict[str, Any]:
        """Give the daemon this job's figures, and return its answer. With no daemon there is no queue."""
        tightest = min((pool.grant for pool in self._pools.values()), key=lambda grant: grant.bytes, default=Grant(0))
        short_bytes = max(0, self.size - tightest.bytes)
        request = Request(
            command,
            seconds=time.monotonic() - self._began_at,
            size=self.size,
            program=self._gpus.program,
            gpus=self._gpus.gpus_of(self._pools),
            short=short_bytes,
            is_limited=bool(short_bytes and tightest.allowance),
        )
        try:
            return ask(self._runtime_dir, request, _QUEUE_DEADLINE_S)
        except WatchdogError:
            return {}

    def release_when_loaded(self, keeper_pid: int) -> None:
        """Release the lock once the job has taken its memory, or at --load-timeout."""
        deadline = time.monotonic() + self._load_timeout_s
        previous = 0
        try:
            while time.monotonic() < deadline:
                time.sleep(_POLL_S)
                taken = self._taken_bytes(keeper_pid)
                nearly_all = taken >= self.size * _LOADED_SHARE
                if taken >= self.size or (nearly_all and taken <= previous):
                    return
                previous = taken
            say(
                f"the job has taken {format_size(previous)} of its --need {format_size(self.size)} after "
                f"{format_duration(self._load_timeout_s)}, so other jobs may now start."
            )
        finally:
            self._lock.release()

    def _describe_shortage(self) -> str:
        """Say which of the job's pools are short. Return "" if none is."""
        if not self._pools:
            return "NVML is not answering"
        shortages = []
        for pool in self._pools.values():
            size, limit = pool.grant
            if size >= self.size:
                continue
            if not limit:
                shortage = f"{pool.name} has {format_room(size)} to give"
                if self._gpus.guaranteed_bytes:
                    shortage += " beside what is guaranteed"
            else:
                shortage = f"{describe_limit(limit.name)} has {format_room(size)} left{_for_each(self._gpus)}"
            if shortage not in shortages:
                shortages.append(shortage)
        return ", ".join(shortages)

    def _taken_bytes(self, keeper_pid: int) -> int:
        """Measure the job's memory in the pool where it has least, of as many as it is expected to use."""
        job_pids = {stat.pid for stat in descendants(keeper_pid)}
        job_pids.add(keeper_pid)
        sizes = []
        for uuid, pool in self._gpus.read(job_pids).items():
            if uuid not in self._pools:
                continue
            if pool.job_bytes is not None:
                sizes.append(pool.job_bytes)
            else:
                # The driver cannot tell, as in some containers, so the fall since the start stands in.
                sizes.append(self._pools[uuid].free_bytes - pool.free_bytes)
        largest = sorted(sizes, reverse=True)[: self._gpus.used_count]
        return max(0, min(largest, default=0))


def _for_each(gpus: VisibleGpus) -> str:
    return f" for each of {gpus.used_count} GPUs" if gpus.used_count > 1 else ""


def _check_possible(gpus: VisibleGpus, size: int) -> None:
    """Fail at once if the job would not fit even with nothing else running."""
    most, limit = gpus.largest_grant
    if size <= most:
        return
    problem = f"--need {format_size(size)} can never be met: the most is {format_room(most)}"
    if limit:
        problem += f"{_for_each(gpus)}, by {describe_limit(limit.name)}"
    elif gpus.guaranteed_bytes:
        problem += f", and {format_size(gpus.guaranteed_bytes)} is guaranteed to others"
    raise WatchdogError(problem)
