"""No stored file, however damaged, and no time range, however wide, stops a command."""

import json
import os
import shutil
from pathlib import Path

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from watchdogd.commands import main
from watchdogd.daemon.incidents.store import Store
from watchdogd.daemon.outbox import spool
from watchdogd.daemon.outbox.messages import alert_of, combine
from watchdogd.evidence import incidents, leaks
from watchdogd.evidence.incidents import Line

RELEASED = Path(__file__).parents[1] / "released/v1/state"
GONE = object()
ODD_VALUES = [GONE, None, "x", "", -1, 0, 1e15, 1e300, 10**400, True, [], [7], {}, {"a": "b"}]
WATCH = leaks.Watch(
    pid=1,
    seconds=5,
    tensors=1,
    driver_calls=0,
    sites=[leaks.Site(Line("a.py", 7, "step", bytes=9), 1, 9, [leaks.Stack(9, [0], 0)])],
    frames=[Line("a.py", 7, "step")],
)


def write_deep(path, depth):
    path.write_text('{"version": 1, "details": {"deep": ' + "[" * depth + "]" * depth + "}}")


def write_huge(path):
    path.touch()
    os.truncate(path, 17 << 20)


DAMAGES = {
    "deep": lambda path: write_deep(path, 200_000),
    "deep, but decodable": lambda path: write_deep(path, 500),
    "empty": Path.touch,
    "a folder": Path.mkdir,
    "a pipe": os.mkfifo,
    "a link to itself": lambda path: path.symlink_to(path.name),
    "huge": write_huge,
}


@pytest.fixture
def state(tmp_path):
    state = shutil.copytree(RELEASED, tmp_path / "state")
    (state / "incidents/1/leaks.json").write_bytes(msgspec.json.encode(WATCH))
    return state


def run(state, *words):
    return main([*words, f"--state-dir={state}", f"--runtime-dir={state}"])


def run_every_reader(state, incident):
    """Return the statuses of the commands that are about this one incident. The others must succeed."""
    for words in (["incidents"], ["summary"], ["history"], ["report", "-o-"]):
        assert run(state, *words, "--since=2026-01-01") == 0
    about_it = [["show"], ["report", "-o-"], ["report", "-o-", "--redact"]]
    if incident == "6":
        about_it.append(["postmortem"])
    return {run(state, *words, incident) for words in about_it}


def places(value):
    """Yield the container and the key of everything in a JSON value."""
    if isinstance(value, dict):
        keys = list(value)
    elif isinstance(value, list):
        keys = range(len(value))
    else:
        return
    for key in keys:
        yield value, key
        yield from places(value[key])


def spoil(text, data):
    record = json.loads(text)
    container, key = data.draw(st.sampled_from(list(places(record))))
    value = data.draw(st.sampled_from(ODD_VALUES))
    if value is GONE:
        del container[key]
    else:
        container[key] = value
    return json.dumps(record)


def test_whole_files_are_all_shown(state, capfd, caplog):
    assert run_every_reader(state, "1") == run_every_reader(state, "6") == {0}
    out, errors = capfd.readouterr()
    assert "a.py:7 in step" in out
    assert "Skipped" not in errors + caplog.text


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_record_costs_its_incident_alone(state, damage):
    path = state / "incidents/1/incident.json"
    path.unlink()
    DAMAGES[damage](path)
    assert run_every_reader(state, "1") == {1}
    assert [incident.id for incident in incidents.readable(state)] == list("65432")
    assert Store(state, 200, 1 << 30).new_id() == "7"


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_artefact_or_history_file_hides_no_incident(state, damage):
    names = ["1/leaks.json", "1/summary.json", "1/stacks.txt", "6/last-minutes.v1"]
    for path in [*(state / "incidents" / name for name in names), min(state.glob("history/*.v1"))]:
        path.unlink(missing_ok=True)
        DAMAGES[damage](path)
    if damage == "huge":
        (state / "incidents/1/stacks.txt").unlink()  # it would be printed, slowly
    assert run_every_reader(state, "1") == run_every_reader(state, "6") == {0}


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from([*(f"{number}/incident.json" for number in range(1, 7)), "1/leaks.json"]), st.data())
def test_no_value_in_a_record_gives_a_traceback(state, name, data):
    path = state / "incidents" / name
    whole = path.read_text()
    path.write_text(spoil(whole, data))
    try:
        assert run_every_reader(state, name[0]) <= {0, 1}
    finally:
        path.write_text(whole)


@given(st.data())
def test_an_outbox_is_either_called_damaged_or_can_be_sent(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("state")
    whole = spool.Spool(queues={"url": spool.Backlog([alert_of("stopped", "It grew.", {})])})
    spool.write(folder, spoil(msgspec.json.encode(whole), data).encode())
    try:
        queues = spool.read(folder).queues
    except ValueError:
        return
    assert all(combine(*queue.next_batch()).title for queue in queues.values() if queue.alerts)


def test_a_records_id_cannot_point_pruning_at_another_folder(state):
    path = state / "incidents/1/incident.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"id": "../history"}))
    store = Store(state, 1, 1 << 30)
    store.commit(incidents.read(state, "6"))
    assert incidents.stored_ids(state) == ["6"]
    assert (state / "history/examined").exists()


@pytest.mark.parametrize("since", ["999999d", "9" * 20 + "w", "0002-01-01", "1969-12-31"])
def test_a_time_before_any_record_means_all_of_them(state, since, capfd):
    for command in (["summary"], ["history"], ["report", "-o-"]):
        assert run(state, *command, f"--since={since}") == 0
    capfd.readouterr()
    assert run(state, "incidents", "--json", f"--since={since}") == 0
    assert len(json.loads(capfd.readouterr().out)) == 6


@pytest.mark.parametrize("since", ["9999-12-31 23:59:59-23:00", "9000-01-01"])
def test_a_time_after_any_record_means_none_of_them(state, since, capfd):
    assert run(state, "summary", f"--since={since}") == 0
    assert "Nothing was refused" in capfd.readouterr().out
    assert run(state, "history", f"--since={since}") == 0
