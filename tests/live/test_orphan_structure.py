"""Programs that no list names, judged by what they inherited from their parent and by what they do without it."""

import json
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest

from tests.live.rig import NO_EVIDENCE, state_of, wait_for
from tests.live.test_unnoticed import await_hold, end_hold, start_slow
from tests.live.trees import ATTACHED, Member, Tree, caught_up, forget_known_names, gone, lone_engine, node
from watchdogd.base import proc
from watchdogd.daemon.orphans import reaper
from watchdogd.host.model import GpuUse, Process
from watchdogd.host.orphans import find_orphans
from watchdogd.host.roles import Roles
from watchdogd.host.sensors import cgroups, connections
from watchdogd.host.sensors.activity import Activity
from watchdogd.host.sensors.details import Details
from watchdogd.host.sensors.listeners import WatchedSockets

CONFIG = f'{NO_EVIDENCE}stop.grace = "100ms"\n'
ENDED = "orphans"
DOUBTFUL = "doubtful"
DETACHED = "detached"


def child(**traits):
    return node("top", node("child", mib=8, **traits))


def with_a_fork(*siblings, **traits):
    return node("top", node("child", node("fork", how="fork"), mib=8, **traits), *siblings)


def rank(number, of=2):
    return {"LOCAL_RANK": str(number), "WORLD_SIZE": str(of)}


def ranks(**traits):
    first = node("child", env=rank(0), listens="tcp", mib=8, **traits)
    return node("top", first, node("peer", env=rank(1), calls="child", mib=8, **traits))


def front_end_and_engine():
    front_end = node("child", how="spawn", listens="tcp", chosen_port=True, calls="peer", mib=8)
    return node("top", front_end, node("peer", how="spawn", listens="tcp", mib=8))


# Each with its verdict where the daemon saw the parent killed, and where nobody did.
SCENES = {
    "given a pipe": (child(given="pipe"), ENDED, ENDED),
    "given a socket": (child(given="socket"), ENDED, ENDED),
    "with the shim": (child(given="pipe", shim=True), ENDED, ENDED),
    "given both ends of a pipe, as under make": (with_a_fork(given="both ends"), ENDED, DOUBTFUL),
    "given its input": (child(given="input"), ENDED, DOUBTFUL),
    "in its parent's session": (child(), ENDED, DOUBTFUL),
    "below a shell": (child(shell='"$@"; true', given="pipe"), ENDED, ENDED),
    "below a shell that collects its output": (child(shell='output=$("$@"); true'), ENDED, DOUBTFUL),
    "idle ranks": (ranks(), ENDED, ENDED),
    "spinning ranks": (ranks(works="computes"), ENDED, DOUBTFUL),
    "ranks in sessions of their own": (ranks(session=True), ENDED, DOUBTFUL),
    "an editor's kernel": (child(words="-m ipykernel_launcher", listens="tcp"), ENDED, ENDED),
    "a kernel that runs a cell": (child(words="-m ipykernel_launcher", works="computes"), DOUBTFUL, DOUBTFUL),
    "spinning": (child(given="pipe", works="computes"), ENDED, DOUBTFUL),
    "computing between checkpoints": (child(given="pipe", works="computes", saved=2), DOUBTFUL, DOUBTFUL),
    "computing, and only in its parent's session": (child(works="computes"), DOUBTFUL, DOUBTFUL),
    "with a heartbeat": (child(given="pipe", works="beats"), ENDED, ENDED),
    "reading": (child(given="pipe", works="reads"), DOUBTFUL, DOUBTFUL),
    "touching new memory": (child(given="pipe", works="touches"), DOUBTFUL, DOUBTFUL),
    "writing": (child(given="pipe", works="writes"), DOUBTFUL, DOUBTFUL),
    "a multiprocessing child at work": (child(how="spawn", works="reads"), DOUBTFUL, DOUBTFUL),
    "multiprocessing children that spin for each other": (
        ranks(how="spawn", works="computes", chosen_port=True, saved=2),
        ENDED,
        ENDED,
    ),
    "multiprocessing children with a port for clients": (front_end_and_engine(), ENDED, DOUBTFUL),
    "a server in its parent's session": (child(listens="tcp"), ENDED, DOUBTFUL),
    "a server under nohup that handles SIGHUP": (
        child(listens="tcp", prefix=["nohup"], reloads=True),
        DOUBTFUL,
        DOUBTFUL,
    ),
    "waiting for clients": (child(given="pipe", listens="tcp"), ENDED, DOUBTFUL),
    "waiting for local clients": (child(given="pipe", listens="unix"), ENDED, DOUBTFUL),
    "under nohup": (child(given="pipe", prefix=["nohup"]), DETACHED, DETACHED),
    "under setsid": (child(given="pipe", session=True), DETACHED, DETACHED),
    "in a script's background": (child(given="pipe", shell='"$@" &'), DETACHED, DETACHED),
    "a rank under nohup": (child(env=rank(0), prefix=["nohup"]), DETACHED, DOUBTFUL),
}


