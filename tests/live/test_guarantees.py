"""A guarantee keeps memory for its owner, and rules can go by program and by group. The GPU is simulated."""

import grp
import pwd
import signal
import subprocess
import sys
import urllib.request

import pytest

from tests.live.programs import program, rule, under_exec
from tests.live.rig import free_port, state_of, wait_for
from tests.unit.test_top import screen
from watchdogd.base.units import GIB, MIB

OUT_OF_MEMORY = 2
GUARANTEE = rule("guarantee", "serve.py", size="40GiB")


def can_have(worker, size):
    return worker.run(f"code_of(lambda: cuda.free(cuda.alloc({size})))") == 0


@pytest.mark.parametrize(("model", "room"), [("gb10", 99 * GIB), ("discrete", 80 * GIB)])
def test_others_are_refused_the_memory_before_its_owner_starts_while_it_runs_and_after_it_ends(rig, model, room):
    rig.simulate(model=model)
    rig.start(config=GUARANTEE)
    rest = room - 40 * GIB
    other = rig.worker()
    assert other.run("cuda.memory_info()")[0] == rest
    assert not can_have(other, rest + GIB)
    other.run(f"cuda.alloc({rest - GIB})")

    server = program(rig, "serve.py")
    assert server.run("cuda.memory_info()")[0] == pytest.approx(41 * GIB, abs=192 * MIB)
    server.run("weights = cuda.alloc(30 * GIB)")
    assert rig.status()["gate"]["guarantees"] == [
        {"name": "program serve.py", "size_bytes": 40 * GIB, "used_bytes": 30 * GIB}
    ]
    assert (can_have(other, 2 * GIB), can_have(other, GIB // 2)) == (False, True)
    assert can_have(server, 10 * GIB + GIB // 2)

    server.process.kill()
    server.process.wait()
    rig.gpu.settle()
    assert not can_have(other, 2 * GIB)
    assert can_have(program(rig, "serve.py"), 40 * GIB)
    assert "guaranteed" in rig.incident("refused", other.pid).summary
    assert other.alive and not rig.incidents("stopped")


def test_what_the_owner_frees_stays_its_own_without_the_daemons_help(rig):
    rig.start(config=GUARANTEE)
    server = program(rig, "serve.py")
    other = rig.worker()
    server.run("weights = cuda.alloc(40 * GIB)")
    other.run("cuda.alloc(50 * GIB)")
    rig.caught_up()
    held = rig.process(other.pid)["calls"]["held"]
    assert can_have(other, 5 * GIB) and rig.process(other.pid)["calls"]["held"] == held

    rig.daemon.send_signal(signal.SIGSTOP)
    server.run("cuda.free(weights)")
    other.start("code_of(cuda.alloc, 20 * GIB)")
    wait_for(lambda: state_of(other.pid) == "t", "the call to be held")
    rig.daemon.send_signal(signal.SIGCONT)
    assert other.result() == OUT_OF_MEMORY


def test_status_top_metrics_and_need_count_a_guarantee(rig):
    port = free_port()
    rig.start(config=f"metrics.enabled = true\nmetrics.port = {port}\n" + GUARANTEE)
    shown = rig.cli("status").stdout
    assert "You can allocate 59.0 GiB now, all that the host has to give beside what is guaranteed." in shown
    for text in (shown, screen(rig.status())):
        assert "Guarantee for program serve.py: 0 B of 40.0 GiB used." in text
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as page:
        assert f'gpu_watchdogd_guarantee_bytes{{guarantee="program serve.py"}} {40 * GIB}' in page.read().decode()

    need = [f"--proc-root={rig.gpu.proc_root}", "--need-timeout=0"]
    assert "the host has 59.0 GiB to give" in rig.cli("exec", *need, "--need=70G", "--", "true").stderr
    assert "40.0 GiB is guaranteed to others" in rig.cli("exec", *need, "--need=90G", "--", "true").stderr
    assert can_have(program(rig, "serve.py", under_exec(rig, "--need=90G", "--need-timeout=0")), 90 * GIB)


def test_guarantees_that_cannot_fit_together_are_an_error_in_a_check_at_a_reload_and_at_the_start(rig):
    too_much = GUARANTEE + rule("guarantee", "other.py", size="81GiB")
    problem = "the guarantees add up to 121.0 GiB, and this host has 120.7 GiB above its reserve"
    rig.start(config=GUARANTEE)
    rig.write("config.toml", too_much)
    rig.daemon.send_signal(signal.SIGHUP)
    assert problem in wait_for(lambda: rig.status()["missing"].get("config"))
    assert len(rig.status()["gate"]["guarantees"]) == 1
    rig.stop()
    with pytest.raises(AssertionError, match=problem):
        rig.start(config=too_much)

    rig.write("config.toml", rule("guarantee", "a.py", size="60%") + rule("guarantee", "b.py", size="40%"))
    checked = rig.cli("config", "--check")
    assert checked.returncode == 1 and "the guarantees add up to" in checked.stderr


def test_a_limit_on_a_program_holds_from_its_first_call_and_covers_its_workers_and_no_other_program(rig):
    rig.start(config=rule("limit", "train.py", size="10GiB"))
    first = "from tests.live.puppet import *; cuda = Cuda(); cuda.init(); print(code_of(cuda.alloc, 11 * GIB))"
    (rig.folder / "new").mkdir()
    for name, result in (("train.py", OUT_OF_MEMORY), ("other.py", 0)):
        script = rig.write(f"new/{name}", first)
        assert rig.spawn([sys.executable, script], stdout=subprocess.PIPE).communicate()[0] == b"%d\n" % result
    trainer = program(rig, "train.py")
    assert trainer.run(f"subprocess.getoutput('{sys.executable} {script}')").split()[-1] == str(OUT_OF_MEMORY)
    assert rig.incident("refused").details["limit"] == "program train.py"


def test_a_limit_on_a_group_is_shared_by_its_members_and_nobody_else(rig):
    group = grp.getgrgid(pwd.getpwnam("nobody").pw_gid).gr_name
    rig.start(config=f'[[limit]]\ngroup = "{group}"\nsize = "10GiB"')
    members = [rig.worker(), rig.worker()]
    for member in members:
        member.run("os.setuid(65534)")
    members[0].run("cuda.alloc(6 * GIB)")
    assert (can_have(members[1], 5 * GIB), can_have(members[1], 4 * GIB)) == (False, True)
    assert can_have(rig.worker(), 50 * GIB)
    assert [limit["name"] for limit in rig.status()["gate"]["limits"]] == [f"group {group}"]
