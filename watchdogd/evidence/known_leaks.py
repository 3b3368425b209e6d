"""The leaks of running jobs. They are stored for the next daemon, and for the post-mortem if the host goes down."""

from pathlib import Path

import msgspec

from watchdogd.base.files import sync_folder, write_atomically
from watchdogd.evidence.leaks import Watch

_FILE = "known-leaks.json"


class KnownLeak(msgspec.Struct, frozen=True):
    pid: int  # of the process that leaks
    start: int
    job: int  # the PID of its job's root
    uid: int  # who may read it, besides root
    found_at: float  # in seconds since the boot
    job_bytes: int  # the job's size before the watch
    blocked_bytes: int  # the job's size when it hit a wall. 0 while it can grow.
    watch: Watch


class _Record(msgspec.Struct):
    boot_id: str  # PIDs and start times repeat after a reboot
    leaks: list[KnownLeak]


def write(state_dir: Path, boot_id: str, leaks: list[KnownLeak]) -> None:
    """Store the leaks so that they outlast a reset. They have source text, so only the daemon's user may read them."""
    write_atomically(state_dir / _FILE, msgspec.json.encode(_Record(boot_id, leaks)), mode=0o600)
    sync_folder(state_dir)


def read(state_dir: Path, boot_id: str) -> list[KnownLeak]:
    """Read the leaks of one boot. Ignore a file that is damaged, or of another boot."""
    try:
        record = msgspec.json.decode((state_dir / _FILE).read_bytes(), type=_Record)
    except (OSError, ValueError, RecursionError):
        return []
    if record.boot_id != boot_id:
        return []
    return [leak for leak in record.leaks if leak.watch.leak]
