"""Does for a watch the things that take capabilities, once the watch has given those up.

A confined fork keeps them, and never reads the job's memory or libraries. It can be asked to switch one of the sets of
probes that were chosen before it began, to measure a watched process's open files and input, and to open a new fork of
one. It ends when the watch's end of their socket closes, and at the latest when the watch's time is up.
"""

import contextlib
import enum
import errno
import math
import os
import signal
import socket
import struct
import sys
from collections.abc import Mapping
from typing import NamedTuple

from watchdogd.base import proc, sandbox
from watchdogd.base.files import read_or_empty
from watchdogd.daemon.leaks import ram_files
from watchdogd.daemon.leaks.layer_rules import Layer
from watchdogd.daemon.leaks.meters import Files, open_files
from watchdogd.daemon.leaks.probes import Probes
from watchdogd.daemon.leaks.program import Program
from watchdogd.daemon.leaks.ram_files import MAX_DESCRIPTORS, OpenFile

_REQUEST = struct.Struct("3I")  # the verb, a PID and a layer
_ANSWER = struct.Struct("I")  # an errno, or 0
_OPEN_FILE = struct.Struct("3Q")  # any number of these may follow
_MAX_ANSWER_BYTES = _ANSWER.size + MAX_DESCRIPTORS * _OPEN_FILE.size


class _Verb(enum.IntEnum):
    ATTACH = 0
    DETACH = 1
    OPEN_FORK = 2
    LIST_OPEN = 3
    COUNT_READ = 4


class Watched(NamedTuple):
    start: int  # which tells the process from a later one with its PID
    program: Program


class Switch:
    """The watch's end. Its methods raise OSError."""

    def __init__(self, probes: Probes, watched: Mapping[int, Watched], owner: int, seconds: float) -> None:
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._pid = os.fork()
        if self._pid:
            theirs.close()
            return
        try:
            signal.alarm(math.ceil(seconds))  # a fork does not inherit the watch's
            self._socket.close()
            os.close(sys.stdout.fileno())
            sandbox.become_prober()
            _Server(probes, watched, owner).serve(theirs)
        finally:
            os._exit(0)  # which takes the probes out

    def attach(self, pid: int, layer: Layer) -> None:
        self._ask(_Verb.ATTACH, pid, layer)

    def detach(self, pid: int, layer: Layer) -> None:
        self._ask(_Verb.DETACH, pid, layer)

    def open_fork(self, pid: int) -> Files:
        """Have the probes report on a new fork, and open its files."""
        _, fds = self._ask(_Verb.OPEN_FORK, pid)
        return Files(*fds)

    def list_open(self, pid: int) -> list[OpenFile]:
        records, _ = self._ask(_Verb.LIST_OPEN, pid)
        return list(map(OpenFile._make, _OPEN_FILE.iter_unpack(records)))

    def count_read(self, pid: int) -> int:
        """Return how many bytes a process has read by system calls."""
        digits, _ = self._ask(_Verb.COUNT_READ, pid)
        return int(digits or 0)

    def close(self) -> None:
        """Take all the probes out."""
        self._socket.close()
        os.waitpid(self._pid, 0)

    def _ask(self, verb: _Verb, pid: int, layer: int = 0) -> tuple[bytes, list[int]]:
        self._socket.send(_REQUEST.pack(verb, pid, layer))
        answer, fds, _, _ = socket.recv_fds(self._socket, _MAX_ANSWER_BYTES, len(Files._fields))
        (error,) = _ANSWER.unpack_from(answer) if answer else (errno.EPIPE,)
        if error:
            raise OSError(error, os.strerror(error))
        return answer[_ANSWER.size :], fds


class _Server:
    def __init__(self, probes: Probes, watched: Mapping[int, Watched], owner: int) -> None:
        self._probes = probes
        self._watched = dict(watched)
        self._owner = owner
        self._attached: dict[tuple[int, Layer], contextlib.ExitStack] = {}

    def serve(self, connection: socket.socket) -> None:
        while request := connection.recv(_REQUEST.size):
            verb, pid, layer = _REQUEST.unpack(request)
            try:
                if verb == _Verb.OPEN_FORK:
                    with contextlib.closing(self._open_fork(pid)) as files:
                        socket.send_fds(connection, [_ANSWER.pack(0)], files)
                elif verb == _Verb.LIST_OPEN:
                    self._program_of(pid)
                    records = [_OPEN_FILE.pack(*file) for file in ram_files.list_open(pid)]
                    connection.send(_ANSWER.pack(0) + b"".join(records))
                elif verb == _Verb.COUNT_READ:
                    self._program_of(pid)
                    first_line, _, _ = read_or_empty(f"/proc/{pid}/io").partition(b"\n")
                    connection.send(_ANSWER.pack(0) + first_line.removeprefix(b"rchar: "))
                else:
                    self._turn(pid, Layer(layer), is_on=verb == _Verb.ATTACH)
                    connection.send(_ANSWER.pack(0))
            except OSError as error:
                connection.send(_ANSWER.pack(error.errno or errno.EIO))

    def _program_of(self, pid: int) -> Program:
        """Raise PermissionError unless this is still the process that was watched, and still the owner's."""
        watched = self._watched.get(pid)
        stat = proc.stat(pid)
        if not watched or not stat or stat.start != watched.start or self._owner not in (0, proc.owner(pid)):
            raise PermissionError(errno.EPERM, "it is not watched")
        return watched.program

    def _turn(self, pid: int, layer: Layer, is_on: bool) -> None:
        if links := self._attached.pop((pid, layer), None):
            links.close()
        if is_on:
            self._attached[pid, layer] = self._probes.attach(pid, layer, self._program_of(pid).libraries[layer])

    def _open_fork(self, pid: int) -> Files:
        with contextlib.ExitStack() as undo:
            files = open_files(pid)
            undo.callback(files.close)
            # Checked only now, since the open files stay those of the program that was running.
            stat = proc.stat(pid)
            if not stat or not stat.forked or pid in self._watched:
                raise PermissionError(errno.EPERM, "it is no new fork of a watched process")
            program = self._program_of(stat.ppid)
            if self._owner not in (0, proc.owner(pid)):
                raise PermissionError(errno.EPERM, "it has changed its user")
            if not self._probes.add_target(pid, program.interpreter):
                raise OSError(errno.ENOSPC, "too many processes have been watched")
            undo.pop_all()
        self._watched[pid] = Watched(stat.start, program)
        return files
