"""Alerts sent to URLs, by the real daemon and the real Apprise, to servers that the tests start."""

import contextlib
import json
import os
import re
import signal
import socket
import stat
from pathlib import Path

import psutil
import pytest

from tests.live.inboxes import MailServer, Webhook
from tests.live.rig import free_port, wait_for
from tests.live.test_black_box import crash, reboot, recorded, synced
from tests.live.trees import stopped
from watchdogd.base.units import GIB

REFUSED = "code_of(cuda.alloc, 400 * GIB)"


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def inbox():
    with Webhook() as server:
        yield server


def settings(*urls, more=""):
    return f"[notify]\nurls = {json.dumps(urls)}\n{more}\n"


def waiting(rig):
    return [row["waiting"] for row in json.loads(rig.cli("notify", "--json").stdout)]


def test_a_refusal_arrives_with_all_that_a_person_needs_and_a_healthy_job_sends_nothing(rig, inbox):
    hooked = rig.folder / "hooked"
    hook = f"[hook]\ncommand = {json.dumps(['/bin/sh', '-c', 'cat > $0.new; mv $0.new $0', str(hooked)])}"
    with MailServer() as mail:
        rig.start(config=settings(inbox.url, mail.url) + hook)
        healthy = rig.worker()
        greedy = rig.worker()
        healthy.run("cuda.alloc(GIB)")
        assert rig.cli("snapshot", healthy.pid).returncode == 0
        rig.known(greedy.pid)
        greedy.run(REFUSED)
        wait_for(lambda: inbox.got and mail.got and hooked.exists())
    (message,) = inbox.got
    incident = rig.incident("refused")
    host = os.uname().nodename
    assert message["title"].startswith(f"{host}: refused, root's ") and "puppet" in message["title"]
    assert message["type"] == "failure"
    for part in ("400", str(incident.line), "make the job smaller", f"gpu-watchdogd show {incident.id}"):
        assert part in message["message"]
    assert mail.got[0]["Subject"] == message["title"]
    assert json.loads(hooked.read_text())["hostname"] == host
    assert "yaml" not in Path(f"/proc/{rig.daemon.pid}/maps").read_text()  # which Apprise would load


def test_an_idle_holders_reminder_arrives(rig, inbox):
    rig.start(config=settings(inbox.url, more='[idle]\nafter = "3s"'))
    rig.worker().run("cuda.alloc(20 * GIB)")
    (message,) = wait_for(lambda: inbox.got)
    assert ": idle, root's puppet" in message["title"] and "20.0 GiB" in message["message"]


def test_only_the_chosen_kinds_are_sent(rig, inbox):
    rig.start(config=settings(inbox.url, more='kinds = ["snapshot"]'))
    worker = rig.worker()
    worker.run(REFUSED)
    wait_for(lambda: "refused:" in rig.log)
    rig.cli("snapshot", worker.pid)
    wait_for(lambda: inbox.got)
    assert ": snapshot" in inbox.got[0]["title"] and "(+" not in inbox.got[0]["title"]


def test_a_storm_is_one_message_and_then_one_more(rig, inbox):
    rig.start(config=settings(inbox.url, more='interval = "1h"'))
    rig.worker().run(REFUSED)
    wait_for(lambda: inbox.got and waiting(rig) == [0])
    for _ in range(3):
        rig.worker().run(REFUSED)
    wait_for(lambda: waiting(rig) == [3])
    assert len(inbox.got) == 1
    rig.write("config.toml", settings(inbox.url, more='interval = "1s"'))
    rig.daemon.send_signal(signal.SIGHUP)
    wait_for(lambda: waiting(rig) == [0])
    assert len(inbox.got) == 2 and inbox.got[1]["title"].endswith("(+2)")


def running_senders():
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "watchdogd.daemon.outbox.sender" in process.cmdline():
                found.append(process)
    return found


def test_an_alert_outlasts_a_fault_and_a_crash_and_reaches_each_url_once(rig, inbox):
    with Webhook() as faulty:
        faulty.status = 503
        config = settings(inbox.url, faulty.url)
        rig.start(config=config)
        rig.worker().run(REFUSED)
        assert "URL 2 (json://***)" in wait_for(lambda: rig.status()["missing"].get("notify"))
        wait_for(lambda: waiting(rig) == [0, 1])
        rig.cli("report", "--output", rig.folder / "report.html", check=True)
        shown = [rig.cli(*words).stdout for words in (["status"], ["config"], ["config", "--json"], ["notify"])]
        rig.logged("URL 2")
        with stopped(rig.daemon):
            stored = [path.read_text(errors="ignore") for path in rig.state.rglob("*") if path.is_file()]
        for text in (*shown, *stored, rig.log, (rig.folder / "report.html").read_text()):
            assert "hunter2" not in text
        assert stat.S_IMODE((rig.state / "outbox.json").stat().st_mode) == 0o600
        crash(rig)
        # A retry that was under way outlives the daemon, and would arrive as a second copy.
        wait_for(lambda: not running_senders(), "the crashed daemon's sender to end")
        faulty.status = 200
        rig.start(config=config)
        wait_for(lambda: waiting(rig) == [0, 0])
    assert len(inbox.got) == 1 and faulty.got == inbox.got


