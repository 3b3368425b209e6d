"""Watches other processes' listening sockets for clients, however briefly those stay.

The kernel keeps no count of a listener's clients, but each arrival wakes whatever polls the socket, be it TCP, UDP or
Unix. So each socket goes into an epoll set of its own, which neither reads from it nor keeps it open.

epoll_wait() would miss most arrivals, since it looks again and finds that the server has taken the client. An AIO poll
of the epoll set is settled by the wake-up itself, and so misses none. Its event may follow some milliseconds later.
"""

import contextlib
import ctypes
import functools
import os
import select
import struct
from collections.abc import Mapping
from dataclasses import dataclass

from watchdogd.base import libc
from watchdogd.host.sensors import peers

_MOST_WATCHED = 256  # each costs a descriptor, and a socket that is not watched only makes a verdict more careful

# From linux/aio_abi.h. Of struct iocb: the caller's tag, the opcode, the descriptor, the events, flags and an eventfd.
_IOCB = struct.Struct("Q8xH2xIQ24xII")
_IO_EVENT = struct.Struct("Q24x")  # the tag
_IOCB_CMD_POLL = 5
_IOCB_FLAG_RESFD = 1
_NO_WAIT = struct.pack("2q", 0, 0)


@dataclass
class _Watch:
    epoll: select.epoll
    request: "ctypes.Array[ctypes.c_char]"  # the kernel knows a request by its address
    has_socket: bool = False  # its epoll set does
    has_had_arrival: bool = False


class WatchedSockets:
    """The sockets that are being watched, by inode number. Only one thread at a time may call `update`."""

    def __init__(self) -> None:
        self.arrival_fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)  # counts each socket's first client
        self._watches: dict[int, _Watch] = {}

    def update(self, sockets: Mapping[int, peers.Descriptor]) -> dict[int, bool]:
        """Watch these sockets and no others. For each that can be watched, return whether it has served a client."""
        for inode in self._watches.keys() - sockets.keys():
            self._forget(inode)
        if not sockets:
            return {}
        room = _MOST_WATCHED - len(self._watches)
        new = [inode for inode in sockets if inode not in self._watches][:room]
        # Without AIO, or with no descriptor to spare, the new ones stay unwatched.
        with contextlib.suppress(OSError):
            self._note_arrivals()
            for inode in new:
                self._watches[inode] = self._start_watch(inode)
            # Each request is in place before its socket is, so that no arrival falls between the two.
            self._add_sockets(sockets)

        served = {}
        for inode, watch in self._watches.items():
            # A fork may have inherited a socket that it never accepts on. Then its clients are left in the queue.
            if watch.has_socket:
                served[inode] = watch.has_had_arrival and not watch.epoll.poll(0)
        return served

    @functools.cached_property
    def _context(self) -> int:
        context = ctypes.c_ulong()
        libc.syscall("io_setup", 2 * _MOST_WATCHED, ctypes.byref(context))  # a cancelled request lingers for a while
        return context.value

    def _start_watch(self, inode: int) -> _Watch:
        """Ask for an event at the first wake-up of a new, empty epoll set."""
        epoll = select.epoll()
        fields = _IOCB.pack(inode, _IOCB_CMD_POLL, epoll.fileno(), select.POLLIN, _IOCB_FLAG_RESFD, self.arrival_fd)
        request = ctypes.create_string_buffer(fields)
        libc.syscall("io_submit", self._context, 1, ctypes.byref(ctypes.pointer(request)))
        return _Watch(epoll, request)

    def _add_sockets(self, sockets: Mapping[int, peers.Descriptor]) -> None:
        wanted = []
        for inode, watch in self._watches.items():
            if not watch.has_socket:
                wanted.append(peers.Listener(*sockets[inode], inode, watch.epoll.fileno()))
        for inode in peers.add_to_epolls(wanted):
            self._watches[inode].has_socket = True

    def _forget(self, inode: int) -> None:
        watch = self._watches.pop(inode)
        with contextlib.suppress(OSError):  # even success is reported as EINPROGRESS
            libc.syscall("io_cancel", self._context, watch.request)
        watch.epoll.close()

    def _note_arrivals(self) -> None:
        most_events = 2 * _MOST_WATCHED
        events = ctypes.create_string_buffer(most_events * _IO_EVENT.size)
        count = libc.syscall("io_getevents", self._context, 0, most_events, events, _NO_WAIT)
        for (inode,) in _IO_EVENT.iter_unpack(events.raw[: count * _IO_EVENT.size]):
            if watch := self._watches.get(inode):
                watch.has_had_arrival = True
