import os

import pytest

from tests.live.rig import Rig, why_no_probes


@pytest.fixture
def rig():
    """A place for one real daemon and its workers, over the simulated GPU."""
    if reason := why_no_probes():
        pytest.skip(reason)
    with Rig(loader=os.environ.get("GPU_WATCHDOGD_TEST_LOADER", "auto"), quick=True) as rig:
        yield rig
    assert "internal error" not in rig.final_log, rig.final_log
