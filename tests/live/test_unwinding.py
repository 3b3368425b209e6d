"""A thread that leaves a probed call by longjmp(), or unwinds through one, is gated and counted afterwards."""

import subprocess
from pathlib import Path

from watchdogd.base.libc import MACHINE
from watchdogd.base.units import MIB

# What docs/limits.md says. The unwinder reads the kernel's trampoline, which an Arm CPU with EPAN makes execute-only.
STOPPED = "2 0 did not reach main"
UNWIND_OUTCOMES = {"x86_64": [STOPPED], "aarch64": [STOPPED, "2 0 faulted"]}


def test_the_gate_stays_shut_and_the_ledger_right(rig):
    program = rig.folder / "unwind"
    source = Path(__file__).with_name("unwind.c")
    subprocess.run(["cc", "-rdynamic", source, rig.simulate().libcuda, "-o", program], check=True)

    def run(*words):
        job = rig.spawn([program, *words], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        return job.pid, job.stdout.readline().strip()

    assert run("unwind")[1] == "0 0 reached main"
    rig.start("--process-limit=1G")
    for words in (["jump"], ["jump", "deeper"], ["unwind"]):
        pid, said = run(*words)
        print(*words, said)
        if words == ["unwind"]:
            assert said in UNWIND_OUTCOMES[MACHINE]
        else:
            assert said == STOPPED
        assert (rig.process(pid)["kinds"]["device"], rig.process(pid)["in_flight_bytes"]) == (3 * MIB, 0)
