"""Finds the process whose exit status decides whether a job's pipe, socket or file may be written, and waits for it."""

import contextlib
import ctypes
import errno
import os
import select
import socket
import struct
import time
from collections.abc import Iterator, Sequence
from stat import S_IWUSR

from watchdogd.base import libc, proc
from watchdogd.daemon.incidents.notices.protocol import FAILURE_WITHIN_S
from watchdogd.host.sensors.wait_status import wait_status

_POLL_EVERY_S = 0.25  # nothing announces that a process has closed a descriptor
_EVENT_WITHIN_S = 0.1  # the kernel wakes a pidfd just before it sends the event
_PF_EXITING = 0x4
_KCMP_FILE = 0

_NETLINK_CONNECTOR = 11
_CN_IDX_PROC = 1
_SO_ATTACH_FILTER = 26
# Classic BPF's instructions.
_LOAD = 0x20
_JUMP_IF_EQUAL = 0x15
_RETURN = 0x06
_PROC_EVENT_EXIT = 0x80000000
# Offsets in an exit event, behind its nlmsghdr and cn_msg.
_KIND_AT = 36
_TGID_AT = 56
_EXIT_CODE_AT = 60
# An nlmsghdr, a cn_msg for the process connector, and PROC_CN_MCAST_LISTEN.
_LISTEN = struct.pack("IHHII", 40, 3, 0, 0, 0) + struct.pack("4IHH", _CN_IDX_PROC, 1, 0, 0, 4, 0) + struct.pack("I", 1)


def has_open(pid: int, stream: int, writing: bool) -> bool:
    """Tell whether the process has our descriptor's file open in that direction. It asks no file system."""
    name = os.readlink(f"/proc/self/fd/{stream}")
    with contextlib.suppress(OSError), os.scandir(f"/proc/{proc.live_thread(pid)}/fd") as links:
        for link in links:
            with contextlib.suppress(OSError):
                if os.readlink(link.path) != name:
                    continue
                is_for_writing = bool(os.lstat(link.path).st_mode & S_IWUSR)
                if is_for_writing == writing:
                    return True
    return False


def is_output_of(pid: int, stream: int) -> bool:
    """Tell whether our descriptor's file is the process's stdout or stderr, and not one that it opened for a child."""
    return any(_outputs_to(pid, stream))


def has_opened_anew(pid: int, stream: int) -> bool:
    """Tell whether the process's stdout or stderr is our descriptor's file, by another open() than ours."""
    thread = proc.live_thread(pid)
    for fd in _outputs_to(pid, stream):
        try:
            if libc.syscall("kcmp", os.getpid(), thread, _KCMP_FILE, stream, fd):
                return True
        except OSError as error:
            if error.errno not in (errno.ESRCH, errno.EBADF):  # those mean that it is exiting
                raise
    return False


def _outputs_to(pid: int, stream: int) -> Iterator[int]:
    """Yield those of the process's stdout and stderr that are our descriptor's file."""
    name = os.readlink(f"/proc/self/fd/{stream}")
    for fd in (1, 2):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/{proc.live_thread(pid)}/fd/{fd}") == name:
                yield fd


