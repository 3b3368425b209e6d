"""Jobs that hold memory and do nothing, beside twins that work."""

import re
import threading

from tests.live.altered import replace
from tests.live.rig import wait_for
from tests.live.test_guard import read_stacks_when_told
from tests.live.test_unnoticed import await_hold, end_hold, start_slow
from watchdogd.base.units import GIB
from watchdogd.daemon.tracer.link import TracerLink
from watchdogd.host.sensors.table import ProcessTable

CONFIG = '[idle]\nafter = "3s"\n[protect]\nnames = ["server"]'
# A job counts as working from a hundredth of a core, and this takes a tenth.
WORK = """
import time
while True:
    until = time.process_time() + 0.005
    while time.process_time() < until:
        pass
    time.sleep(0.045)
"""


def holder(rig, size=20 * GIB):
    worker = rig.worker()
    worker.run(f"cuda.alloc({size})")
    return worker


def reminders(rig, worker):
    return re.findall(rf"idle: .*\(PID {worker.pid},.*", rig.log)


def idles_for(rig, worker, seconds):
    wait_for(lambda: (rig.process(worker.pid)["idle_s"] or 0) >= seconds, f"{seconds} s of idling")


def test_an_idle_holder_is_reminded_once_a_spell_and_left_alone(rig):
    rig.start(config=CONFIG)
    busy = holder(rig)
    busy.start(WORK)
    idle = holder(rig)
    (said,) = wait_for(lambda: reminders(rig, idle), "the reminder")
    assert "holds 20.0 GiB of GPU memory and has been idle for" in said and ", user root) is idle" in said
    idles_for(rig, idle, 7)
    assert len(reminders(rig, idle)) == 1
    rows = {line.split()[0]: line for line in rig.cli("status").stdout.splitlines() if "puppet.py" in line}
    assert re.search(r" s +busy", rows[str(busy.pid)]) and re.search(r" (s|min) +[\d.]+ s", rows[str(idle.pid)])
    (job,) = (job for job in rig.status()["jobs"] if job["pid"] == idle.pid)
    assert job["age_s"] + 1 >= job["idle_s"] >= 7

    idle.run("cuda.alloc(GIB)")  # at next to no cost in CPU time
    wait_for(lambda: len(reminders(rig, idle)) == 2, "the next spell's reminder")
    assert idle.alive and not reminders(rig, busy) and not rig.incidents()


def test_a_job_whose_call_the_daemon_holds_is_not_idle(rig):
    start_slow(rig, CONFIG)
    held = holder(rig)
    rig.known(held.pid)
    held.start("code_of(cuda.alloc, 400 * GIB)")
    assert_not_idle_while_held(rig, held)


def meet_processes_only_at_a_hold(folder):
    """Meet no process until a call of 400 GiB is held, as a busy daemon may not, and then keep that call held."""
    has_come = threading.Event()

    def find_late(self, *arguments):
        return find(self, *arguments) if has_come.is_set() else None

    async def note_the_call(self):
        held = await next_call(self)
        if held.hold.size == 400 * GIB:
            has_come.set()
        return held

    find = replace(ProcessTable, "find", find_late)
    next_call = replace(TracerLink, "next_call", note_the_call)
    read_stacks_when_told(folder)


def test_a_job_that_is_held_before_the_daemon_has_met_it_is_not_idle_either(rig):
    prefix = rig.altered(meet_processes_only_at_a_hold, str(rig.folder))
    rig.start(config=f"gate.stack_deadline = '60s'\n{CONFIG}", prefix=prefix)
    held = rig.worker(gpu=False)
    held.start("cuda = Cuda(); cuda.alloc(20 * GIB); code_of(cuda.alloc, 400 * GIB)")
    assert_not_idle_while_held(rig, held)


def assert_not_idle_while_held(rig, held):
    await_hold(rig)
    idle = holder(rig)
    wait_for(lambda: reminders(rig, idle), "the reminder")
    assert not rig.process(held.pid)["idle_s"] and not reminders(rig, held)
    end_hold(rig)


def test_no_reminder_for_a_small_job_a_protected_one_or_one_whose_child_works(rig):
    rig.start(config=CONFIG)
    parent = rig.worker()
    server = rig.worker()
    parent.run(f"subprocess.Popen([sys.executable, '-c', {WORK!r}]); cuda.alloc(20 * GIB)")
    server.run("ctypes.CDLL(None).prctl(15, b'server')")
    wait_for(lambda: rig.process(server.pid).get("protected"))
    server.run("cuda.alloc(20 * GIB)")
    small = holder(rig, GIB // 2)
    idle = holder(rig)
    wait_for(lambda: reminders(rig, idle), "the reminder")
    for worker in (small, server):
        idles_for(rig, worker, 5)
    assert not any(reminders(rig, worker) for worker in (parent, server, small))
