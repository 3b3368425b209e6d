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
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from watchdogd.errors import WatchdogError
from watchdogd.kernel.perf import MappingFeed
from watchdogd.loop import Loop, Workers, guarded, start_thread
from watchdogd.sensors import proc
from watchdogd.sensors.ledger import Ledger
from watchdogd.sensors.subuids import ShareOf
from watchdogd.text import decode, printable

MAX_LIBRARIES_PER_USER = 32
_UNUSED_FOR_S = 600
_NAME = b"libcuda.so"
_MAPPING = re.compile(rb"^0*(\w+)-0*(\w+) ..x. \S+ \S+ \d+ +(.*/libcuda\.so[.\d]*)(?: \(deleted\))?$", re.MULTILINE)
_HOST_FOLDERS = (
    "/usr/lib/*-linux-gnu{,/tegra,/nvidia,/nvidia/current}",
    "/usr/{lib,lib64,local/cuda/compat}",
)
log = logging.getLogger(__name__)

# Not the device: overlayfs gives each mount its own, over one real inode.
Identity = tuple[int, int, int, int]


@dataclass
class Library:
    path: str
    uid: int | None  # whose process showed it to us. None for the host's own, which stay attached.
    links: list[int] = field(default_factory=list)
    functions: int = 0
    users: set[int] = field(default_factory=set)
    used_at: float = field(default_factory=time.monotonic)


def host_libraries() -> list[str]:
    folders = [folder for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder]
    for pattern in _HOST_FOLDERS:
        stem, _, endings = pattern.rstrip("}").partition("{")
        folders += [found for ending in endings.split(",") for found in glob.glob(stem + ending)]
    return [path for folder in folders if os.path.exists(path := f"{folder}/libcuda.so.1")]


class Libraries:
    def __init__(
        self, loop: Loop, ledger: Ledger, named: Sequence[Path], follows: Callable[[int], bool], share_of: ShareOf
    ) -> None:
        self._ledger, self._follows, self._share_of = ledger, follows, share_of
        self._lock = threading.Lock()
        self._known: dict[Identity, Library] = {}
        self._queued: set[int] = set()
        # Several, because a process's maps or a file's pages may take for ever to read.
        self._workers = Workers(loop, "libraries", threads=3, backlog=1 << 16)
        self._feeds = []
        for cpu in range(os.sysconf("SC_NPROCESSORS_CONF")):
            with contextlib.suppress(OSError):  # offline
                self._feeds.append(MappingFeed(cpu))
        for path in named:
            try:
                self._add(str(path), str(path), None)
            except (OSError, ValueError) as error:
                raise WatchdogError(f"cannot probe {path}: {error}", "Name a libcuda.so file.") from None
        for found in host_libraries():
            self._try(found, found, None)
        start_thread("mappings", self._follow)
        self._scan_all()
        self._workers.drain(3)

    @property
    def attached(self) -> list[Library]:
        return [library for library in list(self._known.values()) if library.links]

    def retire_unused(self) -> None:
        """A probe pins its file, and with it a removed container's layer. Slow, so not for the loop."""
        now = time.monotonic()
        for identity, library in list(self._known.items()):
            library.users = {pid for pid in list(library.users) if os.path.exists(f"/proc/{pid}")}
            if library.users or library.uid is None:
                library.used_at = now
            elif now - library.used_at > _UNUSED_FOR_S:
                del self._known[identity]
                self._detach(library)
                self._scan_all()  # a forked child maps it without telling us

    def close(self) -> None:
        """In parallel: before Linux 6.6 each link waits out a grace period."""
        links = [link for library in self.attached for link in library.links]
        threads = [threading.Thread(target=os.close, args=(link,), daemon=True) for link in links]
        for thread in threads:
            thread.start()

    @staticmethod
    def _detach(library: Library) -> None:
        while library.links:
            os.close(library.links.pop())

    def _follow(self) -> None:
        poll = select.poll()
        for feed in self._feeds:
            poll.register(feed.fd, select.POLLIN)
        while self._feeds:
            poll.poll()
            guarded(self._read_feeds)
            time.sleep(0.01)  # a parallel build maps thousands of files a second

    def _read_feeds(self) -> None:
        mappers = {pid for feed in self._feeds for pid in feed.mappers(_NAME)}
        if None in mappers:
            self._scan_all()
        for pid in filter(None, mappers):
            self._queue(pid)

    def _scan_all(self) -> None:
        for pid in proc.pids():
            self._queue(pid)

    def _queue(self, pid: int) -> None:
        if pid not in self._queued and self._workers.submit(lambda: self._scan(pid)):
            self._queued.add(pid)

    def _scan(self, pid: int) -> None:
        self._queued.discard(pid)
        task = proc.live_thread(pid)
        with contextlib.suppress(OSError), open(f"/proc/{task}/maps", "rb") as maps:
            for line in maps:
                if (
                    _NAME in line
                    and (found := _MAPPING.match(line))
                    and self._follows(pid)
                    and (usage := proc.usage(pid))
                ):
                    source = f"/proc/{task}/map_files/{decode(found[1])}-{decode(found[2])}"
                    if library := self._try(source, printable(decode(found[3])), self._share_of(usage.uid)):
                        library.users.add(pid)

    def _try(self, source: str, path: str, uid: int | None) -> Library | None:
        try:
            return self._add(source, path, uid)
        except FileNotFoundError:
            pass  # the process has gone
        except (OSError, ValueError) as error:
            log.warning(f"Cannot probe {path}: {error}. Only NVML will see its users.")
        return None

    def _add(self, source: str, path: str, uid: int | None) -> Library:
        with contextlib.ExitStack() as stack:
            handle = os.open(source, os.O_PATH)
            stack.callback(os.close, handle)
            info = os.fstat(handle)
            if not stat.S_ISREG(info.st_mode):
                raise ValueError("it is not a plain file")
            identity = (info.st_ino & 0xFFFFFFFF, info.st_size, info.st_mtime_ns, info.st_ctime_ns)
            with self._lock:
                if identity in self._known:
                    return self._known[identity]
                counts = collections.Counter(library.uid for library in self._known.values())
                if uid and counts[uid] >= MAX_LIBRARIES_PER_USER:
                    raise ValueError(f"user {uid} already has {MAX_LIBRARIES_PER_USER} libraries probed")
                library = self._known[identity] = Library(path, uid)
            try:
                file = stack.enter_context(open(f"/proc/self/fd/{handle}", "rb"))
                library.links, library.functions = self._ledger.attach(file.fileno())
            except OSError:
                del self._known[identity]  # it may pass, so the next process to map it tries again
                raise
        log.info(f"Probing {library.functions} functions in {path}.")
        return library
