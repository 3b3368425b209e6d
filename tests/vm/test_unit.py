"""Every feature under the shipped unit's hardening, and then under kernel lockdown. Only the GPU is simulated."""

import json

import pytest

from tests.vm.harness.guest import Guest
from tests.vm.installed import installed_image
from tests.vm.scene import AS_WORKER, GPU, GPU_ENV, OURS, WORKLOADS, Stage, wait_for
from watchdogd.base.proc import cgroup_and_parents

MIB = 1 << 20
COMMAND = f"/usr/local/bin/{OURS}"
STATE = f"/var/lib/{OURS}"
SETTINGS = "reap.orphan_grace = '2s'\n"
# A daemon that is closing links takes seconds to die, and until then `start` finds the service active.
CRASH_AND_RESTART = f"""
killed=$(systemctl show -P MainPID {OURS})
systemctl kill -s KILL {OURS}
while [ "$(systemctl show -P MainPID {OURS})" = "$killed" ]; do sleep 0.1; done
systemctl start {OURS}
"""
# Its library is new to the daemon, and lies where the unit's own /tmp cannot see it.
SHIMMED = """
import os, sys, worker_shim
from watchdogd.demo.cuda import Cuda

def serve(cuda):
    print("pid", os.getpid(), flush=True)
    for line in sys.stdin:
        print("address", cuda.alloc(int(line)), flush=True)

worker_shim.arm()
cuda = Cuda(sys.argv[1])
cuda.init()
serve(cuda)
"""
LAUNCHER = """
import os, signal, setproctitle
from watchdogd.demo.cuda import Cuda

setproctitle.setproctitle("vllm serve model")
if not os.fork():
    setproctitle.setproctitle("VLLM::EngineCore")
    cuda = Cuda()
    cuda.init()
    cuda.alloc(16 << 20)
    print("pids", os.getppid(), os.getpid(), flush=True)
signal.pause()
"""
# A front end with two servers that no list names.
FRONT_END = """
import os, signal, socket
from watchdogd.demo.cuda import Cuda

if os.fork():
    signal.pause()  # The front end is left a zombie, since before Linux 6.15 only that shows how it ended.
for _ in range(2):
    if not os.fork():
        server = socket.create_server(("127.0.0.1", 0))
        cuda = Cuda()
        cuda.init()
        cuda.alloc(16 << 20)
        os.write(1, b"server %d %d %d\\n" % (os.getppid(), os.getpid(), server.getsockname()[1]))
        while True:
            server.accept()[0].close()
signal.pause()
"""
# It stops the whole service, and makes a call that is over its limit before the gate's lease runs out.
ABANDONED = f"""
import os, signal, sys
from watchdogd.demo.cuda import Cuda

cuda = Cuda()
cuda.init()
cuda.alloc(1 << 20)
print("pid", os.getpid(), flush=True)
sys.stdin.readline()
for pid in open("/sys/fs/cgroup/{OURS}.service/cgroup.procs"):
    os.kill(int(pid), signal.SIGSTOP)
cuda.alloc(256 << 20)
print("resumed", flush=True)
"""


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    with Guest(installed_image(), tmp_path_factory.mktemp("guest")) as guest:
        yield Stage(guest, config=SETTINGS)


@pytest.fixture(scope="module", params=["none", "integrity"])
def locked(stage, request):
    """Lockdown only ever tightens, so the order of this file matters. Secure Boot sets `integrity`."""
    if request.param != "none":
        stage.guest.run(f"echo {request.param} > /sys/kernel/security/lockdown")
    stage.use(OURS, SETTINGS)
    return stage


def script(guest, source, arguments="", prefix=AS_WORKER):
    (guest.share / "script.py").write_text(source)
    path = guest.run("f=$(mktemp --suffix=.py); install -m 644 /mnt/share/script.py $f; echo $f").stdout.strip()
    return guest.start(f"{GPU_ENV} {prefix} python {path} {arguments}; exit $?")


def entry(stage, pid):
    return next((process for process in stage.status()["processes"] if process["pid"] == pid), {})


