"""Warnings, and the leak that they name. The GPU is simulated."""

import os
import re
from pathlib import Path

import pytest

from tests.live.altered import replace
from tests.live.rig import NO_EVIDENCE, wait_for
from tests.live.test_black_box import crash, reboot, recorded
from tests.live.watching import LOOP, find_leak_by_command, looping, watchers
from watchdogd.base import proc
from watchdogd.base.files import read_or_empty
from watchdogd.base.units import GIB, MIB
from watchdogd.daemon.idle.reminders import Reminders
from watchdogd.daemon.incidents import leak_rules
from watchdogd.daemon.incidents.collect import gatherer
from watchdogd.daemon.incidents.collect.collection import Collection
from watchdogd.daemon.warn import rules
from watchdogd.evidence import known_leaks

PATIENT = "gate.stack_deadline = '60s'\nnotices.enabled = false"  # for a test that needs a refused call's line


def stored_leaks(rig):
    return known_leaks.read(rig.state, proc.boot_id())


def alert(rig, kind):
    return rig.logged(f" {kind}: ")


def watch_at_once():
    """In the daemon, watch any steady grower once, without the patience that spares a load."""
    replace(rules, "is_watch_due", lambda now, forecast, past: forecast.growth and not past.rest_s)


@pytest.mark.parametrize(
    ("config", "limit"),
    [
        ("[[limit]]\nuser = '*'\nsize = '60GiB'", "user 0"),
        ("gate.process_limit = '60GiB'", "the process"),
        ("[[guarantee]]\nname = 'server'\nsize = '39GiB'", "the unguaranteed GPU memory"),
    ],
    ids=["user", "process", "guarantee"],
)
def test_a_leak_is_warned_about_before_its_limit_and_a_flat_neighbour_is_not(rig, config, limit):
    rig.start(config=NO_EVIDENCE + config, prefix=rig.with_figures(rules, FILLING_A_LIMIT_S=0))
    rig.worker().run("cuda.alloc(GIB)")
    leaker = rig.worker()
    leaker.run("cuda.alloc(57 * GIB)")
    warning, *_ = wait_for(lambda: leaker.run("cuda.alloc(4 * MIB) and 0") or rig.incidents())
    assert (warning.kind, warning.pid, warning.details["limit"]) == ("warning", leaker.pid, limit)
    assert warning.details["headroom_bytes"] > 0
    assert "It is at a limit in about" in warning.summary


def test_a_quiet_watch_tells_nobody_and_what_follows_leads_with_its_leak_even_after_a_restart(rig):
    rig.start(prefix=rig.altered(watch_at_once))
    worker, file = looping(rig, size=4 * MIB, in_thread=True)
    wait_for(lambda: stored_leaks(rig), "the quiet watch")
    assert not rig.incidents()
    assert "leak: " not in rig.log

    rig.stop()
    rig.start(config=f"warn.watch = '0s'\n{PATIENT}")
    call = worker.start("code_of(lambda: cuda.alloc(400 * GIB))")
    assert worker.result() == 2
    assert f" | leak: {file}:3 in remember, keeps " in alert(rig, "refused").partition(" | why: ")[0]
    refusal = rig.incident("refused", once=lambda incident: incident.has_leak and incident.stack_line)
    assert (refusal.line.file, refusal.stack_line.file) == (file, str(call))
    wait_for(rig.artefact(refusal, "leaks.json").exists, "the watch that found it")


def test_a_post_mortem_leads_with_a_leak_that_the_command_found(rig):
    rig.start("--dry-run", config="warn.enabled = false")
    worker, file = looping(rig, in_thread=True)
    find_leak_by_command(rig, worker.pid)
    wait_for(lambda: stored_leaks(rig), "the leak to be stored")
    worker.run(f"cuda.alloc({rig.status()['host']['available_bytes'] - 900 * MIB})")
    recorded(rig, lambda sample: sample.available_bytes < sample.reserve_bytes)
    crash(rig)
    worker.process.kill()

    reboot(rig, config="dry_run = true")
    postmortem = rig.incident("postmortem")
    assert (postmortem.line.file, postmortem.line.line) == (file, 3)
    assert "the host went down | leak: " in postmortem.story()


def test_a_load_that_was_taken_for_a_leak_is_forgotten_once_it_has_ended(rig):
    rig.start(config=f"warn.enabled = false\n{PATIENT}", prefix=rig.with_figures(leak_rules, SHORTEST_PAUSE_S=0))
    worker, _ = looping(rig, size=16 * MIB, in_thread=True)
    find_leak_by_command(rig, worker.pid)
    wait_for((rig.state / "known-leaks.json").exists, "the leak to be stored")
    worker.run("done = True")
    wait_for(lambda: not stored_leaks(rig), "it to be forgotten")
    call = worker.start("code_of(lambda: cuda.alloc(400 * GIB))")
    assert "leak: " not in alert(rig, "refused")
    assert rig.incident("refused", once=lambda incident: incident.line).line.file == str(call)