def test_the_post_mortem_of_a_reset_arrives_by_itself(rig, inbox):
    rig.start("--dry-run")
    rig.worker().run("cuda.alloc(99 * GIB + 512 * MIB)")
    synced(rig, recorded(rig, lambda sample: sample.danger and sample.available_bytes < sample.reserve_bytes))
    crash(rig)
    reboot(rig, config=settings(inbox.url))
    message = wait_for(lambda: next((each for each in inbox.got if ": postmortem" in each["title"]), None))
    assert f"show {rig.incident('postmortem').id}" in message["message"]


def test_a_server_that_hangs_holds_up_no_other(rig, inbox):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        rig.start(config=settings(f"json://127.0.0.1:{silent.getsockname()[1]}?rto=600", inbox.url))
        rig.worker().run(REFUSED)
        wait_for(lambda: inbox.got and waiting(rig) == [1, 0])


def test_it_is_sent_once_the_server_is_back(rig, inbox):
    inbox.status = 500
    rig.start(config=settings(inbox.url))
    rig.worker().run(REFUSED)
    assert "HTTP status 500" in wait_for(lambda: rig.status()["missing"].get("notify"))
    inbox.status = 200
    wait_for(lambda: inbox.got and "notify" not in rig.status()["missing"])


def test_the_all_clear_comes_only_once_a_short_host_has_room_again(rig, inbox):
    rig.simulate(available=54 * GIB).take(50 * GIB)
    rig.start(config=settings(inbox.url, more='interval = "1s"'))
    rig.worker().run(REFUSED)
    wait_for(lambda: inbox.got and waiting(rig) == [0])
    assert ["refused" in message["title"] for message in inbox.got] == [True]
    rig.gpu.give(50 * GIB)
    wait_for(lambda: len(inbox.got) == 2)
    assert inbox.got[1]["title"].endswith("the danger has passed") and inbox.got[1]["type"] == "success"
    rig.worker().run(REFUSED)  # with room to spare, so there is no danger to pass
    wait_for(lambda: len(inbox.got) == 3 and waiting(rig) == [0])
    assert not json.loads((rig.state / "outbox.json").read_text())["in_danger"]


def test_a_check_of_the_config_names_each_url_that_can_never_work_and_sends_nothing(rig, inbox):
    ntfy = f"ntfy://127.0.0.1:{free_port()}"
    urls = settings(inbox.url, "https://127.0.0.1:9/hunter2", "pigeon://hunter2", f"{ntfy}/hunter2.alerts")
    rig.write("config.toml", urls + "[probes]\nloader = 'none'").chmod(0o600)
    checked = rig.cli("config", "--check")
    doctor = rig.cli("doctor")
    assert checked.returncode == 0
    for said in (checked.stderr, " ".join(doctor.stdout.split())):
        named = re.findall(r"may not reach URL (\d) \((\w+)://\*\*\*\)", said)
        assert named == [("2", "https"), ("3", "pigeon"), ("4", "ntfy")]
        assert "ntfys://" in said and "topic has at most" in said and "hunter2" not in said

    rig.write("config.toml", settings(inbox.url, f"{ntfy}/hunter2-alerts"))
    assert rig.cli("config", "--check").stderr == "" and not inbox.got


def test_the_test_message_tries_each_url_and_names_each_cause(rig, inbox):
    with Webhook() as locked:
        locked.status = 403
        closed = f"json://127.0.0.1:{free_port()}/hunter2"
        path = rig.write("config.toml", settings(inbox.url, locked.url, closed, "pigeon://hunter2"))
        result = rig.cli("notify", "--test")
    assert result.returncode == 1 and "hunter2" not in result.stdout + result.stderr
    causes = ("sent", "HTTP status 403", "cannot be reached", "cannot read this URL")
    assert all(cause in row for cause, row in zip(causes, result.stdout.splitlines()[1:], strict=True)), result.stdout
    assert "chmod 600" in result.stderr and len(inbox.got) == 1
    rig.write("config.toml", settings(inbox.url))
    path.chmod(0o600)
    result = rig.cli("notify", "--test")
    assert (result.returncode, result.stderr) == (0, "")
