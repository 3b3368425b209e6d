"""The daemon is root, and any local user can talk to it. Each test here has its own daemon and its own users."""

import asyncio
import errno
import fcntl
import json
import os
import random
import signal
import socket

import pytest

from tests.live.altered import replace
from tests.live.rig import state_of, wait_for
from tests.live.test_outputs import reload
from tests.live.trees import STACKS, Tree, caught_up, stopped
from watchdogd.base import libc, proc
from watchdogd.base.units import GIB, MIB
from watchdogd.daemon.alerts import Alerts
from watchdogd.daemon.gate import budgets
from watchdogd.daemon.incidents import announcer
from watchdogd.daemon.passes import Passes
from watchdogd.daemon.sockets import shims
from watchdogd.daemon.sockets.control import MAX_CLIENTS_PER_USER
from watchdogd.daemon.view import tracker
from watchdogd.daemon.view.non_gpu_scan import NonGpuScan
from watchdogd.protocol import control
from watchdogd.protocol.control import short_path

ALICE, BOB = 61001, 61002
CLIENT = """
    import socket, struct
    from pathlib import Path
    from watchdogd.base.errors import WatchdogError
    from watchdogd.protocol.control import Request, ask
    RUN = Path(os.environ["GPU_WATCHDOGD_RUNTIME_DIR"])

    def request(*arguments, **options):
        try:
            return ask(RUN, Request(*arguments, **options))
        except WatchdogError as error:
            return str(error)

    def connect(name, kind=socket.SOCK_STREAM):
        connection = socket.socket(socket.AF_UNIX, kind)
        connection.connect(str(RUN / name))
        return connection

    def register(**fields):
        link = connect("shim.sock", socket.SOCK_SEQPACKET)
        link.send(json.dumps({"type": "hello", "version": 1, "tid": os.getpid(), **fields}).encode())
        link.recv(4096)
        return link

    def answer_dump(link, write):
        def serve():
            with socket.socket(fileno=socket.recv_fds(link, 4096, 1)[1][0]) as channel:
                try:
                    write(channel)
                except OSError:
                    pass
        threading.Thread(target=serve, daemon=True).start()

    def lingering_socket():
        # Its last close waits ten minutes, for data that nobody reads.
        server = socket.create_server(("127.0.0.1", 0))
        (lingering := socket.socket()).connect(server.getsockname())
        lingering.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 600))
        lingering.send(bytes(32 * MIB), socket.MSG_DONTWAIT)
        return server, lingering

    def can_open(path):
        try:
            os.close(os.open(path, os.O_RDONLY))
        except PermissionError:
            return False
        return True
"""


def user(rig, uid, *arguments):
    worker = rig.worker(*arguments, gpu=False)
    worker.run(CLIENT)
    worker.run(f"cuda = Cuda(); os.setgroups([]), os.setgid({uid}), os.setuid({uid}); cuda.init()")
    return worker


def is_guarding(rig):
    worker = rig.worker()
    return worker.run("code_of(cuda.alloc, GIB), code_of(cuda.alloc, 400 * GIB)") == [0, 2]


def test_a_user_sees_anothers_sizes_and_nothing_more(rig):
    rig.start()
    alice, bob = user(rig, ALICE, "--note=hunter2"), user(rig, BOB, "--own")
    alice.run("cuda.alloc(GIB), code_of(cuda.alloc, 400 * GIB)")
    rig.known(alice.pid), rig.known(bob.pid)
    status = wait_for(lambda: (seen := bob.run("request('status')")) and "--own" in json.dumps(seen) and seen)
    assert {process["pid"]: process["gpu_bytes"] for process in status["processes"]}[alice.pid] == GIB
    assert "hunter2" not in json.dumps(status) and "hunter2" in json.dumps(rig.status())

    for pid in (alice.pid, rig.daemon.pid, 1):
        assert "another user's" in bob.run(f"request('snapshot', {pid})")
    assert "only root" in bob.run("request('pause')") and not rig.status()["paused"]
    assert "id" in bob.run(f"request('snapshot', {bob.pid})")

    incident = rig.incident("refused", alice.pid, "refused")
    paths = [str(rig.artefact(incident, name)) for name in (".", "incident.json", "stacks.txt")]
    assert alice.run(f"[can_open(path) for path in {paths}]") == [True] * 3
    assert bob.run(f"[can_open(path) for path in {paths}]") == [False] * 3
    assert alice.run(f"[os.access(path, os.W_OK) for path in {paths}]") == [False] * 3
    with stopped(rig.daemon):
        for path in rig.state.rglob("*"):
            if path.is_file() and bob.run(f"can_open({str(path)!r})"):
                assert b"hunter2" not in path.read_bytes(), path


