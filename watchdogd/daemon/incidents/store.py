"""Writing incidents: atomic, synced, private to root and the worker's owner, and capped."""

import contextlib
import os
import shutil
import struct
import threading
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec

from watchdogd.base.files import sync_folder
from watchdogd.evidence import incidents
from watchdogd.evidence.incidents import RECORD, Incident
from watchdogd.host.sensors.subuids import QuotaOwner

_STAGING = ".new-"
_GRAVE_KINDS = ("postmortem", "stopped")
_GRAVE_SHARE = 0.75


class _Stored(NamedTuple):
    uid: int
    size: int
    kind: str
    likeness: int  # the same for incidents that repeat each other


def _likeness(incident: Incident) -> int:
    """Hash what happened, to which program and at which line. Each post-mortem is of another boot."""
    if incident.kind == "postmortem":
        return hash(incident.id)
    program = incident.process.get("title") or incident.process.get("name")
    return hash((incident.kind, incident.dry_run, program, str(incident.line)))


def _let_read(target: int | Path, uid: int, owner_mode: int) -> None:
    """An ACL, not a change of owner: a user who could write here could plant links for root to follow."""
    nobody, read = 0xFFFFFFFF, owner_mode & 5
    entries = (
        (1, owner_mode, nobody),
        (2, read, uid),
        (4, 0, nobody),
        (0x10, read, nobody),
        (0x20, 0, nobody),
    )
    if uid != os.geteuid():
        with contextlib.suppress(OSError):  # with no ACLs on this file system, it stays root's alone
            acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
            os.setxattr(target, "system.posix_acl_access", acl)


class Store:
    """Everything here but new_id() and has() blocks on the disk."""

    def __init__(
        self, state_dir: Path, max_count: int, max_bytes: int, quota_owner: QuotaOwner = lambda uid: uid
    ) -> None:
        self.folder = incidents.incidents_dir(state_dir)
        self.max_count, self.max_bytes = max_count, max_bytes
        self._quota_owner = quota_owner
        self._lock = threading.Lock()
        self._stored: dict[str, _Stored] = {}
        self._last_id = 0
        for leftover in self.folder.glob(f"{_STAGING}*"):
            shutil.rmtree(leftover, ignore_errors=True)
        with contextlib.suppress(OSError):
            self._last_id = max(map(int, incidents.stored_ids(state_dir)), default=0)
            for incident in incidents.readable(state_dir):
                with contextlib.suppress(OSError):
                    self._index(incident)

    def new_id(self) -> str:
        self._last_id += 1
        return str(self._last_id)

    def has(self, incident_id: str) -> bool:
        return incident_id in self._stored

    def create(self, incident: Incident, name: str) -> BinaryIO:
        """A new file of the incident, which stays out of sight until the first commit()."""
        folder = self.folder / incident.id
        if not folder.exists():
            folder = self.folder / f"{_STAGING}{incident.id}"
            self.folder.mkdir(0o755, parents=True, exist_ok=True)
            folder.mkdir(0o700, exist_ok=True)
            _let_read(folder, incident.uid, 7)
        fd = os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600)
        _let_read(fd, incident.uid, 6)
        return open(fd, "wb")

    def write(self, incident: Incident, name: str, data: bytes) -> None:
        with self.create(incident, name) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())

    def discard(self, incident: Incident, name: str = "") -> None:
        staging = self.folder / f"{_STAGING}{incident.id}"
        if name:
            (staging / name).unlink(missing_ok=True)
        else:
            shutil.rmtree(staging, ignore_errors=True)

    def commit(self, incident: Incident) -> None:
        final, staging = self.folder / incident.id, self.folder / f"{_STAGING}{incident.id}"
        self.write(incident, f".{RECORD}", msgspec.json.format(msgspec.json.encode(incident)) + b"\n")
        folder = final if final.exists() else staging
        os.replace(folder / f".{RECORD}", folder / RECORD)
        sync_folder(folder)
        if folder == staging:
            staging.rename(final)
            sync_folder(self.folder)
        with self._lock:
            self._index(incident)
            self._prune(incident.id)

    def update(self, incident: Incident, texts: Mapping[str, bytes]) -> None:
        """Commits it again with more files, unless it has been pruned."""
        if incident.id in self._stored:
            for name, data in texts.items():
                self.write(incident, name, data)
            self.commit(incident)

    def _index(self, incident: Incident) -> None:
        size = sum(entry.stat().st_size for entry in (self.folder / incident.id).iterdir())
        self._stored[incident.id] = _Stored(incident.uid, size, incident.kind, _likeness(incident))

    def _prune(self, keep: str) -> None:
        """Stops and post-mortems give way only to each other, and leave a share of the store to the other kinds."""
        if self._stored[keep].kind in _GRAVE_KINDS:
            self._shrink(self._of_kinds(grave=True), set(), _GRAVE_SHARE, keep)
        self._shrink(self._of_kinds(grave=False), self._of_kinds(grave=True), 1, keep)

    def _of_kinds(self, grave: bool) -> set[str]:
        return {name for name, entry in self._stored.items() if (entry.kind in _GRAVE_KINDS) == grave}

    def _shrink(self, names: set[str], spared: set[str], share: float, keep: str) -> None:
        """Remove some of `names`, until they fit that share of the caps together with the `spared`."""
        while names - {keep}:
            counted = names | spared
            if sum(self._stored[name].size for name in counted) > share * self.max_bytes:
                costs = {name: self._stored[name].size for name in names}
            elif len(counted) > share * self.max_count:
                costs = dict.fromkeys(names, 1)
            else:
                return
            name = self._least_missed(names, costs, keep)
            names.remove(name)
            del self._stored[name]
            shutil.rmtree(self.folder / name, ignore_errors=True)

    def _least_missed(self, names: set[str], costs: Mapping[str, int], keep: str) -> str:
        """Choose the incident to remove, such that nobody can push out the incidents of a user who has fewer."""
        users = {name: self._quota_owner(self._stored[name].uid) for name in names | {keep}}
        shares: Counter[int] = Counter()
        latest: dict[tuple[int, int], str] = {}
        for name in sorted(names, key=int):
            shares[users[name]] += costs[name]
            latest[users[name], self._stored[name].likeness] = name

        def rank(name: str) -> tuple[int, ...]:
            entry = self._stored[name]
            is_repeat = latest[users[name], entry.likeness] != name
            return (
                is_repeat and users[name] == users[keep],
                entry.kind != "postmortem",
                shares[users[name]],
                entry.kind == "snapshot",
                is_repeat,
                -int(name),
            )

        return max(names - {keep}, key=rank)
