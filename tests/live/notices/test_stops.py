"""The notices of warnings, stops and orphans."""

import math
import signal
import tty
from pathlib import Path
from subprocess import PIPE

import pytest

from tests.live.altered import replace
from tests.live.jobs import Guarded
from tests.live.notices.scenes import couriers, end, patient, read_notice, refuse, settled
from tests.live.rig import DEADLINE_S, wait_for
from tests.live.test_guard import AVAILABLE, GROW, TOTAL, grow_to_the_floor, grower, start
from tests.live.trees import caught_up
from watchdogd.base import tasks
from watchdogd.base.units import GIB, MIB
from watchdogd.daemon.warn import rules
from watchdogd.daemon.warn.warner import Warner
from watchdogd.daemon.warn.watcher import Watcher
from watchdogd.host.model import Process


@pytest.mark.parametrize("launcher_status", [0, 1])
def test_an_orphan_that_is_reaped_is_told_unless_its_launcher_succeeded(rig, log, launcher_status):
    rig.start("--orphan-grace=100ms", prefix=patient(rig))
    launcher = rig.worker(stderr=log)
    loader = launcher.run("""
        if not (loader := os.fork()):
            ctypes.CDLL(None).prctl(15, b"pt_data_worker")
            time.sleep(600)
        loader
    """)
    rig.known(launcher.pid)
    caught_up(rig)
    launcher.start(f"os._exit({launcher_status})")  # it stays a zombie, whose status any kernel shows
    rig.incident("orphan", loader, "ended")
    settled(rig)
    assert ("gpu-watchdogd: found an orphan" in log.text()) if launcher_status else log.text() == ""


@pytest.mark.parametrize("guarded", [False, True], ids=["plain", "under exec"])
def test_a_job_that_outlives_the_stop_of_its_worker_and_succeeds_is_told_nothing(rig, log, guarded):
    start(rig, config="warn.enabled = false")
    job = Guarded(rig, gpu=True).started() if guarded else rig.worker(stderr=log)
    code = f"from tests.cuda import Cuda; Cuda().init(); import time; {GROW}; print(flush=True); time.sleep(600)"
    job.run(f"child = subprocess.Popen([sys.executable, '-c', {code!r}], stdout=-1); child.stdout.readline()")
    child = job.run("child.pid")
    grow_to_the_floor(rig, child)
    assert rig.incident("stopped", child, "came back").details["ended"] == [child]
    end(job, 0)
    settled(rig)
    assert (job.messages if guarded else log.text()) == ""


@pytest.mark.parametrize("pair", ["terminal"], indirect=True)
def test_a_leak_is_warned_of_and_its_flat_neighbour_hears_nothing(rig, pair):
    rig.simulate(available=8 * GIB)
    rig.start()
    neighbour = rig.worker(stderr=PIPE)
    leaker = rig.worker(stderr=pair[1])
    script = leaker.start("[(cuda.alloc(64 * MIB), time.sleep(0.02)) for _ in range(40)], time.sleep(600)")
    notice = read_notice(pair[0])
    assert ": memory warning " in notice and "at its reserve" in notice and f"{script}:1" in notice
    end(neighbour, 3)
    assert neighbour.process.stderr.read() == b""


@pytest.mark.parametrize("room, waits", [(4 * MIB, False), (GIB, True)])
def test_a_warnings_courier_leaves_a_job_that_only_just_fits_its_room(rig, log, room, waits):
    rig.simulate(available=8 * GIB)
    rig.start(config="warn.watch = '0s'")
    server = rig.worker(stderr=log)
    server.run("[(cuda.alloc(64 * MIB), time.sleep(0.02)) for _ in range(40)] and None")
    rig.incident("warning", server.pid)
    (courier,) = wait_for(lambda: couriers(rig), "the courier")
    wait_for(lambda: str(log.name) in [file.path for file in courier.open_files()], "it to take the job's stderr")
    wait_for(lambda: courier.status() == "sleeping", "it to find the job's owner")
    host = rig.status()["host"]
    rig.gpu.take(host["available_bytes"] - host["reserve_bytes"] - room)
    if waits:
        end(server, 3)
    settled(rig)
    assert (": memory warning " in log.text()) == waits


def test_a_stop_with_no_grace_period_is_told_too(rig, log):
    start(rig, config="warn.enabled = false\nstop.grace = '0s'\ndump.enabled = false", prefix=patient(rig))
    culprit = grower(rig, stderr=log)
    grow_to_the_floor(rig, culprit.pid)
    assert culprit.process.wait(DEADLINE_S) == -signal.SIGKILL
    wait_for(lambda: "why:    The host is down to" in log.text())


