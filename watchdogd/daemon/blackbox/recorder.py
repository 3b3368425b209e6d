"""Writing the flight recorder's files. It all blocks on the disk, so it runs on a worker thread."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from watchdogd.base.files import sync_folder
from watchdogd.base.units import KIB, MIB
from watchdogd.evidence import history, samples
from watchdogd.evidence.history import FAST, SLOW, Boot, Segment
from watchdogd.evidence.samples import Sample

CALM_EVERY_S = 10.0
WEEK_S = 7 * 86400
_SLOWEST_S = 60.0
_SLOW_SHARE = 0.8
_BLOCK = 4 * KIB
_CLOCK_JUMP_S = 2.0


class _Ring:
    def __init__(self, state_dir: Path, name: str, max_bytes: int) -> None:
        self._state_dir, self._name, self.max_bytes = state_dir, name, max_bytes
        self._folder = history.history_dir(state_dir)
        self._segment_bytes = min(MIB, max(_BLOCK, max_bytes // 16))
        self._fd: int | None = None
        self._last: Sample | None = None
        self._unsynced = False

    def append(self, boot: Boot, sample: Sample) -> int:
        data = samples.encode(sample)
        if self._fd is None or not self._fits(self._fd, sample, len(data)):
            self._open(boot, sample, len(data))
        assert self._fd is not None
        self._last, self._unsynced, rest = sample, True, data
        while rest:
            rest = rest[os.write(self._fd, rest) :]
        return len(data)

    def sync(self) -> None:
        if self._fd is not None and self._unsynced:
            os.fdatasync(self._fd)
            self._unsynced = False

    def close(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            with contextlib.suppress(OSError):
                os.close(fd)

    def _fits(self, fd: int, sample: Sample, size: int) -> bool:
        status, last = os.fstat(fd), self._last
        jumped = last is not None and not 0 <= sample.time - last.time < sample.uptime_s - last.uptime_s + _CLOCK_JUMP_S
        full = status.st_size > 0 and status.st_size + size > self._segment_bytes
        return bool(status.st_nlink) and not (full or jumped)

    def _open(self, boot: Boot, sample: Sample, size: int) -> None:
        """Goes on in the newest file if it can, so that restarts and a full disk leave no heap of small ones."""
        self.sync()
        self.close()
        self._folder.mkdir(0o755, parents=True, exist_ok=True)
        earlier = [segment for segment in history.segments(self._state_dir) if segment.ring == self._name]
        number = earlier[-1].number if earlier and earlier[-1].boot == boot else 0
        while self._fd is None:
            segment = Segment(boot, self._name, number)
            self._fd = os.open(self._folder / segment.name, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
            self._last = history.last_of(self._state_dir, segment)
            if not self._fits(self._fd, sample, size):
                self.close()
                number += 1
        self._prune([other for other in earlier if other != segment])
        for folder in (self._folder, self._state_dir):
            sync_folder(folder)

    def _prune(self, older: Sequence[Segment]) -> None:
        used = self._segment_bytes
        for path in (self._folder / segment.name for segment in reversed(older)):
            if not os.path.isfile(path):
                continue  # it is no file of ours, and must not keep the recorder from writing
            used += -(-max(1, path.stat().st_size) // _BLOCK) * _BLOCK
            if used > self.max_bytes:
                path.unlink()


class Recorder:
    def __init__(self, state_dir: Path, boot_id: str, max_bytes: int) -> None:
        self._state_dir, self._boot_id = state_dir, boot_id
        self._boot: Boot | None = None
        slow_bytes = int(max_bytes * _SLOW_SHARE)
        self._slow, self._fast = _Ring(state_dir, SLOW, slow_bytes), _Ring(state_dir, FAST, max_bytes - slow_bytes)
        self._slow_at = -_SLOWEST_S
        self.calm_every_s = CALM_EVERY_S

    def write(self, batch: Sequence[Sample], sync: bool) -> None:
        """After an OSError the next call starts afresh."""
        try:
            for sample in batch:
                self._append(sample)
            if sync:
                self._fast.sync()
                self._slow.sync()
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        self._slow.close()
        self._fast.close()

    def _append(self, sample: Sample) -> None:
        if not self._boot:
            known = history.boots(self._state_dir) or [Boot(0, "")]
            self._boot = known[-1] if known[-1].id == self._boot_id else Boot(known[-1].number + 1, self._boot_id)
        if sample.event or sample.uptime_s - self._slow_at >= self.calm_every_s:
            size = self._slow.append(self._boot, sample)
            self._slow_at = sample.uptime_s
            # With many processes the records are larger, and must be fewer for a week to fit.
            fitting_s = 1.1 * size * WEEK_S / max(1, self._slow.max_bytes)
            self.calm_every_s = min(_SLOWEST_S, max(CALM_EVERY_S, fitting_s))
        else:
            self._fast.append(self._boot, sample)
