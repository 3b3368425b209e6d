"""Build the wheel once, from a git URL and with no compiler on PATH, and install it. These tests need PyPI."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TIMEOUT_S = 900  # zig first builds its own C libraries, which takes minutes on a small machine


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.timeout(TIMEOUT_S))


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def copy_as_repository(target):
    """Copy the working tree, uncommitted work included, but without the objects that were built in it."""
    git = ["git", "-c", "safe.directory=*", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    shutil.copytree(ROOT, target, ignore=shutil.ignore_patterns(".*", "_built", "__pycache__", "dist", "tests"))
    shutil.copy(ROOT / ".gitignore", target)
    run(*git, "init", cwd=target)
    run(*git, "add", ".", cwd=target)
    run(*git, "commit", "--no-gpg-sign", "--no-verify", "--message=Copy", cwd=target)


@pytest.fixture(scope="session")
def workspace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packaging")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def bare_path(workspace):
    """Return a PATH that has git and nothing else."""
    folder = workspace / "bin"
    folder.mkdir()
    (folder / "git").symlink_to(shutil.which("git"))
    return str(folder)


@pytest.fixture(scope="session")
def pip(workspace, bare_path):
    """Return a function that runs pip outside the checkout, with no compiler."""
    env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "CC")}
    env["PATH"] = bare_path

    def run_pip(*arguments):
        run(sys.executable, "-m", "pip", *arguments, env=env, cwd=workspace)

    return run_pip


@pytest.fixture(scope="session")
def wheel(workspace, pip):
    source = workspace / "source"
    copy_as_repository(source)
    pip("wheel", "--no-deps", "--wheel-dir=dist", f"git+file://{source}")
    shutil.rmtree(source)
    (path,) = workspace.glob("dist/*-py3-none-any.whl")
    return path


@pytest.fixture(scope="session")
def dependencies(workspace, pip, wheel):
    """Return a folder of wheels, as one would carry to a host with no network."""
    pip("wheel", "--wheel-dir=wheels", wheel)
    return workspace / "wheels"


@pytest.fixture(scope="session")
def installed(workspace, pip, wheel, dependencies):
    """Return a virtual environment that has the wheel installed."""
    folder = workspace / "venv"
    venv.create(folder, symlinks=True)
    offline = ("--no-index", f"--find-links={dependencies}")
    pip("--python", folder / "bin/python", "install", "--no-compile", *offline, wheel)
    return folder