def alert(guest, incident):
    query = f"journalctl -q --boot -o json GPU_INCIDENT={incident['id']}"
    return json.loads(wait_for(lambda: guest.run(query).stdout, "the alert").splitlines()[-1])


def test_a_full_or_read_only_disk_and_a_clock_jump_cost_only_the_history(stage):
    guest = stage.guest
    guest.run(f"systemctl stop {OURS}; mount -t tmpfs -o size=1M small {STATE}; cat /dev/zero > {STATE}/a; true")
    stage.use(OURS)
    with stage.scene() as scene:
        assert "No space left" in wait_for(lambda: stage.status()["missing"].get("recorder"), "the notice")
        assert scene.start("one_call").outcome() == "error 2"
        guest.run(f"rm {STATE}/a; date -s '3 days ago'")
        wait_for(lambda: "recorder" not in stage.status()["missing"], "the recorder to recover")
        guest.run("date -s '3 days'")
        last = json.loads(guest.run(f"{COMMAND} history --json --since=4d").stdout)[-1]
        assert stage.bystanders["server"].pid in [process["pid"] for process in last["processes"]]
        scene.assert_unharmed()
    guest.run(f"systemctl stop {OURS}; mount -o remount,ro {STATE}")
    stage.use(OURS)
    with stage.scene() as scene:
        assert "Read-only" in wait_for(lambda: stage.status()["missing"].get("recorder"), "the notice")
        assert scene.start("one_call").outcome() == "error 2"
        scene.assert_unharmed()
    guest.run(f"systemctl stop {OURS}; umount {STATE}")
    stage.use(OURS)


def test_systemds_watchdog_is_found_and_never_opened(stage):
    guest = stage.guest
    setting = "busctl set-property org.freedesktop.systemd1 /org/freedesktop/systemd1"
    setting += " org.freedesktop.systemd1.Manager RuntimeWatchdogUSec t"
    guest.run(f"{setting} 90000000")
    wait_for(lambda: stage.status()["recorder"]["watchdog"]["armed"], "the armed watchdog")
    assert stage.status()["recorder"]["watchdog"]["timeout_s"] == 90
    asked = guest.run("python -c 'from watchdogd.host.sensors.watchdog import *; print(from_systemd().timeout_s)'")
    assert asked.stdout == "90.0\n"
    holders = guest.run("find /proc/[0-9]*/fd -lname '/dev/watchdog*'", check=False).stdout.split()
    assert [path.split("/")[2] for path in holders] == ["1"]
    guest.run(f"{setting} 0")


def test_the_memory_minimum_is_in_force_and_the_helpers_have_their_rights(stage):
    guest = stage.guest
    drop_in = f"/etc/systemd/system/{OURS}.service.d/node.conf"
    # As NVML does, and inside the same sandbox.
    guest.run(f"printf '[Service]\\nExecStartPre=mknod /dev/nvidiactl c 195 255' > {drop_in}; systemctl daemon-reload")
    stage.use(OURS)
    guest.run(f"rm {drop_in} /dev/nvidiactl && systemctl daemon-reload")
    status = stage.status()
    assert int(guest.run(f"ps -o ni= {status['helpers']['tracer']}").stdout) == -15
    for cgroup in cgroup_and_parents(guest.run(f"cut -d: -f3 /proc/{status['pid']}/cgroup").stdout.strip())[:-1]:
        assert int(guest.run(f"cat /sys/fs/cgroup{cgroup}/memory.min").stdout) >= 96 * MIB


def test_a_reload_turns_on_the_metrics(stage):
    guest = stage.guest
    guest.run(f"echo 'metrics.enabled = true' >> /etc/{OURS}/config.toml && systemctl reload {OURS}")
    scrape = "busybox wget -qO- http://127.0.0.1:9467/metrics"
    assert "# TYPE " in wait_for(lambda: guest.run(scrape, check=False).stdout, "the metrics")
    assert guest.run(f"echo 'typo = 1' >> /etc/{OURS}/config.toml; systemctl reload {OURS}", check=False).status
    assert stage.status()["gate"]["armed"]


