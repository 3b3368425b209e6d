"""`orphans` and `reap` on real process trees, over the simulated GPU. There is no daemon unless a test starts one."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.boards import make_tegra, nvmap_table, put
from tests.live.jobs import Guarded, exec_words
from tests.live.mps_control import StandIn
from tests.live.rig import DEADLINE_S, Rig, wait_for
from tests.live.trees import STACKS, Member, TorchTree, Tree, caught_up, lone_engine, node, system_program, vllm
from watchdogd.base.units import GIB, MIB
from watchdogd.commands.reap import causes
from watchdogd.commands.reap.survey import take_survey
from watchdogd.config import Config
from watchdogd.host.actions import mps
from watchdogd.host.sensors import nvmap, nvml_helper

CONTAINER = ["unshare", "--pid", "--fork", "--mount-proc"]
# The capability only lets it read this checkout and its Python.
NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
NOBODY += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
BIG = 20 << 10  # MiB, of which the simulated GPU backs none
LOADER = {"how": "fork", "comm": "pt_data_worker"}


@pytest.fixture
def rig(monkeypatch):
    """Make a rig even where the probes cannot load, since these commands need none."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with Rig() as rig:
        rig.write("config.toml", '[stop]\ngrace = "2s"\n[protect]\nnames = ["precious"]')
        yield rig


def words(rig, *arguments, under=None):
    flags = [f"--only-under={under or os.getpid()}", f"--proc-root={(rig.gpu or rig.simulate()).proc_root}"]
    return [sys.executable, "-m", "watchdogd", "reap", *rig.folders, *flags, *arguments]


def run(rig, *arguments, prefix=(), env=None, under=None):
    command = [*prefix, *words(rig, *arguments, under=under)]
    return subprocess.run(command, env=rig.env | (env or {}), capture_output=True, text=True, timeout=4 * DEADLINE_S)


def reap(rig, *arguments, **options):
    """Run `reap --json`. Return its report, with stderr and with the processes by PID added."""
    done = run(rig, "--json", *arguments, **options)
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    assert done.returncode == (0 if report["clean"] else 1), done.stderr
    return report | {"by_pid": {entry["pid"]: entry for entry in report["processes"]}, "stderr": done.stderr}


def orphans(rig):
    """Run `orphans --json`. Return the certain ones and the doubtful ones, each by PID."""
    done = rig.cli("orphans", "--json", f"--only-under={os.getpid()}", check=True)
    lists = json.loads(done.stdout)
    certain = {entry["pid"]: entry for entry in lists["orphans"]}
    doubtful = {entry["pid"]: entry for entry in lists["doubtful"]}
    return certain, doubtful


def abandoned(rig, spec, **options):
    """Start a tree, and kill its top process."""
    tree = Tree(rig, spec, **options).ready()
    tree["top"].kill()
    return tree


def test_a_job_under_exec_is_no_orphan_but_what_its_keeper_adopts_is(rig):
    guard = exec_words(rig, "--no-shim")
    runner = node("runner", title="ollama runner", mib=8)
    engine = node("engine", title="VLLM::EngineCore", mib=8)
    healthy = [Tree(rig, runner, prefix=guard), Tree(rig, engine, prefix=guard, shell='"$@"; true')]
    lost = abandoned(rig, lone_engine(), prefix=guard, shell='"$@"; sleep 600')
    assert all(tree.whole for tree in healthy)
    certain, doubtful = orphans(rig)
    assert list(certain) == [lost["engine"].pid]
    assert not doubtful


def test_a_name_in_a_path_or_an_option_makes_no_launcher_and_no_adopter(rig):
    child = node("child", how="spawn", mib=8)
    in_a_folder = Tree(rig, node("top", child, words="/srv/jupyter-lab/train.py"))
    scripted = Tree(rig, node("runner", title="ollama runner", mib=8), shell='"$@"; true')
    submitter = Tree(rig, node("top", node("server", session=True, mib=8), words="--launcher torchrun"))
    assert in_a_folder.whole and scripted.whole and submitter.whole
    assert orphans(rig) == ({}, {})
    found = take_survey(Config(runtime_dir=rig.runtime))
    assert not found.roles.worker_role(found.processes[submitter["server"].pid])


