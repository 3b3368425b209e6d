import os

import pytest

from tests.live.fork_server import ForkServer
from tests.live.rig import Rig, why_no_probes


@pytest.fixture(scope="session", autouse=True)
def fork_server():
    """It starts before any rig, since a rig ends every process that is younger than itself."""
    with ForkServer() as server:
        yield server


@pytest.fixture
def rig(fork_server):
    """A place for one real daemon and its workers, over the simulated GPU."""
    if reason := why_no_probes():
        pytest.skip(reason)
    with Rig(loader=os.environ.get("GPU_WATCHDOGD_TEST_LOADER", "auto"), fork_server=fork_server) as rig:
        yield rig
    assert "internal error" not in rig.final_log, rig.final_log
