"""The package's own files under the Pythons of Ubuntu 22.04 and 26.04, with no libbpf on the host.

The interpreters are conda-forge's, the kernel and glibc are this machine's, and the GPU is simulated.
"""

import platform
import subprocess
import sys

import pytest

from tests.live.rig import Rig
from tests.live.test_carried_libbpf import WITHOUT_SYSTEM_LIBBPF, assert_gates_by_the_carried_libbpf
from tests.real.environments import ROOT, python_of

ASSEMBLE = """
import pathlib, platform, sys
sys.path.insert(0, "scripts")
import bundle
(arch,) = (arch for arch, machine in bundle.MACHINES.items() if machine == platform.machine())
folder = pathlib.Path(sys.argv[1])
bundle.assemble(arch, bundle.download(arch, folder / "wheels"), folder / "home")
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """What the package puts in /usr/lib/gpu-watchdogd."""
    folder = tmp_path_factory.mktemp("package")
    subprocess.run([sys.executable, "-c", ASSEMBLE, folder], cwd=ROOT, check=True)
    return folder / "home"


@pytest.mark.parametrize("version", ["3.10", "3.14"])
def test_the_packaged_daemon_counts_and_refuses(cache, home, version):
    interpreter = python_of(cache, f"python{version}")
    if not interpreter.exists():
        pytest.skip("it needs micromamba")
    python = home / "bin/python"
    python.unlink()
    python.symlink_to(interpreter)
    (home / "pyvenv.cfg").write_text(f"home = {interpreter.parent}\ninclude-system-site-packages = false\n")
    in_place_of_ours = ("sh", "-c", f'shift; exec env --unset=PYTHONPATH {python} -I "$@"', "sh")
    with Rig() as rig:
        status = rig.start("--loader=libbpf", prefix=(*WITHOUT_SYSTEM_LIBBPF, *in_place_of_ours))
        asked = subprocess.run([f"/proc/{status['pid']}/exe", "--version"], capture_output=True, text=True)
        assert asked.stdout.startswith(f"Python {version}.")
        assert status["nvml"]["available"] and "stacks" not in status["missing"]
        assert_gates_by_the_carried_libbpf(rig, status, home / "site/watchdogd/_built" / platform.machine())
    assert "internal error" not in rig.final_log
