"""The live tests, on the architecture and the loader that the build machine cannot give them."""

import shlex

import pytest

SUITE_TIMEOUT_S = 1500


def run_live_tests(guest, *selection, loader="auto"):
    guest.load_project()
    variables = f"GPU_WATCHDOGD_NO_SKIPS=1 GPU_WATCHDOGD_TEST_DEADLINE=120 GPU_WATCHDOGD_TEST_LOADER={loader}"
    options = "--timeout=900 --durations=5 --tb=short -v -p no:cacheprovider"
    command = f"cd /opt/project && {variables} python -m pytest {options} {shlex.join(selection)}"
    run = guest.run(f"set -o pipefail; {command} 2>&1 | tee /mnt/share/pytest.log", SUITE_TIMEOUT_S, check=False)
    print(run.stdout)
    assert run.status == 0


@pytest.mark.parametrize("suite", ["ledger", "shim_signals", "gate"])
def test_aarch64(boot, suite):
    guest = boot("aarch64")
    assert guest.run("uname -m").stdout == "aarch64\n"
    run_live_tests(guest, f"tests/live/test_{suite}.py")
