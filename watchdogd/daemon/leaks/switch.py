"""Does for a watch the two things that take root's rights, once the watch has given those up.

A fork keeps the rights, and never reads the job's memory or libraries. It can be asked to switch one of the sets of
probes that were chosen before it began, and to open a new fork of a process that is already watched.
"""

import contextlib
import enum
import errno
import os
import socket
import struct
import sys
from collections.abc import Mapping

from watchdogd.base import proc
from watchdogd.daemon.leaks.layer_rules import Layer
from watchdogd.daemon.leaks.meters import Files, open_files
from watchdogd.daemon.leaks.probes import Probes
from watchdogd.daemon.leaks.program import Program

_REQUEST = struct.Struct("3I")  # the verb, a PID and a layer
_ANSWER = struct.Struct("I")  # an errno, or 0


class _Verb(enum.IntEnum):
    ATTACH = 0
    DETACH = 1
    OPEN_FORK = 2


class Switch:
    """The watch's end. Its methods raise OSError."""

    def __init__(self, probes: Probes, programs: Mapping[int, Program], owner: int) -> None:
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._pid = os.fork()
        if self._pid:
            theirs.close()
            return
        try:
            self._socket.close()
            os.close(sys.stdout.fileno())
            _Server(probes, programs, owner).serve(theirs)
        finally:
            os._exit(0)  # which takes the probes out

    def attach(self, pid: int, layer: Layer) -> None:
        self._ask(_Verb.ATTACH, pid, layer)

    def detach(self, pid: int, layer: Layer) -> None:
        self._ask(_Verb.DETACH, pid, layer)

    def open_fork(self, pid: int) -> Files:
        """Have the probes report on a new fork, and open its files."""
        return Files(*self._ask(_Verb.OPEN_FORK, pid))

    def close(self) -> None:
        """Take all the probes out."""
        self._socket.close()
        os.waitpid(self._pid, 0)

    def _ask(self, verb: _Verb, pid: int, layer: int = 0) -> list[int]:
        self._socket.send(_REQUEST.pack(verb, pid, layer))
        answer, fds, _, _ = socket.recv_fds(self._socket, _ANSWER.size, len(Files._fields))
        (error,) = _ANSWER.unpack(answer) if answer else (errno.EPIPE,)
        if error:
            raise OSError(error, os.strerror(error))
        return fds


class _Server:
    def __init__(self, probes: Probes, programs: Mapping[int, Program], owner: int) -> None:
        self._probes = probes
        self._programs = dict(programs)
        self._owner = owner
        self._attached: dict[tuple[int, Layer], contextlib.ExitStack] = {}

    def serve(self, connection: socket.socket) -> None:
        while request := connection.recv(_REQUEST.size):
            verb, pid, layer = _REQUEST.unpack(request)
            try:
                if verb == _Verb.OPEN_FORK:
                    with contextlib.closing(self._open_fork(pid)) as files:
                        socket.send_fds(connection, [_ANSWER.pack(0)], files)
                else:
                    self._turn(pid, Layer(layer), is_on=verb == _Verb.ATTACH)
                    connection.send(_ANSWER.pack(0))
            except OSError as error:
                connection.send(_ANSWER.pack(error.errno or errno.EIO))

    def _turn(self, pid: int, layer: Layer, is_on: bool) -> None:
        if links := self._attached.pop((pid, layer), None):
            links.close()
        if is_on:
            self._attached[pid, layer] = self._probes.attach(pid, layer, self._programs[pid].libraries[layer])

    def _open_fork(self, pid: int) -> Files:
        with contextlib.ExitStack() as undo:
            files = open_files(pid)
            undo.callback(files.close)
            # Checked only now, since the open files stay those of the program that was running.
            stat = proc.stat(pid)
            if not stat or not stat.forked or stat.ppid not in self._programs or pid in self._programs:
                raise PermissionError(errno.EPERM, "it is no new fork of a watched process")
            if self._owner not in (0, proc.owner(pid)) or not self._probes.survives_return_probes(pid):
                raise PermissionError(errno.EPERM, "it has changed its user or confined itself")
            program = self._programs[stat.ppid]
            if not self._probes.add_target(pid, program.interpreter):
                raise OSError(errno.ENOSPC, "too many processes have been watched")
            undo.pop_all()
        self._programs[pid] = program
        return files
