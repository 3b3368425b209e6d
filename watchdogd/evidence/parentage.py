"""The dead parents that the daemon saw. /proc forgets them, so the daemon stores them for `orphans` and `reap`.

Command lines can hold keys, so the file is in the state folder, and not in the runtime folder that containers mount.
"""

import contextlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec

from watchdogd.base import proc
from watchdogd.base.files import write_atomically
from watchdogd.base.masking import masked_words
from watchdogd.base.proc import Stat
from watchdogd.config import Config
from watchdogd.host.model import Process
from watchdogd.host.orphans import Orphan
from watchdogd.host.programs import program_of
from watchdogd.host.sensors.activity import Activity
from watchdogd.host.sensors.connections import Connections, History
from watchdogd.host.sensors.details import Details, pid_namespace

_FILE = "parentage.json"


class Loss(msgspec.Struct, frozen=True):
    """A living process's loss of its parent. From `parent` to `wait_status`, the fields are the parent's."""

    pid: int
    start: int
    parent: Stat
    argv: tuple[str, ...]
    used_gpu: bool
    rank: str = ""
    ignored: int = 0
    wait_status: int | None = None
    worked: bool = False  # all that 0.1.0 knew of the history
    history: History | None = None


class _Record(msgspec.Struct):
    boot_id: str  # PIDs and start times repeat after a reboot
    namespace: str | None
    losses: list[Loss]
    daemon: proc.Identity | None = None  # the histories are whole only while it runs


def losses(orphans: Iterable[Orphan]) -> list[Loss]:
    """Describe the dead parent of each orphan whose parent was seen."""
    found = []
    for orphan in orphans:
        parent = orphan.dead_parent
        if not parent:
            continue
        details = parent.details or Details()
        loss = Loss(
            pid=orphan.root.pid,
            start=orphan.root.stat.start,
            parent=parent.stat,
            argv=details.argv,
            used_gpu=parent.used_gpu,
            rank=details.rank_variables,
            ignored=details.ignored,
            wait_status=parent.wait_status,
            history=orphan.history,
        )
        found.append(loss)
    return found


def publish(config: Config, found: list[Loss]) -> None:
    """Store the losses, for the daemon's user only. This blocks on the disk."""
    with contextlib.suppress(OSError):
        # Containers mount the runtime folder, and 0.1.0 left command lines there, which may hold secrets.
        (config.runtime_dir / _FILE).unlink(missing_ok=True)
        own = proc.stat(os.getpid())
        record = _Record(_boot_id(), pid_namespace(os.getpid()), found, own.identity if own else None)
        # The record means nothing after a reboot, so it need not outlast a power cut.
        write_atomically(config.state_dir / _FILE, msgspec.json.encode(record), mode=0o600, sync=False)


def restore(config: Config, processes: Mapping[int, Process]) -> None:
    """Give processes back their first parents, if a daemon in this PID namespace saw those die."""
    record = _read_record(config)
    if not record:
        return
    # If the daemon that wrote this has ended, a client may since have come and gone unseen.
    writer_runs = record.daemon is not None and proc.is_running(*record.daemon)
    for loss in record.losses:
        process = processes.get(loss.pid)
        if not process or process.stat.start != loss.start:
            continue
        process.first_parent = _dead_parent(loss)
        history = loss.history or History(Activity.WORKING if loss.worked else Activity.IDLE)
        process.connections = Connections(history=history._replace(has_gap=history.has_gap or not writer_runs))


def _read_record(config: Config) -> _Record | None:
    """Read the stored losses. Ignore a file that is damaged, or from another user, boot or PID namespace."""
    try:
        with open(config.state_dir / _FILE, "rb") as file:
            if os.fstat(file.fileno()).st_uid != os.geteuid():
                return None
            record = msgspec.json.decode(file.read(), type=_Record)
    except (OSError, ValueError, RecursionError):
        return None
    if record.boot_id != _boot_id() or record.namespace != pid_namespace(os.getpid()):
        return None
    return record


def _dead_parent(loss: Loss) -> Process:
    details = None
    if loss.argv:
        shown = masked_words(loss.argv)
        details = Details(
            loss.argv, rank_variables=loss.rank, ignored=loss.ignored, shown_argv=shown, program=program_of(shown)
        )
    return Process(loss.parent, alive=False, wait_status=loss.wait_status, details=details, used_gpu=loss.used_gpu)


def _boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