def test_a_bad_config_is_not_quoted_to_users_and_a_hook_to_nobody(rig):
    rig.start()
    bob = user(rig, BOB)
    reload(rig, 'protect.users = "hunter2"')
    assert "hunter2" in wait_for(lambda: rig.status()["missing"].get("config"))
    assert "hunter2" not in wait_for(lambda: bob.run("request('status')")["missing"].get("config"))
    reload(rig, 'hook.command = "curl https://example.org/hunter3"')
    rig.logged("no shell runs it")
    rig.stop()
    assert "hunter3" not in rig.log


def test_root_in_a_container_is_not_the_hosts_root(rig):
    rig.start()
    alice = user(rig, ALICE, "--note=hunter2")
    rig.known(alice.pid)
    contained = rig.worker(prefix=["unshare", "--pid", "--fork"], gpu=False)
    contained.run(CLIENT)
    status = contained.run("request('status')")
    assert alice.pid in [process["pid"] for process in status["processes"]] and "hunter2" not in json.dumps(status)
    for words in ("'pause'", f"'snapshot', {alice.pid}"):
        assert "on the host" in contained.run(f"request({words})")
    assert not rig.status()["paused"] and not rig.incidents()
    assert contained.run("request('limit', size=GIB)") == {"enforced": True}
    contained.run("""(link := register()).send(b'{"type": "signalled"}'); answer_dump(link, lambda _: None)""")
    assert rig.incident("snapshot").uid == 0


def test_a_shim_speaks_for_its_own_process_only(rig):
    rig.start()
    alice, bob = user(rig, ALICE), user(rig, BOB)
    bob.run(f"link = register(pid={alice.pid}, tid={alice.pid})")
    wait_for(lambda: rig.process(bob.pid).get("shim"))
    assert not rig.process(alice.pid)["shim"]
    for number in (signal.SIGUSR1, signal.SIGINT, signal.SIGKILL):
        bob.run(f"answer_dump(link, lambda channel: channel.sendall(b'signal {number}\\ndone\\n'))")
        assert rig.cli("snapshot", bob.pid).returncode == 0
    assert alice.run("'alive'") == bob.run("'alive'") == "alive"


@pytest.mark.parametrize(
    ("stream", "reason"),
    [
        ("[b'data ../../planted 1\\nx']", "malformed"),
        ("[b'data snapshot.pickle 99999999999\\n']", "malformed"),
        ("[b'x' * 100000]", "malformed"),
        ("iter(lambda: b'data snapshot.pickle 65536\\n' + bytes(65536), None)", "larger than the limit"),
    ],
    ids=["path", "length", "header", "endless"],
)
def test_a_dump_cannot_choose_a_path_or_pass_the_limit(rig, stream, reason):
    rig.start(config='dump.max_size = "4MiB"')
    bob = user(rig, BOB)
    bob.run(f"""
        answer_dump(link := register(), lambda c: [c.sendall(b'signal 0\\n'), [c.sendall(part) for part in {stream}]])
    """)
    record = json.loads(rig.cli("snapshot", bob.pid, "--json").stdout)
    artefacts = {artefact["name"]: artefact for artefact in record["artefacts"]}
    assert reason in artefacts["snapshot.pickle"]["reason"] and artefacts["stacks.txt"]["state"] == "present"
    rig.stop()
    assert sum(path.stat().st_size for path in rig.state.rglob("incidents/*/*")) < MIB
    assert not list(rig.folder.rglob("planted"))


def test_a_file_that_only_claims_to_be_libcuda_is_left_alone(rig):
    rig.start()
    (folder := rig.folder / "bob").mkdir()
    os.chown(folder, BOB, BOB)
    bob = user(rig, BOB)
    # Whatever now lies at its path, the daemon reads the file that is mapped.
    bob.run(f"""
        path = {str(folder / "libcuda.so.1")!r}
        with open(path, "w+b", 0) as file:
            file.write(b"junk" * 4096), os.unlink(path), os.mkfifo(path)
            ctypes.CDLL(None).mmap(None, 4096, 5, 2, file.fileno(), 0)
    """)
    wait_for(lambda: "not an ELF library" in rig.log)
    assert is_guarding(rig)


