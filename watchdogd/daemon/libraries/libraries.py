"""Finds every libcuda, the host's and the containers', now and later, and probes each real file once."""

import collections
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

MAX_LIBRARIES_PER_USER = 32
_UNUSED_FOR_S = 600
_NAME = b"libcuda.so"
_MAPPING = re.compile(
    rb"0*(?P<start>\w+)-0*(?P<end>\w+) ..x. (?P<offset>\w+) \S+ \d+ +(?P<path>.*/libcuda\.so[.\d]*)(?: \(deleted\))?$"
)
_WATCHED = re.compile(b"|".join(map(re.escape, (_NAME, *PATCHER_NAMES))))
# A parallel build maps thousands of files a second, so they are read in batches, unless a patcher must be outrun.
_BATCH_S = 0.01
_HOST_FOLDERS = (
    *(f"/usr/lib/*-linux-gnu{below}" for below in ("", "/tegra", "/nvidia", "/nvidia/current")),
    *("/usr/lib", "/usr/lib64", "/usr/local/cuda/compat"),
)
log = logging.getLogger(__name__)

# Not the device: overlayfs gives each mount its own, over one real inode.
Identity = tuple[int, int, int, int]


def _identity(info: os.stat_result) -> Identity:
    return info.st_ino & 0xFFFFFFFF, info.st_size, info.st_mtime_ns, info.st_ctime_ns


def _identities(paths: Iterable[str | Path]) -> set[Identity]:
    return {_identity(os.stat(path)) for path in paths if os.path.exists(path)}


def _is_for_another_machine(path: str) -> bool:
    """Drivers come with a 32-bit libcuda too. A file that is wrong in any other way is reported when it is probed."""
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
    return _libraries_in(folder for pattern in _HOST_FOLDERS for folder in glob.glob(pattern))


def host_libraries() -> list[str]:
    return _libraries_in(os.environ.get("LD_LIBRARY_PATH", "").split(":")) + _system_libraries()


def _installed_drivers() -> list[str]:
    """Wherever a driver is installed, libcuda.so.1 is a link to the file of its version. A private copy is not."""
    return _system_libraries() + list(filter(os.path.islink, host_libraries()))