def start(rig, spec):
    return Tree(rig, spec, start_new_session=True, stdout=subprocess.DEVNULL)


def verdicts(rig):
    """Run `orphans --json`. Return the verdict on each member, by PID."""
    lists = json.loads(rig.cli("orphans", "--json", f"--only-under={os.getpid()}", check=True).stdout)
    found = {}
    for verdict, entries in lists.items():
        for entry in entries:
            found |= dict.fromkeys(entry["members"], verdict)
    return found


def reap(rig):
    done = rig.cli("reap", f"--only-under={os.getpid()}")
    assert done.returncode == int("Doubtful" in done.stdout), done.stdout + done.stderr
    return done.stdout


def suspected(rig, member, why=""):
    """Wait until the daemon reports a member as doubtful for that reason. Return whether it is still alive."""

    def is_reported():
        return any(f"(PID {member.pid}) holds" in line and why in line for line in rig.log.splitlines())

    wait_for(is_reported, why)
    return member.alive


def start_scenes(rig):
    """Start every scene, and a healthy twin that keeps its parent."""
    trees = {name: start(rig, spec) for name, (spec, _, _) in SCENES.items()}
    twin = start(rig, child(given="pipe")).ready()
    for tree in trees.values():
        tree.ready()
    return trees, twin


def outcomes(rig, trees):
    found = verdicts(rig)
    return {name: found[tree["child"].pid] if tree.living else ENDED for name, tree in trees.items()}


def test_the_daemon_ends_helpers_and_lists_all_others(rig):
    rig.start("--orphan-grace=1s", config=CONFIG)
    expected = {name: verdict for name, (_, verdict, _) in SCENES.items()}
    trees, twin = start_scenes(rig)
    caught_up(rig)
    for tree in trees.values():
        tree["top"].kill()
    for name, tree in trees.items():
        if expected[name] == ENDED:
            wait_for(lambda tree=tree: not tree.living, name)
        elif expected[name] == DOUBTFUL:
            assert suspected(rig, tree["child"]), name
    assert outcomes(rig, trees) == expected
    assert twin.whole
    for name, tree in trees.items():
        if expected[name] == DETACHED:
            assert f"(PID {tree['child'].pid})" not in rig.log, name


def test_reap_ends_helpers_and_lists_all_others_with_no_daemon(rig):
    rig.write("config.toml", CONFIG)
    expected = {name: verdict for name, (_, _, verdict) in SCENES.items()}
    trees, twin = start_scenes(rig)
    for tree in trees.values():
        tree["top"].kill()
    assert re.search(rf"left alone: \S+ \(PID {trees['spinning']['child'].pid}\)", reap(rig))
    assert outcomes(rig, trees) == expected
    assert twin.whole


WORKS_AND_ASKS = """
    import os, sys
    from tests.cuda import Cuda
    from tests.live import puppet, tree_member

    cuda = Cuda()
    cuda.alloc(8 << 20)
    while not os.path.exists(f"{sys.argv[1]}/ask"):
        tree_member.work("reads", "child", sys.argv[1])
    puppet.code_of(cuda.alloc, 400 << 30)
    while True:
        tree_member.work("reads", "child", sys.argv[1])
"""


