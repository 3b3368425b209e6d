"""Real web servers that lose their parent, by accident or on purpose. Their workers hold the simulated GPU."""

import os
import socket
import subprocess
import sys
from typing import NamedTuple

import psutil
import pytest

from tests.live.rig import wait_for
from tests.live.test_orphan_servers import inodes_watched_by, socket_inodes
from tests.live.test_orphan_structure import DETACHED, DOUBTFUL, verdicts
from tests.live.trees import ATTACHED, Member, caught_up, forget_known_names, gone
from tests.real.bench import QUICK_ENDINGS
from tests.real.environments import ROOT
from tests.real.test_launchers import command

WORKERS = 2
GRACE_S = 5
GUNICORN = f"gunicorn --workers={WORKERS} --log-level=error tests.real.jobs.web_app:wsgi"
UVICORN = f"uvicorn --workers={WORKERS} --log-level=error --lifespan=off tests.real.jobs.web_app:asgi"
FRONT_END = (sys.executable, "-c", "import subprocess, sys; subprocess.run(sys.argv[1:], stdout=subprocess.PIPE)")
# Each with what starts it. The first process is the one that is killed.
LEFT_BEHIND = {
    "uvicorn's workers": ((), f"{UVICORN} --host=127.0.0.1 --port=0"),
    "uvicorn's workers on a Unix socket": ((), f"{UVICORN} --uds=web.sock"),
    "uvicorn under a front end": (FRONT_END, f"{UVICORN} --host=127.0.0.1 --port=0"),
    "gunicorn under a front end": (FRONT_END, f"{GUNICORN} --bind=127.0.0.1:0"),
}
# Scripts that leave "$@" running. Each waits for a line, so that the daemon can see it killed.
DETACHING = {
    "daemon": '"$@" --daemon; read',
    "nohup": 'nohup "$@" >log 2>&1 & read',
    "setsid": 'setsid --fork "$@"; read',
    "disown": 'set -m; "$@" & disown; read',
}


class Server(NamedTuple):
    first: Member
    workers: list[Member]

    @property
    def is_whole(self):
        return all(worker.alive for worker in self.workers)


def start(rig, cache, starter, line):
    folder = rig.folder / f"server{next(rig.numbers)}"
    folder.mkdir()
    program, *arguments = line.split()
    env = {"HOLDERS": str(folder), "HOME": str(folder), "PYTHONPATH": str(ROOT)}
    words = [*ATTACHED, *starter, cache / "servers/bin" / program, *arguments]
    stdin = subprocess.PIPE if "bash" in starter else subprocess.DEVNULL
    process = rig.spawn(words, env, cwd=folder, stdin=stdin, start_new_session=True)
    wait_for(lambda: len(list(folder.glob("holder*"))) == WORKERS, "the workers", 60)
    workers = [Member(int(path.stem.removeprefix("holder"))) for path in folder.glob("holder*")]
    return Server(Member(process.pid), workers)


def request(server):
    """Make one request on a connection of its own, and check the answer."""
    worker = psutil.Process(server.workers[0].pid)
    listener = next(found for found in worker.net_connections("all") if found.laddr and not found.raddr)
    with socket.socket(listener.family) as client:
        is_unix = listener.family == socket.AF_UNIX
        client.connect(os.path.join(worker.cwd(), listener.laddr) if is_unix else tuple(listener.laddr))
        client.sendall(b"GET / HTTP/1.0\r\n\r\n")
        assert b" 204 " in client.recv(100)


def seen(rig, *servers):
    for server in servers:
        for worker in server.workers:
            rig.known(worker.pid)
    caught_up(rig)


@pytest.mark.parametrize("names", ["names", "nameless"])
@pytest.mark.parametrize("name", LEFT_BEHIND)
def test_a_leftover_is_ended_unless_it_has_served_one_request_since(rig, cache, name, names):
    prefix = rig.altered(forget_known_names) if names == "nameless" else ()
    rig.start(f"--orphan-grace={GRACE_S}s", config=QUICK_ENDINGS, prefix=prefix)
    used, unused, whole = (start(rig, cache, *LEFT_BEHIND[name]) for _ in range(3))
    for server in (used, unused, whole):
        request(server)
    seen(rig, used, unused, whole)

    used.first.kill()
    inodes = socket_inodes(used.workers[0].pid)
    wait_for(lambda: inodes & inodes_watched_by(rig.daemon.pid), "its port to be watched")
    request(used)
    unused.first.kill()
    gone(unused.workers)
    assert rig.incidents("orphan")
    wait_for(lambda: "has served a client since" in rig.log, "the notice")
    report = command(rig, prefix, "reap")
    assert not report["clean"] and not report["processes"]
    assert used.is_whole and whole.is_whole
    request(used)


@pytest.mark.parametrize("daemon_starts", ["first", "later"])
def test_a_server_that_was_meant_to_outlive_its_parent_raises_no_notice(rig, cache, daemon_starts):
    if daemon_starts == "first":
        rig.start("--orphan-grace=1s", config=QUICK_ENDINGS)
    line = f"{GUNICORN} --bind=127.0.0.1:0"
    by_script = {name: start(rig, cache, ("bash", "-c", script, "bash"), line) for name, script in DETACHING.items()}
    servers = by_script.values()
    if daemon_starts == "first":
        seen(rig, *servers)
    for server in servers:
        server.first.kill()
    if daemon_starts == "later":
        rig.start("--orphan-grace=1s", config=QUICK_ENDINGS)

    # By the time that a later leftover has been reported, so would these have been.
    twin = start(rig, cache, FRONT_END, line)
    seen(rig, twin)
    psutil.Process(twin.workers[0].pid).suspend()
    twin.first.kill()
    wait_for(lambda: "is stopped" in rig.log, "the twin's notice")
    found = verdicts(rig)
    expected = dict.fromkeys(DETACHING, DETACHED)
    if daemon_starts == "later":
        expected["nohup"] = DOUBTFUL  # gunicorn handles SIGHUP, so only its dead parent could have shown the intent
    assert {name: found[server.workers[0].pid] for name, server in by_script.items()} == expected
    notices = [line for line in rig.log.splitlines() if "may be an orphan" in line]
    assert len(notices) == 1 + list(expected.values()).count(DOUBTFUL)
    for server in servers:
        assert server.is_whole
        request(server)


def test_a_server_that_a_program_started_with_nohup_outlives_it_though_it_handles_sighup(rig, cache):
    rig.start("--orphan-grace=1s", config=QUICK_ENDINGS)
    line = f"{GUNICORN} --bind=127.0.0.1:0"
    with_nohup = (sys.executable, "-c", "import subprocess, sys; subprocess.run(['nohup', *sys.argv[1:]])")
    meant, twin = (start(rig, cache, starter, line) for starter in (with_nohup, FRONT_END))
    seen(rig, meant, twin)
    meant.first.kill()
    twin.first.kill()
    gone(twin.workers)
    wait_for(lambda: "may be an orphan" in rig.log, "the notice")
    assert meant.is_whole
    request(meant)
