"""How an incident is laid out for each of its readers."""

import select
from pathlib import Path

import pytest

from watchdogd.base.units import GIB, MIB
from watchdogd.evidence import facts, incidents
from watchdogd.evidence.incidents import Artefact, Incident, Line
from watchdogd.evidence.leaks import Site
from watchdogd.evidence.wording import layout, sentences

RELEASED = sorted((Path(__file__).parents[1] / "released").rglob("incidents/*/incident.json"))


def refusal():
    incident = Incident(id="1", kind="refused", pid=23026, uid=1000, time=0, summary="")
    incident.process = {"title": "train.py", "user": "ana"}
    incident.line = Line("/srv/train.py", 16, "load", 'load("SECRET")', blanked_source='load("***")')
    cause = facts.Allocation(
        who="train.py (PID 23026)",
        held_bytes=GIB,
        size_bytes=400 * GIB,
        size_is_exact=True,
        call_bytes=400 * GIB,
        kind="device",
        tid=23026,
        shortfall=facts.HostFull(left_bytes=99 * GIB, reserve_bytes=GIB),
    )
    sentences.record_cause(incident, cause)
    sentences.record_outcome(incident, facts.Result.REFUSED)
    return incident


def test_a_notice_leads_with_what_happened_and_labels_the_rest():
    assert layout.for_notice(refusal(), True, None).splitlines() == [
        "gpu-watchdogd: refused 400.0 GiB to train.py (PID 23026, user ana)",
        "gpu-watchdogd:   why:    the host has 99.0 GiB to give above its 1.0 GiB reserve."
        " The process holds 1.0 GiB and asked for 400.0 GiB.",
        'gpu-watchdogd:   call:   /srv/train.py:16 in load: `load("***")`',
        "gpu-watchdogd:   action: The call was refused with CUDA_ERROR_OUT_OF_MEMORY.",
        "gpu-watchdogd:   next:   gpu-watchdogd show 1",
    ]


def test_only_the_terminal_has_the_source_as_it_is():
    incident = refusal()
    assert "SECRET" in layout.for_terminal(incident)
    assert "SECRET" not in layout.for_journal(incident, "refused", "/evidence/1", "")
    assert "SECRET" not in layout.for_phone(incident, "refused", "")


def test_a_dry_run_does_not_claim_to_have_acted():
    incident = refusal()
    incident.dry_run = True
    assert incident.story().startswith("would have refused 400.0 GiB")


LEAK = Line("/srv/train.py", 48, "step", 'keep("SECRET")', bytes=GIB, blanked_source='keep("***")')


def test_a_refusal_leads_with_the_leak_and_keeps_the_call():
    incident = refusal()
    incident.name_leak(LEAK, 29 * MIB)
    _, first, _, call, *_ = layout.for_notice(incident, True, None).splitlines()
    assert first == 'gpu-watchdogd:   leak:   /srv/train.py:48 in step, keeps 29.0 MiB/s: `keep("***")`'
    assert call == 'gpu-watchdogd:   call:   /srv/train.py:16 in load: `load("***")`'
    assert "SECRET" not in repr(incident.for_others())
    assert "| leak: /srv/train.py:48" in layout.for_exec(incident, 1, True, None)


def test_a_leak_says_which_memory_and_process_where_those_are_not_the_obvious_ones():
    incident = refusal()
    sentences.record_leak(incident, Site(LEAK, 1, MIB, [], memory="gpu", pid=incident.pid))
    assert "keeps 1.0 MiB/s: " in incident.story()
    sentences.record_leak(incident, Site(LEAK, 1, MIB, [], memory="host", pid=7))
    assert "keeps 1.0 MiB/s of host memory in PID 7: " in incident.story()


def test_a_dump_that_comes_after_the_watch_does_not_replace_the_leak():
    incident = refusal()
    incident.name_leak(LEAK, MIB)
    incident.name_stack_line(Line("/srv/train.py", 9, "rest"))
    assert (incident.line.line, incident.stack_line.line) == (48, 9)


def test_the_small_last_call_of_a_growing_job_is_not_given_as_the_cause():
    incident = refusal()
    incident.process["growth_bytes_per_s"] = GIB
    assert "only came last" not in incident.story()
    incident.details["size_bytes"] = GIB
    assert "only came last" in incident.story()


@pytest.mark.parametrize("kind", ["warning", "stopped", "postmortem"])
def test_where_a_job_happened_to_be_is_said_to_be_only_that_and_gives_way_to_a_leak(kind):
    incident = Incident(id="1", kind=kind, pid=1, uid=0, time=0, summary="It grew.")
    incident.name_stack_line(Line("/srv/train.py", 9, "rest"), "serve.py (PID 7)")
    assert "seen: the job happened to be at /srv/train.py:9 in rest, in the job's serve.py (PID 7)" in incident.story()
    assert layout.line_for_table(kind, incident.line) == "(seen at /srv/train.py:9 in rest)"
    incident.name_leak(LEAK, MIB)
    assert "rest" not in incident.story()
    assert "serve.py" not in incident.story()
    assert layout.line_for_table(kind, incident.line) == "/srv/train.py:48 in step"


@pytest.mark.parametrize("has_leak", [False, True])
def test_the_longest_notice_is_one_atomic_write(has_leak):
    long = "x" * 9999
    incident = Incident(id="1", kind="refused", pid=1, uid=0, time=0, summary=long, action=long)
    incident.process = {"name": long, "pod": long}
    incident.line = Line(long, 0, long)
    if has_leak:
        incident.details["call_bytes"] = 1
        incident.name_leak(Line(long, 1, long), 1)
    incident.artefacts = [Artefact("stacks.txt", "missing", 0, long)]
    notice = layout.for_notice(incident, False, Path(long))
    assert len(f"\n{notice}\n".encode()) <= select.PIPE_BUF


def test_there_are_incidents_of_earlier_releases():
    assert RELEASED


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: f"{path.parents[2].name}-{path.parent.name}")
def test_an_incident_of_an_earlier_release_is_told_whole(path):
    incident = incidents.read(path.parents[2], path.parent.name)
    text = layout.for_terminal(incident)
    for part in (incident.summary, incident.action, incident.line or "", incident.process.get("user", "")):
        assert str(part) in text


def test_a_buffer_that_fills_is_named_first_but_not_called_a_leak():
    incident = Incident(id="1", kind="warning", pid=1, uid=0, time=0, summary="It is growing.")
    sentences.record_leak(incident, Site(LEAK, 1, MIB, [], bound="buffer"))
    assert " | fill: /srv/train.py:48 in step, keeps 1.0 MiB/s" in incident.story()
    assert layout.in_brief(incident).startswith("It grows at /srv/train.py:48")