def test_all_ends_a_job_that_waits_for_the_memory_that_it_frees(rig):
    rig.simulate(model="discrete")
    holder = Tree(rig, node("x", mib=3 * BIG))["x"]
    waiting = Guarded(rig, "--need=50G").says("waiting")
    no_gpu = Guarded(rig).started()
    assert reap(rig, "--all")["by_pid"].keys() >= {holder.pid, waiting.process.pid}
    assert waiting.process.wait() == -signal.SIGTERM and "the job starts" not in waiting.messages
    assert no_gpu.finish() == 0


def test_on_a_jetson_sizes_come_from_nvmap_and_gpu_0_needs_no_nvml(rig):
    gpu = rig.simulate(available=7 * GIB, total=8 * GIB)
    gpu.libnvml.write_bytes(b"")
    make_tegra(gpu.folder / "sys")
    holder = Tree(rig, node("x", mib=8))["x"]
    camera = Tree(rig, node("x"))["x"]
    put(gpu.folder / "sys", nvmap.TABLE, nvmap_table([(b"python", holder.pid, 2 << 20), (b"camera", camera.pid, 64)]))
    report = reap(rig, "--all", "--gpus=0", "--clean-below=15%")
    assert {pid: entry["gpu_bytes"] for pid, entry in report["by_pid"].items()} == {holder.pid: 2 * GIB}
    assert (report["memory_model"], report["gpus"][0]["before_bytes"], report["clean"]) == ("unified", 2 * GIB, True)
    assert camera.alive and not holder.alive


def test_without_all_it_ends_the_orphans_that_it_lists_and_nothing_else(rig):
    # Nothing but a living parent shows that these two are workers.
    names = STACKS.keys() - {"jupyter", "ollama with llama-server"}
    lost = [*(Tree(rig, STACKS[name]) for name in sorted(names)), TorchTree(rig, "torchrun")]
    stubborn = Tree(rig, vllm(stubborn=True))
    loader = Tree(rig, node("top", node("worker", **LOADER), mib=32))
    unsure = Tree(rig, node("top", node("child", how="fork", mib=8)))
    desktop = node("x", python=system_program(rig, "Xorg"), mib=8)
    healthy = [Tree(rig, vllm(), shell='nohup "$@" >/dev/null &'), Tree(rig, desktop)]
    for tree in (*lost, stubborn, loader, unsure):
        tree.ready()["top"].kill()
    assert all(tree.whole for tree in healthy)

    certain, doubtful = orphans(rig)
    engine = certain[stubborn["engine"].pid]
    assert (engine["name"], engine["gpu_bytes"], engine["user"]) == ("VLLM::EngineCore", 128 * MIB, "root")
    assert engine["age_s"] > 0 and "engine process" in engine["reason"] and len(engine["members"]) == 3
    assert certain[loader["worker"].pid]["pinned_bytes"] >= 32 * MIB
    assert list(doubtful) == [unsure["child"].pid]
    listing, apart = rig.cli("orphans", f"--only-under={os.getpid()}").stdout.split("Doubtful")
    assert "VLLM::EngineCore" in listing and f"{unsure['child'].pid} " in apart

    members = {pid for entry in certain.values() for pid in entry["members"]}
    rehearsal = reap(rig, "--dry-run")["by_pid"]
    assert rehearsal.keys() == members and {entry["outcome"] for entry in rehearsal.values()} == {"would_end"}
    assert stubborn["engine"].alive

    report = reap(rig)
    assert not report["clean"] and report["by_pid"].keys() == members
    assert not any(tree.living for tree in (*lost, stubborn, loader))
    assert [report["by_pid"][stubborn[name].pid]["signal"] for name in ("engine", "w0")] == ["SIGTERM", "SIGKILL"]
    assert unsure["child"].alive and all(tree.whole for tree in healthy)
    assert "Dirty: a doubtful process holds 8.0 MiB of GPU memory" in run(rig).stdout
    unsure["child"].kill()
    assert reap(rig)["clean"]


