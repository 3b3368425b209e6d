"""Finds every libcuda, the host's and the containers', now and later, and probes each real file once."""

import contextlib
import glob
import logging
import os
import re
import select
import stat
import threading
import time
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from watchdogd.base import proc
from watchdogd.base.errors import WatchdogError
from watchdogd.base.tasks import log_errors
from watchdogd.base.text import decode, printable
from watchdogd.base.workers import Workers, start_thread
from watchdogd.config import Config
from watchdogd.daemon.libraries.library import Library
from watchdogd.daemon.libraries.patchers import PATCHER_NAMES, is_patched
from watchdogd.host.actions.scope import Scope
from watchdogd.host.sensors.subuids import QuotaOwner
from watchdogd.kernel.elf import Elf, OtherMachine
from watchdogd.kernel.ledger import Ledger
from watchdogd.kernel.perf import MappingFeed
from watchdogd.kernel.placement.points import MAX_TABLE_BYTES, find_points

MAX_LIBRARIES_PER_USER = 32  # each takes descriptors of ours, and any user can make more
_UNUSED_FOR_S = 600  # after this long with no process, a container's library is let go
_SCAN_THREADS = 3  # several, because a process's maps or a file's pages may take for ever to read
_SCAN_BACKLOG = 1 << 16  # room for a scan of every process
_FIRST_SCAN_WITHIN_S = 3.0  # a scan that is stuck must not keep the daemon from starting
_NAME = b"libcuda.so"
LIBCUDA_MAPPING = re.compile(
    rb"0*(?P<start>\w+)-0*(?P<end>\w+) ..x. (?P<offset>\w+) \S+ \d+ +(?P<path>.*/libcuda\.so[.\d]*)(?: \(deleted\))?$"
)
_WATCHED = re.compile(b"|".join(map(re.escape, (_NAME, *PATCHER_NAMES))))
# A parallel build maps thousands of files a second, so they are read in batches, unless a patcher must be outrun.
_BATCH_S = 0.01
HOST_FOLDERS = (
    "/usr/lib/*-linux-gnu",
    "/usr/lib/*-linux-gnu/tegra",
    "/usr/lib/*-linux-gnu/nvidia",
    "/usr/lib/*-linux-gnu/nvidia/current",
    "/usr/lib",
    "/usr/lib64",
    "/usr/local/cuda/compat",
)
log = logging.getLogger(__name__)

# Tells one real file from another. The device is left out: overlayfs gives each mount its own.
Identity = tuple[int, int, int, int]


class _Mapping(NamedTuple):
    """The code of a libcuda in a process."""

    task: int  # a live thread of the process
    source: str  # opens the file, even if it is in a container or has been deleted
    path: str
    base: int  # the address of the file's first byte


def _parse_mapping(task: int, line: bytes) -> _Mapping | None:
    found = LIBCUDA_MAPPING.match(line)
    if not found:
        return None
    source = f"/proc/{task}/map_files/{decode(found['start'])}-{decode(found['end'])}"
    base = int(found["start"], 16) - int(found["offset"], 16)
    return _Mapping(task, source, printable(decode(found["path"])), base)


def _identity(info: os.stat_result) -> Identity:
    return info.st_ino & 0xFFFFFFFF, info.st_size, info.st_mtime_ns, info.st_ctime_ns


def _identities(paths: Iterable[str | Path]) -> set[Identity]:
    return {_identity(os.stat(path)) for path in paths if os.path.exists(path)}


def _is_for_another_machine(path: str) -> bool:
    """Recognise the 32-bit libcuda that drivers also bring. Any other fault is reported when the file is probed."""
    try:
        with open(path, "rb") as file:
            Elf(file.fileno(), MAX_TABLE_BYTES)
    except (OSError, ValueError) as error:
        return isinstance(error, OtherMachine)
    return False


def _libraries_in(folders: Iterable[str]) -> list[str]:
    paths = [f"{folder}/libcuda.so.1" for folder in folders if folder]
    return [path for path in paths if os.path.isfile(path) and not _is_for_another_machine(path)]


def _system_libraries() -> list[str]:
    folders = []
    for pattern in HOST_FOLDERS:
        folders += glob.glob(pattern)
    return _libraries_in(folders)


def host_libraries() -> list[str]:
    """List each libcuda on LD_LIBRARY_PATH or in the system's folders."""
    return _libraries_in(os.environ.get("LD_LIBRARY_PATH", "").split(":")) + _system_libraries()


