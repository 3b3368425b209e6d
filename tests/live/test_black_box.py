"""A real daemon's black box, over the simulated GPU.

A reboot is simulated by killing the daemon and giving its files another boot's id, sysfs by plain files, and the
earlier boot's journal by a script in journalctl's place. tests/vm/test_black_box.py has the real ones.
"""

import json
import os
import shutil
import time
import uuid

import pytest

from tests.live.rig import wait_for
from watchdogd.base.units import GIB
from watchdogd.evidence import history, known_leaks

NO_MEMORY = "NVRM: nvCheckOkFailedNoLog: Check failed: Out of memory [NV_ERR_NO_MEMORY] (0x00000051)"


def sysfs(rig, device, **files):
    folder = rig.gpu.proc_root.parent / "sys/class" / device
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / "new").write_text(f"{content}\n")
        (folder / "new").replace(folder / name)


def recorded(rig, condition):
    return wait_for(lambda: next(filter(condition, history.read(rig.state)), None), "a record")


def synced(rig, sample):
    wait_for(lambda: (rig.status()["recorder"]["synced_time"] or 0) > sample.time, "a sync")


def crash(rig):
    rig.daemon.kill()
    rig.daemon.wait()


def reboot(rig, **options):
    """Returns once the new daemon has looked at the earlier boot."""
    folder, boot = history.history_dir(rig.state), history.boots(rig.state)[-1]
    renamed = boot._replace(id=uuid.uuid4().hex)
    for segment in history.segments(rig.state):
        if segment.boot == boot:
            (folder / segment.name).rename(folder / segment._replace(boot=renamed).name)
    if leaks := known_leaks.read(rig.state, boot.id):
        known_leaks.write(rig.state, renamed.id, leaks)
    rig.start(**options)
    wait_for(lambda: (folder / "examined").exists() and renamed.id in (folder / "examined").read_text())


def test_the_post_mortem_names_the_culprit_with_its_stack_once(rig):
    rig.simulate(available=100 * GIB)
    rig.start("--dry-run")
    server, culprit = rig.worker("secret-token"), rig.worker()
    server.run("cuda.alloc(70 * GIB)")
    recorded(rig, lambda s: any(call.pid == server.pid and call.size_bytes == 70 * GIB for call in s.calls))
    culprit.run("cuda.alloc(29 * GIB + 512 * MIB)")
    assert rig.cli("snapshot", culprit.pid).returncode == 0
    synced(rig, recorded(rig, lambda s: s.danger and s.available_bytes < s.reserve_bytes))
    crash(rig)
    for path in history.history_dir(rig.state).iterdir():
        assert path.stat().st_mode & 0o777 == 0o644
    assert "secret" not in repr(list(history.read(rig.state)))

    reboot(rig, config="dry_run = true")
    (incident,) = rig.incidents("postmortem")
    assert (incident.pid, incident.details["verdict"]) == (culprit.pid, "exhausted")
    assert rig.artefact(incident, "").stat().st_mode & 0o077 == 0
    text = rig.cli("postmortem").stdout
    assert f"(PID {culprit.pid}) is the cause" in text and "actions were off" in text and "puppet.py" in text
    wait_for(lambda: "postmortem: the host went down | why: The host did not shut down cleanly" in rig.log, "the alert")
    rows = json.loads(rig.cli("history", "--json", f"--pid={culprit.pid}").stdout)
    assert max(p["gpu_bytes"] for row in rows for p in row["processes"]) == 29.5 * GIB

    # Neither a crash of the daemon nor the loss of the incident makes another. A later boot is looked at last.
    crash(rig)
    shutil.rmtree(rig.artefact(incident, ""))
    rig.start("--dry-run")
    rig.stop()
    reboot(rig, config="dry_run = true")
    assert not rig.incidents("postmortem")
    assert [s.event for s in history.read(rig.state) if s.event][:4] == ["start", "start", "start", "stop"]
    assert "No unclean end" in rig.cli("postmortem").stderr


