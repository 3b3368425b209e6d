"""`summary` over made-up incidents, and those that the release stored."""

import json
from pathlib import Path

import pytest

from watchdogd.base.units import GIB
from watchdogd.commands import main
from watchdogd.commands.summary import advice, period
from watchdogd.commands.summary import cases as grouping
from watchdogd.config import Config
from watchdogd.config.load import parse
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


def advise(alike, config=""):
    return advice.advise(alike, Config(**parse(config.encode(), "config.toml")))


def cases(incidents):
    return grouping.cases(incidents, Config())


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
        ("stopped", {}, "protect.names", 'add "train.py" to protect.names'),
        ("orphan", {}, "protect.names", 'add "train.py" to protect.names'),
    ],
)
def test_the_advice_names_the_setting_that_decided(kind, details, setting, words):
    given = advise([incident(kind, details)])
    assert given.setting == setting and words in given.text


@pytest.mark.parametrize(
    ("config", "setting"),
    [
        ('limit = [{user = "*", size = "70GiB"}]', "guarantee"),
        ('limit = [{group = "root", size = "70GiB"}]', "guarantee"),
        ('limit = [{user = "root", size = "none"}, {user = "*", size = "70GiB"}]', None),
        ('guarantee = [{user = "root", size = "70GiB"}]', None),
        ('limit = [{user = "nobody", size = "70GiB"}]', "limit"),
    ],
)
def test_it_never_advises_a_limit_that_the_holder_has_or_is_spared(config, setting):
    assert advise([incident(details=refusal(30, holders=[BOB | {"user": "root"}]))], config).setting == setting


@pytest.mark.parametrize(
    ("record", "config"),
    [
        (incident(details=refusal(3, "user 0")), 'limit = [{user = "*", size = "10GiB"}]'),
        (incident("orphan"), 'protect.names = ["train*"]'),
        (incident("stopped"), 'protect.names = ["train.py"]'),
        (incident(details=refusal(500, backed_off=True)), ""),
    ],
)
def test_there_is_no_advice_once_it_has_been_taken_or_for_a_job_that_backed_off(record, config):
    assert advise([record], config) is None


@pytest.mark.parametrize(
    ("record", "setting", "words"),
    [
        (
            incident(details=refusal(30, "user 0"), host=HOST | {"available_bytes": 11 * GIB}),
            None,
            "20.0 GiB short too",
        ),
        (
            incident(details=refusal(30, holders=[BOB]), process=ADA | {"gpu_bytes": 90 * GIB}),
            None,
            "no setting would do",
        ),
        (
            incident(details=refusal(30, guaranteed_bytes=40 * GIB, holders=[BOB])),
            "guarantee",
            "29.0 GiB short of what",
        ),
        (incident(details=refusal(30, held_by=[BOB | {"cache_bytes": 50 * GIB}])), None, "50.0 GiB in torch's cache"),
        (incident("stopped", {"gave_way_to": "vllm (PID 7)"}), "guarantee", "gave way to vllm (PID 7)"),
    ],
)
def test_it_advises_only_what_would_have_helped(record, setting, words):
    given = advise([record])
    assert given.setting == setting and words in given.text


@pytest.mark.parametrize(
    ("key", "own", "other"),
    [
        ("names", "train.py", "serve.py"),
        ("users", "4321", "4322"),
        ("units", "system.slice", "user.slice"),
        ("containers", "lab", "prod"),
        ("containers", "abab", "cdcd"),
        ("cgroups", "/system.slice", "/user.slice"),
    ],
)
def test_any_kind_of_protection_ends_the_advice_to_protect(key, own, other):
    place = {"uid": 4321, "cgroup": f"/system.slice/docker-{'ab' * 32}.scope", "container_name": "lab"}
    orphan = incident("orphan", process=ADA | place)
    assert advise([orphan], f'protect.{key} = ["{own}"]') is None
    assert advise([orphan], f'protect.{key} = ["{other}"]').setting == "protect.names"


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
