"""`doctor` as a user runs it. The GPU is simulated, and so are the files of the host that it examines."""

import json
import os
import re
import signal
import subprocess
import sys

import psutil

from tests.boards import make_tegra, nvmap_table, put
from watchdogd.base.units import GIB, MIB
from watchdogd.host.sensors.nvmap import TABLE

NO_PROBES = '[probes]\nloader = "none"'
AMPLE_TIMEOUT = "--timeout=60s"  # other tests may be keeping every core busy


def doctor(rig, *flags):
    """Run `doctor --json`, check what holds for every report, and return its checks by name."""
    result = rig.cli("doctor", "--json", AMPLE_TIMEOUT, f"--proc-root={rig.gpu.proc_root}", *flags)
    report = json.loads(result.stdout)
    checks = {check["name"]: check for check in report["checks"]}
    failed = any(check["status"] == "fail" for check in checks.values())
    assert result.returncode == (1 if failed else 0)
    assert report["ok"] == (not failed)
    assert result.stderr == ""
    for check in checks.values():
        needs_remedy = check["status"] != "ok"
        assert bool(check["remedy"]) == needs_remedy, check
    return checks


def leave_out_trials(rig):
    """Have doctor skip its self-test and its proof, which start a daemon each. The running daemon keeps its probes."""
    config = rig.folder / "config.toml"
    config.write_text(f"{config.read_text()}{NO_PROBES}")


def not_ok(checks):
    """Return each status but "ok". Other OOM killers are left out, since they are looked for on the real host."""
    return {name: check["status"] for name, check in checks.items() if check["status"] != "ok" and name != "rivals"}


def test_a_sound_host_with_no_daemon_passes_and_nothing_is_left(rig, tmp_path, monkeypatch):
    gpu = rig.simulate(managed_mapped=True)
    put(gpu.proc_root, "pressure/memory", "full avg10=0.00 total=0\n")
    put(gpu.folder, "sys/kernel/security/lockdown", "none [integrity] confidentiality\n")
    for name, text in {"state": "active", "identity": "SBSA Generic Watchdog", "timeout": "10"}.items():
        put(gpu.folder, f"sys/class/watchdog/watchdog0/{name}", text)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    before = set(psutil.Process().children(recursive=True))
    checks = doctor(rig)
    assert not_ok(checks) == {"daemon": "warn", "shims": "skip"}, checks
    assert list(checks)[-2:] == ["self-test", "driver"] and "unified" in checks["memory"]["detail"]
    assert str(gpu.libcuda) in checks["libraries"]["detail"] and "10 s" in checks["watchdog"]["detail"]
    left = set(psutil.Process().children(recursive=True)) - before
    _, still_running = psutil.wait_procs(left, timeout=30)
    assert not still_running
    assert not list(tmp_path.iterdir())


def test_the_self_test_passes_beside_a_daemon_that_gates_its_library_too(rig):
    rig.start(config='[[limit]]\nuser = "root"\nsize = "1GiB"')
    # The self-test's worker becomes nobody. A new user's first call is held if a busy daemon takes 20 ms over it.
    rig.spawn(["sleep", "infinity"], user="nobody")
    bare = rig.worker()
    armed = rig.worker()
    armed.run("import worker_shim; worker_shim.arm()")
    rig.known(bare.pid)
    checks = doctor(rig)
    status = rig.status()
    assert checks["self-test"]["status"] == "ok", checks
    assert any("gpu-doctor-" in path for path in status["probes"]["libraries"]) and status["gate"]["refused"] == 0
    assert not status["gate"]["held"] and not rig.incidents()
    assert f"PID {bare.pid})" in checks["shims"]["detail"] and f"PID {armed.pid})" not in checks["shims"]["detail"]


def test_the_self_test_says_so_when_the_host_has_no_room_for_it(rig):
    rig.simulate(available=GIB + MIB)
    rig.start(config="[dump]\nenabled = false")
    check = doctor(rig)["self-test"]
    assert check["status"] == "skip" and "Another daemon" in check["detail"]
    rig.stop()
    assert not rig.incidents() and " refused: " not in rig.log


