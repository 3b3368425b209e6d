"""Puts a watch's probes in and takes them out, once the watch has given up the rights that this takes.

A fork keeps those rights. It reads nothing of the job's, and all that it can be asked is to switch one of the sets
of probes that were chosen before it began.
"""

import contextlib
import errno
import os
import socket
import struct
import sys
from collections.abc import Callable, Mapping

Key = tuple[int, int]  # a PID and a layer
Attach = Callable[[], contextlib.ExitStack]
_REQUEST = struct.Struct("2I?")  # the key, and whether the probes should be in
_ANSWER = struct.Struct("I")  # an errno, or 0


class Switch:
    def __init__(self, sets: Mapping[Key, Attach]) -> None:
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._pid = os.fork()
        if self._pid:
            theirs.close()
            return
        try:
            self._socket.close()
            os.close(sys.stdout.fileno())
            _serve(theirs, sets)
        finally:
            os._exit(0)  # which takes the probes out

    def turn(self, key: Key, is_on: bool) -> None:
        """Raises OSError."""
        self._socket.send(_REQUEST.pack(*key, is_on))
        answer = self._socket.recv(_ANSWER.size)
        if not answer:
            raise BrokenPipeError("the process that moves the probes has ended")
        (error,) = _ANSWER.unpack(answer)
        if error:
            raise OSError(error, os.strerror(error))

    def close(self) -> None:
        """Take all the probes out."""
        self._socket.close()
        os.waitpid(self._pid, 0)


def _serve(connection: socket.socket, sets: Mapping[Key, Attach]) -> None:
    attached: dict[Key, contextlib.ExitStack] = {}
    while request := connection.recv(_REQUEST.size):
        pid, layer, is_on = _REQUEST.unpack(request)
        if links := attached.pop((pid, layer), None):
            links.close()
        error_number = 0
        if is_on:
            try:
                attached[pid, layer] = sets[pid, layer]()
            except OSError as error:
                error_number = error.errno or errno.EIO
        connection.send(_ANSWER.pack(error_number))
