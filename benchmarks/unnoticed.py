"""What healthy jobs notice of the gate, and what a repeated refusal costs beside an admitted call."""

import collections
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

from benchmarks.common import PIPES, Row, bench_rig
from tests.live.rig import Rig
from tests.live.terminal import Terminal
from tests.live.test_debuggers import PY_SPY, STRACE
from tests.live.test_unnoticed import IN_OWN_GROUP

_JOBS = 20
_CALLS_EACH = 5000
_REFUSED_JOBS_OF_A_KIND = 50
_LIMITS = 'gate.cgroup_memory_max = true\n[[limit]]\nuser = "*"\nsize = "64GiB"'
_QUIET = {**PIPES, "stderr": subprocess.DEVNULL}
_SIBLING = """
    import select
    interrupted, poll = [], select.epoll()
    def wait():
        while True:
            interrupted.append(ctypes.CDLL(None).epoll_wait(poll.fileno(), bytes(64), 1, -1))
    threading.Thread(target=wait, daemon=True).start()
    time.sleep(0.05)
"""
_TIMED = """
    for _ in range(31):
        threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
    alloc, address = cuda.lib.cuMemAlloc_v2, ctypes.byref(ctypes.c_uint64())
    def timed(size, code):
        start = time.perf_counter()
        assert alloc(address, size) == code
        return (time.perf_counter() - start) * 1e6
    timed(400 * GIB, 2), timed(400 * GIB, 2)  # the stack
    [timed(400 * GIB, 2) for _ in range(2000)], [timed(4096, 0) for _ in range(2000)]
"""
# It is refused for 0.2 s on end, and then says whatever it has noticed besides.
_WATCHFUL = """
    import ctypes, os, select, signal, sys, threading, time
    noticed, poll, libc = set(), select.epoll(), ctypes.CDLL(None)
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, lambda *_: noticed.add("signalled"))
    def wait():
        libc.epoll_wait(poll.fileno(), bytes(64), 1, -1)
        noticed.add("interrupted")
    if "--sibling" in sys.argv:
        threading.Thread(target=wait, daemon=True).start()
    alloc, end = ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2, time.monotonic() + 0.2
    print("started.", flush=True)
    while time.monotonic() < end:
        if alloc(ctypes.byref(ctypes.c_uint64()), ctypes.c_uint64(400 << 30)) != 2:
            noticed.add("admitted")
    if os.isatty(0) and os.tcgetpgrp(0) != os.getpgrp():
        noticed.add("backgrounded")
    print("noticed", "+".join(noticed) or "nothing", ".", flush=True)
"""


def _noticed(output: str) -> str:
    return output.partition("noticed ")[2].partition(" .")[0] or "killed"


def _refused_jobs(rig: Rig) -> Iterator[str]:
    """Run refused jobs in the four ways that have harmed them, and yield what each noticed."""
    job = [sys.executable, str(rig.write("watchful.py", _WATCHFUL))]
    for attempt in range(_REFUSED_JOBS_OF_A_KIND):
        terminal = Terminal(rig)
        terminal.type(f"{' '.join(job)} --sibling; echo status $?.\n")
        output = terminal.expect(r"(?s).*status \d+\.")[0]
        yield "backgrounded" if "Stopped" in output else _noticed(output)
        terminal.close()

        script = rig.spawn([*IN_OWN_GROUP, "/bin/sh", "-c", '"$@"; :', "sh", *job, "--sibling"], **_QUIET)
        script.stdout.readline()
        time.sleep(attempt * 0.003)  # the script ends at some moment of the holds
        script.kill()
        yield _noticed(script.stdout.read())

        under_strace = [*STRACE, *job, "--sibling"]
        # With no sibling, since py-spy's own stops interrupt it.
        under_py_spy = [*PY_SPY, "--output=/dev/null", "--", *job]
        for command in (under_strace, under_py_spy):
            yield _noticed(rig.spawn(command, **_QUIET).communicate()[0])


def measure() -> Iterator[Row]:
    with bench_rig() as rig:
        method = rig.start(config=_LIMITS)["gate"]["method"]
        interrupted = 0
        yield Row("the gate", method)
        for _ in range(_JOBS):
            (worker := rig.worker(gpu=False)).run(_SIBLING)
            calls = f"cuda = Cuda()\nfor _ in range({_CALLS_EACH}): cuda.free(cuda.alloc(MIB))\nlen(interrupted)"
            interrupted += bool(worker.run(calls))
            worker.process.kill()
        held = rig.status()["gate"]["held"]
        yield Row("fitting calls held, with limits set", f"{held} of {_JOBS * _CALLS_EACH}", "none", not held)
        yield Row("their jobs interrupted", f"{interrupted} of {_JOBS}", "none", not interrupted)

        noticed = collections.Counter(_refused_jobs(rig))
        harmed = noticed.total() - noticed.pop("nothing", 0)
        value = f"{harmed} of {4 * _REFUSED_JOBS_OF_A_KIND} {dict(noticed) or ''}"
        yield Row("refused jobs that were signalled, interrupted, backgrounded or killed", value, "none", not harmed)

        refused, admitted = map(statistics.median, rig.worker().run(_TIMED))
        value = f"{refused:.1f} us against {admitted:.1f} us, {refused / admitted:.2f} times"
        yield Row("a repeated refusal beside an admitted call", value)