class Libraries:
    """A probe on a file changes the code of every process that maps it. So a confined daemon probes its own
    processes one by one, once it has seen them. Only a private copy that it was told of is probed from the start.
    """

    def __init__(self, ledger: Ledger, config: Config, scope: Scope, quota_owner: QuotaOwner) -> None:
        self._ledger, self._config, self._scope, self._quota_owner = ledger, config, scope, quota_owner
        self._lock = threading.Lock()
        self._known: dict[Identity, Library] = {}
        self._queued: set[int] = set()
        # Several, because a process's maps or a file's pages may take for ever to read.
        self._workers = Workers("libraries", threads=3, backlog=1 << 16)
        self._feeds = []
        for cpu in range(os.sysconf("SC_NPROCESSORS_CONF")):
            with contextlib.suppress(OSError):  # offline
                self._feeds.append(MappingFeed(cpu))
        for path in config.libcuda:
            try:
                self._add(str(path), str(path), None)
            except (OSError, ValueError) as error:
                raise WatchdogError(f"cannot probe {path}: {error}", "Name a libcuda.so file.") from None
        for found in host_libraries():
            with _reporting(found):
                self._add(found, found, None)
        given = list(self._known.values())
        start_thread("mappings", self._follow)
        if scope.root:  # to learn first which of them others use
            for pid in proc.pids():
                self._workers.submit(partial(self._scan, pid, others_only=True))
            self._workers.drain(3)
        for library in given:
            with _reporting(library.path):
                library.attach()
        self._scan_all()
        self._workers.drain(3)

    @property
    def attached(self) -> list[Library]:
        return [library for library in list(self._known.values()) if library.links]

    @property
    def exposed(self) -> list[Library]:
        """List the libraries that have functions which are probed process by process."""
        return [library for library in list(self._known.values()) if library.points.exposed]

    def retire_unused(self) -> None:
        """A probe pins its file, and with it a removed container's layer. Slow, so not for the loop."""
        now = time.monotonic()
        for identity, library in list(self._known.items()):
            if library.has_users() or library.uid is None:
                library.used_at = now
            elif now - library.used_at > _UNUSED_FOR_S:
                del self._known[identity]
                library.close()
                self._scan_all()  # a forked child maps it without telling us

    def close(self) -> None:
        """In parallel: before Linux 6.6 each link waits out a grace period."""
        for link in [link for library in self.attached for link in library.links]:
            start_thread("detach", partial(os.close, link))
        for library in self.exposed:
            library.exposed.close()

    def _follow(self) -> None:
        poll = select.poll()
        for feed in self._feeds:
            poll.register(feed.fd, select.POLLIN)
        while self._feeds:
            poll.poll()
            log_errors(self._read_feeds)
            if not any(library.exposed.in_use for library in self.exposed):
                time.sleep(_BATCH_S)

    def _read_feeds(self) -> None:
        exposed = self.exposed
        # A probe for one process does not pass to its children.
        follows_forks = self._scope.root is not None or any(library.exposed.in_use for library in exposed)
        pids = set()
        for feed in self._feeds:
            news = feed.read(_WATCHED)
            if news.lost:
                self._scan_all()
            if follows_forks:
                pids.update(news.forked)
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
            if not self._workers.submit(lambda: self._scan(pid)):
                self._queued.discard(pid)

    def _scan(self, pid: int, others_only: bool = False) -> None:
        self._queued.discard(pid)
        task = proc.live_thread(pid)
        with contextlib.suppress(OSError), open(f"/proc/{task}/maps", "rb") as maps:
            lines = [line for line in maps if _WATCHED.search(line)]
            has_patcher = any(name in line for line in lines for name in PATCHER_NAMES)
            for found in filter(None, map(_MAPPING.match, lines)):
                source = f"/proc/{task}/map_files/{decode(found['start'])}-{decode(found['end'])}"
                path = printable(decode(found["path"]))
                with _reporting(path):
                    if not self._scope.contains(pid):
                        self._spare(pid, source)
                    elif not others_only and (user := proc.stat(pid)) and (usage := proc.usage(pid)):
                        library = self._add(source, path, self._quota_owner(usage.uid))
                        library.attach(user)
                        if exposed := library.points.exposed:
                            base = int(found["start"], 16) - int(found["offset"], 16)
                            library.update_exposed(user, has_patcher or is_patched(task, base, exposed))

    def _spare(self, pid: int, source: str) -> None:
        own = (os.getpid(), self._scope.root and self._scope.root.pid)
        if pid not in own and (library := self._known.get(_identity(os.stat(source)))):
            library.narrow()

    def _add(self, source: str, path: str, uid: int | None) -> Library:
        with contextlib.ExitStack() as stack:
            handle = os.open(source, os.O_PATH)
            stack.callback(os.close, handle)
            info = os.fstat(handle)
            if not stat.S_ISREG(info.st_mode):
                raise ValueError("it is not a plain file")
            identity, library = _identity(info), Library(self._ledger, path, uid)
            if identity in _identities(self._config.skip_libcuda):
                return library  # never opened, so never attached
            if self._scope.root:
                library.per_process = uid is not None or identity in _identities(_installed_drivers())
            with self._lock:
                if identity in self._known:
                    return self._known[identity]
                counts = collections.Counter(other.uid for other in self._known.values())
                if uid and counts[uid] >= MAX_LIBRARIES_PER_USER:
                    raise ValueError(f"user {uid} already has {MAX_LIBRARIES_PER_USER} libraries probed")
                self._known[identity] = library
            try:
                fd = stack.enter_context(open(f"/proc/self/fd/{handle}", "rb")).fileno()
                library.open(fd, find_points(fd, self._config.spare_ucx))
            except OSError:
                del self._known[identity]  # it may pass, so the next process to map it tries again
                raise
        log.info(f"Probing {library.points.size} functions in {path}.")
        if library.points.exposed and uid is not None:
            self._scan_all()  # other scans may have come upon the library before it had been read
        return library


@contextlib.contextmanager
def _reporting(path: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, ProcessLookupError):
        pass  # the process has gone
    except (OSError, ValueError) as error:
        log.warning(f"Cannot probe {path}: {error}. Only NVML will see its users.")
