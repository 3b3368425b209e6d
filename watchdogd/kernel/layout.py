"""The Python side of probes/types.h, and the maps that hold it."""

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
RING_BYTES = 1 << 16
HOLD_RING_BYTES = 1 << 17  # 1,260 calls that the tracer has yet to hear of
MAX_PROCESSES = 4096
MAX_PLACES = 2048
IN_SCOPE, SCOPE_ROOT, ROOTS_CHILD = 1, 2, 3
MARK_UNIT = 4  # a member's scope has its mark in the bits from here up


class Op(enum.IntEnum):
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


class Flag(enum.IntFlag):
    SCOPED = 1
    REPORT_ONLY = 2
    NO_RETURNS = 4
    UNIFIED = 8
    NEEDS_RULES = 16


class Event(enum.IntEnum):
    PROCESS = 0
    WAKE = 1
    LARGE = 2
    HELD = 3
    PLACE = 4  # a program has started in the cgroup `size` as the user `host_size`, and they have no terms yet
    GRANTED = 5  # the first request to succeed after the call of `time_ns` failed. `host_size` is a run's total
    MEMBERS = 6  # many have been added, or one could not be
    FAILED = 7  # the driver had no memory for a call that the gate let through. `host_size` is the run before it


class Command(enum.IntEnum):
    ADMIT = 0
    CLOSE_EXPORT = 1
    CAP_POOL = 2
    PARK = 3  # a tracer has asked the thread to stop, so it may leave the probe
    REFUSE = 4
    LET_GO = 5
    REFUSE_REPEATS = 6
    LEAVE_ALONE = 7


class Turn(enum.IntEnum):
    RUNNING = 0
    WAITING = 1
    PARKED = 2
    REFUSED = 3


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
        ("next_id", c_uint64),
        ("lost", c_uint64),
        ("meters", Meter * METERS),
        ("refused", c_uint64),
        ("attachments", c_uint64),
        ("members_added", c_uint64),
        ("members_lost", c_uint64),
        ("blank", c_uint64 * 64),
    ]


class Rules(ctypes.Structure):
    _fields_ = [
        ("id", c_uint64),
        ("unseen", c_uint64),
        ("margin", c_uint64),
        ("older", c_uint64),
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
    hopeless_size: int = 0
    repeat_until_ns: int = 0
    next_failure_report_ns: int = 0
    place_cgroup: int = 0
    place_owner: int = 0
    leader_exited: int = 0
    killed_signal: int = 0
    killed_ns: int = 0
    killer_pid: int = 0
    killer_name: bytes = b""

    @property
    def live_bytes(self) -> int:
        return self.device + self.managed + self.pinned + self.pool + self.vmm

    @property
    def place(self) -> tuple[int, int]:
        """The cgroup's id and the uid of its first call or, where a limit depends on them, its last allocating one."""
        return self.place_cgroup, self.place_owner


class Call(NamedTuple):
    """The ends of struct call: a thread's latest call, and the request that it is part of."""

    owner: int = 0
    op: int = 0
    sp: int = 0
    started_ns: int = 0
    turn: int = 0
    run: int = 0
    piece: int = 0
    refused_ns: int = 0
    freed: int = 0


class Hold(NamedTuple):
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
    steerable: int = 0


ID = struct.Struct("I")
ACCOUNT = struct.Struct("32q16s40x")
HOLD = struct.Struct("4I10Q")
MEMBER = struct.Struct("2I")
PLACE = struct.Struct("2Q")
TERMS = struct.Struct(f"I{METERS_PER_TERMS}I")
BUDGET = struct.Struct("4q")
KEY = struct.Struct("3Q")
CALL = struct.Struct("5Q200x4Q")
ENTRY_BYTES = 32
SLOT_BYTES = 64
SLOTS = 4096


def create_maps(max_entries: int, undo: contextlib.ExitStack, kept: Mapping[str, int] = {}) -> dict[str, bpf.Map]:
    """Makes them, or takes those `kept`. `undo` closes them. All are preallocated, for a host with no page to spare."""
    specifications = {
        "shared": (bpf.ARRAY, ID.size, ctypes.sizeof(Shared), 1, bpf.MMAPABLE),
        "processes": (bpf.HASH, ID.size, ACCOUNT.size, MAX_PROCESSES),
        "rules": (bpf.HASH, ID.size, ctypes.sizeof(Rules), MAX_PROCESSES),
        "terms": (bpf.HASH, PLACE.size, TERMS.size, MAX_PLACES),
        "budgets": (bpf.HASH, ID.size, BUDGET.size, MAX_PROCESSES),  # for the next daemon alone
        "members": (bpf.HASH, ID.size, MEMBER.size, 32768),
        "slots": (bpf.ARRAY, ID.size, SLOT_BYTES, SLOTS, bpf.MMAPABLE),
        "entries": (bpf.HASH, KEY.size, ENTRY_BYTES, max_entries),
        "released": (bpf.LRU_HASH, KEY.size, 8, 16384),
        "exports": (bpf.HASH, KEY.size, 8, 4096),
        "calls": (bpf.HASH, ID.size, CALL.size, 16384),
        "events": (bpf.RING, 0, 0, RING_BYTES),
        "hold_events": (bpf.RING, 0, 0, HOLD_RING_BYTES),
    }
    maps = {}
    for name, specification in specifications.items():
        whole = kept.keys() == specifications.keys()
        maps[name] = bpf.Map(os.dup(kept[name]), *specification[1:3]) if whole else bpf.Map.create(name, *specification)
        undo.callback(os.close, maps[name].fd)
    return maps


def read_call(calls: bpf.Map, tid: int) -> Call | None:
    value = calls.get(ID.pack(tid))
    return Call(*CALL.unpack(value)) if value else None


def turn_of(calls: bpf.Map, hold: Hold) -> Turn | None:
    """Return where the call stands with the gate, or None once it has returned."""
    latest = read_call(calls, hold.tid)
    if latest is None or latest.started_ns != hold.time_ns:
        return None
    return Turn(latest.turn)


def run_command(program: int, command: Command, pid: int, tid: int = 0, first: int = 0, second: int = 0) -> bool:
    """Run the probes' `on_command`, and return whether it could carry the command out."""
    return bool(bpf.run_program(program, command, pid << 32 | tid, first, second))


def map_shared(fd: int) -> Shared:
    return Shared.from_buffer(mmap.mmap(fd, ctypes.sizeof(Shared)))
