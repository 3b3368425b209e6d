"""`exec` arms the shim in interpreters that do not have it installed."""

import glob
import json
import os
import shutil
import signal
import subprocess
import sys
import venv

import pytest

from tests.live.jobs import Guarded, run_exec
from tests.live.rig import wait_for

REPORT = """
    import importlib.util, json, multiprocessing, os, sys, threading

    def report():
        return {
            "armed": any(thread.name == "worker_shim" for thread in threading.enumerate()),
            "own": getattr(sys.modules["sitecustomize"], "OWN", None),
            "found": [name for name in ("watchdogd", "msgspec", "mine") if importlib.util.find_spec(name)],
            "path": [entry for entry in sys.path if "worker_shim" in entry],
        }

    if __name__ == "__main__":
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(json.dumps([report(), pool.apply(report)]))
"""


@pytest.fixture
def bare(rig):
    venv.create(rig.folder / "bare", symlinks=True)
    return rig.folder / "bare/bin/python"


def test_a_bare_python_and_its_spawned_child_are_armed_and_keep_their_own_setup(rig, bare):
    (rig.folder / "own").mkdir()
    rig.write("own/sitecustomize.py", "OWN = 'ran'")
    rig.write("own/mine.py", "")
    script = rig.write("report.py", REPORT)
    env = {"PYTHONPATH": str(rig.folder / "own")}
    expected = {"armed": True, "own": "ran", "found": ["mine"], "path": []}
    assert json.loads(run_exec(rig, bare, script, env=env)[1]) == [expected] * 2
    unarmed = run_exec(rig, bare, script, env=env, flags=["--no-shim"])[1]
    assert json.loads(unarmed) == [expected | {"armed": False}] * 2


def test_a_broken_sitecustomize_is_reported_as_usual_and_the_shim_is_still_armed(rig, bare):
    rig.write("sitecustomize.py", "import absent_module")
    check = "import sys; print('worker_shim.arming' in sys.modules)"
    status, output, messages = run_exec(rig, bare, "-c", check, env={"PYTHONPATH": str(rig.folder)})
    assert (status, output) == (0, "True\n") and "No module named 'absent_module'" in messages


def test_known_helpers_do_not_load_the_shim(rig, bare):
    check = "import sys; print('worker_shim' in sys.modules)"
    (rig.folder / "pip").mkdir()
    rig.write("pip/__main__.py", check)
    tracker = f"from multiprocessing.resource_tracker import main; {check}"
    script = '"$0" -u -m pip a ""; "$0" ninja; "$0" -c "$1" b; "$0" -c "$2" pip'
    rig.write("ninja", check)
    output = run_exec(rig, "sh", "-c", script, bare, tracker, check, cwd=rig.folder)[1]
    assert output.split() == ["False", "False", "False", "True"]


@pytest.mark.optional
def test_other_pythons_are_armed_from_3_9_and_undisturbed_before(rig):
    candidates = [shutil.which(f"python{version}") for version in ("2.7", "3.6", "3.8", "3.9")]
    candidates += glob.glob(os.path.expanduser("~/.pyenv/versions/*/bin/python"))
    pythons = [p for p in candidates if p and subprocess.run([p, "-V"], capture_output=True).returncode == 0]
    if not pythons:
        pytest.skip("no other Python is installed")
    rig.write("sitecustomize.py", "print('own')")
    check = "from sys import *; print(('worker_shim' in modules) == (hexversion > 0x3090000))"
    script = 'check=$0; PYTHONPATH=$PYTHONPATH:$OWN; for python; do "$python" -B -c "$check" 2>&1; done'
    output = run_exec(rig, "sh", "-c", script, check, *pythons, env={"OWN": str(rig.folder)})[1]
    assert output.split() == ["own", "True"] * len(pythons)


def test_sigusr1_to_the_supervisor_dumps_the_job_to_the_daemon_and_ends_nothing(rig):
    rig.start()
    job = Guarded(rig, gpu=True, env={"TMPDIR": str(rig.folder)}).started()
    rig.known(job.pid)
    job.process.send_signal(signal.SIGUSR1)
    stacks = rig.artefact(rig.incident("snapshot", job.pid), "stacks.txt")
    wait_for(lambda: stacks.exists() and "puppet.py" in stacks.read_text())
    assert job.run("sys.executable") == sys.executable and job.finish() == 0