def _installed_drivers() -> list[str]:
    """List the host's libraries but for private copies. An installed libcuda.so.1 is a link to its version's file."""
    return _system_libraries() + list(filter(os.path.islink, host_libraries()))


class Libraries:
    """Every libcuda that has been found.

    A probe on a file changes the code of every process that maps it. So a daemon with --only-under probes its own
    processes one by one, once it has seen them. Only a private copy that it was told of is probed from the start.
    """

    def __init__(self, ledger: Ledger, config: Config, scope: Scope, quota_owner: QuotaOwner) -> None:
        """Probe the libraries that are known or in use now, which blocks, and start to watch for more."""
        self._ledger = ledger
        self._config = config
        self._scope = scope
        self._quota_owner = quota_owner
        self._lock = threading.Lock()
        self._known: dict[Identity, Library] = {}
        self._queued: set[int] = set()  # the PIDs that wait for a scan
        self._workers = Workers("libraries", threads=_SCAN_THREADS, backlog=_SCAN_BACKLOG)
        self._feeds = []
        for cpu in range(os.sysconf("SC_NPROCESSORS_CONF")):
            with contextlib.suppress(OSError):  # offline
                self._feeds.append(MappingFeed(cpu))

        given = self._add_configured_and_installed()
        outsiders = {pid for pid in proc.pids() if not scope.contains(pid)}
        self._scan_now(outsiders)  # to learn first which of the libraries they use
        start_thread("mappings", self._follow)
        for library in given:
            with _reporting(library.path):
                library.attach()
        self._scan_now(set(proc.pids()) - outsiders)

    def _scan_now(self, pids: Iterable[int]) -> None:
        """Scan these processes, and block until that is done or the time for it is over."""
        deadline = time.monotonic() + _FIRST_SCAN_WITHIN_S
        finished = threading.Semaphore(0)

        def scan(pid: int) -> None:
            log_errors(partial(self._scan, pid))
            finished.release()

        submitted = [pid for pid in pids if self._workers.submit(partial(scan, pid))]
        for _ in submitted:
            finished.acquire(timeout=max(0, deadline - time.monotonic()))

    def _add_configured_and_installed(self) -> list[Library]:
        for path in self._config.libcuda:
            try:
                self._add(str(path), str(path), None)
            except (OSError, ValueError) as error:
                raise WatchdogError(f"cannot probe {path}: {error}", "Name a libcuda.so file.") from None
        for found in host_libraries():
            with _reporting(found):
                self._add(found, found, None)
        return list(self._known.values())

    @property
    def attached(self) -> list[Library]:
        return [library for library in list(self._known.values()) if library.links]

    @property
    def exposed(self) -> list[Library]:
        """List the libraries that have functions which are probed process by process."""
        return [library for library in list(self._known.values()) if library.points.exposed]

    def retire_unused(self) -> None:
        """Let go of unused libraries, since a probe pins its file, and with it a container's layer. It blocks."""
        now = time.monotonic()
        for identity, library in list(self._known.items()):
            if library.has_users() or library.uid is None:
                library.used_at = now
            elif now - library.used_at > _UNUSED_FOR_S:
                del self._known[identity]
                library.close()
                self._scan_all()  # a forked child maps it without telling us

    def close(self) -> None:
        """Detach all probes. It is done in parallel, since before Linux 6.6 each link waits out a grace period."""
        for library in self.attached:
            for link in library.links:
                start_thread("detach", partial(os.close, link))
        for library in self.exposed:
            library.exposed.close()

    def _follow(self) -> None:
        """Read the kernel's news of mapped files and forks, for ever."""
        poll = select.poll()
        for feed in self._feeds:
            poll.register(feed.fd, select.POLLIN)
        while self._feeds:
            poll.poll()
            log_errors(self._read_feeds)
            if not any(library.exposed.in_use for library in self.exposed):
                time.sleep(_BATCH_S)

    def _read_feeds(self) -> None:
        """Queue a scan of each process that may need probes, or need them taken out."""
        exposed = self.exposed
        # A probe for one process does not pass to its children.
        follows_forks = self._scope.root is not None or any(library.exposed.in_use for library in exposed)
        pids: set[int] = set()
        for feed in self._feeds:
            news = feed.read(_WATCHED)
            if news.lost:
                self._scan_all()
            if follows_forks:
                pids.update(child for parent, child in news.forked if self._scope.contains_fork(parent, child))
            for pid, name in news.mapped:
                if name == _NAME or exposed:
                    pids.add(pid)
                if name in PATCHER_NAMES:
                    for library in exposed:
                        library.exposed.withdraw(pid)  # now, since the scan may come after the patch
        for pid in pids:
            self._queue(pid)

    def _scan_all(self) -> None:
        for pid in proc.pids():
            self._queue(pid)

    def _queue(self, pid: int) -> None:
        if pid not in self._queued:
            self._queued.add(pid)  # first, since the scan may be over before submit() returns
            if not self._workers.submit(partial(self._scan, pid)):
                self._queued.discard(pid)

    def _scan(self, pid: int) -> None:
        """Probe each libcuda that a process has mapped, or take the probes out of one that is outside the scope."""
        self._queued.discard(pid)
        task = proc.live_thread(pid)
        try:
            with open(f"/proc/{task}/maps", "rb") as maps:
                lines = [line for line in maps if _WATCHED.search(line)]
        except OSError:
            return
        all_lines = b"".join(lines)
        has_patcher = any(name in all_lines for name in PATCHER_NAMES)
        for line in lines:
            mapping = _parse_mapping(task, line)
            if not mapping:
                continue
            with _reporting(mapping.path):
                if self._scope.contains(pid):
                    self._probe(pid, mapping, has_patcher)
                else:
                    self._spare_outsider(pid, mapping.source)

    def _probe(self, pid: int, mapping: _Mapping, has_patcher: bool) -> None:
        user = proc.stat(pid)
        usage = proc.usage(pid)
        if not user or not usage:
            return
        library = self._add(mapping.source, mapping.path, self._quota_owner(usage.uid))
        library.attach(user)
        if exposed := library.points.exposed:
            library.update_exposed(user, has_patcher or is_patched(mapping.task, mapping.base, exposed))

    def _spare_outsider(self, pid: int, source: str) -> None:
        """Take a library's probes out of a process that is outside --only-under."""
        is_scope_root = self._scope.root and pid == self._scope.root.pid
        if pid == os.getpid() or is_scope_root:
            return
        if library := self._known.get(_identity(os.stat(source))):
            library.narrow()

    def _add(self, source: str, path: str, uid: int | None) -> Library:
        """Return the library that opens at `source`, and read it if it is new. `path` is its name for people."""
        with contextlib.ExitStack() as cleanup:
            handle = os.open(source, os.O_PATH)  # to open a device or a pipe for reading could act on it, or block
            cleanup.callback(os.close, handle)
            info = os.fstat(handle)
            if not stat.S_ISREG(info.st_mode):
                raise ValueError("it is not a plain file")
            identity = _identity(info)
            library = Library(self._ledger, path, uid)
            if identity in _identities(self._config.skip_libcuda):
                return library  # never opened, so never attached
            if self._scope.root:
                library.per_process = uid is not None or identity in _identities(_installed_drivers())
            registered = self._register(identity, library)
            if registered is not library:
                return registered
            try:
                with open(f"/proc/self/fd/{handle}", "rb") as file:
                    library.open(file.fileno(), find_points(file.fileno(), self._config.spare_ucx))
            except OSError:
                del self._known[identity]  # it may pass, so the next process to map it tries again
                raise
        log.info(f"Probing {library.points.size} functions in {path}.")
        if library.points.exposed and uid is not None:
            self._scan_all()  # other scans may have come upon the library before it had been read
        return library

    def _register(self, identity: Identity, library: Library) -> Library:
        """Record a library within its user's cap, or return the one that is already known for the same file."""
        with self._lock:
            if identity in self._known:
                return self._known[identity]
            of_same_user = [other for other in self._known.values() if other.uid == library.uid]
            if library.uid and len(of_same_user) >= MAX_LIBRARIES_PER_USER:
                raise ValueError(f"user {library.uid} already has {MAX_LIBRARIES_PER_USER} libraries probed")
            self._known[identity] = library
            return library


@contextlib.contextmanager
def _reporting(path: str) -> Iterator[None]:
    """Log a failure to probe this library, and carry on."""
    try:
        yield
    except (FileNotFoundError, ProcessLookupError):
        pass  # the process has gone
    except (OSError, ValueError) as error:
        log.warning(f"Cannot probe {path}: {error}. Only NVML will see its users.")
