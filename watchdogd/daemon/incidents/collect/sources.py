"""Add the source text to a job's lines, and their cell if they are a notebook's. source_reader.py does the reading."""

import contextlib
import os
from collections.abc import Sequence

import msgspec

from watchdogd.base import proc
from watchdogd.base.children import ChildFailed, module_command, output_of
from watchdogd.base.sandbox import CAP_DAC_OVERRIDE, NOBODY
from watchdogd.daemon.incidents.collect.source_protocol import FileAccess, Place, Text, root_of
from watchdogd.evidence.incidents import Line

__all__ = ["FileAccess", "file_access_of", "read_from"]

_MAX_DESCRIPTORS = 256  # searched for IPython's history, which a kernel opens early


def file_access_of(pid: int, owner: int = 0, notebook: str = "") -> FileAccess | None:
    """Note how a process finds files, without blocking. Return None if it has ended, is setuid or is not `owner`'s."""
    stat = proc.stat(pid)
    folder = f"/proc/{proc.live_thread(pid)}"
    uids = set(proc.status_field(f"{folder}/status", b"Uid"))
    gids = set(proc.status_field(f"{folder}/status", b"Gid"))
    groups = proc.status_field(f"{folder}/status", b"Groups")
    capabilities = proc.status_field(f"{folder}/status", b"CapEff")
    if not stat or not capabilities or len(uids) != 1 or len(gids) != 1:
        return None
    uid = int(uids.pop())
    if owner not in (0, uid):
        return None
    try:
        namespace, root_folder = root_of(pid)
        cwd = os.readlink(f"{folder}/cwd")
        history = _open_history(folder)
        in_our_user_namespace = os.readlink(f"{folder}/ns/user") == os.readlink("/proc/self/ns/user")
    except OSError:
        return None

    # A reader with uid 0 keeps the daemon's capabilities, which a confined root has given up.
    reads_any_file = in_our_user_namespace and int(capabilities[0], 16) & CAP_DAC_OVERRIDE
    if uid == 0 and not reads_any_file:
        uid = NOBODY
    root_prefix = root_folder.rstrip("/")
    return FileAccess(
        pid=pid,
        parent=stat.ppid,
        start=stat.start,
        uid=uid,
        gid=int(gids.pop()),
        groups=[int(group) for group in groups],
        root=[namespace, root_folder],
        cwd=cwd.removeprefix(root_prefix),
        history=history.removeprefix(root_prefix),
        notebook=notebook,
    )


def _open_history(proc_folder: str) -> str:
    """Return the path of the IPython history that a process has open, or an empty string."""
    history = ""
    for number in os.listdir(f"{proc_folder}/fd")[:_MAX_DESCRIPTORS]:
        with contextlib.suppress(OSError):
            path = os.readlink(f"{proc_folder}/fd/{number}")
            if path.endswith("/history.sqlite"):
                history = path
    return history


def read_from(access: FileAccess | None, lines: Sequence[Line], deadline_s: float) -> list[Line]:
    """Return the same lines, with whatever text could be read in time. It blocks."""
    if not access or deadline_s <= 0 or not any(line.line for line in lines):
        return list(lines)
    command = module_command("watchdogd.daemon.incidents.collect.source_reader")
    places = [Place(line.file, line.line) for line in lines]
    try:
        answer = output_of(command, deadline_s, msgspec.json.encode((access, places)), expendable=True)
        texts = msgspec.json.decode(answer, type=list[Text])
        return [_with_text(line, text) for line, text in zip(lines, texts, strict=True)]
    except (ChildFailed, ValueError):
        return list(lines)


def _with_text(line: Line, text: Text) -> Line:
    """Add to a line what was found. Source that came with the line is what really ran, and so it stays."""
    found = {name: value for name, value in text._asdict().items() if value}
    if line.source:
        found["source"] = line.source
    return msgspec.structs.replace(line, **found)
