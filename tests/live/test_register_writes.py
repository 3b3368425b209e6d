"""What register writes add to the gate. These run where a probe may make them, as on the guests' Linux 7.0."""

import pytest

from tests.live.rig import wait_for
from watchdogd.kernel.loaders import may_write_registers

pytestmark = [
    pytest.mark.optional,
    pytest.mark.skipif(not may_write_registers(), reason="this kernel does not allow it"),
]
HUGE = "code_of(cuda.alloc, 400 * GIB)"


def test_repeats_are_refused_by_the_probe_alone_and_still_counted(rig):
    assert rig.start()["gate"]["method"] == "registers"
    worker = rig.worker()
    assert worker.run(f"[{HUGE} for _ in range(2000)].count(2), code_of(cuda.alloc, GIB)") == [2000, 0]
    gate = rig.status()["gate"]
    assert gate["refused"] == 2000 > 2 * gate["held"]
    wait_for(lambda: [incident.count for incident in rig.incidents()] == [2000], "the count")


def test_with_no_ptrace_a_call_is_still_refused(rig):
    rig.start(prefix=["setpriv", "--bounding-set=-sys_ptrace"])
    assert rig.worker().run(f"{HUGE}, code_of(cuda.alloc, GIB)") == [2, 0]
