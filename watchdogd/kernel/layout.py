"""The maps that the probes share with the daemon. probes/types.h has the same structs, and explains their fields."""

import contextlib
import ctypes
import enum
import mmap
import os
import struct
from collections.abc import Mapping
from ctypes import c_int64, c_uint32, c_uint64
from typing import NamedTuple

from watchdogd.kernel import bpf

KINDS = ("device", "managed", "pinned", "pool", "vmm")
METERS = 1024
METERS_PER_TERMS = 3
METERS_PER_PROCESS = 2 * METERS_PER_TERMS
BLANK_WORDS = 64

# A member's place under --only-under
IN_SCOPE = 1
SCOPE_ROOT = 2
ROOTS_CHILD = 3
MARK_UNIT = 4  # a member's scope has its mark in the bits from here up

# The sizes of the maps
RING_BYTES = 1 << 16
HOLD_RING_BYTES = 1 << 17  # 1,260 calls that the tracer has yet to hear of
SLOTS = 4096
MAX_PROCESSES = 4096
MAX_PLACES = 2048
MAX_MEMBERS = 32768
MAX_THREADS = 16384
MAX_RELEASED_HANDLES = 16384
MAX_EXPORTS = 4096


class Op(enum.IntEnum):
    """What a probed function does. placement/symbols.py lists the functions."""

    INIT = 0
    ALLOC = enum.auto()
    ALLOC_PITCH = enum.auto()
    ALLOC_MANAGED = enum.auto()
    ALLOC_PINNED = enum.auto()
    ALLOC_POOL = enum.auto()
    CREATE = enum.auto()
    FREE = enum.auto()
    POOL_TRIM = enum.auto()
    POOL_DESTROY = enum.auto()
    POOL_SET = enum.auto()
    MAP = enum.auto()
    UNMAP = enum.auto()
    RELEASE = enum.auto()
    RETAIN = enum.auto()
    EXPORT = enum.auto()
    IMPORT = enum.auto()
    ARRAY = enum.auto()
    GRAPH = enum.auto()
    CTX_CREATE = enum.auto()
    CTX_DESTROY = enum.auto()
    CTX_SET = enum.auto()
    CTX_PUSH = enum.auto()
    CTX_POP = enum.auto()
    PRIMARY_RETAIN = enum.auto()
    PRIMARY_RELEASE = enum.auto()
    PRIMARY_RESET = enum.auto()
    POOL_CREATE = enum.auto()
    POOL_GET = enum.auto()
    MEM_INFO = enum.auto()
    TOTAL_MEM = enum.auto()


class Flag(enum.IntFlag):
    SCOPED = 1  # act only on the members that are IN_SCOPE
    REPORT_ONLY = 2  # observe mode
    NO_RETURNS = 4  # return probes are unsafe on this kernel, and are not attached
    UNIFIED = 8  # device memory comes out of the host's RAM
    NEEDS_RULES = 16  # some limit depends on a process's cgroup or user


class Event(enum.IntEnum):
    """What the probes report. Every event is a `Hold`, and some put other figures in its fields."""

    PROCESS = 0  # a process has made its first call, or has run another program since
    WAKE = 1  # `wake_after` bytes of the host have been debited, or an exit has been credited
    LARGE = 2  # a call of at least `large_bytes` has gone to the driver
    HELD = 3  # a call waits in the entry probe
    PLACE = 4  # the cgroup `size` and the user `host_size` have no terms yet
    GRANTED = 5  # the first request to succeed after the call of `time_ns` failed. `host_size` is a run's total
    MEMBERS = 6  # many members have been added, or one could not be
    FAILED = 7  # the driver had no memory for a call that the gate let through. `host_size` is the run before it
    ANSWERED = 8  # the driver has told a job how much memory there is, and the thread waits in the return probe


class Command(enum.IntEnum):
    """An update that the probes' `on_command` makes. For one about a call, `first` is that call's time."""

    ADMIT = 0  # debit a held call
    CLOSE_EXPORT = 1  # the descriptor `first`, which exported the block `second`, has been closed
    CAP_POOL = 2  # the process's pools keep at most `first` spare bytes
    PARK = 3  # a tracer has asked the thread to stop, so it may leave the probe
    REFUSE = 4  # have the probe itself make the call fail
    LET_GO = 5  # end the call's hold
    REFUSE_REPEATS = 6  # let the probe refuse calls of the same kind and size until the time `second`
    LEAVE_ALONE = 7  # in observe mode, hold none of the process's calls until the time `first`
    REFUND = 8  # take back the debit of a call that is still held
    KEEP = 9  # keep a waiting thread in its probe until the time `second`, even if the lease ends
    STOP_KEEPING = 10  # have a kept thread wait as it did before


