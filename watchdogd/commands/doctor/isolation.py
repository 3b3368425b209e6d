"""Runs each check in a child. A thread would not do: one stuck in the driver keeps its process from ending."""

import os
import select
import signal
import time
from collections.abc import Callable

import msgspec

from watchdogd.commands.doctor.findings import Finding, fail, warn

_REPORT = "Check the kernel's log (dmesg), and report this if the cause is not there."


class Isolated:
    """Starts at once."""

    def __init__(self, check: Callable[[], Finding], deadline_s: float) -> None:
        self._deadline_s, self._end = deadline_s, time.monotonic() + deadline_s
        self._answer, writer = os.pipe()
        self._pid = os.fork()
        if not self._pid:
            try:
                # Or a stuck child would hold open the pipe that our caller reads.
                nothing = os.open(os.devnull, os.O_RDWR)
                for fd in range(3):
                    os.dup2(nothing, fd)
                with open(writer, "wb") as pipe:
                    pipe.write(msgspec.json.encode(_attempt(check)))
            finally:
                os._exit(0)
        os.close(writer)

    def finding(self, late: Callable[[str, str], Finding] = warn) -> Finding:
        data = b""
        with open(self._answer, "rb", buffering=0) as pipe:
            while select.select([pipe], [], [], max(0, self._end - time.monotonic()))[0]:
                if not (chunk := pipe.read(65536)):
                    if not data:
                        return fail("The check ended without an answer.", _REPORT)
                    return msgspec.json.decode(data, type=Finding)
                data += chunk
        os.kill(self._pid, signal.SIGTERM)  # never reaped, so the PID is still its own
        remedy = "The driver or the host may be stuck: check the kernel's log (dmesg). On a slow host, raise --timeout."
        return late(f"No answer in {self._deadline_s:g} s.", remedy)


def _attempt(check: Callable[[], Finding]) -> Finding:
    try:
        return check()
    except Exception as error:
        return fail(f"The check itself failed: {error}.".encode(errors="backslashreplace").decode(), _REPORT)