class Owner:
    """The outermost process that writes to a stream. A worker's failure is not the job's while that goes on.

    It is never a process that only reads the stream, which would wait for its end while we waited for that process.
    """

    def __init__(self, stream: int, lineage: Sequence[proc.Identity], in_job: int) -> None:
        """`lineage` leads from the process that the notice is about up through its ancestors.

        The first `in_job` of them belong to its job. The rest are the scripts that run the job.
        """
        self._stream = stream
        outermost = 0
        for index, (pid, _) in enumerate(lineage[1:], 1):
            if has_open(pid, stream, writing=True):
                outermost = index
        self.pid, self._start = lineage[outermost]
        lends = outermost > 0 and not is_output_of(self.pid, stream)  # as a sweep opens a log for each trial
        # A script may be lending it too: dash makes a command's redirections its own while that command runs.
        self._inner: Owner | None = None
        if lends or outermost >= in_job:
            self._inner = Owner(stream, lineage[:outermost], in_job)
        self._child_has_ended = False
        self._write_at_childs_end: tuple[int, int] | None = None
        self._has_taken_stream_back = False
        self.pidfd = libc.pidfd_open(self.pid)
        self._failures: list[socket.socket] = []
        # Linux 6.15 keeps the status in the pidfd. On older kernels only this socket learns it in time.
        with contextlib.suppress(OSError):
            self._failures.append(listen_for_failure(self.pid))
        if not proc.is_running(self.pid, self._start):
            raise ProcessLookupError

    def watch_lending(self) -> None:
        """Note when the child ends, and whether the owner then runs on without the stream. Call it often.

        Neither can be learnt once the owner has ended, and the notice may arrive later than that.
        """
        if not self._inner:
            return
        self._inner.watch_lending()
        if select.select([self._inner.pidfd], [], [], 0)[0]:
            self._note_childs_end()
            if not self._has_taken_stream_back:
                self._has_taken_stream_back = self._has_closed_the_stream()

    def _note_childs_end(self) -> None:
        if not self._child_has_ended:
            self._child_has_ended = True
            self._write_at_childs_end = self._last_write()

    def fails(self, called_off: int) -> bool:
        """Wait for the owner's end, and tell whether it is known to have failed. Give up once `called_off` is readable.

        An owner lends a stream by opening it for a child, as a sweep opens a log for each trial. That child, `_inner`,
        must then fail too. The child's failure is enough, once the owner has closed the stream with no more written.
        """
        if self._inner and not self._inner.fails(called_off):
            return False
        self._note_childs_end()
        self.watch_lending()
        deadline = time.monotonic() + FAILURE_WITHIN_S
        while not self._has_taken_stream_back:
            ready, _, _ = select.select([self.pidfd, called_off], [], [], _POLL_EVERY_S)
            if self.pidfd in ready:
                return self._has_failed()
            if self._has_closed_the_stream():
                break
            if ready or time.monotonic() > deadline:
                return False
        return self._inner is not None and self._last_write() == self._write_at_childs_end

    def _has_failed(self) -> bool:
        status = wait_status(self.pid, self._start, self.pidfd)
        if status is None:
            return bool(select.select(self._failures, [], [], _EVENT_WITHIN_S)[0])
        return status != 0

    def _last_write(self) -> tuple[int, int] | None:
        """Return the stream's size and time of change, by which a later write shows."""
        try:
            info = os.fstat(self._stream)
        except PermissionError:  # a FUSE file system answers only its user
            return None
        return info.st_size, info.st_mtime_ns

    def has_ended(self) -> bool:
        if self._inner:
            return self._inner.has_ended()
        return bool(select.select([self.pidfd], [], [], 0)[0])

    def _has_closed_the_stream(self) -> bool:
        """Tell whether the owner runs on without the stream. We must then let go, or its reader would see no end."""
        if has_open(self.pid, self._stream, writing=True):
            return False
        stat = proc.stat(proc.live_thread(self.pid))
        return stat is not None and not stat.flags & _PF_EXITING


def listen_for_failure(pid: int) -> socket.socket:
    """Return a socket that becomes readable when the process ends by a signal, or with a status other than 0.

    The kernel's process connector serves the host's network namespace only, and before Linux 6.6 needs CAP_NET_ADMIN.
    """
    # A filter that passes only this process's failure. A step is (instruction, skip if true, skip if false, value).
    steps = (
        (_LOAD, 0, 0, _KIND_AT),
        (_JUMP_IF_EQUAL, 0, 5, socket.htonl(_PROC_EVENT_EXIT)),
        (_LOAD, 0, 0, _TGID_AT),
        (_JUMP_IF_EQUAL, 0, 3, socket.htonl(pid)),
        (_LOAD, 0, 0, _EXIT_CODE_AT),
        (_JUMP_IF_EQUAL, 1, 0, 0),
        (_RETURN, 0, 0, _EXIT_CODE_AT),  # keep that many bytes of the event
        (_RETURN, 0, 0, 0),  # drop it
    )
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    events = socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_CONNECTOR)
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    events.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)
    events.bind((0, _CN_IDX_PROC))
    events.send(_LISTEN)
    return events
