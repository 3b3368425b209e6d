"""Whether a job may be ended in a shortage, and its rank."""

from types import SimpleNamespace

import pytest

from tests.unit.policy_host import Host
from tests.unit.test_blame import grows, leak_until_refused
from watchdogd import config
from watchdogd.base.units import GIB, MIB
from watchdogd.daemon.stop.blame import RANKS
from watchdogd.daemon.stop.standing import Standings
from watchdogd.evidence.facts import Reason


def standings(host, settings=None, protected=()):
    tracker = SimpleNamespace(gpu_processes=[job.root for job in host.jobs])
    view = SimpleNamespace(thresholds=host.thresholds, tracker=tracker, host=SimpleNamespace(total=128 * GIB))
    terminator = SimpleNamespace(may_end=lambda process: process not in protected, may_signal=lambda _: True)
    return Standings(SimpleNamespace(config=settings or config.Config()), view, terminator)


@pytest.mark.parametrize("leaks", [False, True])
def test_the_ordinary_memory_that_a_server_loaded_long_ago_does_not_count_against_its_guarantee(tmp_path, leaks):
    (tmp_path / "config.toml").write_text("[[guarantee]]\nname = 'server'\nsize = '22GiB'")
    host = Host(60 * GIB)
    server = host.job("server", device=20 * GIB)
    host.run(4, grows(host, server, GIB))
    host.run(600, every=1)
    if leaks:
        host.run(4, grows(host, server, GIB))
    standing = standings(host, config.load(tmp_path / "config.toml")).of(host.now, server.job)
    assert RANKS[standing.rank] == ("normal" if leaks else "guaranteed")


@pytest.mark.parametrize("child_grows", [False, True])
def test_the_child_of_a_protected_leak_answers_only_for_its_own_growth(child_grows):
    host = Host(20 * GIB)
    leaker = host.job("leaker")
    child = host.child(leaker, "sidecar")
    leak_until_refused(host, leaker, 256 * MIB, 0.1)
    host.run(600, every=1)
    if child_grows:
        host.run(2, grows(host, child, 100 * MIB))
    rules = standings(host, protected=[leaker])
    assert rules.endable_growers(host.now, leaker.job) == ([child] if child_grows else [])
    assert rules.obstacle(host.now, leaker.job) == (None if child_grows else Reason.PROTECTED)
