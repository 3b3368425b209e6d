"""What the daemon says is what happened, or in a dry run what would have. The GPU and the host are simulated."""

import pytest

from tests.live.rig import Rig, wait_for
from watchdogd.base.units import GIB, MIB

ASK = "with may_fail: cuda.alloc({})\n"
PAUSE = "time.sleep(0.3)\n"
SCENES = {
    "one call that does not fit": ASK.format("GIB") + PAUSE + ASK.format("3500 * MIB"),
    "a call that would take the host to the floor": ASK.format("4900 * MIB"),
    "two sizes": ASK.format("4400 * MIB") + PAUSE + ASK.format("4600 * MIB"),
    "a call that fits": ASK.format("3 * GIB"),
}


def asker(rig):
    worker = rig.worker()
    worker.run("import contextlib; may_fail = contextlib.suppress(CudaError)")
    return worker


def told(rig, source, *flags):
    rig.simulate(available=5 * GIB)
    rig.start(*flags)
    worker = asker(rig)
    neighbour = rig.worker()
    worker.run(source)
    neighbour.run("time.sleep(0.3); cuda.alloc(64 * MIB)")
    wait_for(lambda: rig.process(neighbour.pid)["gpu_bytes"])
    rig.stop()
    assert all(incident.dry_run == bool(flags) for incident in rig.incidents())
    stories = ((i.kind, i.summary.replace(str(worker.pid), ""), i.line and i.line.line) for i in rig.incidents())
    return sorted(stories)


@pytest.mark.parametrize("scene", SCENES)
def test_a_dry_run_tells_what_live_mode_does_and_nothing_more(rig, scene):
    live = told(rig, SCENES[scene])
    with Rig(rig.loader) as other:
        assert told(other, SCENES[scene], "--dry-run") == live
    assert all(line for _, _, line in live)
    assert bool(live) == ("fits" not in scene)


@pytest.mark.parametrize("flags", [[], ["--dry-run"]], ids=["acting", "dry run"])
@pytest.mark.parametrize(("grown_mib", "margin_mib"), [(128, 192), (16, 0)])
def test_a_call_is_judged_by_its_jobs_growth_even_if_no_pass_has_seen_that(rig, flags, grown_mib, margin_mib):
    rig.start(*flags)
    worker = asker(rig)
    rig.known(worker.pid)
    rig.caught_up()
    worker.run(ASK.format(grown_mib * MIB) + ASK.format("400 * GIB"))
    assert rig.incident("refused").details["headroom_bytes"] == 99 * GIB - (grown_mib + margin_mib) * MIB


def test_a_dry_runs_incidents_are_counted_apart(rig):
    rig.start("--dry-run", "--process-limit=1G")
    rig.worker().run("cuda.alloc(2 * GIB)")
    rig.incident("refused", action="would have been")
    assert (rig.status()["incident_counts"], rig.status()["dry_run_counts"]) == ({}, {"refused": 1})
    assert "Incidents: 1 refused (dry run)." in rig.cli("report", "--since=1h", "-o", "-").stdout


def test_refusals_share_an_incident_only_if_their_size_and_their_line_are_the_same(rig):
    rig.start()
    asker(rig).run(
        ASK.format("200 * GIB") + ASK.format("300 * GIB") + "for _ in range(50):\n " + ASK.format("200 * GIB")
    )

    def found():
        return sorted((i.line and i.line.line, i.details["size_bytes"] // GIB, i.count) for i in rig.incidents())

    wait_for(lambda: found() == [(1, 200, 1), (2, 300, 1), (4, 200, 50)])


def test_a_search_over_sizes_makes_few_incidents(rig):
    rig.start()
    rig.worker().run("for gib in range(200, 240): code_of(cuda.alloc, gib * GIB)")
    wait_for(lambda: sum(incident.count for incident in rig.incidents()) == 40)
    assert len(rig.incidents()) == 8
