"""Metrics, the hook and reloading, against the real daemon."""

import contextlib
import json
import signal
import socket
import urllib.parse
import urllib.request
from pathlib import Path

import psutil
import pytest

from tests.live.rig import free_port, state_of, wait_for
from watchdogd.base.units import GIB
from watchdogd.daemon.api.metrics import Exposition

ROOT = Path(__file__).parents[2]
HOSTILE = 'a"} 1\n\\\x1b$(x)'


def fetch(port, path):
    with contextlib.suppress(OSError):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return opener.open(f"http://127.0.0.1:{port}{path}", timeout=10).read().decode()


def hostile_worker(rig):
    worker = rig.worker(gpu=False)
    worker.run(f"ctypes.CDLL(None).prctl(15, {HOSTILE.encode()!r}); cuda = Cuda(); cuda.alloc(3 * GIB)")
    return worker


def listening(rig):
    return [tuple(c.laddr) for c in psutil.Process(rig.daemon.pid).net_connections() if c.status == "LISTEN"]


def reload(rig, config):
    rig.write("config.toml", config)
    rig.daemon.send_signal(signal.SIGHUP)


def test_metrics_are_off_by_default_and_on_loopback_when_on(rig):
    rig.start()
    assert listening(rig) == []
    port = free_port()
    textfile = rig.folder / "gpu.prom"
    (rig.folder / ".gpu.prom.tmp").symlink_to(precious := rig.write("precious", "intact"))
    reload(rig, f'[metrics]\nenabled = true\nport = {port}\ntextfile = "{textfile}"')
    assert wait_for(lambda: listening(rig)) == [("127.0.0.1", port)]
    with contextlib.ExitStack() as silent:
        for _ in range(100):
            silent.enter_context(socket.create_connection(("127.0.0.1", port)))
        assert f"gpu_watchdogd_host_available_bytes {100 * GIB}\n" in fetch(port, "/metrics")
    for request, code in ((b"GET / HTTP/1.1\r\n\r\n", b" 404 "), (bytes(8193), b" 431 ")):
        with socket.create_connection(("127.0.0.1", port)) as client:
            client.sendall(request)
            assert code in client.recv(100)
    wait_for(textfile.exists)
    assert "gpu_watchdogd_gate_armed 1\n" in textfile.read_text() and precious.read_text() == "intact\n"
    reload(rig, 'metrics.textfile = "/no/such/gpu.prom"')
    wait_for(lambda: listening(rig) == [] and not textfile.exists() and "textfile" in rig.status()["missing"])
    reload(rig, "")
    wait_for(lambda: "textfile" not in rig.status()["missing"])


def test_the_number_of_series_is_bounded_and_shared_out(rig):
    status = rig.start()
    exposition = Exposition(lambda uid: uid)

    def named(uid, count, now=0):
        job = {"user": f"u{uid}", "uid": uid, "gpu_bytes": 1, "host_bytes": 1, "seconds_to_exhaustion": None}
        job["gpus"] = []
        jobs = [job | {"name": str(i), "public_title": str(i)} for i in range(count)]
        text = exposition.render(status | {"jobs": jobs}, now).decode()
        rows = [line.rsplit(" ", 1) for line in text.splitlines() if line.startswith("gpu_watchdogd_job_gpu_bytes")]
        assert sum(int(value) for _, value in rows) == count
        assert text.count("\ngpu_watchdogd_title_gpu_bytes") == len(rows)
        return sum("other" not in name for name, _ in rows)

    assert [named(uid, 200) for uid in (1, 2, 3, 4, 5, 1)] == [25, 25, 25, 25, 0, 25]
    assert named(5, 3, now=3600) == 3


@pytest.mark.parametrize("ending", ["wait", "exit"])
def test_the_hook_gets_json_with_no_shell_and_its_group_is_ended_at_the_deadline(rig, ending):
    out = rig.folder / "hooked"
    script = f"""sleep 600 & printf '[%s, "%s", %s]' "$(cat)" "$1" $! > $0.new; mv $0.new $0; {ending}"""
    rig.start(
        config=f'[hook]\ndeadline = "2s"\ncommand = {json.dumps(["/bin/sh", "-c", script, str(out), "$HOME; *"])}'
    )
    worker = hostile_worker(rig)
    worker.run("code_of(cuda.alloc, 400 * GIB)")
    wait_for(out.exists)
    record, argument, child = json.loads(out.read_text())
    assert (record["kind"], record["pid"], argument) == ("refused", worker.pid, "$HOME; *")
    assert "CUDA_ERROR_OUT_OF_MEMORY" in record["message"] and Path(record["path"], "stacks.txt").exists()
    wait_for(lambda: "The hook failed" in rig.log and not state_of(child))
    assert all(line.isprintable() for line in rig.log.splitlines())


def test_sighup_applies_a_good_config_and_keeps_the_old_for_a_bad_one(rig):
    rig.start("--reserve=2G", config="probes.max_allocations = 262144")
    worker = rig.worker()
    attempt = "code_of(lambda: cuda.free(cuda.alloc(9 * GIB)))"
    assert worker.run(attempt) == 0
    reload(rig, 'gate.process_limit = "8gb"\nmemory.reserve = "3G"\nprobes.max_allocations = 99')
    wait_for(lambda: worker.run(attempt) == 2)
    status = rig.status()
    assert status["host"]["reserve_bytes"] == 2 * GIB  # a flag still wins
    assert "Restart the daemon to change probes.max_allocations" in status["missing"]["config"]
    reload(rig, 'gate.process_limit = "lots"')
    wait_for(lambda: "'lots' is not a size" in rig.log)
    assert worker.run(attempt) == 2
    reload(rig, "")
    wait_for(lambda: worker.run(attempt) == 0)
    assert "config" not in rig.status()["missing"]