def test_what_a_daemon_saw_settles_the_doubtful(rig):
    rig.start("--orphan-grace=1h")
    kernel = Tree(rig, STACKS["jupyter"])
    script = Tree(rig, node("top", node("engine", mib=8, works="writes")))
    for tree in (kernel, script):
        tree.seen_by(rig)["top"].kill()
    caught_up(rig)
    left = {kernel["kernel"].pid, script["engine"].pid}
    seen = rig.state / "parentage.json"
    wait_for(lambda: left <= {loss["pid"] for loss in json.loads(seen.read_text())["losses"]}, "both losses")
    certain, doubtful = orphans(rig)
    assert certain[kernel["kernel"].pid]["launcher"]["pid"] == kernel["top"].pid
    assert list(doubtful) == [script["engine"].pid]
    assert list(reap(rig)["by_pid"]) == [kernel["kernel"].pid] and script["engine"].alive


def test_all_ends_orchestrators_first_then_holders_and_engines(rig):
    rig.simulate(model="discrete")
    again = {"then": "restart its children"}
    suite = Tree(rig, node("top", node("pytest", node("test", mib=BIG), **again), words="test/run_suite.py", **again))
    custom = Tree(rig, node("top", node("test", mib=BIG), words="nightly.sh", **again))
    starting = [Tree(rig, node("top", words=text)) for text in ("vllm serve m", "-m sglang.bench_serving")]
    starting.append(Tree(rig, node("top", title="sglang::scheduler_TP0")))
    bystanders = [
        Tree(rig, node("top", words="run_tests.py")),
        Tree(rig, node("top", title="less vllm serve sglang.srt")),
        Tree(rig, node("top", comm="precious", mib=8)),
    ]
    for tree in (suite, custom, *starting, *bystanders):
        tree.ready()
    rehearsal = reap(rig, "--all", "--dry-run")
    assert not rehearsal["clean"] and "every GPU is a target" in rehearsal["stderr"] and suite.whole
    assert custom["top"].pid not in rehearsal["by_pid"]

    done = run(rig, "--all", "--gpus=0", "--orchestrator=nightly")
    assert (done.returncode, done.stderr) == (0, "")
    assert "Driver 580.0.0" in done.stdout and "40.0 GiB (50.0%) in use before, 8.0 MiB (0.0%) after" in done.stdout
    rows = {int(line.split()[0]): line for line in done.stdout.splitlines() if line.strip()[:1].isdigit()}
    doomed = [member for tree in (suite, custom, *starting) for member in tree.members]
    assert rows.keys() == {member.pid for member in (*doomed, bystanders[2]["top"])}  # so nothing was restarted
    assert ".py" in rows[suite["test"].pid]  # its script, and not just "python"
    assert "orchestrator" in rows[suite["top"].pid] and "ended on SIGTERM" in rows[suite["test"].pid]
    assert not any(member.alive for member in doomed) and all(tree.whole for tree in bystanders)


def test_all_spares_the_daemons_nvml_helper_which_only_has_the_gpu_open(rig):
    # A fork has its parent's descriptors and command line, and no memory of its own.
    helper = abandoned(rig, node("top", node("fork", how="fork"), words=f"-m {nvml_helper.__name__}", mib=8))
    other = abandoned(rig, node("top", node("fork", how="fork"), words="-m train", mib=8))
    reap(rig, "--all")
    assert helper["fork"].alive
    assert not other["fork"].alive


def test_it_checks_again_and_kills_again_until_the_gpu_is_clean(rig):
    rig.simulate(model="discrete")
    Tree(rig, node("top", node("test", mib=BIG), then="restart its children")).ready()
    held = Tree(rig, node("held", comm="precious", mib=BIG)).ready()
    reaper = rig.spawn(words(rig, "--all", "--json", "--timeout=1h"), stdout=subprocess.PIPE)
    seen = set()
    path = next(rig.folder.glob("tree*/test.pid"))

    def has_restarted_twice():
        seen.add(path.read_text())
        return len(seen) >= 3

    wait_for(has_restarted_twice, "two restarts")
    Member(int(path.with_name("top.pid").read_text())).kill()
    held.end()
    report = json.loads(reaper.communicate(timeout=DEADLINE_S)[0])
    assert report["clean"] and report["rounds"] >= 2


