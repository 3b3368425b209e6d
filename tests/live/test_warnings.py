"""Warnings, and the leak that they name. The GPU is simulated."""

import os
import re
from pathlib import Path

import pytest

from tests.live.altered import replace
from tests.live.rig import wait_for
from tests.live.test_leaks import looping, watchers
from watchdogd.base.units import GIB, MIB
from watchdogd.daemon.incidents.collect.collection import Collection


@pytest.mark.parametrize("setting", ["2s", "0"])
def test_a_warning_names_the_leak_and_not_the_sleep(rig, setting):
    rig.simulate(available=8 * GIB)  # just above the level that warns
    rig.start(config=f"warn.watch = '{setting}'")
    worker, file = looping(rig, size=6 * MIB)
    warning = rig.incident("warning", worker.pid, "Nothing has been stopped")
    wait_for(lambda: warning.for_others().story() in rig.log, "the alert")
    assert (f"leak: {file}:3 in remember, keeps " in warning.story()) == (setting != "0")
    assert not rig.incidents("refused")


@pytest.mark.parametrize("event", ["refusal", "shutdown"])
def test_a_warning_that_waits_for_its_watch_is_sent_once_and_before_what_follows(rig, event):
    rig.simulate(available=8 * GIB)  # just above the level that warns
    rig.start()
    worker, _ = looping(rig, size=6 * MIB, in_thread=True)
    worker.result()
    (watcher,) = wait_for(lambda: watchers(rig), "the watch")
    watcher.suspend()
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


@pytest.mark.parametrize("refused", ["leaker", "neighbour"])
@pytest.mark.parametrize("watch", ["2s", "0"])
def test_a_warning_that_its_jobs_refusal_overtakes_points_to_it(rig, watch, refused):
    dumping = rig.folder / "dumping"
    go_on = rig.folder / "go-on"
    rig.simulate(available=8 * GIB)
    rig.start(config=f"warn.watch = '{watch}'", prefix=rig.altered(delay_first_dump, str(dumping), str(go_on)))
    neighbour = rig.worker()
    leaker, _ = looping(rig, size=6 * MIB, in_thread=True)
    leaker.result()
    wait_for(dumping.exists, "the warning's dump")
    assert (leaker if refused == "leaker" else neighbour).run("code_of(cuda.alloc, 400 * GIB)") == 2
    refusal = rig.incident("refused")
    go_on.touch()
    action = f"Incident {refusal.id} tells what followed." if refused == "leaker" else "Nothing has been stopped."
    assert rig.incident("warning", leaker.pid, action)
    assert action in wait_for(lambda: re.search(" warning: .*", rig.log), "the alert")[0]
