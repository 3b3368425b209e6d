"""`python -m worker_shim` against plain `python`, and the shim installed by itself."""

import subprocess
import sys
import venv

import pytest

from tests.shim_support.daemon_end import DaemonEnd
from tests.shim_support.worker import ROOT, shim_environment

REPORT = """
import atexit, pickle, sys
class Job: pass
print(sys.argv, sys.path, __name__, globals().get("__file__"), __spec__ and __spec__.name)
atexit.register(lambda: print(pickle.loads(pickle.dumps(Job())).__class__))
sys.exit(7)
"""
SPAWN = """
import multiprocessing
def square(x): return x * x
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool: print(pool.map(square, [3]))
"""


def python(folder, *args, executable=sys.executable, **variables):
    """Run Python in `folder`, and return its status, stdout and stderr."""
    environment = shim_environment(folder, **variables)
    done = subprocess.run([executable, *args], cwd=folder, env=environment, capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize(
    ("args", "status"),
    [
        (["app/report.py", "-m", "--help"], 7),
        (["-m", "app.report", "x"], 7),
        (["app", "x"], 7),
        (["-c", REPORT, "x"], 7),
        (["app/fails.py"], 1),
        (["app/spawns.py"], 0),
    ],
    ids=["script", "module", "folder", "code", "traceback", "spawn"],
)
def test_behaves_like_python(tmp_path, args, status):
    sources = {"report": REPORT, "__main__": REPORT, "fails": "def f(): 1 / 0\nf()\n", "spawns": SPAWN}
    (tmp_path / "app").mkdir()
    for name, source in sources.items():
        (tmp_path / f"app/{name}.py").write_text(source)
    expected = python(tmp_path, *args)
    assert expected[0] == status
    assert python(tmp_path, "-m", "worker_shim", *args) == expected


@pytest.mark.parametrize(("args", "message"), [([], "usage:"), (["-m"], "usage:"), (["no.py"], "can't open")])
def test_bad_arguments_get_one_line(tmp_path, args, message):
    status, _, stderr = python(tmp_path, "-m", "worker_shim", *args)
    assert status == 2
    assert message in stderr
    assert stderr.count("\n") == 1


def test_installs_alone_with_no_dependencies(tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    executable = tmp_path / "env/bin/python"
    (packages,) = tmp_path.glob("env/lib/python*/site-packages")
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-build-isolation"]
    subprocess.run([*install, "--target", packages, ROOT / "worker_shim"], check=True)
    assert sorted(path.name.split("-")[0] for path in packages.iterdir()) == ["gpu_watchdogd_shim", "worker_shim"]

    with DaemonEnd(tmp_path / "run") as daemon:
        code = "import worker_shim; print(worker_shim.__file__)"
        result = python(tmp_path, "-m", "worker_shim", "-c", code, executable=executable, PYTHONPATH="")
        assert result == (0, f"{packages}/worker_shim/__init__.py\n", "")
        assert daemon.accept().hello["version"] == 1
