"""What a running watch and the process that started it tell each other, over a socket that keeps messages apart."""

import msgspec

MAX_MESSAGE_BYTES = 1 << 16


class Means(msgspec.Struct, frozen=True):
    """How probes work on this host."""

    loader: str = "auto"
    has_return_probes: bool | None = None  # None where no daemon has tried them


class Order(msgspec.Struct):
    """What to watch. It is the child's input."""

    pid: int  # the process that was asked about
    members: list[int]  # its job, by importance. The watch ends with the first.
    seconds: float  # the longest
    until_enough: bool  # whether to end sooner, once more rounds would add nothing
    means: Means
    owner: int  # the user who will see the result
    socket_fd: int


class GpuFigures(msgspec.Struct, array_like=True):
    """What the daemon counts for a process."""

    bytes: int = 0
    # How much of that is also in the process's own counters.
    in_anonymous: int = 0
    in_shared: int = 0


class Update(msgspec.Struct):
    """The job as it is now. The child answers now and then with its result so far, in brief."""

    members: dict[int, GpuFigures | None] | None  # by PID, with None where no daemon counts
    finish: bool = False
