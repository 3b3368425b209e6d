"""What the benchmarks on this host share. They use the tests' rig, so the daemon is always confined."""

import contextlib
import io
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tests.live.rig import Rig
from watchdogd.base import proc

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
# A native worker, so that Python's own time and memory stay out of the figures.
_WORKER = r"""
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
int cuInit(int), cuMemAlloc_v2(long *, long), cuMemFree_v2(long), cuCtxSetCurrent(long);

int main(int count, char **words)
{
    long address = 0, pairs;
    struct timespec a, b;

    cuInit(0);
    for (long i = atol(words[1]); i; i--)
        cuMemAlloc_v2(&address, 4096);
    puts("ready");
    while (!fflush(stdout) && scanf("%ld", &pairs) == 1) {
        clock_gettime(CLOCK_THREAD_CPUTIME_ID, &a);
        for (long i = 0; i < pairs; i++) {
            cuMemAlloc_v2(&address, 4096);
            cuMemFree_v2(address);
        }
        for (long i = 0; i < -pairs; i++)
            cuCtxSetCurrent(0);
        clock_gettime(CLOCK_THREAD_CPUTIME_ID, &b);
        printf("%f\n", ((b.tv_sec - a.tv_sec) * 1e9 + b.tv_nsec - a.tv_nsec) / labs(pairs));
    }
}
"""


class Row(NamedTuple):
    name: str
    value: str
    target: str = ""
    met: bool | None = None


@contextlib.contextmanager
def bench_rig(**simulation: object) -> Iterator[Rig]:
    rig = Rig()
    try:
        rig.simulate(**simulation)
        yield rig
    finally:
        with contextlib.redirect_stdout(io.StringIO()):
            rig.__exit__()
    assert "internal error" not in rig.final_log, rig.final_log


def native_worker(rig: Rig, allocations: int = 0, env: dict[str, str] | None = None) -> "subprocess.Popen[str]":
    """Makes that many allocations, then times as many allocate-and-free pairs as each line of input asks for.

    A negative number asks for as many calls that set a context.
    """
    program = rig.folder / "worker"
    if not program.exists():
        subprocess.run(["cc", "-O2", rig.write("worker.c", _WORKER), rig.gpu.libcuda, "-o", program], check=True)
    worker = rig.spawn([program, allocations], env, **PIPES)
    assert worker.stdout.readline() == "ready\n"
    return worker


def daemon_pids(rig: Rig) -> dict[str, int]:
    return {"daemon": rig.daemon.pid} | {name: pid for name, pid in rig.status()["helpers"].items() if pid}


def cpu_s(pid: int) -> float:
    return sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


def rss_mib(pid: int) -> float:
    return int(proc.status_field(f"/proc/{pid}/status", b"VmRSS")[0]) / 1024