def test_each_fault_is_named_with_its_remedy(rig):
    gpu = rig.simulate(host_swap=16 * GIB)
    put(gpu.proc_root, "sys/kernel/yama/ptrace_scope", "3\n")
    put(gpu.proc_root, "driver/nvidia/params", "EnableSystemMemoryPools: 529\n")
    put(gpu.folder, "sys/kernel/security/lockdown", "none integrity [confidentiality]\n")
    put(gpu.folder, "sys/class/watchdog/watchdog0/state", "inactive\n")
    rig.write("config.toml", f"{NO_PROBES}\nlibcuda = [{json.dumps(sys.executable)}]")
    namesake = rig.worker(gpu=False)
    namesake.run("open('/proc/self/comm', 'wb', 0).write(b'earlyoom')")
    checks = doctor(rig)
    expected = {
        "ptrace": ("fail", "ptrace_scope"),
        "lockdown": ("fail", "lockdown=integrity"),
        "libraries": ("fail", "probes.libcuda"),
        "psi": ("warn", "psi=1"),
        "swap": ("warn", "swapoff"),
        "pools": ("warn", "NVreg_EnableSystemMemoryPools=0"),
        "watchdog": ("warn", "RuntimeWatchdogSec"),
        "rivals": ("warn", "disable --now earlyoom"),
        "self-test": ("skip", "probes.loader"),
    }
    for name, (status, remedy) in expected.items():
        assert checks[name]["status"] == status and remedy in checks[name]["remedy"], checks[name]


def test_an_observing_daemon_and_a_reserve_that_cannot_fit_are_named(rig):
    rig.start("--loader=none", "--dry-run")
    rig.write("config.toml", f'memory.reserve = "200G"\n{NO_PROBES}')
    checks = doctor(rig)
    assert checks["config"]["status"] == "fail" and "all of this host's" in checks["config"]["detail"]
    assert "install --no-observe" in checks["daemon"]["remedy"]


def test_a_hung_driver_and_a_stopped_daemon_do_not_hang_it(rig):
    rig.start("--loader=none", config=NO_PROBES)
    rig.daemon.send_signal(signal.SIGSTOP)
    rig.gpu.hang()
    (rig.gpu.proc_root / "driver/nvidia").mkdir(parents=True)
    os.mkfifo(rig.gpu.proc_root / "driver/nvidia/params")
    checks = doctor(rig, "--timeout=700ms")
    assert checks["daemon"]["status"] != "ok" and checks["nvml"]["status"] == "warn"
    assert checks["pools"]["detail"] == "No answer in 0.7 s."


def test_on_a_jetson_it_reads_nvmap(rig):
    gpu = rig.simulate()
    gpu.libnvml.write_bytes(b"")
    make_tegra(gpu.folder / "sys")
    put(gpu.folder / "sys", TABLE, nvmap_table([(b"python3", 7, 300 << 10)]))
    rig.write("config.toml", NO_PROBES)
    checks = doctor(rig)
    assert "300.0 MiB" in checks["nvml"]["detail"] and "unified" in checks["memory"]["detail"]


def test_an_ordinary_user_with_a_bad_config_still_gets_a_report(rig):
    rig.write("config.toml", '"\\u001b[2Jreserv" = 1')
    # With the right to read any file, since the checkout may be in root's home.
    user = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
    user += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    words = [*user, sys.executable, "-m", "watchdogd", "doctor", AMPLE_TIMEOUT, *rig.folders]
    command = rig.spawn(words, stdout=subprocess.PIPE, text=True)
    text, _ = command.communicate()
    rows = re.findall(r"^(ok|warn|fail|skip) +(\S+)", text, re.MULTILINE)
    assert {("fail", "config"), ("ok", "nvml"), ("skip", "probes"), ("skip", "self-test")} <= set(rows)
    assert command.returncode == 1 and "sudo" in text and "\x1b" not in text
