"""Run a leak watch as a child, keep it told of the job, and add the source text to what it finds."""

import contextlib
import socket
from collections.abc import Mapping, Sequence

import msgspec

from watchdogd.base import proc
from watchdogd.base.children import ChildFailed, module_command, output_of
from watchdogd.base.errors import WatchdogError
from watchdogd.daemon.incidents.collect import sources
from watchdogd.daemon.leaks.messages import MAX_MESSAGE_BYTES, GpuFigures, Means, Order, Update
from watchdogd.evidence.leaks import Watch

START_WITHIN_S = 20.0  # BCC compiles the probes first
UPDATE_EVERY_S = 0.1
MAX_MEMBERS = 1024  # as many as fit in a message
_SOURCES_WITHIN_S = 3.0


class Launch:
    """One watch on behalf of `owner`, the user who will see the result. Call `update` regularly while `run` blocks."""

    def __init__(self, pid: int, seconds: float, until_enough: bool, means: Means, owner: int = 0) -> None:
        self.so_far: Watch | None = None  # in brief, and with no source text
        self._is_finishing = False
        self._ours, self._theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._ours.setblocking(False)
        self._order = Order(pid, [], seconds, until_enough, means, owner, self._theirs.fileno())

    def run(self, members: Sequence[int], notebook: str = "") -> Watch:
        """Watch the process and the other `members` of its job. Raises WatchdogError."""
        order = msgspec.structs.replace(self._order, members=list(members))
        stat = proc.stat(order.pid)
        file_access = sources.file_access_of(order.pid, order.owner, notebook)
        command = module_command("watchdogd.daemon.leaks.watch")
        deadline_s = order.seconds + START_WITHIN_S
        try:
            with self._theirs:
                answer = output_of(command, deadline_s, msgspec.json.encode(order), True, pass_fds=[order.socket_fd])
        except ChildFailed as error:
            raise WatchdogError(str(error)) from None
        result: Watch | str = msgspec.json.decode(answer, type=Watch | str)
        if isinstance(result, str):
            raise WatchdogError(result)
        if stat and proc.is_running(*stat.identity):
            check_owner(order.pid, order.owner)
        _add_sources(result, file_access)
        return result

    def update(self, members: Mapping[int, GpuFigures | None]) -> None:
        """Tell the watch of the job as it is now, and take its latest result. This never blocks."""
        with contextlib.suppress(OSError):
            self._ours.send(msgspec.json.encode(Update(dict(members), self._is_finishing)))
        with contextlib.suppress(OSError, ValueError):
            while message := self._ours.recv(MAX_MESSAGE_BYTES):
                self.so_far = msgspec.json.decode(message, type=Watch)

    def finish(self) -> None:
        """Have `run` return the result so far."""
        self._is_finishing = True

    def close(self) -> None:
        self._ours.close()


def _add_sources(watch: Watch, file_access: sources.FileAccess | None) -> None:
    site_lines = [site.line for site in watch.sites]
    lines = sources.read_from(file_access, site_lines + watch.frames, _SOURCES_WITHIN_S)
    for site, line in zip(watch.sites, lines, strict=False):
        site.line = line
    watch.frames = lines[len(watch.sites) :]


def check_owner(pid: int, owner: int) -> None:
    """Raise WatchdogError unless the process is `owner`'s. Root may watch any."""
    if owner and proc.owner(pid) != owner:
        raise WatchdogError(f"process {pid} has ended, or become another user's")