def test_the_ledger_outlasts_a_restart_and_a_crash_and_nothing_outlasts_a_stop(stage):
    guest = stage.guest
    programs = "cat /proc/[0-9]*/fdinfo/* 2>/dev/null | grep -c '^link_type:.*\\(perf\\|probe\\|raw_tracepoint\\)'"
    stage.use(OURS, SETTINGS)
    with stage.scene() as scene:
        job = scene.start("server 64")
        assert job.outcome() == "done"
        for restart in (f"systemctl restart {OURS}", CRASH_AND_RESTART):
            guest.run(restart, 300)
            assert entry(stage, job.pid)["kinds"]["device"] == 64 * MIB
        guest.run(f"systemctl stop {OURS}")
        wait_for(lambda: guest.run(programs, check=False).stdout == "0\n", "the probes to go")
        guest.run(f"systemctl start {OURS}", 300)
        assert wait_for(lambda: entry(stage, job.pid), "NVML")["kinds"]["device"] == 0 and not scene.dead_bystanders()


def test_bcc_finds_the_kernels_headers(stage):
    stage.use(OURS, "probes.loader = 'bcc'")
    status = stage.status()
    assert status["probes"]["loader"] == "bcc" and not status["missing"], status["missing"]


def test_a_call_is_refused_with_its_stack_and_the_journal_has_the_fields(locked):
    assert locked.status()["missing"] == {}
    with locked.scene() as scene:
        culprit = scene.start("one_call")
        assert culprit.outcome() == "error 2"
        incident = scene.incident("refused")
        fields = alert(locked.guest, incident)
        assert (fields["GPU_PID"], fields["GPU_USER"], fields["GPU_ALERT"]) == (str(culprit.pid), "worker", "refused")
        assert fields["GPU_LINE"].startswith(WORKLOADS) and fields["GPU_LINE"].endswith("one_call")
        explained = locked.guest.run(f"journalctl --catalog GPU_INCIDENT={incident['id']}").stdout
        assert f"gpu-watchdogd show {incident['id']}" in explained
        scene.assert_unharmed()


def test_a_user_with_a_late_library_gets_a_dump_from_the_shim(locked):
    guest = locked.guest
    library = guest.run(f"d=$(mktemp -d); chmod 755 $d; cp {GPU}/lib/libcuda.so.1 $d; echo $d/*").stdout.strip()
    with locked.scene() as scene:
        worker = script(guest, SHIMMED, library)
        pid = int(worker.expect(r"^pid (\d+)$")[1])
        wait_for(lambda: library in locked.status()["probes"]["libraries"], "the library's probes")
        worker.write(f"{32 * MIB}\n")
        worker.expect("^address")
        found = entry(locked, pid)
        assert (found["kinds"]["device"], found["shim"]) == (32 * MIB, True)
        guest.run(f"{AS_WORKER} {COMMAND} snapshot {pid}")
        incident = scene.incident("snapshot")
        reasons = {artefact["name"]: artefact["reason"] for artefact in incident["artefacts"]}
        assert "torch" in reasons["snapshot.pickle"]  # only the shim can know that there is none
        assert " in serve\n" in guest.run(f"{AS_WORKER} {COMMAND} show {incident['id']}").stdout
        assert f"({pid}, " in guest.run(f"{AS_WORKER} {COMMAND} history --pid {pid}").stdout
        worker.kill(group=True)
        scene.assert_unharmed()


def test_the_drivers_pool_is_reclaimed(locked):
    guest = locked.guest
    pools = "/sys/module/gpusim/parameters/pools"
    guest.run(f"echo 1 > {pools}")
    try:
        locked.use(OURS, SETTINGS)
        with locked.scene() as scene:
            size_mib = guest.meminfo()["MemAvailable"] * 2 // 3 // MIB
            for _ in range(2):
                job = scene.start(f"server {size_mib}")
                assert job.outcome() == "done"
                job.end()
            assert "from the driver's pools" in scene.journal()
            scene.assert_unharmed()
    finally:
        guest.run(f"echo 0 > {pools}; echo 2 > /proc/sys/vm/drop_caches")
        locked.use(OURS, SETTINGS)


