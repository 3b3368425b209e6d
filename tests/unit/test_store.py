import json
import stat
import sys

import pytest

from watchdogd.base.errors import WatchdogError
from watchdogd.commands import main
from watchdogd.daemon.incidents.store import Store
from watchdogd.evidence import incidents
from watchdogd.evidence.incidents import Incident


def add(store, uid=0, kind="refused", size=0, **fields):
    incident = Incident(id=store.new_id(), kind=kind, pid=7, uid=uid, time=1e9, **{"summary": "s"} | fields)
    store.write(incident, "stacks.txt", b"x" * size)
    assert incident.id not in incidents.stored_ids(store.folder.parent)  # not until it is whole
    store.commit(incident)
    return incident


def test_an_incident_reads_back_and_is_private(tmp_path):
    incident = add(Store(tmp_path, 10, 1 << 20))
    assert incidents.read(tmp_path, "1") == incident
    folder = tmp_path / "incidents/1"
    assert {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())} == {0o700, 0o600}


def test_storing_incidents_leaves_nothing_in_the_table_of_interned_strings(tmp_path, monkeypatch):
    store = Store(tmp_path, 2, 1 << 20)
    interned = []
    monkeypatch.setattr(sys, "intern", lambda text: interned.append(text) or text)
    for _ in range(4):
        add(store)
    assert set(interned) <= set(store.folder.parts)


def test_ids_go_on_after_a_restart_and_half_written_incidents_go(tmp_path):
    store = Store(tmp_path, 100, 1 << 20)
    for _ in range(10):
        add(store)
    store.write(Incident(id="11", kind="warning", pid=1, uid=0, time=0, summary=""), "stacks.txt", b"half")
    add(Store(tmp_path, 100, 1 << 20))
    assert incidents.stored_ids(tmp_path)[:3] == ["11", "10", "9"]
    assert (tmp_path / "incidents/11/stacks.txt").read_bytes() == b""


@pytest.mark.parametrize(("max_count", "size"), [(5, 0), (1000, 20000)])
def test_one_user_cannot_push_out_anothers_incidents(tmp_path, max_count, size):
    store = Store(tmp_path, max_count, 90000)
    victim = add(store, uid=1)
    own = add(store, uid=2)
    for _ in range(20):
        latest = add(store, uid=2, kind="snapshot", size=size)
    kept = incidents.stored_ids(tmp_path)
    assert {victim.id, own.id, latest.id} <= set(kept)
    assert len(kept) <= 6


def test_a_damaged_or_newer_record_costs_only_itself(tmp_path, capsys):
    store = Store(tmp_path, 10, 1 << 20)
    for _ in range(3):
        add(store)
    (tmp_path / "incidents/3/incident.json").write_text('{"version": 2}')
    (tmp_path / "incidents/2/incident.json").write_text('{"vers')
    assert main(["incidents", "--json", f"--state-dir={tmp_path}"]) == 0
    out, errors = capsys.readouterr()
    assert [(i["id"], i["path"]) for i in json.loads(out)] == [("1", str(tmp_path / "incidents/1"))]
    assert "damaged" in errors
    with pytest.raises(WatchdogError, match="version 2"):
        incidents.read(tmp_path, "3")


@pytest.mark.parametrize("command", ["incidents", "show"])
def test_names_stay_text_in_the_terminal(tmp_path, capsys, command):
    hostile = "\x1b[2J[bold]\u202e\rx"
    add(Store(tmp_path, 10, 1 << 20), summary=hostile, process={"name": hostile, "command": hostile})
    assert main([command, f"--state-dir={tmp_path}"]) == 0
    out = capsys.readouterr().out
    assert "\\x1b[2J[bold]\\u202e\\rx" in out
    assert out.replace("\n", "").isprintable()


def refusal_of(store, program, uid=0):
    return add(store, uid=uid, process={"title": program})


@pytest.mark.parametrize(("max_count", "size"), [(6, 0), (1000, 10000)])
@pytest.mark.parametrize("alike", [True, False])
def test_a_post_mortem_and_a_stop_outlive_any_number_of_refusals(tmp_path, max_count, size, alike):
    store = Store(tmp_path, max_count, 90000)
    grave = {add(store, kind=kind, size=size).id for kind in ("postmortem", "postmortem", "stopped")}
    for number in range(20):
        latest = add(store, size=size, process={"title": "serve.py" if alike else f"{number}.py"})
    kept = set(incidents.stored_ids(tmp_path))
    assert grave | {latest.id} <= kept
    assert len(kept) <= 8


def test_repeats_give_way_before_anything_that_happened_once(tmp_path):
    store = Store(tmp_path, 5, 1 << 20)
    once = [refusal_of(store, f"{number}.py", uid=1).id for number in range(4)]
    for _ in range(10):
        latest = refusal_of(store, "loop.py")
    assert incidents.stored_ids(tmp_path) == [latest.id, *reversed(once)]


def test_with_no_repeats_the_oldest_goes_and_below_the_cap_nothing_does(tmp_path):
    store = Store(tmp_path, 4, 1 << 20)
    for _ in range(4):
        refusal_of(store, "loop.py")
    assert incidents.stored_ids(tmp_path) == list("4321")
    for number in range(5):
        refusal_of(store, f"{number}.py")
    assert incidents.stored_ids(tmp_path) == list("9876")


@pytest.mark.parametrize("alike", [True, False])
def test_many_stops_leave_room_for_other_users_refusals_which_push_out_none(tmp_path, alike):
    store = Store(tmp_path, 8, 1 << 20)
    add(store, kind="postmortem")
    for number in range(10):
        add(store, kind="stopped", process={"title": "loop.py" if alike else f"{number}.py"})
    grave = incidents.stored_ids(tmp_path)
    assert grave == ["11", "10", "9", "8", "7", "1"]
    refusals = [refusal_of(store, f"{number}.py", uid=1).id for number in range(10)]
    assert incidents.stored_ids(tmp_path) == [refusals[-1], refusals[-2], *grave]


@pytest.mark.parametrize(("count", "hint"), [(2, "No unclean end"), (3, "there may have been one")])
def test_postmortem_says_that_there_was_none_only_if_nothing_is_lost(tmp_path, capsys, count, hint):
    store = Store(tmp_path, 2, 1 << 20)
    for _ in range(count):
        add(store)
    assert main(["postmortem", f"--state-dir={tmp_path}"]) == 1
    assert hint in capsys.readouterr().err


def test_a_flood_with_no_repeats_leaves_another_users_repeats(tmp_path):
    store = Store(tmp_path, 5, 1 << 20)
    own = {refusal_of(store, "train.py", uid=1).id for _ in range(2)}
    for number in range(10):
        refusal_of(store, f"{number}.py", uid=2)
    assert own < set(incidents.stored_ids(tmp_path))
