"""Two users on one real Ray node or Dask cluster. They run on the CPU, and the GPU and the host are simulated."""

import json

import psutil
import pytest

from tests.live.rig import Rig, state_of
from tests.live.test_victims import TOTAL, follows, rss
from tests.real.bench import JOBS, Job
from tests.real.environments import python_of
from tests.real.test_launchers import OFFLINE, QUIET
from watchdogd.base.units import MIB

TAKE = "for _ in range({}): self.kept.append(b'x' * MIB); time.sleep(0.01)"


@pytest.mark.parametrize("leaks", [True, False], ids=["leak", "healthy"])
@pytest.mark.parametrize("runtime", ["ray", "dask"])
def test_a_leaking_actor_goes_alone(cache, runtime, leaks):
    with Rig() as rig:
        rig.simulate(total=TOTAL, available=2000 * MIB)
        rig.start()
        env = QUIET | dict.fromkeys(("HOME", "TMPDIR", "RAY_TMPDIR"), str(rig.folder))
        network = rig.worker(prefix=OFFLINE, gpu=False)
        command = ["nsenter", f"--net=/proc/{network.pid}/ns/net", python_of(cache, "launchers")]
        command += [JOBS / "shared_node.py", runtime, rig.folder]
        flat = (owner := Job(rig, command, env)).ask(json.dumps("self.cuda.alloc(1600 * MIB)"))["pid"]
        grower = (guest := Job(rig, command, env)).ask(json.dumps("pass"))["pid"]
        runtime_pid = psutil.Process(grower).ppid()
        with follows(rig, rss(grower)):
            if leaks:
                guest.process.stdin.write(json.dumps(TAKE.format(600)).encode() + b"\n")
                assert rig.incident("stopped", grower, "ended").details["ended"] == [grower]
            else:
                assert guest.ask(json.dumps(TAKE.format(200)))["pid"] == grower
        assert owner.ask(json.dumps("pass"))["pid"] == flat and state_of(runtime_pid)
        assert len(rig.incidents("stopped")) == leaks and not rig.incidents("orphan")
