"""A restart under a stand-in for systemd's descriptor store. tests/vm/test_unit.py has the real one."""

import os
import socket
import sys
import threading

import pytest

from tests.live.rig import wait_for
from tests.live.trees import STACKS, Tree
from watchdogd.base.units import GIB

# As systemd does: the descriptors from 3 up, and their names.
PASS_ON = """
import fcntl, os, socket, sys
with socket.socket(socket.AF_UNIX) as store:
    store.connect(sys.argv[1])
    names, fds, _, _ = socket.recv_fds(store, 1 << 16, 253)
moved = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 300) for fd in fds]
for fd in fds:
    os.close(fd)
for number, fd in enumerate(moved, 3):
    os.dup2(fd, number)
given = {"LISTEN_PID": str(os.getpid()), "LISTEN_FDS": str(len(fds)), "LISTEN_FDNAMES": names.decode()[1:]}
os.execve(sys.argv[2], sys.argv[2:], os.environ | given)
"""


class Manager:
    def __init__(self, rig):
        self.rig = rig
        self.stored = []
        self.ready = threading.Event()
        self.notify = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.notify.bind(str(rig.folder / "notify"))
        self.store = socket.create_server(str(rig.folder / "store"), family=socket.AF_UNIX)
        self.listening = threading.Thread(target=self._listen, daemon=True)
        self.listening.start()

    def start(self, *flags, **options):
        def hand_over():
            with self.store.accept()[0] as daemon:
                names = ":".join(name for name, _ in self.stored)
                socket.send_fds(daemon, [f".{names}".encode()], [fd for _, fd in self.stored])

        self.ready.clear()
        threading.Thread(target=hand_over, daemon=True).start()
        prefix = [sys.executable, "-c", PASS_ON, self.store.getsockname()]
        status = self.rig.start(*flags, prefix=prefix, env={"NOTIFY_SOCKET": self.notify.getsockname()}, **options)
        assert self.ready.wait(30)
        return status

    def remove(self, name=None):
        for entry in [entry for entry in self.stored if name in (None, entry[0])]:
            self.stored.remove(entry)
            os.close(entry[1])

    def close(self):
        self.notify.sendto(b"", self.notify.getsockname())
        self.listening.join()
        self.remove()
        self.notify.close()
        self.store.close()

    def _listen(self):
        while True:
            message, fds, _, _ = socket.recv_fds(self.notify, 4096, 253)
            if not message:
                return
            fields = dict(line.split("=") for line in message.decode().split())
            if "FDSTOREREMOVE" in fields:
                self.remove(fields["FDNAME"])
            self.stored += [(fields["FDNAME"], fd) for fd in fds]
            if "READY" in fields:
                self.ready.set()


@pytest.fixture
def manager(rig):
    manager = Manager(rig)
    yield manager
    rig.stop()
    manager.close()


@pytest.mark.parametrize("crash", [False, True])
def test_the_ledger_and_a_jobs_limit_outlast_the_daemon_with_no_help_from_nvml(rig, manager, crash):
    manager.start()
    worker = rig.worker(prefix=[sys.executable, "-m", "watchdogd", "exec", *rig.folders, "--limit=8G", "--"])
    worker.run("first = cuda.alloc(3 * GIB); cuda.alloc(4 * GIB)")
    rig.gpu.hang()
    if crash:
        rig.daemon.kill()
    else:
        rig.daemon.terminate()
    rig.daemon.wait()
    worker.run("cuda.free(first); cuda.alloc(2 * GIB)")  # while there is no daemon
    status = manager.start()
    assert [(limit["used_bytes"], limit["limit_bytes"]) for limit in status["gate"]["limits"]] == [(6 * GIB, 8 * GIB)]
    assert max(job["growth_bytes_per_s"] for job in status["jobs"]) < GIB // 100
    assert worker.run("code_of(cuda.alloc, 3 * GIB), code_of(cuda.alloc, 2 * GIB)") == [2, 0]
    assert rig.process(worker.pid)["kinds"]["device"] == 8 * GIB  # and no call is counted twice


def test_maps_of_another_shape_are_left_behind_and_nvml_stands_in(rig, manager):
    manager.start("--process-limit=8G")
    worker = rig.worker()
    worker.run("cuda.alloc(7 * GIB)")
    rig.stop()
    before = len(manager.stored)
    manager.start("--process-limit=8G", config="probes.max_allocations = 4096")
    assert worker.run("code_of(cuda.alloc, 2 * GIB), code_of(cuda.alloc, GIB)") == [2, 0]
    assert (rig.process(worker.pid)["kinds"]["device"], len(manager.stored)) == (GIB, before)


def test_a_launcher_that_the_last_daemon_saw_die_still_makes_an_orphan(rig):
    rig.start("--orphan-grace=1h")
    tree = Tree(rig, STACKS["jupyter"]).seen_by(rig)
    healthy = Tree(rig, STACKS["jupyter"]).seen_by(rig)
    tree["top"].kill()
    wait_for(lambda: str(tree["kernel"].pid) in (rig.state / "parentage.json").read_text(), "the loss")
    rig.stop()
    rig.start("--orphan-grace=0s")
    rig.incident("orphan", tree["kernel"].pid, "ended")
    assert healthy.whole


@pytest.mark.parametrize("damage", [b"", b"\xff\x00 1 x\n", b'{"losses": [7]}', b"nan", b"12 y\n"])
def test_damaged_state_files_cost_only_what_was_in_them(rig, damage):
    rig.start()
    worker = rig.worker()
    worker.run("code_of(cuda.alloc, 400 * GIB)")
    rig.incident("refused", worker.pid)
    rig.stop()
    stored = [path for folder in (rig.state, rig.runtime) for path in folder.rglob("*") if path.is_file()]
    for path in {*stored, *(rig.runtime / name for name in ("paused", "frozen"))}:
        path.write_bytes(damage)
    if rig.start()["paused"]:  # an operator wanted some pause, so it lasts until `resume`
        assert rig.cli("resume").returncode == 0
    assert worker.run("code_of(cuda.alloc, 400 * GIB)") == 2
    wait_for(lambda: rig.status()["incident_counts"].get("refused"), "a new incident")
    assert worker.run("code_of(cuda.alloc, GIB)") == 0
    for command in ("incidents", "history", "orphans"):
        assert "Traceback" not in rig.cli(command).stderr
