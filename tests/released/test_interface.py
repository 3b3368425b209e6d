"""What the releases offered and stored, over the simulated GPU. v1/ is from 3178e8b, and v1/watched/ from 40685f4."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from tests.live.inboxes import Webhook
from tests.live.rig import wait_for
from tests.released.interface import live_facts, static_facts
from watchdogd.evidence import postmortem
from watchdogd.evidence.leaks import Watch

V1 = Path(__file__).with_name("v1")


def output(*words):
    return subprocess.run([sys.executable, "-m", "watchdogd", *words], capture_output=True, check=True).stdout


def holds(value, released):
    """Tell whether all that was released is there, unchanged. Fields may have been added."""
    if isinstance(released, dict):
        return all(key in value and holds(value[key], inner) for key, inner in released.items())
    if isinstance(released, list):
        return len(value) == len(released) and all(map(holds, value, released))
    return value == released


@pytest.fixture
def state(tmp_path):
    return shutil.copytree(V1 / "state", tmp_path / "state")


def test_every_command_flag_field_metric_and_import_is_still_there(rig):
    released = set((V1 / "facts.txt").read_text().splitlines())
    assert sorted(released - {*static_facts(), *live_facts(rig)}) == []


def test_its_config_means_the_same():
    read = json.loads(output("config", "--json", f"--config={V1}/config.toml"))
    released = json.loads((V1 / "config.json").read_text())
    assert released.pop("gate.escort") == "always"  # the file has it, and opens all the same
    assert holds(read, released)


def test_its_incidents_open_whole(state):
    stored = [json.loads(path.read_text()) for path in sorted(state.glob("incidents/*/incident.json"), reverse=True)]
    assert holds(json.loads(output("incidents", "--json", f"--state-dir={state}")), stored)
    assert len({record["kind"] for record in stored}) == 6
    for record in stored:
        assert record["summary"].split()[-1].encode() in output("show", record["id"], f"--state-dir={state}")
    output("report", stored[0]["id"], f"--state-dir={state}", f"--output={state}/report.html")
    assert b"<svg" in (state / "report.html").read_bytes()
    assert postmortem.last_minutes(state / "incidents" / stored[0]["id"])[-1].danger


def test_its_history_opens_whole(state):
    read = json.loads(output("history", "--json", "--since=2026-01-01", f"--state-dir={state}"))
    assert holds(read, json.loads((V1 / "history.json").read_text()))


def test_a_daemon_carries_on_from_its_state(rig):
    shutil.copytree(V1 / "state", rig.state)
    rig.start()
    assert json.loads(rig.cli("snapshot", rig.worker().pid, "--json").stdout)["id"] == "7"
    assert len(rig.incidents()) == 7


def test_its_leak_watch_opens_whole(tmp_path):
    state = shutil.copytree(V1 / "watched", tmp_path / "state")
    stored = (state / "incidents/1/leaks.json").read_bytes()
    assert holds(msgspec.to_builtins(msgspec.json.decode(stored, type=Watch)), json.loads(stored))
    assert b"snippet0.py:3 in remember" in output("show", "1", f"--state-dir={state}")
    assert b"remember" in output("report", "1", f"--state-dir={state}", "--output=-")


def test_the_alert_that_it_could_not_send_arrives(rig, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    shutil.copytree(V1 / "watched", rig.state)
    (queue,) = json.loads((rig.state / "outbox.json").read_text())["queues"].values()
    with Webhook() as inbox:
        rig.start(config=f"notify.urls = ['{inbox.url}']")
        wait_for(lambda: inbox.got, "the alert")
    assert queue["alerts"][0]["story"] in inbox.got[0]["message"]