def test_bad_requests_are_refused_with_their_cause(rig):
    rig.start()

    def answer(data, close=False):
        with socket.socket(socket.AF_UNIX) as connection, short_path(rig.runtime, control.SOCKET) as address:
            connection.connect(address)
            connection.sendall(data)
            if close:
                connection.shutdown(socket.SHUT_WR)
            return json.loads(connection.makefile("rb").readline())

    assert "at most 4096 bytes" in answer(b"x" * 5000)["error"]
    assert "no request came" in answer(b'{"command":')["error"]
    assert "no command" in answer(b'{"command": "format"}\n')["error"]
    for data in (
        b"[" * 4000,
        b'{"command": "snapshot", "pid": -1}',
        b'{"command": "pause", "seconds": 1e999}',
        b"\xff",
    ):
        assert "malformed" in answer(data + b"\n")["error"]
    chance, whole = random.Random(1), b'{"command": "snapshot", "pid": 4000000}'
    for _ in range(300):
        cut = chance.randrange(len(whole))
        assert set(answer(whole[:cut] + chance.randbytes(2) + whole[cut + 2 :], close=True)) == {"error"}


@pytest.mark.alone
@pytest.mark.stress
def test_one_users_floods_leave_the_daemon_to_the_others(rig):
    rig.start()
    alice, bob = user(rig, ALICE), user(rig, BOB)
    assert "too many requests" in bob.run("silent = [connect('control.sock') for _ in range(40)]; request('status')")
    bob.run("""
        def flood(act):
            while not stop.is_set():
                try:
                    act()
                except (BrokenPipeError, ConnectionResetError):  # turned away
                    pass
                counts[act] = counts.get(act, 0) + 1
        def chatter():
            link = register()
            for _ in range(2000):
                link.send(b'{"type": "signalled"}')
        acts = [
            lambda: connect("control.sock").close(), lambda: request("status"),
            lambda: request("snapshot", os.getpid()),
            lambda: connect("shim.sock", socket.SOCK_SEQPACKET).send(bytes(9000)), chatter,
        ]
        stop, counts = threading.Event(), {}
        [threading.Thread(target=flood, args=(act,), daemon=True).start() for act in acts]
    """)
    hammers = [user(rig, BOB) for _ in range(3)]
    for hammer in hammers:
        hammer.start("while True: code_of(cuda.alloc, 400 * GIB)")
    for refusals in range(100, 1501, 100):  # each step has its own deadline, since a busy host is only slower
        wait_for(lambda least=refusals: rig.status()["gate"]["refused"] > least)
    assert alice.run("[code_of(cuda.alloc, n * GIB) for n in (1, 400, 1)]") == [0, 2, 0]
    assert "id" in alice.run(f"request('snapshot', {alice.pid})")
    assert rig.incident("refused", alice.pid).line
    assert rig.status()["gate"]["armed"]
    wait_for(lambda: bob.run("len(counts)") == 5, "every kind of flood to have had a turn")
    bob.run("stop.set()")
    assert all(rig.process(hammer.pid)["gpu_bytes"] == 0 for hammer in hammers)


@pytest.mark.parametrize("channel", ["control", "unread", "shim", "dump"])
def test_a_descriptor_that_is_slow_to_close_hangs_nothing(rig, channel):
    rig.start()
    bob = user(rig, BOB)
    bob.run("server, lingering = lingering_socket()")
    if channel == "dump":
        bob.run("link = register()")
        bob.run(f"(asking := threading.Thread(target=request, args=('snapshot', {bob.pid}))).start()")
    opening = {
        "shim": "register()",
        "dump": "socket.socket(fileno=socket.recv_fds(link, 4096, 1)[1][0])",
    }.get(channel, "connect('control.sock')")
    bob.run(f"connection = {opening}")
    with stopped(rig.daemon):  # so that the last close is the daemon's
        bob.run(f"""
            {"connection.send(bytes(5000))" * (channel == "unread")}
            socket.send_fds(connection, [b"?\\n"], [lingering.fileno()]), lingering.close()
        """)
    if channel == "dump":
        assert rig.incident("snapshot", bob.pid).artefacts[0].state == "present"
    assert is_guarding(rig) and rig.status()["gate"]["armed"]


def give_no_timers():
    def refuse(*_):
        raise OSError(errno.EAGAIN, "no timer")

    replace(libc, "SignalTimer", refuse)


def test_with_no_timer_to_be_had_clients_are_still_served(rig):
    rig.start(prefix=rig.altered(give_no_timers))
    bob = user(rig, BOB)
    bob.run("answer_dump(link := register(), lambda channel: channel.sendall(b'signal 0\\ndone\\n'))")
    assert "id" in bob.run(f"request('snapshot', {bob.pid})")


