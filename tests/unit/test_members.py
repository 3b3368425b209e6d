from types import SimpleNamespace

from watchdogd.daemon.members import READS_PER_USER, due


def member(uid, changed_at=0.0):
    return SimpleNamespace(process=SimpleNamespace(uid=uid), changed_at=changed_at, read_at=0.0)


def test_a_crowd_is_read_in_turns_and_its_grower_and_other_users_in_every_pass():
    crowd, grower, neighbour = [member(1) for _ in range(1000)], member(1, changed_at=5), member(2)
    for now in range(1, 16):
        chosen = due([*crowd, grower, neighbour], lambda uid: uid)
        for one in chosen:
            one.read_at = now
        assert len(chosen) == READS_PER_USER + 1 and grower.read_at == neighbour.read_at == now
    assert all(one.read_at for one in crowd)
