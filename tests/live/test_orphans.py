"""The real daemon against real process trees, over the simulated GPU."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.live.rig import Rig, wait_for, why_no_probes
from tests.live.test_unnoticed import await_hold, end_hold, start_slow
from tests.live.trees import STACKS, Member, TorchTree, Tree, caught_up, gone, lone_engine, node, system_program, vllm
from watchdogd.base import libc
from watchdogd.base.units import GIB
from watchdogd.host.actions.scope import Scope
from watchdogd.host.actions.signals import Signaller

# Only a stubborn process uses up the grace. Any other needs some of it to exit on a busy machine.
QUICK = '[stop]\ngrace = "2s"\n'
SERVER = node("server", mib=64)


def orphan(rig, spec=None):
    tree = Tree(rig, spec or lone_engine()).seen_by(rig)
    tree["top"].kill()
    return tree


def a_whole_grace_period(rig):
    """Whatever the daemon would do to earlier processes, it has begun by the time that a later orphan is reaped."""
    engine = orphan(rig)["engine"]
    wait_for(lambda: not engine.alive, "the orphan to be reaped")


def assert_untouched(rig, *members):
    a_whole_grace_period(rig)
    for member in members:
        assert member.alive and not rig.incidents(pid=member.pid), rig.log


class TestOneDaemon:
    @pytest.fixture(scope="class")
    @staticmethod
    def rig():
        if reason := why_no_probes():
            pytest.skip(reason)
        config = '[reap]\nlaunchers = ["my_launcher"]\nworkers = ["my_worker"]\n[protect]\nnames = ["precious"]\n'
        with Rig() as rig:
            rig.start("--orphan-grace=200ms", config=QUICK + config)
            yield rig
        assert "internal error" not in rig.final_log

    def test_the_subtree_is_reaped_whoever_adopts_it(self, rig):
        by_us = Tree(rig, vllm(stubborn=True))
        by_a_program = Tree(rig, node("adopter", vllm(), subreaper=True))
        by_a_shell = Tree(rig, vllm(), prefix=subreaper(), shell='"$@"; read', stdin=subprocess.PIPE)
        healthy = Tree(rig, vllm())
        trees = [tree.seen_by(rig) for tree in (by_us, by_a_program, by_a_shell)]
        for tree in trees:
            tree["top"].kill()
        for tree in trees:
            incident = rig.incident("orphan", tree["engine"].pid, "3 processes ended")
            assert tree.living <= {"adopter"}
            assert incident.details["held_bytes"] == 128 << 20
            assert "holds 128.0 MiB of GPU memory (128.0 MiB of it in its children)" in incident.summary
            assert f"(PID {tree['top'].pid}) has ended" in incident.summary
            assert "tree_member.py" in rig.artefact(incident, "stacks.txt").read_text()
            assert ("SIGKILL" in incident.action) == (tree is by_us)
            assert not rig.incidents(pid=tree["w0"].pid)
        assert healthy.whole and by_a_program["adopter"].alive and by_a_shell.process.poll() is None

    def test_every_stacks_workers_and_configured_ones_are_reaped(self, rig):
        configured = node("top", node("worker", words="my_worker", mib=64), words="my_launcher")
        trees = [Tree(rig, spec) for spec in (*STACKS.values(), configured)]
        for tree in trees:
            tree.ready()
        assert_untouched(rig, *(member for tree in trees for member in tree.members))
        for tree in trees:
            tree["top"].kill()
        for tree in trees:
            gone(tree.members)

    def test_a_server_detached_on_purpose_is_never_an_orphan(self, rig):
        kernel = {"words": "-m ipykernel_launcher", "mib": 64}
        held_open = {"stdin": subprocess.PIPE}
        shells = [Tree(rig, spec, shell='nohup "$@" >/dev/null & read', **held_open) for spec in (vllm(), SERVER)]
        notebooks = [
            Tree(rig, node("kernel", child, **kernel))
            for child in (
                vllm(),
                SERVER,
                SERVER | {"session": True},
                SERVER | {"shell": 'nohup "$@" >/dev/null &'},
                SERVER | {"how": "double fork"},
            )
        ]
        others = [
            Tree(rig, vllm(), shell='nohup "$@" >/dev/null &'),
            Tree(rig, node("manager", vllm() | {"session": True}, comm="systemd", subreaper=True)),
            Tree(rig, node("manager", SERVER | {"session": True}, comm="systemd", subreaper=True)),
            # The shell's command line mentions torchrun, and its child leads a session as a rank does.
            Tree(rig, SERVER, shell='setsid "$@" & wait; torchrun x'),
            Tree(rig, lone_engine(shell='"$@"; true')),
            Tree(rig, node("server", title="sglang::router", mib=64), shell='nohup "$@" >/dev/null &'),
        ]
        trees = [tree.ready() for tree in (*shells, *notebooks, *others)]
        caught_up(rig)
        for tree in shells:
            tree.process.communicate(b"\n")
        notebooks[-1]["server-middle"].kill()
        for tree in notebooks:
            tree["kernel"].kill()
        kernels = {tree["kernel"] for tree in notebooks}
        assert_untouched(rig, *(member for tree in trees for member in tree.members if member not in kernels))

    def test_a_containers_first_process(self, rig):
        container = ["unshare", "--pid", "--fork", "--mount-proc"]
        own_program = node("top", node("engine", title="VLLM::EngineCore", mib=64), comm="uvicorn")
        trees = [Tree(rig, spec, prefix=container) for spec in (vllm(), own_program, SERVER)]
        inside = []
        for tree in trees:
            assert tree.members[0].pid == 1
            inside += [Member(child.pid) for child in psutil.Process(tree.process.pid).children(recursive=True)]
        caught_up(rig)
        for tree in trees:
            tree.process.kill()  # as when the runtime is restarted
        assert len(inside) == 7
        assert_untouched(rig, *inside)

    def test_in_tmux(self, rig):
        # The tmux server keeps this command line, torchrun and all.
        tmux = ["tmux", "-f", "/dev/null", "-S", rig.folder / "tmux", "new-session", "-d", "-s", "torchrun"]
        in_a_pane = Tree(rig, SERVER, prefix=tmux, shell='trap "" HUP; exec "$@"').seen_by(rig)
        stays = Tree(rig, vllm(), prefix=[*tmux[:4], rig.folder / "tmux2", "new-session", "-d"]).seen_by(rig)
        Member(psutil.Process(in_a_pane["server"].pid).ppid()).kill()
        assert_untouched(rig, *in_a_pane.members, *stays.members)

    def test_a_child_forked_just_before_its_parent_died(self, rig):
        heir = node("heir", how="fork", comm="pt_data_worker")
        tree = Tree(rig, node("top", mib=64, then="fork and die", heir=heir)).seen_by(rig)
        rig.daemon.send_signal(signal.SIGSTOP)  # so that it cannot see the fork
        tree["top"].signal(signal.SIGUSR2)
        gone([tree["top"]])
        assert tree["heir"].alive
        rig.daemon.send_signal(signal.SIGCONT)
        rig.incident("orphan", tree["heir"].pid, "ended on")

    def test_real_dataloader_workers_and_torchrun_ranks(self, rig):
        trees = {"DataLoader worker": TorchTree(rig, "stuck"), "torchrun rank": TorchTree(rig, "torchrun")}
        for tree in trees.values():
            tree.seen_by(rig)["top"].kill()
        for role, tree in trees.items():
            for worker in tree.members[1:]:
                assert role in rig.incident("orphan", worker.pid, "ended on").summary
            assert not tree.living

    def test_a_rank_that_is_a_script(self, rig):
        tree = orphan(rig, node("top", node("rank", shell='"$@"; true', session=True, mib=64), words="torchrun x"))
        gone(tree.members)

    def test_the_systems_own_holders_are_never_touched(self, rig):
        names = ("Xorg", "gnome-shell", "nvidia-persistenced", "nvidia-cuda-mps-control", "nvidia-cuda-mps-server")
        # Even where everything else about them says "worker".
        holders = [node(name, python=system_program(rig, name), title="VLLM::Worker", mib=8) for name in names]
        tree = orphan(rig, node("top", *holders, words="vllm serve"))
        assert_untouched(rig, *tree.members[1:])

    def test_odd_processes_are_reaped_like_any_other(self, rig):
        odd = [
            node(f"odd{i}", how="spawn", comm=name, mib=8) for i, name in enumerate((") R 1 (", "a\nb", "x\xe2\x82"))
        ]
        tree = orphan(rig, node("top", node("engine", title="VLLM::EngineCore", zombie=True, mib=8), *odd, mib=8))
        for member in tree.members[1:]:
            assert rig.incident("orphan", member.pid, "ended on").summary.isprintable()
        assert not tree.living

    def test_the_doubtful_are_reported_and_live(self, rig):
        tree = orphan(rig, node("top", node("child", how="fork", mib=64, works="writes")))
        notebook = orphan(
            rig,
            node(
                "top",
                node("kernel", vllm() | {"session": True, "name": "server"}, words="-m ipykernel_launcher"),
                words="-m jupyterlab",
            ),
        )
        assert_untouched(rig, tree["child"], *notebook.members[1:])
        rig.logged("below it was detached on purpose")
        rig.logged(f"(PID {tree['child'].pid}) holds 64.0 MiB of GPU memory and may be an orphan")

    def test_protection_holds_and_does_not_outlive_the_parent(self, rig):
        spared = orphan(rig, node("top", node("child", how="spawn", comm="precious", mib=64), mib=1))
        inherits = orphan(rig, node("top", node("child", how="spawn", mib=64), comm="precious", mib=1))
        gone(inherits.members)
        assert_untouched(rig, spared["child"])


def test_a_process_that_is_collected_between_two_signals_was_still_ended_by_the_first(rig, monkeypatch):
    victim = rig.spawn(["sleep", "1000"])
    send = libc.pidfd_send_signal
    stat = Member(victim.pid).stat
    signaller = Signaller(Scope(os.getpid()))
    monkeypatch.setattr(libc, "pidfd_send_signal", lambda *arguments: send(*arguments) or victim.wait())
    assert signaller.send(stat, signal.SIGTERM, signal.SIGCONT)
    assert not signaller.send(stat, signal.SIGTERM, signal.SIGCONT)


def subreaper():
    """A prefix that makes a command adopt orphans. The mark survives exec."""
    code = "import ctypes, os, sys; ctypes.CDLL(None).prctl(36, 1, 0, 0, 0); os.execvp(sys.argv[1], sys.argv[1:])"
    return [sys.executable, "-c", code]


@pytest.mark.alone
def test_the_grace_period_until_the_gate_needs_the_memory(rig):
    rig.simulate(available=10 * GIB)
    trainer = TorchTree(rig, "idle")
    rig.start("--orphan-grace=10m")
    trainer.seen_by(rig)["top"].kill()
    waiting = orphan(rig, lone_engine(mib=6 << 10, stubborn=True))
    # It looks like an orphan until it opens a session of its own, which nothing announces.
    late = orphan(rig, node("top", node("server", how="fork", mib=64, then="setsid"), words="-m ipykernel_launcher"))
    server = orphan(rig, node("top", node("child", how="fork", mib=64, listens="tcp")))  # a client may yet come
    unproven = orphan(rig, node("top", node("child", mib=64)))  # idle so far, which is all that speaks against it
    gone(trainer.members)
    caught_up(rig)
    assert not rig.incidents("orphan") and "orphan:" not in rig.log and waiting["engine"].alive

    late["server"].signal(signal.SIGUSR2)
    assert late["server-detached"].alive
    assert rig.worker().run("code_of(cuda.alloc, 6 * GIB)") == 0
    assert "The host needs the memory" in rig.incident("orphan", waiting["engine"].pid, "ended on").summary
    assert late["server"].alive and server["child"].alive and unproven["child"].alive
    assert len(rig.incidents("orphan")) == 1 and not rig.incidents("refused")


def test_an_orphan_goes_for_a_call_that_has_waited_behind_another_threads(rig):
    rig.simulate(available=10 * GIB)
    start_slow(rig, "gate.reclaim_deadline = '5s'\nreap.orphan_grace = '10m'\nstop.grace = '0s'")
    engine = orphan(rig, lone_engine(mib=6 << 10))["engine"]
    caught_up(rig)
    worker = rig.worker()
    worker.run("threading.Thread(target=code_of, args=(cuda.alloc, 400 * GIB)).start()")
    await_hold(rig)
    worker.start("code_of(cuda.alloc, 6 * GIB)")
    time.sleep(5.5)  # its own time for reclaim would be over, had that begun
    end_hold(rig)
    assert worker.result() == 0
    assert not engine.alive


def test_an_orphan_whose_dump_is_slow_goes_at_once_when_a_call_needs_its_memory(rig):
    start_slow(rig, "reap.orphan_grace = '1s'")
    engine = orphan(rig, lone_engine(mib=60 << 10))["engine"]
    await_hold(rig)
    worker = rig.worker()
    assert worker.run("code_of(cuda.alloc, GIB)") == 0 and engine.alive
    assert worker.run("code_of(cuda.alloc, 60 * GIB)") == 0 and not engine.alive
    end_hold(rig)
    rig.incident("orphan", engine.pid, "ended on")


def test_memory_that_comes_back_from_two_orphans_at_once_is_counted_once(rig):
    rig.start("--orphan-grace=1s", config=QUICK)
    workers = [node(name, mib=size, given="pipe") for name, size in (("small", 200), ("large", 300))]
    tree = Tree(rig, node("top", *workers), start_new_session=True).seen_by(rig)
    tree["top"].kill()
    returned = [
        rig.incident("orphan", tree[name].pid, "came back").details["returned_bytes"] for name in ("small", "large")
    ]
    assert returned == pytest.approx([200 << 20, 300 << 20], rel=0.2)


def test_orphans_older_than_the_daemon(rig):
    certain = Tree(rig, vllm())
    doubtful = Tree(rig, node("top", node("child", how="fork", mib=64)))
    healthy = [Tree(rig, vllm(), shell='nohup "$@" >/dev/null &'), Tree(rig, lone_engine() | {"words": "offline.py"})]
    for tree in (certain, doubtful):
        tree.ready()["top"].kill()
    rig.start("--orphan-grace=200ms", config=QUICK)
    assert "with no launcher" in rig.incident("orphan", certain["engine"].pid, "3 processes ended").summary
    wait_for(lambda: f"(PID {doubtful['child'].pid}) holds" in rig.log)
    assert_untouched(rig, doubtful["child"], *(member for tree in healthy for member in tree.members))


@pytest.mark.parametrize(
    ("flags", "config", "why"),
    [([], "[reap]\nenabled = false", "reaping is switched off"), (["--dry-run"], "", "this is a dry run")],
)
def test_an_orphan_is_only_reported_when(rig, flags, config, why):
    rig.start("--orphan-grace=0s", *flags, config=config)
    engine = orphan(rig)["engine"]
    rig.incident("orphan", engine.pid, f"would have been reaped, but {why}")
    rig.daemon.send_signal(signal.SIGHUP)  # a reload is no news about it
    rig.incident("orphan", orphan(rig)["engine"].pid, "would have been reaped")
    rig.stop()
    assert engine.alive and len(rig.incidents("orphan", engine.pid)) == 1


def test_only_under_leaves_other_orphans_alone(rig):
    inside = Tree(rig, node("root", lone_engine(), subreaper=True)).ready()
    rig.start("--orphan-grace=200ms", only_under=inside["root"].pid)
    outside = orphan(rig)
    inside.seen_by(rig)["top"].kill()
    rig.incident("orphan", inside["engine"].pid, "ended on")
    assert outside["engine"].alive and not rig.incidents(pid=outside["engine"].pid)


def test_a_worker_that_the_scopes_root_started_itself_is_no_orphan(rig):
    rig.start("--orphan-grace=0s")
    worker = rig.worker(gpu=False)
    worker.run("import setproctitle; setproctitle.setproctitle('VLLM::EngineCore'); cuda = Cuda(); cuda.alloc(MIB)")
    assert rig.known(worker.pid)["command"] == "VLLM::EngineCore"
    assert rig.status()["orphans"] == 0 and worker.run("code_of(cuda.alloc, MIB)") == 0