def test_one_users_incidents_do_not_keep_anothers_from_the_hook(rig):
    out, turnstile = rig.folder / "hooked", rig.folder / "turnstile"
    script = f"until test -e {turnstile}; do sleep 0.05; done; cat >> {out}"
    rig.start(config=f"dump.enabled = false\nhook.deadline = '5m'\nhook.command = ['/bin/sh', '-c', '{script}']")
    alice, bob = user(rig, ALICE), user(rig, BOB)
    for _ in range(announcer.MAX_WAITING + 2):
        bob.run("""
            if not (child := os.fork()):
                cuda.init()
                code_of(cuda.alloc, 400 * GIB)
                os._exit(0)
            os.waitpid(child, 0)
        """)
    wait_for(lambda: "The hook was skipped" in rig.log)
    alice.run("code_of(cuda.alloc, 400 * GIB)")
    wait_for(lambda: f"(PID {alice.pid}," in rig.log)
    turnstile.touch()
    wait_for(lambda: out.exists() and out.read_text().count("\n") >= 3)
    assert [json.loads(line)["uid"] for line in out.read_text().splitlines()[:3]] == [BOB, BOB, ALICE]


def test_a_users_crowd_of_processes_is_capped_and_read_in_turns(rig):
    rig.start(prefix=rig.with_figures(tracker, MAX_MEMBERS=200))
    alice, bobs = user(rig, ALICE), [user(rig, BOB), user(rig, BOB)]
    for bob in bobs:
        bob.run("children = [subprocess.Popen(['sleep', '600']) for _ in range(150)]")

    def members(uid):
        rows = (member for job in rig.status()["jobs"] for member in job["members"])
        return {row["pid"]: row["host_bytes"] for row in rows if proc.owner(row["pid"]) == uid}

    wait_for(lambda: len(members(BOB)) == 200)
    helper = alice.run("subprocess.Popen(['sleep', '600']).pid")
    wait_for(lambda: helper in members(ALICE))
    before = members(BOB)
    bobs[1].run("grown = b'x' * 64 * MIB")
    wait_for(lambda: members(BOB)[bobs[1].pid] > before[bobs[1].pid] + 60 * MIB)
    assert len(before) == 200
    bobs[0].run("[(child.kill(), child.wait()) for child in children]")
    wait_for(lambda: len(members(BOB)) == 152)


def test_shims_and_limited_jobs_are_capped_for_each_user(rig):
    rig.start(prefix=rig.with_figures(shims, MAX_SHIMS_PER_USER=3))
    alice, bob = user(rig, ALICE), user(rig, BOB)
    bob.run("links = [connect('shim.sock', socket.SOCK_SEQPACKET) for _ in range(4)]")
    assert bob.run("links[3].recv(1).hex()") == ""
    alice.run("link = register()")
    assert bob.run("links[0].recv(1).hex()") == ""  # it never said hello
    assert rig.process(alice.pid)["shim"]
    answers = bob.run(f"""
        def limited_job():
            reader, writer = os.pipe()
            if not os.fork():
                os.write(writer, json.dumps(request("limit", size=GIB)).encode()), time.sleep(600)
            time.sleep(0.02)  # under the rate limit
            return json.loads(os.read(reader, 999))
        [limited_job() for _ in range({budgets.MAX_BUDGETS_PER_USER + 1})]
    """)
    assert answers[:-1] == [{"enforced": True}] * 64 and "may have 64 limited jobs" in answers[-1]
    assert alice.run("request('limit', size=GIB)") == {"enforced": True}


def test_subordinate_uids_share_their_holders_limits(rig):
    (etc := rig.simulate().proc_root.parent / "etc").mkdir()
    (etc / "subuid").write_text(f"{BOB}:200000:65536\n")
    rig.start(config="incidents.max_count = 4")
    alice = user(rig, ALICE)
    own = {alice.run(f"request('snapshot', {alice.pid})")["id"] for _ in range(2)}
    for uid in range(200000, 200005):
        other = user(rig, uid)
        assert "id" in other.run(f"request('snapshot', {other.pid})")
    assert own < {incident.id for incident in rig.incidents()} and len(rig.incidents()) == 4

    bob = user(rig, BOB)
    crowd = f"silent = [connect('control.sock') for _ in range({MAX_CLIENTS_PER_USER})]"
    wait_for(lambda: other.run(crowd) or "too many requests" in bob.run("request('status')"))
    assert "processes" in alice.run("request('status')")