def test_a_process_at_work_is_not_taken_for_unused_while_the_daemon_keeps_it_still(rig):
    start_slow(rig, "reap.orphan_grace = '1s'")
    script = rig.write("child.py", WORKS_AND_ASKS)
    parent = rig.worker(gpu=False, prefix=ATTACHED, start_new_session=True)
    words = [sys.executable, str(script), str(rig.folder)]
    busy = Member(parent.run(f"subprocess.Popen({words}, stdin=subprocess.DEVNULL, pass_fds=os.pipe()[:1]).pid"))
    rig.known(busy.pid)
    twin = start(rig, child(given="pipe")).seen_by(rig)
    parent.process.kill()
    assert suspected(rig, busy, "at work")
    (rig.folder / "ask").touch()
    await_hold(rig)
    twin["top"].kill()
    wait_for(lambda: not twin.living, "the idle twin to be reaped")
    end_hold(rig)
    rig.incident("refused", busy.pid, "was refused")
    assert busy.alive and not rig.incidents("orphan", busy.pid)


def test_a_parent_that_exits_cleanly_may_have_meant_to_leave_its_child(rig):
    rig.start("--orphan-grace=1s", config=CONFIG)
    clean, crashed = (start(rig, child() | {"then": "exit", "status": status}).seen_by(rig) for status in (0, 3))
    by_hand = start(rig, ranks() | {"then": "exit", "status": 0}).seen_by(rig)
    for tree in (clean, by_hand, crashed):
        tree["top"].signal(signal.SIGUSR2)
    assert "has ended with status 3" in rig.incident("orphan", crashed["child"].pid, "ended on").summary
    assert suspected(rig, by_hand["child"], "on purpose") and by_hand["peer"].alive
    assert verdicts(rig)[clean["child"].pid] == DETACHED


@pytest.mark.parametrize("kind", ["tcp", "unix"])
def test_even_a_known_worker_lives_for_as_long_as_it_has_a_client(rig, kind):
    rig.start("--orphan-grace=0s", config=CONFIG)
    engine = start(rig, lone_engine(listens=kind))
    unused = start(rig, lone_engine(listens=kind))
    group = start(rig, ranks())
    for tree in (engine, group, unused):
        tree.seen_by(rig)
    with engine.client_of("engine"), group.client_of("child"):
        for tree in (engine, group, unused):
            tree["top"].kill()
        gone(unused.members)
        assert suspected(rig, engine["engine"], "serves a client") and suspected(rig, group["peer"], "is connected")
        reap(rig)
        assert engine["engine"].alive and group.living == {"child", "peer"}
    reap(rig)
    gone([*engine.members, *group.members])


def test_a_worker_with_a_live_connection_or_input_is_somebody_elses(rig):
    rig.write("config.toml", CONFIG)
    queue = node("queue", listens="unix", session=True)
    caller = start(rig, node("top", queue, node("child", given="pipe", calls="queue", mib=8))).ready()
    fed = Tree(rig, child(given="pipe"), start_new_session=True, stdin=subprocess.PIPE).ready()
    stopped = start(rig, child(given="pipe")).ready()
    stopped["child"].signal(signal.SIGSTOP)
    for tree in (caller, fed, stopped):
        tree["top"].kill()
    reap(rig)
    assert caller["child"].alive and fed["child"].alive
    caller["queue"].kill()
    fed.process.stdin.close()
    reap(rig)
    assert not caller.living and not fed.living and stopped["child"].alive


def test_a_child_lives_while_the_program_that_made_its_pipes_does(rig):
    rig.write("config.toml", CONFIG)
    tree = start(rig, child(how="forkserver")).ready()
    Member(psutil.Process(tree["child"].pid).ppid()).kill()
    assert "connected to a process that lives on" in reap(rig) and tree.whole
    tree["top"].kill()
    reap(rig)
    assert not tree.living


def test_a_fork_server_that_no_name_gives_away_goes_with_its_workers_once_its_program_has(rig):
    rig.write("config.toml", CONFIG)
    nameless = [*rig.altered(forget_known_names), sys.executable, "-m", "watchdogd"]
    command = [*nameless, "reap", *rig.folders, f"--only-under={os.getpid()}"]
    tree = start(rig, child(how="forkserver")).ready()
    assert rig.spawn(command).wait() == 0
    assert tree.whole
    tree["top"].kill()
    assert rig.spawn(command).wait() == 0
    assert not tree.living


