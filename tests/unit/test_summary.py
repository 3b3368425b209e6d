"""`summary` over made-up incidents, and those that the release stored."""

import json
from pathlib import Path

import pytest

from watchdogd.base.units import GIB
from watchdogd.commands import main
from watchdogd.commands.summary import period
from watchdogd.commands.summary.advice import advise
from watchdogd.commands.summary.cases import cases
from watchdogd.daemon.incidents.store import Store
from watchdogd.evidence import facts
from watchdogd.evidence.incidents import Incident
from watchdogd.evidence.wording import sentences

HOST = {"memory_model": "unified", "total_bytes": 120 * GIB, "reserve_bytes": GIB}
ADA = {"user": "ada", "name": "python3", "title": "train.py in lab", "public_title": "train.py in lab"}
BOB = {"user": "bob", "label": "vllm (PID 7)", "gpu_bytes": 60 * GIB}


def incident(kind="refused", details=None, **fields):
    usual = {"id": "1", "pid": 1, "uid": 0, "time": 0, "summary": "", "process": ADA, "host": HOST}
    return Incident(kind=kind, details=details or {}, **usual | fields)


def refusal(gib, limit=None, **more):
    return {"size_bytes": gib * GIB, "headroom_bytes": GIB, "limit": limit, "limit_bytes": limit and 8 * GIB} | more


@pytest.mark.parametrize(
    ("kind", "details", "setting", "words"),
    [
        ("refused", refusal(3, "the process"), "gate.process_limit", "to at least 10.0 GiB"),
        ("refused", refusal(3, "the job of PID 9", last_size_bytes=5 * GIB), "exec --limit", "at least 12.0 GiB"),
        ("refused", refusal(3, "memory.max of /a"), "memory.max", "Raise memory.max of /a"),
        ("refused", refusal(500, "unit a.service"), None, "no limit would do"),
        ("refused", refusal(30, holders=[BOB]), "limit", "29.0 GiB short while bob's vllm (PID 7) held 60.0 GiB"),
        ("refused", refusal(70, holders=[BOB]), None, "exec --need"),
        ("stopped", {"limit": "unit a", "limit_bytes": GIB, "touched_bytes": 2 * GIB}, "limit", "touched 2.0 GiB"),
        ("stopped", refusal(3, "unit a.service"), "limit", "to at least 10.0 GiB. That admits one more call"),
        ("stopped", refusal(500), None, "no setting would do"),
        ("stopped", {}, "limit", 'add "train.py" to protect.names'),
        ("orphan", {}, "protect.names", 'add "train.py" to protect.names'),
    ],
)
def test_the_advice_names_the_setting_that_decided(kind, details, setting, words):
    advice = advise([incident(kind, details)])
    assert advice.setting == setting and words in advice.text


def test_it_never_advises_protecting_every_python():
    assert advise([incident("orphan", process={"name": "python3"})]).setting == "protect.units"


def orphan(*outcomes):
    record = incident("orphan", details={})
    for outcome in outcomes:
        sentences.record_outcome(record, outcome)
    return record


def test_repeats_add_up_and_what_was_done_stays_apart_from_what_was_not():
    folded = [incident(details=refusal(3), dry_run=True, count=count) for count in (1, 40)]
    unreaped = orphan(facts.WouldHave("reaped", facts.Reason.REAPING_IS_OFF))
    found = cases([incident("warning"), incident("snapshot"), unreaped, incident(details=refusal(3)), *folded])
    assert [(case.kind, case.only_reported, case.count) for case in found] == [
        ("refused", True, 41),
        ("refused", False, 1),
        ("orphan", True, 1),
        ("warning", False, 1),
    ]


def test_an_orphan_that_was_left_running_for_other_mps_clients_was_not_reaped():
    left = orphan(facts.UnsafeForMps(60))
    reaped_later = orphan(facts.UnsafeForMps(60), facts.Result.TERMINATING)
    found = cases([reaped_later, left, left])
    assert [(case.only_reported, case.count) for case in found] == [(True, 2), (False, 1)]


def test_runs_under_exec_limit_are_one_case():
    (case,) = cases(incident(details=refusal(gib, f"the job of PID {gib}")) for gib in (3, 5))
    assert (case.count, case.advice.bytes) == (2, 12 * GIB)


def test_a_period_has_what_still_repeats_in_it_and_not_what_was_pruned_before_it(tmp_path):
    store = Store(tmp_path, 100, GIB)
    for number, time, last_time in ((2, 10, 150), (4, 20, None), (7, 120, None)):
        store.commit(incident(id=str(number), time=time, last_time=last_time))
    (store.folder / "8").mkdir()
    (store.folder / "8/incident.json").write_text("{")
    read = period.read(tmp_path, since=100)
    assert ([each.id for each in read.incidents], read.unreadable, read.pruned_at_most) == (["7", "2"], 1, 2)


def test_the_releases_incidents_are_summed_up_with_no_daemon(tmp_path, capfd):
    state = Path(__file__).parents[1] / "released/v1/state"
    words = ["summary", "--since=2026-01-01", f"--state-dir={state}", f"--runtime-dir={tmp_path}"]
    assert main([*words, "--json"]) == 0
    assert len({case["kind"] for case in json.loads(capfd.readouterr().out)["cases"]}) == 5
    assert main(words) == 0 and "No daemon answers now." in capfd.readouterr().out
