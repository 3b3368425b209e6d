"""The copy that `install` builds for the service, built in a temporary folder. tests/vm/test_install.py runs it."""

import os
import stat

import pytest

from tests.packaging.conftest import run
from watchdogd import __version__

BUILD = """
import os, pathlib, sys
from watchdogd.commands.install import release
os.umask(0o022)
release.build(release.running_distribution(), pathlib.Path(sys.argv[1]), pathlib.Path(sys.argv[2]))
"""
LIST_DEPENDENCIES = "from watchdogd.commands.install import release; print(release.running_distribution().requires)"


@pytest.fixture(scope="module")
def release(workspace, installed, dependencies):
    """Build a release with no index and no working compiler, from a copy whose folder any user can write to."""
    systemd_module = workspace / "distribution/systemd"  # in place of python3-systemd, which this host may lack
    systemd_module.mkdir(parents=True)
    (systemd_module / "journal.py").touch()
    (code,) = installed.glob("lib/python3*/site-packages/watchdogd")
    code.chmod(0o777)

    folder = workspace / "release"
    env = os.environ | {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(dependencies), "CC": "false"}
    run(installed / "bin/python", "-Ic", BUILD, folder, systemd_module, env=env)
    return folder


def test_a_release_runs_from_its_own_folder(release):
    assert __version__ in run(release / "bin/gpu-watchdogd", "--version")
    assert (release / "bin/py-spy").exists()
    assert "gpu-watchdogd" in (release / "README.md").read_text()
    (site,) = release.glob("lib/python3*/site-packages")
    assert (site / "worker_shim/__main__.py").exists()
    assert (site / "watchdogd/_built/aarch64/ledger.bpf.o").exists()


def test_a_release_has_bytecode_for_modules_that_it_has_not_run(release):
    assert list(release.glob("lib/python3*/site-packages/worker_shim/__pycache__/__main__.*.pyc"))


def test_only_its_owner_can_change_a_release(release):
    for path in release.rglob("*"):
        if not path.is_symlink():
            assert not path.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH), path


def test_a_release_knows_its_dependencies_so_that_it_can_install_again(release):
    assert "psutil" in run(release / "bin/python", "-Ic", LIST_DEPENDENCIES)
