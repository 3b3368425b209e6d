"""Installs from a wheel and from a git URL, outside the checkout and with no compiler on PATH. Needs PyPI."""

import os
import shutil
import subprocess
import sys
import venv
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.live.rig import why_no_probes

ROOT = Path(__file__).parents[2]
ELF_MACHINES = {"x86_64": 62, "aarch64": 183}
ELF_BPF = 247

# zig first builds its own C libraries, which takes minutes on a small machine.
pytestmark = [pytest.mark.timeout(900), pytest.mark.alone]


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def copy_as_repository(target):
    """Uncommitted work is included, and the checkout's own built objects are neither used nor rewritten."""
    git = ["git", "-c", "safe.directory=*", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    shutil.copytree(ROOT, target, ignore=shutil.ignore_patterns(".*", "_built", "__pycache__", "dist", "tests"))
    shutil.copy(ROOT / ".gitignore", target)
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--no-verify", "--message=Copy"]):
        run(*git, *step, cwd=target)


@pytest.fixture(scope="module")
def installs(tmp_path_factory):
    """A folder with `dist`, and the virtual environments `wheel` and `git`."""
    folder = tmp_path_factory.mktemp("packaging")
    copy_as_repository(source := folder / "source")
    (folder / "bin").mkdir()
    (folder / "bin/git").symlink_to(shutil.which("git"))
    env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "CC")}

    def pip(*arguments):
        run(sys.executable, "-m", "pip", *arguments, env=env | {"PATH": str(folder / "bin")}, cwd=folder)

    def install(name, requirement):
        venv.create(folder / name, symlinks=True)
        pip("--python", folder / name / "bin/python", "install", "--no-compile", requirement)

    with ThreadPoolExecutor() as pool:
        from_git = pool.submit(install, "git", f"git+file://{source}")
        pip("wheel", "--no-deps", "--wheel-dir=dist", source)
        install("wheel", *folder.glob("dist/*.whl"))
        from_git.result()
    shutil.rmtree(source)
    yield folder
    shutil.rmtree(folder)


def test_the_wheel_has_both_architectures_objects_the_shim_and_the_unit(installs):
    with zipfile.ZipFile(*installs.glob("dist/*-py3-none-any.whl")) as wheel:
        for arch, machine in ELF_MACHINES.items():
            libraries = dict.fromkeys(("libcuda.so.1", "libnvidia-ml.so.1", "libbpf.so.1", "libelf.so.1"), machine)
            for name, wanted in {"ledger.bpf.o": ELF_BPF, **libraries}.items():
                assert int.from_bytes(wheel.read(f"watchdogd/_built/{arch}/{name}")[18:20], "little") == wanted
            for package in ("libbpf1", "libelf1"):
                assert b"License:" in wheel.read(f"watchdogd/_built/{arch}/{package}.copyright")
        assert len({wheel.read(f"watchdogd/_built/{arch}/ledger.bpf.o") for arch in ELF_MACHINES}) == 2
        names = set(wheel.namelist())
    assert {"worker_shim/__main__.py", "watchdogd/_built/probes/ledger.c"} <= names
    assert {f"watchdogd/_built/systemd/gpu-watchdogd.{kind}" for kind in ("service", "catalog")} <= names


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_installed_demo_runs_and_removes_its_folder(installs, origin, tmp_path):
    if reason := why_no_probes():
        pytest.skip(reason)
    env = {"PATH": str(installs / "bin"), "TMPDIR": str(tmp_path)}
    output = run(installs / origin / "bin/gpu-watchdogd", "demo", env=env, cwd=tmp_path)
    assert "The GPU is simulated" in output and "history.append" in output and "Nothing is left running" in output
    assert list(tmp_path.iterdir()) == []


def test_without_root_the_demo_says_what_it_needs(installs):
    # A user namespace takes root away, yet leaves the interpreter readable wherever it is.
    as_nobody = ["unshare", "--map-user=65534", "--map-group=65534"] * (os.geteuid() == 0)
    command = installs / "wheel/bin/gpu-watchdogd"
    result = subprocess.run([*as_nobody, command, "demo"], capture_output=True, text=True, cwd=installs)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and "needs root" in line and f"sudo {command} demo" in line
