from types import SimpleNamespace

from tests.unit.policy_host import new_process
from watchdogd.daemon.view.members import READS_PER_USER, due
from watchdogd.host.jobs import guarded_command
from watchdogd.host.roles import KEEPER


def member(uid, changed_at=0.0, gpu=None):
    return SimpleNamespace(process=SimpleNamespace(uid=uid, gpu=gpu, job=None), changed_at=changed_at, read_at=0.0)


def test_a_crowd_is_read_in_turns_and_its_grower_and_other_users_in_every_pass():
    crowd, grower, neighbour = [member(1) for _ in range(1000)], member(1, changed_at=5), member(2)
    server = member(1, gpu=True)
    for now in range(1, 16):
        chosen = due([*crowd, grower, neighbour, server], lambda uid: uid)
        for one in chosen:
            one.read_at = now
        assert len(chosen) == READS_PER_USER + 2 and grower.read_at == server.read_at == neighbour.read_at == now
    assert all(one.read_at for one in crowd)


def test_a_chain_of_processes_that_pose_as_keepers_is_not_followed_to_its_end():
    root = process = new_process("first")
    for _ in range(3000):
        process.children = {new_process(KEEPER, process)}
        (process,) = process.children
    assert guarded_command(root).pid == root.pid + 16
