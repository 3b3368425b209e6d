"""`top` on a real terminal and `report`, against a real daemon over the simulated GPU."""

import shlex
import socket
import sys

from tests.live.rig import wait_for
from tests.live.terminal import Terminal
from watchdogd.evidence import history

RENAME = r"ctypes.CDLL(None).prctl(15, b'\x1b]0;<i>x\x07')"


def test_top_shows_a_job_takes_its_snapshot_and_outlives_the_daemon(rig):
    rig.start()
    worker = rig.worker()
    worker.run(f"{RENAME}; cuda.alloc(30 * GIB)")
    wait_for(lambda: "<i>" in rig.process(worker.pid).get("name", ""), "the new name")
    assert "top needs a terminal" in rig.cli("top").stderr
    terminal = Terminal(rig)
    top = shlex.join([sys.executable, "-m", "watchdogd", "top", "--interval=100ms", *rig.folders])
    terminal.type(f"TERM=no-such {top}\n")
    terminal.expect("cannot draw on a terminal of type 'no-such'")
    terminal.type(f"TERM=xterm LINES=24 COLUMNS=80 NO_COLOR=1 {top}; echo status $?\n")
    drawn = terminal.expect(r"(?s).*q quit")[0]
    assert r"\x1b]0;<i>x" in drawn and "30.0 GiB" in drawn
    assert "\x1b]0;" not in drawn and "\x1b[32m" not in drawn
    terminal.type("s")
    terminal.expect("Stored")
    assert rig.incident("snapshot", worker.pid)
    terminal.type("q")
    terminal.expect("status 0")
    terminal.type(f"env -u NO_COLOR TERM=xterm LINES=24 COLUMNS=80 {top}; echo status $?\n")
    assert "\x1b[32m" in terminal.expect(r"(?s).*q quit")[0]
    rig.stop()
    terminal.expect("STALE")
    terminal.type("q")
    terminal.expect("status 0")
    terminal.close()


def test_a_real_refusal_is_reported_and_redacted(rig):
    rig.start("--process-limit=40GiB")
    worker = rig.worker("--note=hunter2")
    worker.run(f"{RENAME}; cuda.alloc(30 * GIB)")
    rig.known(worker.pid)
    wait_for(lambda: any(job.pid == worker.pid and job.gpu_bytes for s in history.read(rig.state) for job in s.jobs))
    worker.run("def private_model():\n    cuda.alloc(20 * GIB)\ncode_of(private_model)")
    incident = rig.incident("refused", worker.pid, "refused")
    whole = rig.cli("report", incident.id, "-o", "-").stdout
    public = rig.cli("report", incident.id, "-o", "-", "--redact").stdout
    for secret in ("hunter2", "private_model", str(rig.folder), "&lt;i&gt;x", f"· {socket.gethostname()}", ">root<"):
        assert secret in whole and secret not in public
    for fact in ("asked for 20.0 GiB", "40.0 GiB limit", f"PID {worker.pid}, peak 30.0 GiB", "Allocating thread"):
        assert fact in whole and fact in public


def test_on_a_discrete_gpu_a_jobs_growth_is_that_of_its_device_memory(rig):
    rig.simulate(model="discrete")
    rig.start()
    worker = rig.worker()
    worker.start("for _ in range(600): cuda.alloc(100 * MIB); time.sleep(0.1)")

    def agree():
        status = rig.status()
        rates = [e["growth_bytes_per_s"] for e in (*status["processes"], *status["jobs"]) if e["pid"] == worker.pid]
        return len(rates) == 2 and rates[0] == rates[1] > 100 << 20

    wait_for(agree)