def test_a_job_that_is_reading_its_weights_is_warned_about_and_never_said_to_leak(rig):
    weights = rig.folder / "model.safetensors"
    weights.touch()
    os.truncate(weights, GIB)
    rig.simulate(available=7 * GIB)  # below the level that warns
    rig.start(config="notices.enabled = false")
    worker = rig.worker()
    worker.run(f"weights = open('{weights}', 'rb')")
    worker.run(LOOP.format(size=2 * MIB, most=10**9))
    worker.start("loop()")
    assert "leak: " not in alert(rig, "warning")
    assert not rig.artefact(rig.incident("warning"), "leaks.json").exists()


@pytest.mark.parametrize("works", [False, True], ids=["idle", "working"])
def test_growth_that_is_only_guessed_is_warned_about_as_a_guess_and_only_in_a_job_that_works(rig, works):
    checks = rig.folder / "checks"
    rig.simulate(available=7 * GIB)
    rig.start(config=NO_EVIDENCE, prefix=rig.altered(count_checks_for_work, str(checks)))
    worker = rig.worker()
    worker.run("cuda.managed(20 * GIB)")
    worker.start("while True: cuda.free(cuda.alloc(MIB)), time.sleep(0.05)" if works else "time.sleep(600)")

    def has_decided():
        rig.gpu.take(2 * MIB, "driver")
        return rig.incidents() if works else len(read_or_empty(str(checks))) >= 2

    wait_for(has_decided, "the daemon to look at the job")
    assert [" may be touching " in incident.summary for incident in rig.incidents()] == [True] * works


def count_checks_for_work(path):
    async def check_and_count(*arguments):
        answer = await is_working(*arguments)
        with open(path, "a") as file:
            file.write(".")
        return answer

    is_working = replace(Reminders, "is_working", check_and_count)


def test_a_warning_names_the_leak_and_not_the_sleep(rig):
    rig.simulate(available=7 * GIB)  # below the level that warns
    rig.start(config="warn.watch = '20s'")
    worker, file = looping(rig, size=MIB)  # minutes from the reserve, so the warning can wait for a slow start
    assert f"leak: {file}:3 in remember, keeps " in alert(rig, "warning")
    assert rig.incident("warning", worker.pid, "Nothing has been stopped", once=lambda incident: incident.has_leak)
    assert not rig.incidents("refused")


@pytest.mark.parametrize("event", ["refusal", "shutdown"])
def test_a_warning_that_waits_for_its_watch_is_sent_once_and_before_what_follows(rig, event):
    rig.simulate(available=7 * GIB)  # below the level that warns
    rig.start(config="notices.enabled = false")
    worker, _ = looping(rig, size=4 * MIB, in_thread=True)
    (watcher,) = wait_for(lambda: watchers(rig), "the watch")
    watcher.suspend()
    worker.run("done = True")  # or its own growth would have it refused
    if event == "refusal":
        assert worker.run("code_of(cuda.alloc, 400 * GIB)") == 2
        wait_for(lambda: " refused: " in rig.log, "the refusal's alert")
        watcher.resume()
        wait_for(rig.artefact(rig.incident("warning"), "leaks.json").exists, "the watch's result")
    rig.stop()
    expected = ["warning", "refused"] if event == "refusal" else ["warning"]
    assert re.findall(" (warning|refused): ", rig.log) == expected


def delay_first_dump(dumping, go_on):
    """In the daemon, have the first dump make the file `dumping`, and wait for the file `go_on`."""

    def gather(*arguments):
        if not os.path.exists(dumping):
            Path(dumping).touch()
            wait_for(Path(go_on).exists, "the test to let the dump go on", 600)
        return real_gather(*arguments)

    real_gather = replace(Collection, "gather", gather)
    replace(gatherer, "DUMP_DEADLINE_S", 600)


@pytest.mark.parametrize(("watch", "order"), [("2s", 1), ("0", -1)], ids=["watched", "unwatched"])
def test_a_warning_that_refusals_overtake_points_to_its_own_jobs(rig, watch, order):
    dumping = rig.folder / "dumping"
    go_on = rig.folder / "go-on"
    rig.simulate(available=7 * GIB)  # below the level that warns
    config = f"warn.watch = '{watch}'\nnotices.enabled = false"
    rig.start(config=config, prefix=rig.altered(delay_first_dump, str(dumping), str(go_on)))
    neighbour = rig.worker()
    leaker, _ = looping(rig, size=4 * MIB, in_thread=True)
    wait_for(dumping.exists, "the warning's dump")
    leaker.run("done = True")  # or its own growth would have it refused
    refusals = {}
    for worker in [neighbour, leaker][::order]:
        assert worker.run("code_of(cuda.alloc, 400 * GIB)") == 2
        refusals[worker] = rig.incident("refused", worker.pid)
    go_on.touch()
    action = f"Incident {refusals[leaker].id} tells what followed."
    warning = rig.incident("warning", leaker.pid, action)
    assert action in alert(rig, "warning")
    if watch == "0":
        assert not rig.artefact(warning, "leaks.json").exists()
