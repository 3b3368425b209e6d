"""Protection and limits on real processes, over the simulated GPU."""

import json
import os
import shutil

import pytest

from tests.live.rig import wait_for
from tests.live.test_robustness import ALICE, BOB, CLIENT, user
from tests.live.trees import Tree, gone, node, system_program, vllm
from watchdogd.base.units import GIB
from watchdogd.daemon.gate.budgets import MAX_BUDGETS_PER_USER

REFUSED = 2  # CUDA_ERROR_OUT_OF_MEMORY


def allocation(worker, gib):
    return worker.run(f"code_of(cuda.alloc, {gib} * GIB)")


def test_a_protected_server_keeps_its_workers_and_a_namesake_of_the_desktop_has_no_protection(rig):
    rig.start("--orphan-grace=0s", config='protect.names = ["vllm", "bash"]\nstop.grace = "300ms"')
    server = Tree(rig, vllm() | {"comm": "vllm"}).seen_by(rig)
    desktop = Tree(rig, node("x", mib=8, python=system_program(rig, "Xorg"))).seen_by(rig)
    users_copy = system_program(rig, "Xwayland")
    os.chown(users_copy, ALICE, ALICE)
    others = [
        Tree(rig, node("x", comm="gdm_train.py", mib=8)).seen_by(rig),
        Tree(rig, node("x", mib=8, python=users_copy)).seen_by(rig),
        Tree(rig, node("x", mib=8), shell='"$@"; true').seen_by(rig),
    ]
    marked = {int(line.split()[0]) for line in rig.cli("status").stdout.splitlines() if "(protected)" in line}
    assert marked == {server["w0"].pid, server["w1"].pid, desktop["x"].pid}

    rig.cli("reap", "--all", "--timeout=0s", f"--only-under={os.getpid()}", f"--proc-root={rig.gpu.proc_root}")
    gone([tree["x"] for tree in others])
    assert server.whole

    server["top"].kill()
    gone(server.members)
    assert desktop.whole


def test_a_users_limit_covers_their_subuids_and_an_exempt_user_has_none(rig):
    (etc := rig.simulate().proc_root.parent / "etc").mkdir()
    (etc / "subuid").write_text(f"{BOB}:200000:65536\n")
    rig.start(config=f'limit = [{{user = {ALICE}, size = "none"}}, {{user = "*", size = "8G"}}]')
    workers = [user(rig, uid) for uid in (BOB, 200033, 300000, ALICE)]
    for worker in workers:
        rig.known(worker.pid)
    rig.caught_up()  # each changed its user after its exec, so its limit comes with the next pass
    bob, contained, stranger, alice = workers
    assert allocation(bob, 6) == 0
    assert contained.run("request('status')")["room"]["limit"] == f"user {BOB}"
    assert allocation(contained, 6) == REFUSED
    assert allocation(contained, 1) == 0
    assert allocation(stranger, 6) == 0
    assert allocation(alice, 20) == 0


@pytest.mark.parametrize(("context_bytes", "result"), [(0, 0), (GIB // 4, REFUSED)])
def test_a_context_counts_against_a_limit_once_nvml_has_shown_it(rig, context_bytes, result):
    rig.simulate(context_overhead=context_bytes)
    rig.start("--process-limit=2G")
    worker = rig.worker()
    assert allocation(worker, 1) == 0
    wait_for(lambda: rig.known(worker.pid)["kinds"]["other"] == context_bytes, "the context")
    rig.caught_up()
    assert allocation(worker, 1) == result


def test_root_in_a_container_has_a_users_quota_of_limited_jobs_and_the_hosts_root_has_none(rig):
    rig.start()
    many_limited_jobs = f"""
        def limited_job():
            reader, writer = os.pipe()
            if not os.fork():
                os.write(writer, json.dumps(request("limit", size=GIB)).encode())
                time.sleep(600)
            time.sleep(0.02)  # under the rate limit
            return json.loads(os.read(reader, 999))
        [limited_job() for _ in range({MAX_BUDGETS_PER_USER + 1})]
    """
    contained = rig.worker(prefix=["unshare", "--pid", "--fork"], gpu=False)
    contained.run(CLIENT)
    *granted, last = contained.run(many_limited_jobs)
    assert granted == [{"enforced": True}] * MAX_BUDGETS_PER_USER
    assert "limited jobs at once" in last

    root = rig.worker(gpu=False)
    root.run(CLIENT)
    assert root.run(many_limited_jobs)[-1] == {"enforced": True}


def test_an_unknown_user_costs_one_rule_until_the_account_is_there(rig):
    passwd = shutil.copy("/etc/passwd", rig.folder / "passwd")
    own_passwd = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /etc/passwd && exec "$@"', passwd]
    rig.start(config='limit = [{user = "graduated", size = "20G"}, {user = "*", size = "8G"}]', prefix=own_passwd)
    wait_for(lambda: "degraded: limit: there is no user 'graduated'" in rig.log, "the alert")
    alice = user(rig, ALICE)
    rig.known(alice.pid)
    rig.caught_up()  # it changed its user after its exec, so its limit comes with the next pass
    assert allocation(alice, 10) == REFUSED
    assert "graduated" not in json.dumps(alice.run("request('status')"))

    with open(passwd, "a") as file:
        file.write(f"graduated:x:{ALICE}:{ALICE}::/:/bin/false\n")
    wait_for(lambda: "config_patterns" not in rig.status()["missing"], "the user to be found")
    rig.caught_up()
    assert allocation(alice, 10) == 0
    assert rig.status()["gate"]["limits"][0]["limit_bytes"] == 20 * GIB
