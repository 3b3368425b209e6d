"""The text of a job's lines, and for a notebook's their cell. It blocks, so it runs on a worker thread."""

import contextlib
import os
from collections.abc import Sequence

import msgspec

from watchdogd.base import proc
from watchdogd.base.children import ChildFailed, module_command, output_of
from watchdogd.base.sandbox import CAP_DAC_OVERRIDE, NOBODY
from watchdogd.evidence.incidents import Line


class Standpoint(msgspec.Struct):
    """Where a process looks for files, and as whom. It outlasts the process, which a stop or a refusal ends."""

    pid: int
    parent: int
    start: int
    uid: int
    gid: int
    groups: list[int]
    root: tuple[str, str]  # as root_of() gives it
    cwd: str
    history: str  # IPython's record of the cells that it has run
    notebook: str


def root_of(pid: int) -> tuple[str, str]:
    """Its mount namespace, and its root folder there. Reading the links asks no file system."""
    task = proc.live_thread(pid)
    return os.readlink(f"/proc/{task}/ns/mnt"), os.readlink(f"/proc/{task}/root")


def standpoint_of(pid: int, owner: int = 0, notebook: str = "") -> Standpoint | None:
    """None if it has ended or is setuid, or is no longer `owner`'s. Nothing here can block."""
    stat, folder = proc.stat(pid), f"/proc/{proc.live_thread(pid)}"
    uids, gids, groups, powers = (
        proc.status_field(f"{folder}/status", name) for name in (b"Uid", b"Gid", b"Groups", b"CapEff")
    )
    if not (stat and powers) or len({*uids}) != 1 or len({*gids}) != 1 or owner not in (0, int(uids[0])):
        return None
    try:
        root, cwd, history = root_of(pid), os.readlink(f"{folder}/cwd"), ""
        for number in os.listdir(f"{folder}/fd")[:256]:
            with contextlib.suppress(OSError):
                history = (
                    path if (path := os.readlink(f"{folder}/fd/{number}")).endswith("/history.sqlite") else history
                )
        as_ours = os.readlink(f"{folder}/ns/user") == os.readlink("/proc/self/ns/user")
    except OSError:
        return None
    # A reader with uid 0 keeps the daemon's capabilities, which a confined root has given up.
    uid = int(uids[0]) or (0 if as_ours and int(powers[0], 16) & CAP_DAC_OVERRIDE else NOBODY)
    cwd, history = (path.removeprefix(root[1].rstrip("/")) for path in (cwd, history))
    return Standpoint(pid, stat.ppid, stat.start, uid, int(gids[0]), [*map(int, groups)], root, cwd, history, notebook)


def read_from(standpoint: Standpoint | None, lines: Sequence[Line], deadline_s: float) -> list[Line]:
    """The same lines, with what could be read in time."""
    if standpoint and deadline_s > 0 and any(line.line for line in lines):
        with contextlib.suppress(ChildFailed, ValueError):
            question = msgspec.json.encode((standpoint, lines))
            answer = output_of(
                module_command("watchdogd.daemon.incidents.collect.source_reader"), deadline_s, question, True
            )
            return msgspec.json.decode(answer, type=list[Line])
    return list(lines)
