"""`doctor` on the host's own driver. The simulated GPU stands as that driver, and so does the host's memory."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.live.altered import replace
from tests.live.rig import wait_for
from tests.live.test_doctor import AMPLE_TIMEOUT
from tests.live.test_real_libcuda import FETCHED
from watchdogd import __version__
from watchdogd.base.files import read_or_empty
from watchdogd.base.units import GIB, MIB
from watchdogd.commands.doctor import checks, findings

SAMPLE = 128 * MIB
CONTEXT = 300 * MIB
NOBODY = 65534
# What `install` and the package call once the service is up.
AFTER_INSTALL = """
    import pathlib, sys
    from watchdogd import config
    from watchdogd.commands.install.command import describe
    from watchdogd.protocol.control import ask_status
    runtime_dir, state_dir, proc_root = map(pathlib.Path, sys.argv[1:])
    settings = config.Config(runtime_dir=runtime_dir, state_dir=state_dir, proc_root=proc_root)
    describe(ask_status(settings.runtime_dir), settings)
"""


def install_driver(rig, **habits):
    """Simulate a driver like a real one: libcuda.so.1 links to the file of its version, and a context takes memory."""
    options = {"context_overhead": CONTEXT, "managed_mapped": True} | habits
    gpu = rig.simulate(**options)
    versioned = gpu.libcuda.rename(gpu.libcuda.with_name("libcuda.so.580.1"))
    gpu.libcuda.symlink_to(versioned)
    return gpu


def put_in_front(gpu, source):
    """Make libcuda.so.1 a library of this source. Other calls go to the stand-in, under a name that is not probed."""
    behind = gpu.libcuda.with_name("libreal.so.1")
    behind.write_bytes(gpu.libcuda.read_bytes().replace(b"libcuda.so.1", b"libreal.so.1"))
    gpu.libcuda.unlink()
    command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-xnone", "-Wl,--no-as-needed", behind, "-o", gpu.libcuda]
    subprocess.run(command, input=source, text=True, check=True)


def leave_out_self_test():
    """Spare doctor the daemon of its self-test, which test_doctor.py covers and which never touches the driver."""
    replace(checks, "self_test", lambda facts: findings.skip("It was left out.", "None is needed."))


def examine(rig, *flags):
    """Run `doctor --json`, and return its driver check and its hardware report."""
    arguments = ["--json", AMPLE_TIMEOUT, f"--proc-root={rig.gpu.proc_root}", *flags]
    result = rig.cli("doctor", *arguments, prefix=rig.altered(leave_out_self_test))
    report = json.loads(result.stdout)
    check = report["checks"][-1]
    assert check["name"] == "driver"
    assert result.stderr == ""
    if check["status"] == "fail":
        assert result.returncode == 1
    return check, report["hardware"]


def counters_showing(hardware, kind):
    """Name the counters that took in the whole sample."""
    written = hardware["proof"]["samples"][kind]["written"]
    return {name.removesuffix("_bytes") for name, size in written.items() if size == pytest.approx(SAMPLE, abs=8 * MIB)}


def after_install(rig):
    script = rig.write("after_install.py", AFTER_INSTALL)
    command = [sys.executable, script, rig.runtime, rig.state, rig.gpu.proc_root]
    child = rig.spawn(command, stderr=subprocess.PIPE, text=True)
    _, said = child.communicate()
    assert child.returncode == 0, said
    return said


def assert_unnoticed(rig):
    rig.stop()  # which files whatever was still in doubt
    assert [incident.story() for incident in rig.incidents()] == []
    assert not any(f" {kind}: " in rig.log for kind in ("refused", "failed", "warning", "orphan")), rig.log


@pytest.mark.parametrize(
    ("habits", "device", "pinned"),
    [
        ({}, {"nvml", "mem_available"}, {"nvml"}),
        ({"accounting": "shared", "pinned_shared": True}, {"nvml", "mem_available", "rss_shmem"}, {"rss_shmem"}),
        (
            {"accounting": "anonymous", "context_overhead": 16 * MIB},
            {"nvml", "mem_available", "rss_anon"},
            {"nvml", "rss_anon"},
        ),
        ({"model": "discrete", "pinned_shared": True}, {"nvml"}, {"rss_shmem"}),
    ],
    ids=["no RSS", "shared", "anonymous", "discrete"],
)
def test_the_gate_is_proven_and_each_kind_of_memory_is_found_where_the_driver_puts_it(rig, habits, device, pinned):
    install_driver(rig, **habits)
    check, hardware = examine(rig)
    assert check["status"] == "ok" and hardware["proven"], check
    proof = hardware["proof"]
    assert proof["result_past_limit"] == 2
    assert proof["refused"] and proof["worked_after_refusal"] and hardware["gate_method"] in check["detail"]
    assert (proof["libcuda"], proof["context_bytes"]) == ("libcuda.so.580.1", habits.get("context_overhead", CONTEXT))
    assert counters_showing(hardware, "device") == {"ledger", *device}
    assert counters_showing(hardware, "pinned") == {"ledger", "mem_available", *pinned}
    assert counters_showing(hardware, "managed") == {"ledger", "mem_available", "rss_file"}
    assert not rig.state.exists()


def test_a_driver_whose_calls_miss_the_probes_fails_and_undoes_an_earlier_proof(rig):
    gpu = install_driver(rig)
    rig.state.mkdir()
    assert examine(rig)[1]["proven"]
    put_in_front(gpu, "int cuArrayDestroy(void) { return 0; }")
    check, hardware = examine(rig, "--timeout=15s")  # it waits all of this for the probes to count
    assert check["status"] == "fail" and "blind" in check["detail"], check
    assert counters_showing(hardware, "device") == {"nvml", "mem_available"}
    rig.write("config.toml", 'probes.loader = "none"')
    assert not hardware["proven"] and not examine(rig)[1]["proven"]


def test_managed_pages_that_are_not_mapped_are_a_warning(rig):
    install_driver(rig, managed_mapped=False)
    check, hardware = examine(rig)
    assert check["status"] == "warn" and "only estimate" in check["detail"] and hardware["proven"], check


def libcuda_code(pid):
    """Read libcuda's instructions from a process's memory, where a probe would show as a breakpoint."""
    mappings = Path(f"/proc/{pid}/maps").read_text().splitlines()
    mapping = next(line for line in mappings if " r-xp " in line and "libcuda" in line)
    start, end = (int(address, 16) for address in mapping.split()[0].split("-"))
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), end - start, start)


def test_the_worker_is_unprivileged_and_small_and_no_other_process_is_touched(rig, monkeypatch):
    gpu = install_driver(rig)
    monkeypatch.setenv("API_TOKEN", "hunter2")
    neighbour = rig.worker()
    neighbour.run("cuda.alloc(GIB)")
    original = libcuda_code(neighbour.pid)
    neighbours_bytes = gpu.most_taken_bytes()
    users = set()
    command = [sys.executable, "-m", "watchdogd", "doctor", AMPLE_TIMEOUT, *rig.folders, f"--proc-root={gpu.proc_root}"]
    doctor = rig.spawn(command, stdout=subprocess.PIPE, text=True)

    def has_ended():
        assert libcuda_code(neighbour.pid) == original
        has_called_driver = gpu.most_taken_bytes() > neighbours_bytes
        if has_called_driver:
            for child in psutil.Process(doctor.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):  # doctor's helpers come and go
                    if child.ppid() != doctor.pid and b"--unprivileged" in read_or_empty(f"/proc/{child.pid}/cmdline"):
                        users.update(child.uids(), child.gids())
                        assert "API_TOKEN" not in child.environ()
        return doctor.poll() is not None

    wait_for(has_ended, "doctor to end", 120)
    assert "Proven on this host's driver" in doctor.stdout.read()
    assert users == {NOBODY}
    assert gpu.most_taken_bytes() - neighbours_bytes == CONTEXT + SAMPLE <= 512 * MIB


def test_a_running_service_files_nothing_and_the_report_has_nothing_private(rig):
    gpu = install_driver(rig)
    rig.start(config='protect.names = ["alice,bob"]')
    job = rig.worker()
    job.run("open('/proc/self/comm', 'wb', 0).write(b'secret_model')")
    wait_for(lambda: rig.process(job.pid).get("name") == "secret_model")
    command = ["doctor", AMPLE_TIMEOUT, f"--proc-root={gpu.proc_root}"]
    text = rig.cli(*command, "--json").stdout
    hardware = json.loads(text)["hardware"]
    assert hardware["proven"] and (hardware["kernel"], hardware["version"]) == (os.uname().release, __version__)
    assert hardware["driver"] == rig.status()["nvml"]["driver"] and "GB10" in hardware["gpus"][0]["name"]
    for private in ("secret_model", "alice", gpu.uuids[0], f'"{socket.gethostname()}"'):
        assert private not in text
    for_the_operator = rig.cli(*command).stdout
    assert "secret_model" in for_the_operator and "alice" in for_the_operator
    assert_unnoticed(rig)


@pytest.mark.parametrize("flags", [[], ["--dry-run"]], ids=["acting", "observing"])
def test_a_service_whose_limit_the_worker_meets_files_nothing(rig, flags):
    install_driver(rig)
    # One sample is over this limit, however late NVML tells the service of the context.
    rig.start(*flags, config='[[limit]]\nuser = "nobody"\nsize = "120MiB"')
    check, _ = examine(rig)
    assert check["status"] == ("ok" if flags else "skip"), check
    assert rig.status()["gate"]["refused"]
    assert_unnoticed(rig)


@pytest.mark.parametrize(
    ("habits", "said"),
    [({"available": 8 * GIB}, "of RAM"), ({"model": "discrete", "device_total": GIB}, "a GPU")],
    ids=["host", "device"],
)
def test_it_takes_nothing_where_there_is_little_room(rig, habits, said):
    install_driver(rig, **habits)
    check, hardware = examine(rig)
    assert check["status"] == "skip" and said in check["detail"], check
    assert not hardware["proven"] and hardware["proof"]["context_bytes"] is None


@pytest.mark.optional
@pytest.mark.skipif(not FETCHED.exists() or os.path.exists("/proc/driver/nvidia"), reason="needs libcuda, and no GPU")
def test_nvidias_libcuda_with_no_device_is_a_clean_skip(rig):
    gpu = rig.simulate()
    gpu.libnvml.unlink()
    shutil.copyfile(FETCHED, gpu.libcuda)
    check, hardware = examine(rig)
    assert (check["status"], check["detail"]) == ("skip", "libcuda finds no GPU: cuInit gives error 100.")
    assert not hardware["proven"]


def test_install_proves_the_gate_only_on_an_idle_gpu_and_a_proof_lasts_until_the_kernel_changes(rig):
    install_driver(rig)
    rig.start()
    job = rig.worker()
    rig.known(job.pid)
    assert "has not been proven on this host. A job is using the GPU." in after_install(rig)
    job.process.kill()
    job.process.wait()
    assert "has been proven" in after_install(rig)

    rig.known(rig.worker().pid)
    assert "has been proven" in after_install(rig)
    stored = rig.state / "proof.json"
    stored.write_text(stored.read_text().replace(os.uname().release, "5.15.0"))
    assert "has not been proven" in after_install(rig)
    assert_unnoticed(rig)


def test_install_succeeds_with_no_driver_and_says_that_nothing_is_proven(rig):
    gpu = rig.simulate()
    rig.start("--loader=none")
    gpu.libcuda.write_bytes(b"")
    assert "has not been proven on this host. There is no libcuda.so.1" in after_install(rig)


def test_a_driver_that_hangs_is_not_tried(rig):
    install_driver(rig).hang()
    check, _ = examine(rig, "--timeout=2s")
    assert check["status"] == "skip" and "NVML gives no answer" in check["detail"], check


def test_no_command_line_hides_the_drivers_failures(rig):
    rig.start()
    mention = ["sh", "-c", '"$@"; : watchdogd doctor', "sh"]
    user = ["setpriv", "--reuid=65534", "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    named = (
        "import ctypes, subprocess, sys; ctypes.CDLL(None).prctl(15, b'watchdogd/stage'); subprocess.run(sys.argv[1:])"
    )
    for prefix in (mention, [*user, sys.executable, "-c", named]):
        worker = rig.worker(prefix=prefix)
        rig.known(worker.pid)
        assert worker.run("cuda.fail_next(2); code_of(cuda.alloc, MIB)") == 2
        rig.incident("failed", worker.pid)