def test_a_job_whose_forks_share_a_pipe_that_another_process_may_write_to_is_left_alone(rig):
    rig.write("config.toml", CONFIG)
    tree = start(rig, with_a_fork(node("writer", how="fork"), given="pipe")).ready()
    tree["top"].kill()
    reap(rig)
    assert tree.living == {"child", "fork", "writer"}


def test_a_helper_may_finish_its_task_and_an_unknown_job_that_has_worked_is_never_ended(rig):
    rig.start("--orphan-grace=1s", config=CONFIG, prefix=rig.with_figures(reaper, LOOK_AGAIN_S=1))
    helper, unknown = (start(rig, child(works="reads", given=given)).seen_by(rig) for given in ("pipe", None))
    for tree in (helper, unknown):
        tree["top"].kill()
    for tree in (unknown, helper):
        assert suspected(rig, tree["child"])
        (tree.folder / "child.done").touch()
    wait_for(lambda: not helper.living, "the next look", deadline_s=90)
    reap(rig)
    assert unknown["child"].alive


def outlives_its_twin(rig, spared, twin):
    """Tell whether `spared` survives the daemon and `reap`, once its twin is ended. It lost its parent first."""
    gone(twin.members)
    wait_for(lambda: spared["child"].pid in verdicts(rig), "it to be listed")
    reap(rig)
    return all(member.alive for member in spared.members[1:])


def test_ranks_at_work_outlive_the_login_or_service_manager_that_started_them(rig):
    rig.start("--orphan-grace=1s", config=CONFIG)
    spec = ranks(works="computes", session=True)
    by_ssh, twin = (start(rig, spec | {"comm": comm}).seen_by(rig) for comm in ("sshd-session", "a-launcher"))
    for tree in (by_ssh, twin):
        tree["top"].kill()
    assert outlives_its_twin(rig, by_ssh, twin)


def test_ranks_at_work_outlive_a_gpu_program_that_exits_cleanly(rig):
    rig.start("--orphan-grace=1s", config=CONFIG)
    spec = ranks(works="computes") | {"mib": 8, "then": "exit"}
    clean, twin = (start(rig, spec | {"status": status}).seen_by(rig) for status in (0, 1))
    for tree in (clean, twin):
        tree["top"].signal(signal.SIGUSR2)
    assert outlives_its_twin(rig, clean, twin)


@pytest.mark.parametrize("env", [{"LOCAL_RANK": "1"}, rank(0, of=1)], ids=["to choose a GPU", "in a world of one"])
def test_a_job_at_work_is_no_rank_without_peers(rig, env):
    rig.start("--orphan-grace=1s", config=CONFIG)
    alone, twin = (start(rig, child(env=given, works="computes")).seen_by(rig) for given in (env, rank(0)))
    for tree in (alone, twin):
        tree["top"].kill()
    assert outlives_its_twin(rig, alone, twin)


@pytest.mark.parametrize(
    ("traits", "parent"),
    [({"given": "input"}, {"status": 1}), ({"how": "fork"}, {"status": 0, "mib": 8})],
    ids=["its input is at its end, as under cron", "a GPU program forked it and exited cleanly"],
)
def test_a_job_that_has_worked_may_rest(rig, traits, parent):
    rig.start("--orphan-grace=1s", config=CONFIG)
    exiting_parent = parent | {"then": "exit"}
    job = start(rig, child(works="computes", **traits) | exiting_parent).seen_by(rig)
    twin = start(rig, child(**traits) | exiting_parent).seen_by(rig)
    for tree in (job, twin):
        tree["top"].signal(signal.SIGUSR2)
    assert suspected(rig, job["child"])
    (job.folder / "child.done").touch()
    assert outlives_its_twin(rig, job, twin)


def test_an_orphan_lives_while_anything_below_it_was_detached(rig):
    rig.write("config.toml", CONFIG)
    specs = (node("top", node("child", node("job", session=own), given="pipe", mib=8)) for own in (True, False))
    spared, twin = (start(rig, spec).ready() for spec in specs)
    for tree in (spared, twin):
        tree["top"].kill()
    assert "below it was detached on purpose" in reap(rig)
    assert spared.living == {"child", "job"} and not twin.living


