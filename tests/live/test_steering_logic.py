"""What the steering probe writes to the registers, run in this kernel on a copy. test_steering.py has real threads."""

import contextlib
import ctypes
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from watchdogd.ebpf.exits import steering_cookies
from watchdogd.ebpf.ledger import Ledger
from watchdogd.ebpf.points import find_points
from watchdogd.kernel import bpf, layout, loaders
from watchdogd.kernel.layout import Command, Op
from watchdogd.kernel.libc import MACHINE
from watchdogd.units import GIB

SIZE, RESULT, SCRATCH, IP = (13, 10, 10, 16) if MACHINE == "x86_64" else (1, 0, 17, 32)
BASE, ENTRY, RETURN, JUMP = 0x7F00_0000_0000, 0x300_0130, 0x1F_F001, 0x20_0040
((_, COOKIE),) = steering_cookies({ENTRY: Op.ALLOC}, (RETURN, JUMP))


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder, probes = tmp_path_factory.mktemp("probes"), Path(__file__).parents[2] / "probes"
    flags = ["-O2", "-g", "-target", "bpfel-freestanding", "-mcpu=v3", f"-DARCH_{MACHINE}", f"-I{probes}"]
    flags += ["-fno-unwind-tables", "-fno-asynchronous-unwind-tables", "-include", probes / "libbpf.h"]
    source = Path(__file__).with_name("steer_by_hand.c")
    subprocess.run(
        [sys.executable, "-m", "ziglang", "cc", *flags, "-c", source, "-o", folder / "ledger.bpf.o"], check=True
    )
    return folder


class Thread:
    """This one, under a limit of 8 GiB."""

    def __init__(self, ledger):
        self.ledger = ledger
        ledger.shared.process_limit, ledger.shared.lease_until_ns = 8 * GIB, 1 << 62
        self.registers = (ctypes.c_uint64 * 34).from_buffer(ledger.shared.meters, 24 * layout.METERS // 2)

    def enter(self, size):
        self.registers[SIZE], self.registers[IP] = size, BASE + ENTRY
        bpf.run_program(self.ledger._programs["by_hand"], COOKIE)
        went = {ENTRY: "runs", JUMP: "waits", RETURN: "fails"}[self.registers[IP] - BASE]
        assert self.registers[SIZE] == size
        assert went != "waits" or self.registers[SCRATCH] == BASE + ENTRY
        assert went != "fails" or self.registers[RESULT] == 2
        return went

    def decide(self, command, until_ns=0):
        (hold,) = layout.read_holds(self.ledger.maps["holds"])
        self.ledger.command(command, os.getpid(), threading.get_native_id(), hold.time_ns, until_ns)
        assert self.enter(hold.size) == "waits"  # until the tracer lets go
        self.ledger.maps["holds"].remove(hold.key)

    @property
    def account(self):
        return self.ledger.account(os.getpid())


@pytest.fixture
def thread(rig, built, monkeypatch):
    monkeypatch.setattr(loaders, "ARCH_DIR", built)
    monkeypatch.setitem(loaders.PROGRAMS, "by_hand", bpf.RAW_TRACEPOINT)
    with contextlib.closing(Ledger("libbpf")) as ledger:
        yield Thread(ledger)


def test_a_call_that_fits_is_not_steered(thread):
    assert (thread.enter(GIB), thread.account.counted, thread.account.held) == ("runs", GIB, 0)


@pytest.mark.parametrize(
    ("verdict", "went", "counted"), [(Command.ADMIT, "runs", 9 * GIB), (Command.REFUSE, "fails", 0)]
)
def test_a_held_call_waits_for_its_verdict_and_is_counted_once(thread, verdict, went, counted):
    assert [thread.enter(9 * GIB) for _ in range(100)] == ["waits"] * 100 and not thread.account.counted
    thread.decide(verdict)
    assert thread.enter(9 * GIB) == went
    assert (thread.account.counted, thread.account.calls, thread.account.held) == (counted, 1, 1)


@pytest.mark.parametrize(("verdict", "place"), [(None, JUMP), (Command.REFUSE, RETURN)])
def test_a_second_link_leaves_a_steered_thread_alone(thread, verdict, place):
    thread.enter(9 * GIB)
    if verdict:
        thread.decide(verdict)
        thread.enter(9 * GIB)
    before = list(thread.registers)
    bpf.run_program(thread.ledger._programs["by_hand"], COOKIE)
    assert (list(thread.registers), before[IP], thread.account.calls) == (before, BASE + place, 1)


def test_a_waiting_call_runs_when_the_lease_ends(thread):
    assert thread.enter(9 * GIB) == "waits"
    thread.ledger.shared.lease_until_ns = 0
    assert (thread.enter(9 * GIB), thread.account.counted, thread.ledger.held_pids()) == ("runs", 9 * GIB, set())


@pytest.mark.parametrize(
    ("for_s", "size", "went"),
    [(60, 10 * GIB, "fails"), (60, 11 * GIB, "waits"), (60, GIB, "runs"), (0, 10 * GIB, "waits")],
)
def test_a_refusal_stands_only_for_a_while_and_for_calls_of_that_size(thread, for_s, size, went):
    thread.enter(10 * GIB)
    thread.decide(Command.REFUSE, time.monotonic_ns() + for_s * 10**9)
    assert (thread.enter(10 * GIB), thread.enter(size), thread.account.refused) == ("fails", went, went == "fails")


def test_the_exits_are_a_return_and_a_jump_clear_of_every_probe(rig):
    wanted = ("c3", "ffe0") if MACHINE == "x86_64" else ("c0035fd6", "20021fd6")
    for path in filter(Path.exists, (rig.simulate().libcuda, Path(__file__).parents[2] / ".cache/cuda/libcuda.so.1")):
        with path.open("rb") as file:
            points = find_points(file.fileno())
            assert (
                tuple(os.pread(file.fileno(), len(w) // 2, at).hex() for at, w in zip(points.exit, wanted, strict=True))
                == wanted
            )
        assert not any(0 <= at - probe < 16 for at in points.exit for probe in points.ops)