def test_a_grower_is_stopped(locked):
    # This small guest's own floor has no room for the stack reader, whose pages would count as a further fall.
    locked.use(OURS, "memory.reserve = '128MiB'")
    with locked.scene() as scene:
        culprit = scene.start("managed")
        assert culprit.outcome() == "killed"
        incident = scene.incident("stopped", "ended")
        assert " in managed\n" in scene.artefact(incident, "stacks.txt")
        assert scene.artefact(incident, "kernel-stack.txt").count("+0x") > 1
        scene.assert_unharmed()
    locked.use(OURS, SETTINGS)


def test_an_orphan_is_reaped(locked):
    with locked.scene() as scene:
        launcher, engine = map(int, script(locked.guest, LAUNCHER).expect(r"^pids (\d+) (\d+)$").groups())
        wait_for(lambda: entry(locked, engine).get("command"), "the daemon to know the engine")
        locked.guest.run(f"kill -9 {launcher}")
        assert scene.incident("orphan", "ended")["details"]["ended"] == [engine]
        scene.assert_unharmed()


def test_a_leftover_server_is_reaped_unless_it_has_served_a_client(locked):
    guest = locked.guest
    locked.use(OURS, "reap.orphan_grace = '10s'")
    with locked.scene() as scene:
        front_end = script(guest, FRONT_END)
        launcher, used, port = map(int, front_end.expect(r"^server (\d+) (\d+) (\d+)$").groups())
        unused = int(front_end.expect(rf"^server \d+ (?!{used} )(\d+) \d+$")[1])
        wait_for(lambda: all(entry(locked, pid).get("command") for pid in (used, unused)), "the daemon to know them")
        guest.run(f"kill -9 {launcher}")

        def is_seen_to_serve():
            guest.run(f"bash -c ': < /dev/tcp/127.0.0.1/{port}'")
            losses = json.loads(guest.run(f"cat {STATE}/parentage.json").stdout)["losses"]
            return any(loss["pid"] == used and loss["history"][1] for loss in losses)

        wait_for(is_seen_to_serve, "a client to be noticed")
        assert scene.incident("orphan", "ended")["details"]["ended"] == [unused]
        guest.run(f"kill -9 {used}")
        scene.assert_unharmed()


def test_a_held_call_goes_on_when_the_whole_service_is_killed(locked):
    guest = locked.guest
    locked.use(OURS, "gate.process_limit = '200MiB'")
    with locked.scene() as scene:
        worker = script(guest, ABANDONED, prefix="")
        pid = int(worker.expect(r"^pid (\d+)$")[1])
        wait_for(lambda: entry(locked, pid).get("command"), "the daemon to know the worker")
        worker.write("\n")
        guest.run(f"until grep -q '^State:.T' /proc/$(systemctl show -P MainPID {OURS})/status; do sleep 0.1; done", 20)
        guest.run(f"echo 1 > /sys/fs/cgroup/{OURS}.service/cgroup.kill")
        worker.expect("^resumed$", 60)
        wait_for(lambda: "Ready." in scene.journal(), "the restart")
        assert (scene.dead_bystanders(), scene.incidents("postmortem")) == ([], [])


def test_under_the_strictest_lockdown_it_runs_and_says_what_is_missing(stage):
    stage.guest.run("echo confidentiality > /sys/kernel/security/lockdown")
    stage.use(OURS, SETTINGS)
    with stage.scene() as scene:
        status = stage.status()
        assert list(status["missing"]) == ["probes"] and "lockdown=integrity" in status["missing"]["probes"]
        server = stage.bystanders["server"].pid
        assert wait_for(lambda: entry(stage, server).get("gpu_bytes"), "NVML's figure") == 128 * MIB
        assert scene.start("leak").outcome() == "killed"
        assert " in leak\n" in scene.artefact(scene.incident("warning"), "stacks.txt")
        # NVML's figures come late, so this small guest may have no room left for a second stack.
        assert scene.incident("stopped", "ended")["line"]["function"] == "leak"
        scene.assert_unharmed()
