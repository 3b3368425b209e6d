"""The live tests, on the architecture and the loader that the build machine cannot give them."""

import shlex

import pytest

SUITE_TIMEOUT_S = 1500
PACIASP = 0xD503233F
FIRST_INSTRUCTIONS = """
    import ctypes
    library = ctypes.CDLL("/opt/project/watchdogd/_built/aarch64/libcuda.so.1")
    for name in ("cuMemHostAlloc", "cuMemAllocHost_v2"):
        print(ctypes.c_uint32.in_dll(library, name).value)
"""
COMPILER = "/opt/project/watchdogd/kernel/bcc_compile.py"
# Each test starts a daemon, and so a compiler, which takes a minute here. The same request gets the same answer.
REMEMBERING = """
import hashlib, pathlib, subprocess, sys
request = sys.stdin.buffer.read()
if not (answer := pathlib.Path("/tmp", hashlib.sha256(request).hexdigest())).exists():
    answer.write_bytes(subprocess.check_output([sys.executable, "-I", __file__ + ".real"], input=request))
sys.stdout.buffer.write(answer.read_bytes())
"""


def run_live_tests(guest, *selection, loader="auto"):
    variables = f"GPU_WATCHDOGD_NO_SKIPS=1 GPU_WATCHDOGD_TEST_DEADLINE=120 GPU_WATCHDOGD_TEST_LOADER={loader}"
    variables += " GPU_WATCHDOGD_IN_GUEST=1"
    options = "--timeout=900 --durations=5 --tb=short -v -rs -p no:cacheprovider"
    command = f"cd /opt/project && {variables} python -m pytest {options} {shlex.join(selection)}"
    run = guest.run(f"set -o pipefail; {command} 2>&1 | tee /mnt/share/pytest.log", SUITE_TIMEOUT_S, check=False)
    print(run.stdout)
    assert run.status == 0


@pytest.mark.parametrize("suite", ["ledger", "shim_signals", "gate", "answers"])
def test_aarch64(boot, suite):
    guest = boot("aarch64")
    guest.load_project()
    assert "paca" in guest.run("grep Features /proc/cpuinfo").stdout.split()  # pointer authentication is on
    # The tests call every allocator, and so entry points that sign their return address and ones that do not.
    first_words = guest.start_python(FIRST_INSTRUCTIONS)
    assert first_words.wait() == 0, first_words
    assert [int(word) == PACIASP for word in first_words.stdout.split()] == [True, False]
    run_live_tests(guest, f"tests/live/test_{suite}.py")


@pytest.mark.parametrize("suite", ["ledger", "gate", "answers", "leaks"])
def test_bcc(boot, suite):
    guest = boot()
    guest.load_project()
    # Debian's libbcc needs the libbpf library itself, so what we take away is the object that our loader gives it.
    guest.run("rm /opt/project/watchdogd/_built/*/*.bpf.o")
    guest.run(f"mv {COMPILER} {COMPILER}.real && echo {shlex.quote(REMEMBERING)} > {COMPILER}")
    only = ["-k", "needs_no_daemon"] * (suite == "leaks")  # an emulated compiler outlasts the daemon's wait for a watch
    run_live_tests(guest, f"tests/live/test_{suite}.py", *only, loader="bcc")
