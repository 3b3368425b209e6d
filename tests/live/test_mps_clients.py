"""MPS control calls, against the stand-in control program."""

import os
import subprocess

import pytest

from tests.live.mps_control import StandIn
from tests.live.rig import wait_for
from tests.live.trees import Member, Tree, lone_engine, node
from watchdogd.host.actions import mps
from watchdogd.host.actions.scope import Scope


@pytest.fixture
def stand_in(rig, monkeypatch):
    stand_in = StandIn(rig.folder / "bin")
    monkeypatch.setenv("PATH", stand_in.env["PATH"])
    return stand_in


def started(rig, name="pipe"):
    control = mps.Control(mps.find_program(), str(rig.folder / name))
    control.start()
    return control


def client(rig, stand_in, control, spec=None, name="client"):
    tree = Tree(rig, spec or node(name, mib=8)).ready()
    stand_in.connect(control.pipe_folder, tree[name].pid)
    return tree


def detach(*members):
    return mps.detach_clients([member.stat for member in members], Scope(os.getpid()))


def test_a_control_daemon_starts_once_lists_its_clients_and_quits(rig, stand_in):
    control = started(rig)
    daemon = Member(control.pid())
    assert daemon.alive and control.servers() == []
    with pytest.raises(mps.MpsError, match="already running"):
        control.start()
    pid = client(rig, stand_in, control)["client"].pid
    (server,) = control.servers()
    assert control.clients(server) == [pid]
    stand_in.set("quit", "hang")
    with pytest.raises(mps.MpsError, match=r"quit did not answer in 0\.1 s"):
        control.quit(0.1)
    stand_in.set("quit", None)
    control.quit()
    wait_for(lambda: not daemon.alive)
    assert control.pid() is None
    with pytest.raises(mps.MpsError, match="Cannot find"):
        control.servers()


def test_each_client_is_detached_from_its_own_daemon(rig, stand_in):
    first = started(rig, "a")
    second = started(rig, "b")
    ours = client(rig, stand_in, first)["client"]
    theirs = client(rig, stand_in, second)["client"]
    neighbour = client(rig, stand_in, second)["client"]
    no_client = Tree(rig, node("plain"))["plain"]
    assert sorted(detach(ours, theirs, no_client).detached) == sorted([ours.pid, theirs.pid])
    assert second.clients(second.servers()[0]) == [neighbour.pid]


def test_a_daemons_own_program_is_never_run_and_its_links_are_not_followed(rig, stand_in):
    workers_copy = StandIn(rig.folder / "theirs")
    control = mps.Control(str(workers_copy.program), str(rig.folder / "pipe"), workers_copy.env)
    control.start()
    member = client(rig, workers_copy, control)["client"]
    workers_copy.program.write_text(f"#!/bin/sh\ntouch {rig.folder}/ran\n")
    link = rig.folder / "pipe/log"
    link.symlink_to(rig.folder / "elsewhere")
    refused = detach(member)
    assert not refused.detached and "holds a link" in refused.problems[0]
    link.unlink()
    assert detach(member).detached == [member.pid]
    assert not (rig.folder / "ran").exists()


def test_a_users_daemon_is_asked_as_that_user(rig, stand_in, monkeypatch):
    (rig.folder / "pipe").mkdir()
    os.chown(rig.folder / "pipe", 65534, 65534)
    # The capability only lets it read this checkout's Python.
    caps = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", *caps]
    subprocess.run([*nobody, stand_in.program, "-d"], env={mps.PIPE_VARIABLE: f"{rig.folder}/pipe"}, check=True)
    theirs = Tree(rig, node("client"), prefix=nobody)["client"]
    roots = Tree(rig, node("client"))["client"]
    stand_in.program.write_text(f"#!/bin/sh\nid -u >> {stand_in.folder}/asked-by\n")
    assert not detach(roots).problems and not (stand_in.folder / "asked-by").exists()
    detach(theirs)
    assert (stand_in.folder / "asked-by").read_text() == "65534\n"


def test_the_daemon_detaches_an_orphan_first_and_spares_it_if_that_fails(rig, stand_in):
    rig.start("--orphan-grace=0s")
    control = started(rig)
    neighbour = client(rig, stand_in, control)["client"]
    first, second = (client(rig, stand_in, control, lone_engine(), "engine").seen_by(rig) for _ in range(2))

    stand_in.set("terminate_client", "hang")
    first["top"].kill()
    wait_for(lambda: any(request.startswith("get_client_list") for request in stand_in.requests))
    assert rig.process(first["engine"].pid) and first["engine"].alive  # the loop goes on, and has sent no signal
    stand_in.set("terminate_client", None)
    assert rig.incident("orphan", first["engine"].pid, "ended on").details["mps_detached"] == [first["engine"].pid]
    assert stand_in.record[-1]["client_was_alive"]

    stand_in.set("terminate_client", "fail")
    second["top"].kill()
    assert "answered 1" in rig.incident("orphan", second["engine"].pid, "could break other MPS clients").summary
    assert second["engine"].alive and neighbour.alive and Member(control.pid()).alive
