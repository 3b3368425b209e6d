"""Loading the probes when that goes wrong, and what is loaded."""

import contextlib
import os
import shutil
import struct
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.live.rig import DEADLINE_S, wait_for
from watchdogd import BUILT_DIR
from watchdogd.base.errors import WatchdogError
from watchdogd.base.workers import Workers
from watchdogd.config import Config
from watchdogd.daemon.libraries import libraries
from watchdogd.host.actions.scope import Scope
from watchdogd.kernel import loaders
from watchdogd.kernel.layout import Turn
from watchdogd.kernel.ledger import Ledger


def bpf_descriptors():
    return sum(os.path.realpath(path).count("bpf") for path in Path("/proc/self/fd").iterdir())


def test_a_compiler_that_hangs_is_an_error_with_a_remedy_and_leaves_no_maps(rig, monkeypatch):
    compiler = rig.write("python", f"#!{sys.executable}\nimport time; time.sleep(600)")
    compiler.chmod(0o755)
    monkeypatch.setattr(loaders, "SYSTEM_PYTHON", str(compiler))
    monkeypatch.setattr(loaders, "BCC_DEADLINE_S", 0.2)
    before = bpf_descriptors()
    with pytest.raises(WatchdogError, match=r"bcc: it did not compile within 0\.2 s"):
        Ledger("bcc")
    assert bpf_descriptors() == before
    with contextlib.closing(Ledger("libbpf")):
        assert bpf_descriptors() > before


def test_a_process_whose_scan_ends_before_it_is_marked_as_queued_is_scanned_again(rig, monkeypatch):
    pid = rig.worker(gpu=False).pid
    scans = []

    def finish_at_once(workers, scan):
        scans.append(scan)
        scan()
        return True

    monkeypatch.setattr(libraries, "start_thread", lambda *_: None)
    monkeypatch.setattr(libraries, "host_libraries", list)
    found = libraries.Libraries(None, Config(), Scope(pid), int)
    monkeypatch.setattr(Workers, "submit", finish_at_once)  # the thread wins every race
    monkeypatch.setattr(libraries.proc, "pids", lambda: [pid, pid])
    found._scan_all()
    assert len(scans) == 2


def test_on_aarch64_the_ring_is_read_with_acquire_and_given_back_with_release():
    ldar_x0_x0 = struct.pack("<I", 0xC8DFFC00)
    stlr_x1_x0 = struct.pack("<I", 0xC89FFC01)
    code = Path(BUILT_DIR, "aarch64/ordering.so").read_bytes()
    assert ldar_x0_x0 in code
    assert stlr_x1_x0 in code


def holds_a_call(rig, ledger):
    """Tell whether a call past a limit waits in this ledger's probe. With no tracer, the lease's end lets it go."""
    with rig.simulate().libcuda.open("rb") as library:
        links, _ = ledger.attach(library.fileno())
    worker = rig.worker()
    ledger.shared.process_limit = 1
    ledger.shared.lease_until_ns = time.monotonic_ns() + int(DEADLINE_S * 1e9)
    worker.start("code_of(cuda.alloc, MIB)")
    waited = wait_for(lambda: (call := ledger.latest_call(worker.pid)) and call.turn == Turn.WAITING, "the hold")
    ledger.shared.lease_until_ns = 0
    assert worker.result() == 0
    for link in links:
        os.close(link)
    return waited


def test_a_kernel_that_passes_the_trial_and_rejects_the_register_writes_still_has_a_gate(rig, monkeypatch, tmp_path):
    """As on aarch64 from Linux 7.3.8, for a program that wrote pstate."""
    built = shutil.copytree(loaders.ARCH_DIR, tmp_path / "built")
    if loaders.may_write_registers():
        (built / "ledger-registers.bpf.o").write_bytes(b"")
    monkeypatch.setattr(loaders, "ARCH_DIR", built)
    monkeypatch.setattr(loaders, "may_write_registers", lambda: True)
    with contextlib.closing(Ledger("libbpf", 64, write_registers=True)) as ledger:
        assert ledger.method == "ptrace"
        assert holds_a_call(rig, ledger)


@pytest.mark.parametrize(
    ("version", "has_gate"), [("#1 SMP PREEMPT Tue", True), ("#1 SMP PREEMPT_DYNAMIC Tue", False), ("#1 SMP", False)]
)
def test_without_btf_the_probes_load_only_on_a_fully_preemptible_kernel(rig, monkeypatch, tmp_path, version, has_gate):
    built = shutil.copytree(loaders.ARCH_DIR, tmp_path / "built")
    (built / "ledger.bpf.o").write_bytes(b"")
    monkeypatch.setattr(loaders, "ARCH_DIR", built)
    monkeypatch.setattr(os, "uname", lambda: SimpleNamespace(version=version))
    if has_gate:
        with contextlib.closing(Ledger("libbpf", 64)) as ledger:
            assert ledger.programs.build is loaders.PREEMPTIBLE_LEDGER
    else:
        with pytest.raises(WatchdogError, match="with BTF"):
            Ledger("libbpf", 64)
