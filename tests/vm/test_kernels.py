"""The Spark's kernels on both architectures, with NVIDIA's real libcuda and real UCX. No GPU is used."""

import os
import re
import shutil
import subprocess

import pytest

from tests.vm.harness.kernels import RELEASES
from tests.vm.harness.vendors import load_vendors
from tests.vm.test_live_suites import run_live_tests
from watchdogd.kernel import loaders

# As Secure Boot sets it, on the kernel that Sparks get now.
LOCKDOWN = {"7.0": "integrity"}


@pytest.fixture(params=RELEASES)
def guest(request, boot, arch):
    guest = boot(arch, request.param, lockdown=LOCKDOWN.get(request.param))
    assert guest.run("uname -r").stdout.startswith(RELEASES[request.param])
    guest.load_project()
    return guest


def test_nvidias_libcuda_is_gated_and_ucx_is_unharmed(guest):
    load_vendors(guest)
    run_live_tests(guest, "tests/live/test_real_libcuda.py", "tests/live/test_ucx.py", "-rs")
    assert "skipped" not in (guest.share / "pytest.log").read_text().lower()


def test_the_ledger_and_the_gate_hold(guest):
    run_live_tests(guest, *(f"tests/live/test_{suite}.py" for suite in ("ledger", "gate", "retries", "confinement")))


def test_a_hold_goes_unnoticed(guest):
    if guest.arch == os.uname().machine:
        lend(guest, "strace", "gdb")
    suites = (
        f"tests/live/test_{suite}.py" for suite in ("hold", "terminal", "unwinding", "limit_changes", "debuggers")
    )
    can_debug = "" if guest.arch == os.uname().machine else " and not strace and not gdb"
    in_time = "not more_forks and not more_come_at_once"  # an emulated CPU takes minutes over those crowds
    run_live_tests(guest, *suites, "-s", "-k", in_time + can_debug)


@pytest.mark.parametrize(("arch", "kernel"), [("x86_64", "7.0"), ("aarch64", "7.0"), ("aarch64", "7.3")])
def test_where_it_may_write_registers_the_probe_refuses_by_itself(boot, arch, kernel):
    guest = boot(arch, kernel, lockdown="integrity")
    guest.load_project()
    run_live_tests(guest, "tests/live/test_register_writes.py")
    assert "kernel does not allow" not in (guest.share / "pytest.log").read_text()


@pytest.mark.parametrize(("preemption", "build"), [("none", "LEDGER"), ("full", "PREEMPTIBLE_LEDGER")])
def test_on_one_cpu_a_waiting_thread_lets_the_tracer_run(boot, preemption, build):
    guest = boot("x86_64", "6.17", cpus=1, kernel_arguments=(f"preempt={preemption}",))
    guest.load_project()
    built = "/opt/project/watchdogd/_built/x86_64"
    guest.run(f"cp {built}/{getattr(loaders, build).name}.bpf.o /tmp/chosen && cp /tmp/chosen {built}/ledger.bpf.o")
    run_live_tests(guest, "tests/live/test_hold.py", "-k", "many_signalled")


def test_a_leak_watch_names_the_line_on_7_0(boot, arch):
    guest = boot(arch, "7.0", lockdown=LOCKDOWN["7.0"])
    guest.load_project()
    run_live_tests(guest, "tests/live/test_leaks.py", "-k", "keeps_its_blocks or held")


def lend(guest, *programs):
    """This machine's own, with the libraries that the guest lacks."""
    paths = list(map(shutil.which, programs))
    libraries = re.findall(r"=> (/\S+)", subprocess.check_output(["ldd", *paths], text=True))
    subprocess.run(["tar", "-chPf", guest.share / "lent.tar", *paths, *set(libraries)], check=True)
    guest.run("tar -xPf /mnt/share/lent.tar --skip-old-files")


@pytest.mark.parametrize("kernel", [None, *RELEASES])
def test_probes_on_the_exports_would_harm_a_ucx_job_or_miss_it_and_ours_do_neither(boot, arch, kernel):
    guest = boot(arch, kernel)
    guest.load_project()
    load_vendors(guest)
    naive = guest.start("cd /opt/project && GPU_WATCHDOGD_TEST_DEADLINE=120 python tests/vm/files/ucx_first.py")
    print(outcome := naive.expect("^outcome (.*)$", 600)[1])
    assert outcome in ("crashed after attach", "crashed after detach", "spoilt the patch", "passed the gate")
    if not kernel:  # the others run the whole suite
        run_live_tests(guest, "tests/live/test_ucx.py", "-k", "keeps_its_hooks")


def test_a_job_is_told_its_room(guest):
    run_live_tests(guest, "tests/live/test_answers.py")
