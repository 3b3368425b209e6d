"""Servers that have lost their parent, judged by whether anybody calls them."""

import contextlib
import errno
import json
import os
import re
import select
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from tests.live import tree_member
from tests.live.rig import wait_for
from tests.live.test_orphan_structure import CONFIG, DETACHED, DOUBTFUL, child, reap, start, suspected, verdicts
from tests.live.trees import Tree, caught_up, gone, lone_engine, node
from watchdogd.base import libc, proc
from watchdogd.base.files import read_or_empty
from watchdogd.base.units import GIB
from watchdogd.host.sensors import connections
from watchdogd.host.sensors.listeners import WatchedSockets


def socket_inodes(pid):
    inodes = set()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            inodes.update(map(int, re.findall(r"^socket:\[(\d+)", os.readlink(link))))
    return inodes


def inodes_watched_by(pid):
    """List the inodes in a process's epoll sets."""
    text = b"".join(read_or_empty(str(path)) for path in Path(f"/proc/{pid}/fdinfo").iterdir())
    return {int(inode, 16) for inode in re.findall(rb" ino:(\w+)", text)}


def lose_parent(rig, tree, name="child"):
    """Kill the top of a tree, and wait until the daemon watches the socket of the member of that name."""
    inodes = socket_inodes(tree[name].pid)
    tree["top"].kill()
    wait_for(lambda: inodes & inodes_watched_by(rig.daemon.pid), "the socket to be watched")


def has_served(rig, member):
    losses = json.loads((rig.state / "parentage.json").read_text())["losses"]
    return any(loss["pid"] == member.pid and loss["history"][1] for loss in losses)


def test_every_brief_client_is_noticed_and_a_socket_is_not_kept_open():
    listeners = WatchedSockets()
    servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(20)]
    sockets = {os.fstat(server.fileno()).st_ino: (os.getpid(), server.fileno()) for server in servers}
    assert list(listeners.update(sockets).values()) == [False] * 20
    for server in servers[:10]:
        with socket.create_connection(server.getsockname()):
            server.accept()[0].close()
    wait_for(lambda: list(listeners.update(sockets).values()) == [True] * 10 + [False] * 10, "the ten clients")
    assert select.select([listeners.arrival_fd], [], [], 0)[0]
    for server in servers:
        address = server.getsockname()
        server.close()
        socket.create_server(address).close()
    assert listeners.update({}) == {}


def has_gap_at_second_reading(listeners, between_readings):
    stat = proc.stat(os.getpid())
    first = connections.read({stat: None}, listeners)[stat.pid]
    with between_readings():
        return connections.read({stat: first}, listeners)[stat.pid].history.has_gap


def test_a_port_that_was_opened_between_two_readings_may_have_had_a_client():
    with socket.create_server(("127.0.0.1", 0)):
        assert not has_gap_at_second_reading(WatchedSockets(), contextlib.nullcontext)
        assert has_gap_at_second_reading(WatchedSockets(), lambda: socket.create_server(("127.0.0.1", 0)))


@pytest.mark.parametrize("forbidden", ["io_setup", "io_submit", "io_getevents"])
def test_where_a_sandbox_forbids_the_watch_a_port_may_have_had_a_client(monkeypatch, forbidden):
    def syscall(name, *arguments):
        if name == forbidden:
            raise OSError(errno.EPERM, name)
        return real_syscall(name, *arguments)

    real_syscall = libc.syscall
    monkeypatch.setattr(libc, "syscall", syscall)
    with socket.create_server(("127.0.0.1", 0)):
        assert has_gap_at_second_reading(WatchedSockets(), contextlib.nullcontext)


def test_a_client_counts_after_the_worker_that_served_it_has_gone(rig):
    rig.start("--orphan-grace=1h", config=CONFIG)
    spec = node("top", node("child", node("worker", listens="tcp"), given="pipe", mib=8))
    used, twin = (start(rig, spec).seen_by(rig) for _ in range(2))
    for tree in (used, twin):
        lose_parent(rig, tree, "worker")
    tree_member.call_briefly("worker", used.folder)
    wait_for(lambda: has_served(rig, used["child"]), "the call to be published")
    for tree in (used, twin):
        tree["worker"].kill()
    caught_up(rig)
    assert "has served a client since" in reap(rig)
    assert used["child"].alive and not twin.living


def test_a_server_that_was_protected_for_a_while_may_have_had_a_client(rig):
    rig.start("--orphan-grace=0s", config="protect.names = ['dear']\n" + CONFIG)
    server = start(rig, child(given="pipe", listens="tcp", comm="dear")).seen_by(rig)
    twin = start(rig, child(given="pipe", comm="dear")).seen_by(rig)
    for tree in (server, twin):
        tree["top"].kill()
    caught_up(rig)
    tree_member.call_briefly("child", server.folder)
    rig.write("config.toml", CONFIG)
    rig.daemon.send_signal(signal.SIGHUP)
    gone(twin.members)
    assert suspected(rig, server["child"], "may have clients")