def test_heat_with_a_torn_record_and_the_drivers_complaints_leaves_memory_fine(rig):
    rig.simulate()
    sysfs(rig, "thermal/thermal_zone0", temp=101000, trip_point_0_type="critical", trip_point_0_temp=104800)
    rig.start()
    rig.worker().run("cuda.alloc(40 * GIB)")
    first = recorded(rig, lambda s: s.temperature_c and s.available_bytes < 61 * GIB)
    crash(rig)
    for path in history.history_dir(rig.state).iterdir():
        path.write_bytes(path.read_bytes() + path.read_bytes()[:50])
    journal = f"""
        #!/bin/sh
        case "$*" in
            *json*) echo '{{"__MONOTONIC_TIMESTAMP": "{int(first.uptime_s * 1e6)}"}}' ;;
            *) for n in $(seq 36); do echo "[ $n.000000] kernel: {NO_MEMORY}"; done ;;
        esac
    """
    rig.write("journalctl", journal).chmod(0o755)

    reboot(rig, env={"PATH": f"{rig.folder}:{os.environ['PATH']}"})
    (incident,) = rig.incidents()
    assert (incident.kind, incident.pid, incident.details["verdict"]) == ("postmortem", None, "fine")
    text = rig.cli("postmortem").stdout
    assert "Memory was fine" in text and "hot: 101 °C" in text
    assert text.count(NO_MEMORY) == 36 and "no part in the verdict" in text


@pytest.mark.alone
def test_a_reset_that_is_near_brings_a_last_dump_within_the_watchdogs_time(rig):
    rig.simulate()
    sysfs(rig, "watchdog/watchdog0", state="active", timeout=10, timeleft=8, identity="SBSA Generic Watchdog")
    rig.start()
    rig.worker().run("cuda.alloc(GIB)")
    grower = rig.worker()
    grower.run("cuda.alloc(10 * GIB)")
    wait_for(lambda: rig.status()["recorder"]["dump_deadline_s"] == 4, "the deadline to fit")
    assert not rig.incidents()

    sysfs(rig, "watchdog/watchdog0", timeleft=3)
    dump = rig.incident("snapshot", grower.pid)
    assert "puppet.py" in rig.artefact(dump, "stacks.txt").read_text()
    assert recorded(rig, lambda s: s.event == "reset").danger
    crash(rig)
    sysfs(rig, "watchdog/watchdog0", timeleft=8)
    reboot(rig)
    (incident,) = rig.incidents("postmortem")
    assert incident.summary.startswith("The hardware watchdog reset the host")
    assert incident.details["stack_incident"] == dump.id


@pytest.mark.parametrize("fault", ["unwritable", "hung"])
def test_the_gate_works_while_the_recorder_cannot_write(rig, fault):
    rig.simulate(available=10 * GIB)
    rig.state.mkdir()
    obstacle = history.history_dir(rig.state)
    if fault == "hung":
        # Opening a FIFO blocks as a dead disk would.
        with open("/proc/sys/kernel/random/boot_id") as file:
            boot = history.Boot(1, uuid.UUID(file.read().strip()).hex)
        obstacle.mkdir()
        os.mkfifo(obstacle / history.Segment(boot, history.SLOW, 0).name)
    else:
        obstacle.touch()
    rig.start()
    worker = rig.worker()
    assert worker.run("code_of(cuda.alloc, 400 * GIB)") == 2
    if fault == "hung":
        assert rig.status()["recorder"]["synced_time"] is None
        return crash(rig)
    wait_for(lambda: "no history is kept" in rig.status()["missing"].get("recorder", ""), "the notice")
    obstacle.unlink()
    worker.run("cuda.alloc(GIB)")
    wait_for(lambda: "recorder" not in rig.status()["missing"], "the recorder to recover")
    assert any(history.read(rig.state, time.time() - 60))
    return None


def test_an_untouched_managed_range_is_not_recorded_as_memory(rig):
    rig.start()
    worker = rig.worker()
    worker.run("cuda.managed(64 * GIB), cuda.alloc(GIB)")

    def recorded():
        return [
            p.gpu_bytes for s in history.read(rig.state) for p in s.processes if p.pid == worker.pid and p.gpu_bytes
        ]

    assert wait_for(recorded)[-1] == 1 << 30