def test_other_gpus_and_other_containers_are_left_alone(rig):
    gpu = rig.simulate(model="discrete", devices=3)
    ours = [Tree(rig, vllm(gpus="0")), Tree(rig, lone_engine(gpus="2"))]
    ours.append(Tree(rig, node("top", node("worker", **LOADER), mib=8)))
    elsewhere = [
        Tree(rig, vllm(gpus="1")),
        Tree(rig, node("top", node("worker", **LOADER), gpus="1", mib=8)),
        Tree(
            rig, node("top", node("e", title="VLLM::EngineCore"), words="vllm serve"), env={"CUDA_VISIBLE_DEVICES": "1"}
        ),
    ]
    containers = [Tree(rig, spec, prefix=CONTAINER) for spec in (vllm(gpus="1"), node("top", words="vllm serve"))]
    orphan = abandoned(rig, lone_engine(gpus="1"))
    inside = []
    for tree in containers:
        assert tree.members
        inside += [Member(child.pid) for child in psutil.Process(tree.process.pid).children(recursive=True)]
    for tree in (*ours, *elsewhere):
        tree.ready()
    assert not reap(rig, "--gpus=0")["by_pid"]
    report = reap(rig, "--all", env={"CUDA_VISIBLE_DEVICES": f"0,{gpu.uuids[2]}"})
    assert report["clean"] and [entry["uuid"] for entry in report["gpus"]] == [gpu.uuids[0], gpu.uuids[2]]
    assert not any(tree.living for tree in ours) and "warning" not in report["stderr"]
    assert all(tree.whole for tree in elsewhere) and orphan["engine"].alive
    assert len(inside) == 5 and all(member.alive for member in inside)


def test_a_mig_device_is_cleaned_and_its_sibling_left(rig):
    gpu = rig.simulate(model="discrete")
    first, second = (Tree(rig, lone_engine(mib=BIG)).ready() for _ in range(2))
    (gpu.folder / "mig").mkdir()
    (gpu.folder / f"mig/{second['engine'].pid}").touch()
    (result,) = reap(rig, "--all", f"--gpus=MIG-{gpu.uuids[0]}/2/0")["gpus"]
    assert (result["total_bytes"], result["before_bytes"], result["after_bytes"]) == (40 * GIB, 20 * GIB, 0)
    assert first.whole and not second.living
    assert not reap(rig, "--all", f"--gpus={result['uuid']}")["by_pid"]


def test_a_value_that_cannot_be_resolved_never_widens_the_scope(rig):
    rig.simulate(devices=2)
    tree = Tree(rig, node("top", mib=8)).ready()
    for flags, variable in ((["--gpus="], "0"), (["--gpus=0,7"], "0"), ([], "GPU-51a"), ([], "0,none")):
        done = run(rig, "--all", *flags, env={"CUDA_VISIBLE_DEVICES": variable})
        assert done.returncode and not done.stdout and len(done.stderr.splitlines()) == 1, done.stderr
    assert "selects no GPU" in run(rig, "--all", env={"CUDA_VISIBLE_DEVICES": ""}).stdout
    done = run(rig, "--all", "--gpus=0", env={"GPU_WATCHDOGD_SIM_DIR": "/nonexistent"})
    assert (done.returncode, done.stdout) == (0, "This host has no NVIDIA GPU. There is nothing to reap.\n")
    assert tree.whole