def test_a_stop_is_told_before_the_signal(rig, log):
    rig.simulate(total=TOTAL, available=AVAILABLE)
    rig.start(config="warn.enabled = false", prefix=patient(rig))
    culprit = grower(rig, "signal.signal(signal.SIGTERM, lambda *_: os._exit(os.write(2, b'bye')))", stderr=log)
    culprit.start("time.sleep(600)")
    grow_to_the_floor(rig, culprit.pid)
    assert culprit.process.wait(DEADLINE_S) == 3
    assert "why:    The host is down to" in log.text() and log.text().endswith(f"--state-dir={rig.state}\nbye")
    assert "`time.sleep(600)`" in log.text()


@pytest.mark.parametrize("pair", ["terminal"], indirect=True)
def test_notices_that_are_waiting_do_not_crowd_out_a_stops(rig, pair, log):
    rig.simulate(total=TOTAL, available=AVAILABLE)
    rig.start(config="warn.enabled = false", prefix=patient(rig, COURIERS_PER_USER=1))
    culprit = grower(rig, stderr=log)
    neighbour = rig.worker(stderr=pair[1])
    tty.setraw(pair[1])
    refuse(rig, neighbour)
    couriers(rig)[0].suspend()  # as a hung disk would keep it
    grow_to_the_floor(rig, culprit.pid)
    wait_for(lambda: ": stopped " in log.text())


def conclude_warnings_during_the_stop():
    """In the daemon, warn at the first growth, and keep the warning open until its process is being ended."""

    async def conclude_late(watcher, incident, past):
        await tasks.until(lambda: incident.process.is_ending, math.inf, 0.02)
        conclude(watcher, incident, rules.Past(wall_at=0))

    conclude = replace(Watcher, "conclude_warning", lambda *arguments: tasks.spawn(conclude_late(*arguments)))
    replace(rules, "is_warning_due", lambda now, size, forecasts, past, thresholds: past.warned_at < 0)


def test_a_warning_that_a_stop_has_overtaken_is_not_told(rig, log):
    rig.simulate(total=TOTAL, available=AVAILABLE)
    rig.start(config="stop.grace = '60s'", prefix=rig.altered(conclude_warnings_during_the_stop))
    culprit = grower(rig, "signal.signal(signal.SIGTERM, signal.SIG_IGN) and None", stderr=log)
    grow_to_the_floor(rig, culprit.pid)
    rig.logged("Nothing has been stopped")
    wait_for(lambda: ": stopped " in log.text(), "the stop's notice")
    settled(rig)
    assert ": memory warning " not in log.text()


def decide_warnings_during_the_stop(due):
    """In the daemon, have a warning be due just while a job is being ended, and then make the file `due`."""
    ending = []

    def note_ending(process):
        mark_ending(process)
        ending.append(process)

    def update_and_tell(*arguments):
        update(*arguments)
        if ending:
            Path(due).touch()

    mark_ending = replace(Process, "mark_ending", note_ending)
    update = replace(Warner, "update", update_and_tell)
    replace(rules, "is_warning_due", lambda *_: bool(ending))


def test_a_job_that_is_being_stopped_gets_no_warning(rig):
    rig.simulate(total=TOTAL, available=AVAILABLE)
    rig.start(config="stop.grace = '60s'", prefix=rig.altered(decide_warnings_during_the_stop, str(rig.folder / "due")))
    culprit = grower(rig, "signal.signal(signal.SIGTERM, signal.SIG_IGN) and None")
    grow_to_the_floor(rig, culprit.pid)
    wait_for((rig.folder / "due").exists, "the warning")
    rig.stop()
    assert [incident.kind for incident in rig.incidents()] == ["stopped"]


@pytest.mark.parametrize("paused", [False, True])
def test_the_interrupt_of_a_cell_is_on_record_as_part_of_its_stop(rig, log, paused):
    rig.simulate(total=TOTAL, available=AVAILABLE)
    rig.start(config="warn.enabled = false\nstop.grace = '3s'")
    kernel = rig.worker("-m", "ipykernel_launcher", stderr=log)
    kernel.run(GROW)
    # The kernel itself asks, since the daemon goes on from the interrupt to SIGTERM within a second.
    command = "pause" if paused else "resume"
    kernel.run(f"""
        from pathlib import Path
        from watchdogd.protocol.control import Request, ask
        def on_interrupt(*_):
            ask(Path({str(rig.runtime)!r}), Request({command!r}))
            os.write(2, b'interrupted')
        previous = signal.signal(signal.SIGINT, on_interrupt)
    """)
    rig.known(kernel.pid)
    grow_to_the_floor(rig, kernel.pid)
    wait_for(lambda: "interrupted" in log.text())
    incident = rig.incident("stopped", kernel.pid, "was asked to end" if paused else "ended on SIGTERM")
    assert not incident.dry_run and kernel.alive == paused
