"""The plugins, found through the installed shim's entry points by a loader that behaves as vLLM's and SGLang's do."""

import os
import shutil
import signal
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import tomli

from tests.live.rig import wait_for

ROOT = Path(__file__).parents[2]
SERVER = """
    import multiprocessing, os, signal, sys, threading
    from importlib.metadata import entry_points

    loaded = False

    def load_plugins():
        global loaded
        if not loaded:  # a fork inherits this, so its plugins do not run again
            loaded = True
            for entry in entry_points(group=sys.argv[1]):
                entry.load()()

    def run_engine():
        load_plugins()
        print(os.getpid(), flush=True)
        threading.Event().wait()

    if __name__ == "__main__":
        builder = threading.Thread(target=load_plugins)  # engines get built off the main thread
        builder.start()
        builder.join()
        multiprocessing.get_context(sys.argv[2]).Process(target=run_engine).start()
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Give the interpreter of an environment that has nothing but the shim."""
    folder = tmp_path_factory.mktemp("shim")
    shutil.copytree(ROOT / "worker_shim", folder / "source", ignore=shutil.ignore_patterns("__pycache__"))
    venv.create(folder / "env", symlinks=True)
    (site,) = folder.glob("env/lib/python*/site-packages")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, f"--target={site}", folder / "source"], check=True)
    return folder / "env/bin/python"


@pytest.mark.parametrize(
    ("group", "method"),
    [
        ("vllm.general_plugins", "fork"),
        ("vllm.general_plugins", "spawn"),
        ("sglang.srt.plugins", "fork"),
        ("sglang.srt.plugins", "spawn"),
        ("sglang.multimodal_gen.plugins", "spawn"),
    ],
)
def test_installing_the_shim_arms_the_engine_process(rig, python, group, method):
    command = [python, rig.write("server.py", SERVER), group, method]
    env = {"PYTHONPATH": "", "TORCH_MEM_TRACE_DIR": str(rig.folder / "dumps")}
    server = rig.spawn(command, env, stdout=subprocess.PIPE)
    engine = int(server.stdout.readline())
    os.kill(engine, signal.SIGUSR1)
    (stacks,) = wait_for(lambda: list(rig.folder.glob(f"dumps/dump-pid{engine}-*/stacks.txt")))
    wait_for(lambda: "run_engine" in stacks.read_text())


def entry_points(project_folder):
    return tomli.loads((project_folder / "pyproject.toml").read_text())["project"]["entry-points"]


def test_the_full_package_has_the_same_plugins_under_another_name():
    full = entry_points(ROOT)
    alone = entry_points(ROOT / "worker_shim")
    assert full.keys() == alone.keys()
    for group in full:
        assert list(full[group].values()) == list(alone[group].values())
        assert not full[group].keys() & alone[group].keys()  # SGLang's diffusion loader raises on a repeated name
