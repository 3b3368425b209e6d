"""The live tests, on the architecture and the loader that the build machine cannot give them."""

import shlex

import pytest

SUITE_TIMEOUT_S = 1500
# Each test starts a daemon, and so a compiler. These reach every program and every path through the gate.
BCC_SELECTION = {
    "ledger": ("random_calls", "each_librarys_way", "fork_exec", "a_flood"),
    "gate": ("m1_", "every_allocator", "racing", "users_limit", "only_descendants"),
}


def run_live_tests(guest, *selection, loader="auto"):
    variables = f"GPU_WATCHDOGD_NO_SKIPS=1 GPU_WATCHDOGD_TEST_DEADLINE=120 GPU_WATCHDOGD_TEST_LOADER={loader}"
    options = "--timeout=900 --durations=5 --tb=short -v -p no:cacheprovider"
    command = f"cd /opt/project && {variables} python -m pytest {options} {shlex.join(selection)}"
    run = guest.run(f"set -o pipefail; {command} 2>&1 | tee /mnt/share/pytest.log", SUITE_TIMEOUT_S, check=False)
    print(run.stdout)
    assert run.status == 0


@pytest.mark.parametrize("suite", ["ledger", "shim_signals", "gate"])
def test_aarch64(boot, suite):
    """The stand-in libcuda signs the return address in half of its allocators, and the gate tests call them all."""
    guest = boot("aarch64")
    guest.load_project()
    assert "paca" in guest.run("grep Features /proc/cpuinfo").stdout.split()
    assert guest.run("uname -m").stdout == "aarch64\n"
    run_live_tests(guest, f"tests/live/test_{suite}.py")


@pytest.mark.parametrize("suite", BCC_SELECTION)
def test_bcc(boot, suite):
    guest = boot()
    guest.load_project()
    # Debian's libbcc needs the libbpf library itself, so what we take away is the object that our loader gives it.
    guest.run("rm /opt/project/watchdogd/_built/*/ledger.bpf.o")
    run_live_tests(guest, f"tests/live/test_{suite}.py", "-k", " or ".join(BCC_SELECTION[suite]), loader="bcc")