def test_on_unified_memory_it_judges_by_gpu_processes_and_the_driver(rig):
    gpu = rig.simulate(available=120 * GIB)
    gpu.take(60 * GIB)  # other programs' own memory
    Tree(rig, node("top", mib=BIG)).ready()
    report = reap(rig, "--all")
    assert report["clean"] and report["memory_model"] == "unified" and report["gpus"][0]["before_bytes"] >= 20 * GIB
    gpu.take(30 * GIB, "driver")
    done = run(rig, "--all", "--timeout=0s")
    assert done.returncode == 1 and "the driver holds it" in done.stdout and done.stdout.endswith("Dirty.\n")
    assert reap(rig, "--all", "--clean-below=40GiB")["clean"]


def test_each_survivor_has_its_cause_as_an_ordinary_user(rig):
    rig.simulate(model="discrete")
    own = Tree(rig, node("top", mib=8), prefix=NOBODY)
    roots = Tree(rig, node("top", mib=BIG))
    container = Tree(rig, node("top", mib=8), prefix=CONTAINER)
    dead = abandoned(rig, node("top", node("worker", how="fork", comm="precious"), mib=8))
    assert own.whole and roots.whole and container["top"].pid == 1
    report = reap(rig, "--all", "--timeout=0s", prefix=NOBODY)
    assert not report["clean"] and not own.living and roots.whole
    assert {pid: entry["cause"] for pid, entry in report["by_pid"].items()} == {
        own["top"].pid: None,
        roots["top"].pid: "permission",
        psutil.Process(container.process.pid).children()[0].pid: "namespace",
        dead["top"].pid: "dead",
    }
    assert all(entry["remedy"] for entry in report["processes"] if entry["cause"])


def test_uninterruptible_sleep_is_told_from_a_slow_exit(rig):
    """No test can make a process unkillable, but a parent waits for vfork() in the same state."""
    worker = rig.worker(gpu=False)
    fifo = rig.folder / "fifo"
    stat = Member(worker.pid).stat
    os.mkfifo(fifo)
    assert causes.after_kill(stat) == causes.EXITING
    worker.start(
        f"os.posix_spawn('/bin/true', ['true'], {{}}, file_actions=[(os.POSIX_SPAWN_OPEN, 9, '{fifo}', 0, 0)])"
    )
    wait_for(lambda: causes.after_kill(stat) == causes.UNINTERRUPTIBLE)


def test_it_never_ends_its_ancestors_or_leaves_its_scope(rig):
    outside = Tree(rig, node("top", mib=8)).ready()
    caller = rig.worker("run_suite.py", "vllm", "serve")
    caller.run("cuda.alloc(MIB)")
    report = json.loads(
        caller.run(f"subprocess.check_output({words(rig, '--all', '--json', under=caller.pid)}, text=True)")
    )
    found = {entry["pid"]: entry["cause"] for entry in report["processes"]}
    assert found == {caller.pid: "ancestor", outside["top"].pid: "out_of_scope"} and outside.whole


def test_inside_a_container_it_cleans_that_container(rig):
    rig.simulate(model="discrete")
    hosts = Tree(rig, node("top", mib=BIG)).ready()
    init = rig.worker(prefix=CONTAINER)
    init.run("cuda.alloc(MIB)")
    job = "from tests.cuda import Cuda; c = Cuda(); c.init(); c.alloc(1 << 30); print(flush=True); input()"
    init.run(f"job = subprocess.Popen([sys.executable, '-c', {job!r}], stdin=-1, stdout=-1); job.stdout.readline()")
    command = words(rig, "--all", "--json", "--timeout=1s", under=1)
    report = json.loads(init.run(f"subprocess.run({command}, stdout=-1, text=True).stdout"))
    assert init.run("job.wait()") == -signal.SIGTERM and hosts.whole
    assert not report["clean"] and report["gpus"][0]["cause"] == "unlisted"


