"""What a real Jupyter server's notebook and a real Ray actor are called. They hold the simulated GPU, with no shim."""

import json

import pytest

from tests.live.rig import wait_for
from tests.real.bench import JOBS, Job
from tests.real.environments import python_of
from tests.real.test_launchers import OFFLINE, QUIET

CELLS = (
    "from tests.cuda import Cuda\ncuda = Cuda()\ncuda.init()",
    "\n# Größe\ndef load(size):\n    return cuda.alloc(size)\n",
    "load(500 << 30)",
)


@pytest.fixture
def rig(rig):
    rig.start(config="gate.stack_deadline = '10s'")
    return rig


def job(rig, cache, script, *arguments):
    env = QUIET | dict.fromkeys(("HOME", "TMPDIR", "RAY_TMPDIR"), str(rig.folder))
    return Job(rig, [*OFFLINE, python_of(cache, "launchers"), JOBS / script, *arguments], env)


def test_a_notebook_s_incident_has_its_name_cell_and_text_saved_or_not(rig, cache):
    (rig.folder / "work").mkdir()
    cells = [{"cell_type": "markdown", "source": "# Title"}]
    cells += [{"cell_type": "code", "source": cell.splitlines(keepends=True)} for cell in CELLS]
    notebook = rig.write("work/sweep.ipynb", json.dumps({"cells": cells, "nbformat": 4}))
    browser = job(rig, cache, "browser.py", rig.folder, "work/sweep.ipynb")
    replies = [browser.ask(json.dumps(cell)) for cell in CELLS]
    assert [reply["error"] for reply in replies] == [None, None, "CudaError"]
    wait_for(lambda: "refused: " in rig.log, "the alert")
    assert f"call: {notebook}, cell 3, In[2], line 3 in load: `return cuda.alloc(size)`" in rig.log
    assert rig.process(replies[0]["pid"])["title"] == "sweep.ipynb" and "sweep.ipynb" in rig.cli("incidents").stdout

    assert browser.ask(json.dumps("size = 600 << 30\nunsaved = cuda.alloc(size)"))["error"] == "CudaError"
    wait_for(lambda: rig.log.count("refused: ") == 2, "the second alert")
    assert f"call: {notebook}, In[4], line 2 in <module>: `unsaved = cuda.alloc(size)`" in rig.log


def test_an_actor_is_called_by_its_class_even_within_a_method(rig, cache):
    driver = job(rig, cache, "shared_node.py", "ray", rig.folder)
    pid = driver.ask(json.dumps("self.cuda.alloc(8 * MIB)"))["pid"]
    wait_for(lambda: rig.process(pid).get("title") == "ray::Model", "the actor's name")
    driver.process.stdin.write(json.dumps("time.sleep(600)").encode() + b"\n")
    entry = wait_for(lambda: (entry := rig.process(pid))["command"] == "ray::Model.run" and entry, "the method")
    assert entry["title"] == "ray::Model" and "ray::Model" in [job["title"] for job in rig.status()["jobs"]]