@pytest.mark.parametrize("helper", ["tracer", "nvml"])
def test_a_dead_helper_is_replaced(rig, helper):
    rig.worker()
    pid = rig.start()["helpers"][helper]
    os.kill(pid, signal.SIGKILL)

    def replaced():
        status = rig.status()
        return status["helpers"][helper] not in (None, pid) and status["gate"]["armed"] and status["nvml"]["available"]

    wait_for(replaced)
    assert is_guarding(rig) and not state_of(pid)


def test_a_log_that_nobody_reads_stalls_nothing(rig):
    os.mkfifo(pipe := rig.folder / "stalled")
    with open(os.open(pipe, os.O_RDWR | os.O_NONBLOCK), "r+b", 0) as ends:
        ends.write(bytes(fcntl.fcntl(ends, fcntl.F_GETPIPE_SZ)))
        rig.start(prefix=["sh", "-c", f'exec "$@" 2>{pipe}', "sh"])
        assert is_guarding(rig) and rig.incident("refused").line


def test_with_nowhere_to_keep_evidence_it_still_protects(rig):
    rig.state.write_text("a file, where a folder should be")
    assert "no evidence is kept" in rig.start()["missing"]["evidence"]
    assert is_guarding(rig)
    wait_for(lambda: "evidence: none was stored" in rig.log and "in code_of" in rig.log)


def break_the_scan():
    replace(NonGpuScan, "update", lambda *_: 1 / 0)


def test_a_fault_in_one_part_leaves_the_gate_working(rig):
    rig.start(prefix=rig.altered(break_the_scan))
    assert is_guarding(rig)
    rig.stop()
    assert rig.log.count("ZeroDivisionError") == 1
    (rig.folder / "daemon.log").unlink()


def test_a_second_daemon_is_turned_away(rig):
    rig.start()
    second = rig.cli("run", f"--only-under={os.getpid()}")
    assert second.returncode == 1 and "another gpu-watchdogd is using" in second.stderr
    assert is_guarding(rig)


def test_a_driver_that_blocks_its_readers_does_not_keep_a_pause_from_being_saved(rig):
    parameters = rig.simulate().proc_root / "driver/nvidia/params"
    parameters.parent.mkdir(parents=True)
    os.mkfifo(parameters)
    rig.start()
    assert rig.cli("pause").returncode == 0
    wait_for((rig.runtime / "paused").exists, "the pause to be saved")


def test_only_a_resume_that_ends_a_pause_is_logged(rig):
    rig.start()
    said = [rig.cli(command).stderr for command in ("resume", "pause", "resume")]
    rig.stop()
    assert (said[0], said[2]) == ("It was not paused.\n", "Resumed.\n")
    assert rig.log.count("Actions are resumed.") == 1


def leave_work_for_after_the_shutdown():
    def flush_and_leave_work(alerts):
        flush(alerts)
        asyncio.get_running_loop().call_soon(os.write, 2, b"ran after the shutdown\n")

    flush = replace(Alerts, "flush", flush_and_leave_work)


def test_nothing_runs_on_the_loop_after_the_shutdown(rig):
    rig.start(prefix=rig.altered(leave_work_for_after_the_shutdown))
    rig.stop()
    assert rig.daemon.returncode == 0
    assert "Stopped." in rig.log
    assert "ran after the shutdown" not in rig.log


def make_no_passes():
    async def run(_passes):
        pass

    replace(Passes, "run", run)


def test_asking_for_the_status_decides_nothing(rig):
    rig.start("--orphan-grace=0s", prefix=rig.altered(make_no_passes))
    tree = Tree(rig, STACKS["jupyter"])
    rig.known(tree["kernel"].pid)
    caught_up(rig)
    tree["top"].kill()
    caught_up(rig)
    assert (rig.status()["orphans"], rig.status()["incident_counts"]) == (0, {})
    assert tree["kernel"].alive and not rig.incidents()


def test_a_protection_that_can_match_nothing_is_pointed_out_to_root_until_it_is_mended(rig):
    rig.start(config='protect.names = ["vllm, hunter2"]')
    assert "'vllm, hunter2'" in rig.status()["missing"]["config_patterns"]
    assert "hunter2" not in json.dumps(user(rig, BOB).run("request('status')"))
    reload(rig, 'protect.names = ["vllm", "hunter2"]')
    wait_for(lambda: "config_patterns" not in rig.status()["missing"])