def test_mps_clients_are_detached_before_any_signal(rig):
    stand_in = StandIn(rig.folder / "bin")
    control = mps.Control(str(stand_in.program), str(rig.folder / "pipe"))
    control.start()
    orphan, neighbour = abandoned(rig, lone_engine())["engine"], Tree(rig, node("top", mib=8))["top"]
    stand_in.connect(control.pipe_folder, orphan.pid, neighbour.pid)
    stand_in.set("terminate_client", "fail")
    report = reap(rig, "--timeout=0s", env=stand_in.env)
    assert not report["clean"] and report["by_pid"][orphan.pid]["cause"] == "mps" and orphan.alive
    stand_in.set("terminate_client", None)
    assert reap(rig, env=stand_in.env)["by_pid"][orphan.pid]["mps_detached"]
    assert stand_in.record[-1]["client_was_alive"] and not orphan.alive
    assert control.clients(control.servers()[0]) == [neighbour.pid]


def test_orphans_with_odd_names_or_a_zombie_main_thread_are_listed_and_ended(rig):
    names = (") R 1 (", "a\nb", "x\xe2\x82", "\x1b[2J")
    odd = [node(f"odd{i}", how="spawn", comm=name, mib=8) for i, name in enumerate(names)]
    tree = abandoned(rig, node("top", node("engine", title="VLLM::EngineCore", zombie=True, mib=8), *odd, mib=8))
    wait_for(lambda: b") Z " in Path(f"/proc/{tree['engine'].pid}/stat").read_bytes())
    for done in (rig.cli("orphans", f"--only-under={os.getpid()}"), run(rig)):
        assert done.returncode == 0 and done.stdout.replace("\n", "").isprintable() and "a\\nb" in done.stdout
    assert not tree.living


def test_the_new_owner_of_a_listed_pid_is_never_signalled(rig):
    """In a PID namespace of its own, where the next PID can be chosen."""
    rig.simulate(model="discrete")
    init = rig.worker(prefix=CONTAINER, gpu=False)
    job = "import os, signal; from tests.cuda import Cuda; c = Cuda(); c.init(); c.alloc(1 << 30)\n"
    job += "os._exit(0) if os.fork() else signal.pause()"
    dead, reused = init.run(f"""
        job = subprocess.Popen([sys.executable, "-c", {job!r}])
        job.wait()
        with open("/proc/sys/kernel/ns_last_pid", "w") as file:
            file.write(str(job.pid - 1))
        innocent = subprocess.Popen(["sleep", "600"])
        job.pid, innocent.pid
    """)
    assert dead == reused
    report = json.loads(init.run(f"subprocess.check_output({words(rig, '--all', '--json', under=1)}, text=True)"))
    assert (report["gpus"][0]["before_bytes"], report["gpus"][0]["after_bytes"]) == (GIB, 0)
    assert init.run("innocent.poll()") is None and reused not in [entry["pid"] for entry in report["processes"]]


def test_a_dry_run_says_clean_only_if_it_would_end_nothing(rig):
    assert run(rig, "--all", "--dry-run").stdout.endswith("\nClean.\n")
    holder = Tree(rig, node("x", mib=8))["x"]
    said = run(rig, "--all", "--dry-run").stdout
    assert said.endswith("\n1 process would be ended.\n")
    assert "Clean" not in said
    assert holder.alive


def test_what_it_ends_is_in_the_system_log_and_what_it_leaves_is_not(rig):
    dev = rig.folder / "dev"
    dev.mkdir()
    (dev / "null").touch()
    own_dev = f'mount --bind /dev/null {dev}/null && mount --rbind {dev} /dev && exec "$@"'
    prefix = ["unshare", "--mount", "sh", "-c", own_dev, "sh"]
    holder = Tree(rig, node("x", mib=8))["x"]
    protected = Tree(rig, node("x", comm="precious", mib=8))["x"]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as log:
        log.bind(str(dev / "log"))
        reap(rig, "--all", "--dry-run", prefix=prefix)
        reap(rig, "--all", prefix=prefix)
        line = log.recv(4096).decode()
        with pytest.raises(BlockingIOError):
            log.recv(4096)
    assert "gpu-watchdogd[" in line
    assert "reap, run by user root, is ending" in line
    assert line.endswith(f"(PID {holder.pid}, user root). Role: holder. GPU memory: 8.0 MiB.")
    assert protected.alive
    assert not holder.alive