class Turn(enum.IntEnum):
    """Where a call stands with the gate."""

    RUNNING = 0
    WAITING = 1  # in a probe
    PARKED = 2  # it will stop for the tracer after the function's first instruction
    REFUSED = 3  # the entry probe is to make it fail
    KEPT = 4  # in a probe, while the tracer writes to its memory


class ExitStage(enum.IntEnum):
    """How far a process has come with its exit."""

    NOT_EXITING = 0
    LEADER_EXITED = 1  # its main thread has
    EXIT_CREDITED = 2  # the probes take it to have ended, and have credited its groups


class Meter(ctypes.Structure):
    _fields_ = [("debited", c_uint64), ("credited", c_uint64), ("ceiling", c_uint64)]


class Shared(ctypes.Structure):
    _fields_ = [
        ("flags", c_uint64),
        ("lease_until_ns", c_uint64),
        ("process_limit", c_uint64),
        ("default_margin", c_uint64),
        ("large_bytes", c_uint64),
        ("wake_after", c_int64),
        ("host_in_flight", c_int64),
        ("host_spare", c_uint64),
        ("next_id", c_uint64),
        ("lost", c_uint64),
        ("meters", Meter * METERS),
        ("refused", c_uint64),
        ("attachments", c_uint64),
        ("members_added", c_uint64),
        ("members_lost", c_uint64),
        ("blank", c_uint64 * BLANK_WORDS),
    ]


class Rules(ctypes.Structure):
    _fields_ = [
        ("id", c_uint64),
        ("unseen", c_uint64),
        ("margin", c_uint64),
        ("older", c_uint64),
        ("total", c_uint64),
        ("sees_driver", c_uint64),
        ("place", c_uint64 * 2),
        ("meters", c_uint32 * METERS_PER_PROCESS),
    ]


class Account(NamedTuple):
    """struct process: one process's line in the ledger."""

    id: int = 0
    device: int = 0
    managed: int = 0
    pinned: int = 0
    pool: int = 0
    vmm: int = 0
    counted: int = 0
    in_flight: int = 0
    pool_spare: int = 0
    pool_keep: int = 0
    pool_peak: int = 0
    seen_whole: int = 0
    unknown_frees: int = 0
    contexts: int = 0
    calls: int = 0
    failed: int = 0
    arrays: int = 0
    graph_nodes: int = 0
    held: int = 0
    lost: int = 0
    left_alone_until_ns: int = 0
    refused: int = 0
    repeat_kind: int = 0
    repeat_size: int = 0
    repeat_until_ns: int = 0
    next_failure_report_ns: int = 0
    place_cgroup: int = 0
    place_owner: int = 0
    exit_stage: int = 0
    killed_signal: int = 0
    killed_ns: int = 0
    killer_pid: int = 0
    killer_name: bytes = b""

    @property
    def live_bytes(self) -> int:
        return self.device + self.managed + self.pinned + self.pool + self.vmm

    @property
    def place(self) -> tuple[int, int]:
        """Return the cgroup's id and the uid at the first call or, if a limit depends on them, the last allocation."""
        return self.place_cgroup, self.place_owner


class Call(NamedTuple):
    """The first and last fields of struct call: a thread's latest call, and the request that it is part of."""

    owner: int = 0
    op: int = 0
    sp: int = 0
    started_ns: int = 0  # 0 once it has returned, and 1 while it runs with no event that needed its time
    turn: int = 0
    unmapped_bytes: int = 0
    piece: int = 0
    refused_ns: int = 0
    freed: int = 0


class Hold(NamedTuple):
    """struct hold: a call that the gate holds, or any other event."""

    type: int
    pid: int
    tid: int
    kind: int
    time_ns: int
    size: int
    host_size: int
    ip: int
    sp: int
    caller: int
    counted: int = 0
    result_pointer: int = 0
    exit: int = 0
    probe_can_refuse: int = 0

    # Other events reuse the fields for sizes.

    @property
    def place(self) -> tuple[int, int]:
        """The cgroup's id and the uid, in a PLACE event."""
        return self.size, self.host_size

    @property
    def request_bytes(self) -> int:
        """The size of the whole request, in a GRANTED event."""
        return self.host_size

    @property
    def earlier_pieces_bytes(self) -> int:
        """What the same request had been given before this call, in a FAILED event."""
        return self.host_size

    @property
    def driver_answer(self) -> tuple[int, int]:
        """The free and the total bytes that the driver gave, in an ANSWERED event."""
        return self.size, self.host_size

    @property
    def answer_pointers(self) -> tuple[int, int]:
        """Where the caller has those two, or 0 for one that it did not ask for."""
        return self.result_pointer, self.exit


