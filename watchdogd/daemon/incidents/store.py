"""The incidents on disk: written atomically, synced, readable only by root and the job's owner, and capped.

An incident is a folder that appears by one rename. Each file gets an ACL before its content, so `write_atomically`
is not used here.

The paths of incidents are plain strings. pathlib interns every part, so the table of interned strings in the daemon's
locked memory would double after a few hundred incidents.
"""

import contextlib
import os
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
# These kinds give way only to each other, but leave the rest of the store to the other kinds.
_SEVERE_KINDS = ("postmortem", "stopped")
_SEVERE_SHARE = 0.75

# From linux/posix_acl.h and linux/posix_acl_xattr.h.
_ACL_VERSION = 2
_ACL_USER_OBJ = 0x01
_ACL_USER = 0x02
_ACL_GROUP_OBJ = 0x04
_ACL_MASK = 0x10
_ACL_OTHER = 0x20
_ACL_NO_ID = 0xFFFFFFFF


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


def _let_read(target: int | str, uid: int, owner_mode: int) -> None:
    """Let a user read, by an ACL. As the owner they could write here, and plant links for root to follow."""
    if uid == os.geteuid():
        return
    user_mode = owner_mode & ~os.W_OK
    entries = (
        (_ACL_USER_OBJ, owner_mode, _ACL_NO_ID),
        (_ACL_USER, user_mode, uid),
        (_ACL_GROUP_OBJ, 0, _ACL_NO_ID),
        (_ACL_MASK, user_mode, _ACL_NO_ID),
        (_ACL_OTHER, 0, _ACL_NO_ID),
    )
    acl = struct.pack("<I", _ACL_VERSION) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
    with contextlib.suppress(OSError):  # with no ACLs on this file system, it stays root's alone
        os.setxattr(target, "system.posix_acl_access", acl)


def _remove_folder(folder: str) -> None:
    """Remove as much as possible of an incident's folder, and follow no link.

    shutil.rmtree would bring three compression libraries into the daemon's locked memory.
    """
    with contextlib.suppress(OSError):
        if os.path.islink(folder):
            return
        for entry in list(os.scandir(folder)):
            with contextlib.suppress(OSError):
                if entry.is_dir(follow_symlinks=False):
                    _remove_folder(entry.path)
                else:
                    os.unlink(entry.path)
        os.rmdir(folder)


class Store:
    """Writes incidents, and removes old ones. Every method but new_id() and has() blocks on the disk."""

    def __init__(
        self, state_dir: Path, max_count: int, max_bytes: int, quota_owner: QuotaOwner = lambda uid: uid
    ) -> None:
        self.folder = incidents.incidents_dir(state_dir)
        self.max_count = max_count
        self.max_bytes = max_bytes
        self._quota_owner = quota_owner
        self._lock = threading.Lock()
        self._stored: dict[str, _Stored] = {}
        self._last_id = 0
        for leftover in self.folder.glob(f"{_STAGING}*"):
            _remove_folder(str(leftover))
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
        """Open a new file of the incident, which stays out of sight until the first commit()."""
        folder = self._final(incident.id)
        if not os.path.exists(folder):
            folder = self._staging(incident.id)
            self.folder.mkdir(0o755, parents=True, exist_ok=True)
            os.makedirs(folder, 0o700, exist_ok=True)
            _let_read(folder, incident.uid, os.R_OK | os.W_OK | os.X_OK)
        fd = os.open(f"{folder}/{name}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600)
        _let_read(fd, incident.uid, os.R_OK | os.W_OK)
        return open(fd, "wb")

    def write(self, incident: Incident, name: str, data: bytes) -> None:
        with self.create(incident, name) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())

    def discard(self, incident: Incident, name: str = "") -> None:
        """Remove one file, or with no name all files, of an incident that has not been committed."""
        staging = self._staging(incident.id)
        if name:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{staging}/{name}")
        else:
            _remove_folder(staging)

    def commit(self, incident: Incident) -> None:
        """Write the incident's record, make its folder visible, and remove older incidents that no longer fit."""
        final = self._final(incident.id)
        staging = self._staging(incident.id)
        record = msgspec.json.format(msgspec.json.encode(incident)) + b"\n"
        self.write(incident, f".{RECORD}", record)
        folder = final if os.path.exists(final) else staging
        os.replace(f"{folder}/.{RECORD}", f"{folder}/{RECORD}")
        sync_folder(folder)
        if folder == staging:
            os.rename(staging, final)
            sync_folder(self.folder)
        with self._lock:
            self._index(incident)
            self._prune(incident.id)

    def update(self, incident: Incident, texts: Mapping[str, bytes]) -> None:
        """Commit an incident again with more files, unless it has been pruned."""
        if incident.id in self._stored:
            for name, data in texts.items():
                self.write(incident, name, data)
            self.commit(incident)

    def _staging(self, incident_id: str) -> str:
        return f"{self.folder}/{_STAGING}{incident_id}"

    def _final(self, incident_id: str) -> str:
        return f"{self.folder}/{incident_id}"

    def _index(self, incident: Incident) -> None:
        with os.scandir(self._final(incident.id)) as files:
            size = sum(file.stat().st_size for file in files)
        self._stored[incident.id] = _Stored(incident.uid, size, incident.kind, _likeness(incident))

    def _prune(self, keep: str) -> None:
        """Bring the store within its caps, but keep the incident that has just been written."""
        if self._stored[keep].kind in _SEVERE_KINDS:
            self._shrink(self._severe(), set(), _SEVERE_SHARE, keep)
        severe = self._severe()
        self._shrink(self._stored.keys() - severe, severe, 1, keep)

    def _severe(self) -> set[str]:
        return {name for name, entry in self._stored.items() if entry.kind in _SEVERE_KINDS}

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
            _remove_folder(self._final(name))

    def _least_missed(self, names: set[str], costs: Mapping[str, int], keep: str) -> str:
        """Choose the incident to remove, such that nobody can push out the incidents of a user who has fewer."""
        users = {name: self._quota_owner(self._stored[name].uid) for name in names | {keep}}
        shares: Counter[int] = Counter()
        latest: dict[tuple[int, int], str] = {}
        for name in sorted(names, key=int):
            shares[users[name]] += costs[name]
            latest[users[name], self._stored[name].likeness] = name

        def rank(name: str) -> tuple[int, ...]:
            """Order incidents by these tests in turn. The highest is removed."""
            entry = self._stored[name]
            is_repeat = latest[users[name], entry.likeness] != name
            return (
                is_repeat and users[name] == users[keep],  # a user's new incident first pushes out their repeats
                entry.kind != "postmortem",
                shares[users[name]],
                entry.kind == "snapshot",
                is_repeat,
                -int(name),  # the oldest
            )

        return max(names - {keep}, key=rank)