def test_the_work_of_a_child_that_came_and_went_between_looks_counts(rig):
    step = f"{sys.executable} -Sc 'import time\nwhile time.process_time() < 0.5: pass'"
    # A shell takes no CPU time to speak of in waiting for its child.
    script = f"kill -STOP $$; read line && {step}; kill -STOP $$"
    runner, twin = (rig.spawn(["sh", "-c", script], stdin=subprocess.PIPE) for _ in range(2))
    runner.stdin.write(b"\n")
    for shell in (runner, twin):
        shell.stdin.close()
        os.waitpid(shell.pid, os.WUNTRACED)
    stats = [proc.stat(shell.pid) for shell in (runner, twin)]
    listeners = WatchedSockets()
    before = connections.read(dict.fromkeys(stats), listeners)
    for shell in (runner, twin):
        shell.send_signal(signal.SIGCONT)
        os.waitpid(shell.pid, os.WUNTRACED)
    after = connections.read({stat: before[stat.pid] for stat in stats}, listeners)
    assert after[runner.pid].activity is Activity.WORKING and not after[twin.pid].activity


@pytest.mark.parametrize("number", [signal.SIGUSR2, signal.SIGSTOP], ids=["setsid", "stopped"])
def test_a_job_below_an_orphan_is_judged_as_it_is_now(rig, number):
    rig.start(config=CONFIG + "reap.orphan_grace = '1h'")
    spec = node("top", node("child", node("job", mib=8, then="setsid"), given="pipe"))
    changed, twin = (start(rig, spec).seen_by(rig) for _ in range(2))
    for tree in (changed, twin):
        tree["top"].kill()
    wait_for(lambda: str(changed["child"].pid) in (rig.state / "parentage.json").read_text(), "the loss to be seen")
    caught_up(rig)
    changed["job"].signal(number)
    if number == signal.SIGSTOP:
        wait_for(lambda: state_of(changed["job"].pid) == "T", "the job to stop")
    else:
        assert changed["job-detached"].alive
    rig.write("config.toml", CONFIG + "reap.orphan_grace = '1s'")
    rig.daemon.send_signal(signal.SIGHUP)
    assert outlives_its_twin(rig, changed, twin)


def found_under(comm, *units, leads_session=True):
    """Give a made-up PID 1 a child in each unit, eldest first. Return the PIDs of those that are listed."""
    own = proc.stat(os.getpid())
    first = Process(own._replace(pid=1, comm=comm, group=1, session=1), children=set())
    for pid, unit in enumerate(units, 2):
        stat = own._replace(pid=pid, start=pid, group=pid, session=pid if leads_session else 1, flags=0)
        placement = cgroups.Placement(f"/system.slice/{unit}")
        first.children.add(Process(stat, first, first, details=Details(("job",)), placement=placement, gpu=GpuUse()))
    return {orphan.root.pid for orphan in find_orphans(first.children, Roles())}


def test_what_a_service_left_behind_is_listed_and_the_service_is_not():
    assert found_under("systemd", "runner.service", "runner.service", "model.service") == {3}


def test_what_a_containers_init_adopted_is_listed_and_its_command_is_not():
    assert found_under("tini", None, None, leads_session=False) == {3}


POOL = """
    import os, signal, time
    for _ in range(32):
        time.sleep(0.02)  # so that the pipe is younger than its maker, and the workers differ in age
        os.pipe()
        if not os.fork():
            break
    os.write(1, b"%d\\n" % os.getpid())
    signal.pause()
"""


def test_a_look_at_a_pool_lists_the_descriptors_of_each_once(rig, monkeypatch):
    pool = rig.spawn([sys.executable, rig.write("pool.py", POOL)], stdout=subprocess.PIPE, start_new_session=True)
    workers = {int(pool.stdout.readline()) for _ in range(33)} - {pool.pid}
    listed = []
    real_listdir = os.listdir

    def listdir(path):
        listed.append(path)
        return real_listdir(path)

    monkeypatch.setattr(os, "listdir", listdir)
    connections.read(dict.fromkeys(map(proc.stat, workers)), WatchedSockets())
    folders = [path for path in listed if not path.endswith("/task")]
    assert len(folders) == len(set(folders))
