"""Write the flight recorder's files. It all blocks on the disk, so it runs on a worker thread.

There are two rings of files. The slow one has a sample every 10 s, and the fast one those in between, so that days of
danger cannot push out the week.
"""

import contextlib
import math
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
_SLOWEST_S = 60.0  # the most that the slow ring's interval is stretched, so that a week of large samples fits
_SLOW_SHARE = 0.8  # of the recorder's size
_SIZE_HEADROOM = 1.1  # for events, and for files that end in a part of a block
_BLOCK_BYTES = 4 * KIB  # a file takes whole blocks of the disk
_SEGMENTS_PER_RING = 16  # at least, so that removing the oldest file loses little
_MAX_SEGMENT_BYTES = MIB
_CLOCK_JUMP_S = 2.0  # a larger step of the wall clock starts a new file, so that each file is in order of time


class _Ring:
    """A series of files, of which the oldest are removed to keep within a size."""

    def __init__(self, state_dir: Path, name: str, max_bytes: int) -> None:
        self._state_dir = state_dir
        self._name = name
        self.max_bytes = max_bytes
        self._folder = history.history_dir(state_dir)
        self._segment_bytes = min(_MAX_SEGMENT_BYTES, max(_BLOCK_BYTES, max_bytes // _SEGMENTS_PER_RING))
        self._fd: int | None = None
        self._last: Sample | None = None
        self._unsynced = False

    def append(self, boot: Boot, sample: Sample) -> int:
        """Write a sample, and return its size in bytes."""
        data = samples.encode(sample)
        if self._fd is None or not self._fits(self._fd, sample, len(data)):
            self._open(boot, sample, len(data))
        assert self._fd is not None
        self._last = sample
        self._unsynced = True
        written = 0
        while written < len(data):
            written += os.write(self._fd, data[written:])
        return len(data)

    def sync(self) -> None:
        if self._fd is not None and self._unsynced:
            os.fdatasync(self._fd)
            self._unsynced = False

    def close(self) -> None:
        if self._fd is not None:
            with contextlib.suppress(OSError):
                os.close(self._fd)
            self._fd = None

    def _fits(self, fd: int, sample: Sample, size: int) -> bool:
        """Tell whether the sample may go in the open file."""
        info = os.fstat(fd)
        is_deleted = info.st_nlink == 0
        is_full = info.st_size > 0 and info.st_size + size > self._segment_bytes
        return not (is_deleted or is_full or self._clock_jumped(sample))

    def _clock_jumped(self, sample: Sample) -> bool:
        if self._last is None:
            return False
        by_clock_s = sample.time - self._last.time
        by_uptime_s = sample.uptime_s - self._last.uptime_s
        return not 0 <= by_clock_s < by_uptime_s + _CLOCK_JUMP_S

    def _open(self, boot: Boot, sample: Sample, size: int) -> None:
        """Open a file for the sample: the newest if it fits, so that restarts and a full disk leave no small ones."""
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
        """Remove the oldest files, until the rest leave room for the open one to fill."""
        used_bytes = self._segment_bytes
        for segment in reversed(older):
            path = self._folder / segment.name
            if not os.path.isfile(path):
                continue  # it is no file of ours, and must not keep the recorder from writing
            blocks = max(1, math.ceil(path.stat().st_size / _BLOCK_BYTES))
            used_bytes += blocks * _BLOCK_BYTES
            if used_bytes > self.max_bytes:
                path.unlink()


class Recorder:
    def __init__(self, state_dir: Path, boot_id: str, max_bytes: int) -> None:
        self._state_dir = state_dir
        self._boot_id = boot_id
        self._boot: Boot | None = None
        slow_bytes = int(max_bytes * _SLOW_SHARE)
        self._slow = _Ring(state_dir, SLOW, slow_bytes)
        self._fast = _Ring(state_dir, FAST, max_bytes - slow_bytes)
        self._slow_at = -_SLOWEST_S
        self.calm_every_s = CALM_EVERY_S

    def write(self, batch: Sequence[Sample], sync: bool) -> None:
        """Append the samples. After an OSError, the next call opens the files afresh."""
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
            self._boot = self._number_this_boot()
        if not sample.event and sample.uptime_s - self._slow_at < self.calm_every_s:
            self._fast.append(self._boot, sample)
            return
        size = self._slow.append(self._boot, sample)
        self._slow_at = sample.uptime_s
        # With many processes the samples are larger, and must be fewer for a week to fit.
        fitting_s = _SIZE_HEADROOM * size * WEEK_S / max(1, self._slow.max_bytes)
        self.calm_every_s = min(_SLOWEST_S, max(CALM_EVERY_S, fitting_s))

    def _number_this_boot(self) -> Boot:
        known = history.boots(self._state_dir)
        if not known:
            return Boot(1, self._boot_id)
        latest = known[-1]
        return latest if latest.id == self._boot_id else Boot(latest.number + 1, self._boot_id)
