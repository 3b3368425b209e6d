"""The dead parents that the daemon saw. /proc forgets them, so it leaves them in a file for `orphans` and `reap`.

Command lines can hold keys, so the file is in the state folder. Containers mount the runtime folder.
"""

import contextlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec

from watchdogd.base.masking import masked_words
from watchdogd.base.proc import Stat
from watchdogd.config import Config
from watchdogd.host.model import Process
from watchdogd.host.orphans import Orphan
from watchdogd.host.programs import program_of
from watchdogd.host.sensors.details import Details, pid_namespace
from watchdogd.host.sensors.ties import Ties

_FILE = "parentage.json"


class Loss(msgspec.Struct, frozen=True):
    pid: int
    start: int
    parent: Stat
    argv: tuple[str, ...]
    used_gpu: bool
    rank: str = ""
    ignored: int = 0
    wait_status: int | None = None
    worked: bool = False  # the survivor, since the loss


class _Record(msgspec.Struct):
    boot_id: str  # PIDs and start times repeat after a reboot
    namespace: str | None
    losses: list[Loss]


def losses(orphans: Iterable[Orphan]) -> list[Loss]:
    found = []
    for orphan in orphans:
        if dead := orphan.launcher:
            was = dead.details or Details()
            facts = (dead.stat, was.argv, dead.used_gpu, was.rank, was.ignored, dead.wait_status, orphan.has_worked)
            found.append(Loss(orphan.root.pid, orphan.root.stat.start, *facts))
    return found


def _boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def publish(config: Config, found: list[Loss]) -> None:
    """Write the file, for the daemon's user only. It blocks on the disk."""
    draft = config.state_dir / f".{_FILE}"
    with contextlib.suppress(OSError):
        (config.runtime_dir / _FILE).unlink(missing_ok=True)  # release 0.1.0 kept it there
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600), "wb") as file:
            file.write(msgspec.json.encode(_Record(_boot_id(), pid_namespace(os.getpid()), found)))
        draft.replace(config.state_dir / _FILE)


def restore(config: Config, processes: Mapping[int, Process]) -> None:
    """Give processes back their first parents, if a daemon in this PID namespace saw them."""
    try:
        with open(config.state_dir / _FILE, "rb") as file:
            if os.fstat(file.fileno()).st_uid != os.geteuid():
                return
            record = msgspec.json.decode(file.read(), type=_Record)
    except (OSError, ValueError, RecursionError):
        return
    if record.boot_id != _boot_id() or record.namespace != pid_namespace(os.getpid()):
        return
    for loss in record.losses:
        if (process := processes.get(loss.pid)) and process.stat.start == loss.start:
            shown = masked_words(loss.argv)
            was = Details(loss.argv, rank=loss.rank, ignored=loss.ignored, shown_argv=shown, program=program_of(shown))
            details = was if loss.argv else None
            process.first_parent = Process(
                loss.parent, alive=False, wait_status=loss.wait_status, details=details, used_gpu=loss.used_gpu
            )
            process.ties = Ties(has_worked=True) if loss.worked else None
