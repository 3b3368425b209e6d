"""--need: waiting for memory, and keeping other start-ups off it until the job has taken it."""

import time
from dataclasses import replace
from pathlib import Path

from watchdogd.base.errors import WatchdogError
from watchdogd.base.units import format_duration, format_room, format_size
from watchdogd.commands.exec.messages import say
from watchdogd.commands.exec.room import Pool, Room
from watchdogd.commands.exec.tree import descendants
from watchdogd.commands.render import limit_of
from watchdogd.host.room import grant
from worker_shim.gpu_lock import GpuLock

# People round a job's size up.
_LOADED_SHARE = 0.9
_LOOK_S = 0.5
_REMIND_S = 60.0


class Need:
    def __init__(self, room: Room, size: int, runtime_dir: Path, load_timeout_s: float) -> None:
        most, limit = grant(room.most, (replace(each, used_bytes=0) for each in room.limits), room.gpus)
        if size > most:
            problem = f"--need {format_size(size)} can never be met: the most is {format_room(most)}"
            raise WatchdogError(problem + (f", by {limit_of(limit.name)}" if limit else ""))
        self._room, self._size, self._load_timeout_s = room, size, load_timeout_s
        self._at_start: dict[str, Pool] = {}
        self.lock = GpuLock(str(runtime_dir), room.uuids)

    def wait(self, timeout_s: float) -> None:
        """Returns with the lock held. It is not held while memory is short, so a smaller job can go first."""
        deadline, need = time.monotonic() + timeout_s, format_size(self._size)
        said: dict[bool, float] = {}
        while True:
            obstacle = "another job is loading"
            if locked := self.lock.try_acquire():
                self._at_start = self._room.read()
                if not (obstacle := self._shortage(self._at_start)):
                    return say(f"{need} is available, so the job starts.") if said else None
                self.lock.release()
            if (left_s := deadline - time.monotonic()) <= 0:
                problem = f"gave up waiting for {need} after {format_duration(timeout_s)}: {obstacle}"
                raise WatchdogError(problem, "See `gpu-watchdogd status`, or raise --need-timeout.")
            if locked not in said or said[locked] - left_s >= _REMIND_S:
                said[locked] = left_s
                say(f"waiting up to {format_duration(left_s)} for {need}: {obstacle}.")
            time.sleep(min(left_s, self.lock.retry_s + _LOOK_S * locked))

    def release_when_loaded(self, root: int) -> None:
        deadline, before = time.monotonic() + self._load_timeout_s, 0
        try:
            while time.monotonic() < deadline:
                time.sleep(_LOOK_S)
                taken = self._taken(root)
                if taken >= self._size or before >= taken >= self._size * _LOADED_SHARE:
                    return
                before = taken
            say(
                f"the job has taken {format_size(before)} of its --need {format_size(self._size)} after "
                f"{format_duration(self._load_timeout_s)}, so other jobs may now start."
            )
        finally:
            self.lock.release()

    def _shortage(self, pools: dict[str, Pool]) -> str:
        short, each = [], " for each GPU" * (self._room.gpus > 1)
        for name, pool in pools.items():
            size, limit = grant(pool.available, pool.limits, self._room.gpus)
            if size < self._size:
                left = format_room(size)
                short.append(f"{limit_of(limit.name)} has {left} left{each}" if limit else f"{name} has {left} to give")
        return ", ".join(dict.fromkeys(short)) if pools else "NVML is not answering"

    def _taken(self, root: int) -> int:
        """On the device where the job has least. Where NVML cannot tell, the fall since the start stands in."""
        pools = self._room.read({root, *(stat.pid for stat in descendants(root))})
        sizes = (self._at_start[n].available - p.available if p.taken is None else p.taken for n, p in pools.items())
        return max(0, min(sizes, default=0))
