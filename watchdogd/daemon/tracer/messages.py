"""What the daemon and the tracer say to each other. It goes as marshal, which the tracer has without an import."""

import marshal
from typing import NamedTuple

from watchdogd.kernel.layout import Hold

MAX_BYTES = 1 << 17  # of one message. Only a Freeze of thousands of processes comes near it.
READY = marshal.dumps(None)  # the tracer's first message
LEASE_S = 2.5  # how long a hold or a freeze outlasts the daemon's last pass


class HeldCall(NamedTuple):
    """From the tracer: this call waits for a verdict."""

    hold: Hold
    thread_pointer: int = 0
    debugger: int = 0  # the thread that already traces the caller, if a refusal would have to go through it
    obstacle: str = ""  # why the call cannot be refused, if it cannot


class Reply(NamedTuple):
    """From the daemon: what becomes of this thread's call of this time."""

    tid: int
    time_ns: int
    refused: bool = False
    answer: tuple[int, int] | None = None  # the free and the total bytes to give in place of the driver's


class Freeze(NamedTuple):
    """From the daemon: keep these processes still, and no others. It lapses unless it is sent again."""

    processes: list[tuple[int, int]]


def encode(message: HeldCall | Reply | Freeze) -> bytes:
    fields = [tuple(field) if isinstance(field, Hold) else field for field in message]
    return marshal.dumps((type(message).__name__, fields))


def from_tracer(data: bytes) -> HeldCall:
    _, (hold, *fields) = marshal.loads(data)
    return HeldCall(Hold(*hold), *fields)


def from_daemon(data: bytes) -> Reply | Freeze:
    kind, fields = marshal.loads(data)
    if kind == Reply.__name__:
        return Reply(*fields)
    return Freeze(*fields)