ID = struct.Struct("I")  # a PID, a thread's id or an array's index
BLOCK_ID = struct.Struct("Q")
ACCOUNT = struct.Struct("32q16s40x")  # the record of the first context is skipped
HOLD = struct.Struct("4I10Q")
MEMBER = struct.Struct("2I")
PLACE = struct.Struct("2Q")
TERMS = struct.Struct(f"I{METERS_PER_TERMS}I")
BUDGET = struct.Struct("4q")
KEY = struct.Struct("3Q")
CALL = struct.Struct("5Q208x4Q8x")
ENTRY_BYTES = 32
SLOT_BYTES = 64


class _MapShape(NamedTuple):
    kind: int
    key_size: int
    value_size: int
    capacity: int
    flags: int = 0


def _map_shapes(max_entries: int) -> dict[str, _MapShape]:
    """Describe the maps. All are preallocated, since they must work on a host with no page to spare."""
    return {
        "shared": _MapShape(bpf.ARRAY, ID.size, ctypes.sizeof(Shared), 1, bpf.MMAPABLE),
        # By PID: a process's account, the limits that apply to it, and what it inherited.
        "processes": _MapShape(bpf.HASH, ID.size, ACCOUNT.size, MAX_PROCESSES),
        "rules": _MapShape(bpf.HASH, ID.size, ctypes.sizeof(Rules), MAX_PROCESSES),
        "members": _MapShape(bpf.HASH, ID.size, MEMBER.size, MAX_MEMBERS),
        # The meters of each place and budget.
        "terms": _MapShape(bpf.HASH, PLACE.size, TERMS.size, MAX_PLACES),
        # No probe reads the budgets. They are kept here for the next daemon.
        "budgets": _MapShape(bpf.HASH, ID.size, BUDGET.size, MAX_PROCESSES),
        # Live allocations. Nothing maps this array, but the flag aligns each slot to a cache line.
        "slots": _MapShape(bpf.ARRAY, ID.size, SLOT_BYTES, SLOTS, bpf.MMAPABLE),
        # Allocations that found no slot, and handles, blocks, mappings, contexts and pools.
        "entries": _MapShape(bpf.HASH, KEY.size, ENTRY_BYTES, max_entries),
        # The blocks of handles that were released, and of descriptors that were exported.
        "released": _MapShape(bpf.LRU_HASH, KEY.size, BLOCK_ID.size, MAX_RELEASED_HANDLES),
        "exports": _MapShape(bpf.HASH, KEY.size, BLOCK_ID.size, MAX_EXPORTS),
        # Each thread's latest call.
        "calls": _MapShape(bpf.HASH, ID.size, CALL.size, MAX_THREADS),
        # The daemon reads the first ring, and the tracer the second.
        "events": _MapShape(bpf.RING, 0, 0, RING_BYTES),
        "hold_events": _MapShape(bpf.RING, 0, 0, HOLD_RING_BYTES),
    }


def create_maps(max_entries: int, undo: contextlib.ExitStack, kept: Mapping[str, int] = {}) -> dict[str, bpf.Map]:
    """Create the maps, or reuse the descriptors in `kept` if it has every one. `undo` closes them."""
    shapes = _map_shapes(max_entries)
    reuse = kept.keys() == shapes.keys()
    maps = {}
    for name, shape in shapes.items():
        if reuse:
            maps[name] = bpf.Map(os.dup(kept[name]), shape.key_size, shape.value_size)
        else:
            maps[name] = bpf.Map.create(name, *shape)
        undo.callback(os.close, maps[name].fd)
    return maps


def read_call(calls: bpf.Map, tid: int) -> Call | None:
    value = calls.get(ID.pack(tid))
    if value is None:
        return None
    return Call(*CALL.unpack(value))


def turn_of(calls: bpf.Map, hold: Hold) -> Turn | None:
    """Return where the call stands with the gate, or None once it has returned."""
    latest = read_call(calls, hold.tid)
    if latest is None or latest.started_ns != hold.time_ns:
        return None
    return Turn(latest.turn)


def run_command(program: int, command: Command, pid: int, tid: int = 0, first: int = 0, second: int = 0) -> bool:
    """Run the probes' `on_command`, and return whether it could carry the command out."""
    pid_and_tid = (pid << 32) | tid
    return bool(bpf.run_program(program, command, pid_and_tid, first, second))


def map_shared(fd: int) -> Shared:
    """Map the `shared` map into this process. The probes see each write to it at once."""
    return Shared.from_buffer(mmap.mmap(fd, ctypes.sizeof(Shared)))