def test_one_brief_call_saves_a_server_for_good(rig):
    rig.start("--orphan-grace=1h", config=CONFIG)
    called = [start(rig, child(given="pipe", listens=kind)) for kind in tree_member.SOCKET_KINDS]
    twins = [start(rig, child(given="pipe", listens=kind)) for kind in tree_member.SOCKET_KINDS]
    inherited = start(rig, lone_engine(listens="tcp", deaf=True))
    for tree in (*called, *twins, inherited):
        tree.ready()
    inherited.seen_by(rig)
    for tree in (*called, *twins):
        rig.known(tree["child"].pid)
        lose_parent(rig, tree)
    lose_parent(rig, inherited, "engine")
    tree_member.call_briefly("engine", inherited.folder)
    for tree in called:
        tree_member.call_briefly("child", tree.folder)
        wait_for(lambda tree=tree: has_served(rig, tree["child"]), "the call to be published")

    assert reap(rig).count("has served a client since") == len(called)
    assert all(tree["child"].alive for tree in called)
    assert not any(tree.living for tree in (*twins, inherited))


def test_the_daemon_spares_a_server_whose_client_has_left_and_a_refusal_names_it(rig):
    rig.simulate(available=10 * GIB)
    rig.start("--orphan-grace=1s", config=CONFIG)
    used, twin = (start(rig, child(given="pipe", listens="tcp")).seen_by(rig) for _ in range(2))
    with used.client_of("child"):
        used["top"].kill()
        assert suspected(rig, used["child"], "has served a client")
    twin["top"].kill()
    gone(twin.members)
    assert "Dirty: a doubtful process" in reap(rig) and used["child"].alive

    rival = rig.worker()
    rival.run("cuda.alloc(2 * GIB)")
    caller = rig.worker()
    assert caller.run("code_of(cuda.alloc, 20 * GIB)") == 2
    held_by = rig.incident("refused", caller.pid).details["held_by"]
    assert (held_by[0]["pid"], held_by[0]["may_be_orphan"]) == (used["child"].pid, True)
    assert not any(holder["may_be_orphan"] for holder in held_by[1:])
    wait_for(lambda: f"(PID {used['child'].pid}), which may be an orphan" in rig.log, "the alert")


@pytest.mark.parametrize("restarts", [False, True])
def test_a_server_that_nobody_watched_for_a_while_may_have_had_a_client(rig, restarts):
    rig.start("--orphan-grace=1h", config=CONFIG)
    server = start(rig, child(given="pipe", listens="tcp")).seen_by(rig)
    twin = start(rig, child(given="pipe")).seen_by(rig)
    twin["top"].kill()
    lose_parent(rig, server)
    wait_for(lambda: str(server["child"].pid) in (rig.state / "parentage.json").read_text(), "the loss")
    rig.stop()
    if restarts:
        rig.start("--orphan-grace=0s", config=CONFIG)
        gone(twin.members)
    assert "may have clients" in reap(rig)
    assert server["child"].alive and not twin.living


def test_a_server_that_made_itself_a_daemon_is_detached_and_a_dead_servers_fork_is_not(rig):
    rig.write("config.toml", CONFIG)
    options = {"start_new_session": True, "stdin": subprocess.DEVNULL}
    daemon = Tree(rig, child(how="double fork", listens="tcp"), **options).ready()
    fork = Tree(rig, node("top", node("child", how="fork", listens="tcp"), mib=8), **options).ready()
    for member in (daemon["child-middle"], daemon["top"], fork["top"]):
        member.kill()
    assert verdicts(rig) == {daemon["child"].pid: DETACHED, fork["child"].pid: DOUBTFUL}


def test_a_servers_sockets_are_found_although_a_process_that_is_read_with_it_ends_meanwhile(rig, monkeypatch):
    ending = rig.spawn(["sleep", "600"])
    server = rig.worker(gpu=False)
    path = str(rig.folder / "server.sock")
    server.run(f"import socket; listener = socket.socket(socket.AF_UNIX); listener.bind({path!r}); listener.listen()")
    stats = [proc.stat(ending.pid), proc.stat(server.pid)]
    readlink = os.readlink

    def end_once_its_namespace_is_known(link):
        target = readlink(link)
        if link == f"/proc/{ending.pid}/ns/net":
            ending.kill()
            ending.wait()
        return target

    monkeypatch.setattr(os, "readlink", end_once_its_namespace_is_known)
    reading = connections.read(dict.fromkeys(stats), WatchedSockets())[server.pid]
    assert ending.returncode
    assert [address.text for address in reading.listening_on] == [path]
