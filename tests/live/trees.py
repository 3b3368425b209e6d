"""Real process trees in the shapes of the serving stacks. Only the GPU is simulated, and the titles are set by us."""

import contextlib
import os
import re
import shutil
import signal
import sys
from functools import partial

import psutil

from tests.live import tree_member
from tests.live.altered import replace
from tests.live.rig import DEADLINE_S, state_of, wait_for
from watchdogd.base import proc
from watchdogd.base.files import read_or_empty
from watchdogd.host import roles
from watchdogd.host.actions.scope import Scope
from watchdogd.host.actions.signals import Signaller

# The tests themselves may run under nohup, or in the background.
ATTACHED = ("env", "--default-signal=HUP,QUIT")


def forget_known_names():
    """Make the daemon recognise no launcher or worker by its name. It is for rig.altered()."""
    launchers = ["LAUNCHER", "TORCHRUN", "RANK_STARTER"]
    workers = ["WORKER_TITLE", "STACK_TITLE", "MULTIPROCESSING", "KERNEL", "OLLAMA_RUNNER"]
    for name in launchers + workers:
        replace(roles, f"{name}_PATTERN", re.compile("(?!)"))


def node(name, *children, **traits):
    """Describe one process of a tree. tree_member.py lists the traits."""
    return {"name": name, "children": list(children), **traits}


def system_program(rig, name):
    """Copy the interpreter to a file of that name, for a node's `python`. It finds this environment's packages."""
    home = rig.folder / "programs"
    if not home.exists():
        (home / "bin").mkdir(parents=True)
        (home / "lib").symlink_to(os.path.join(sys.prefix, "lib"))
        (home / "pyvenv.cfg").write_text(f"home = {os.path.dirname(os.path.realpath(sys.executable))}\n")
    return str(shutil.copy(sys.executable, home / "bin" / name))


def vllm(how="exec", **worker_traits):
    traits = {"mib": 64} | worker_traits
    workers = [node(f"w{i}", title=f"VLLM::Worker_TP{i}", how="fork", **traits) for i in range(2)]
    engine = node("engine", *workers, title="VLLM::EngineCore", how=how)
    return _under("vllm serve model", engine)


def lone_engine(**engine_traits):
    traits = {"title": "VLLM::EngineCore", "mib": 64} | engine_traits
    return _under("vllm serve model", node("engine", **traits))


def _under(words, *children, **traits):
    return node("top", *children, words=words, **traits)


STACKS = {
    "vllm": vllm(),
    "vllm forked": vllm("fork"),
    "vllm with a prefix": lone_engine(title="my-app::EngineCore_DP0"),
    "vllm-omni": _under(
        "vllm-omni serve model",
        node("stage", title="VLLM::StageEngineCoreProc_stage0_replica0_DP0", mib=64),
        node("diffusion", title="vLLM-Omni::DiffusionWorker", mib=64),
    ),
    "sglang": _under(
        "-m sglang.launch_server",
        node(
            "controller",
            *(node(f"s{i}", title=f"sglang::scheduler_DP{i}", how="fork", mib=64) for i in range(2)),
            title="sglang::data_parallel_controller",
        ),
    ),
    "ray": node("top", node("actor", title="ray::Trainer.fit", mib=64), title="/opt/ray/raylet --node_ip_address=x"),
    "ollama": node("top", node("runner", title="/usr/bin/ollama runner --port 1", mib=64), title="ollama serve"),
    "ollama with llama-server": node(
        "top", node("runner", title="llama-server --port 1", mib=64), title="/usr/bin/ollama serve"
    ),
    "jupyter": _under("-m jupyterlab", node("kernel", words="-m ipykernel_launcher", session=True, mib=64)),
    "fork": node("top", node("child", how="fork"), mib=64),
    "spawn": node("top", node("child", how="spawn", mib=64), mib=64),
    "forkserver": node("top", node("child", how="forkserver", mib=64), mib=64),
}


def walk(spec):
    yield spec
    for child in spec["children"]:
        yield from walk(child)


class Member:
    """A process by its identity, so that a reused PID is never mistaken for it."""

    def __init__(self, pid):
        self.pid = pid
        self.stat = proc.stat(pid)

    @property
    def alive(self):
        return bool(self.stat) and proc.is_running(self.pid, self.stat.start)

    def signal(self, number):
        return self.stat and Signaller(Scope(os.getpid())).send(self.stat, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        wait_for(lambda: not self.alive, f"{self.pid} to die")


class Tree:
    """Starts `spec` after `prefix`, or in a `shell` script as "$@". Its members are looked up by name."""

    def __init__(self, rig, spec, prefix=(), shell=None, **options):
        self.spec = spec
        self._members = {}
        self.folder = rig.folder / f"tree{next(rig.numbers)}"
        self.folder.mkdir()
        self.folder.chmod(0o777)
        words = tree_member.command(spec, self.folder)
        if shell:
            words = ["bash", "-c", shell, "bash", *words]
        self.process = rig.spawn([*ATTACHED, *prefix, *words], **options)

    def __getitem__(self, name):
        if name not in self._members:
            path = self.folder / f"{name}.pid"
            wait_for(path.exists, f"{name} to start", 4 * DEADLINE_S)  # it may import torch on a busy host
            self._members[name] = Member(int(path.read_text()))
        return self._members[name]

    @property
    def members(self):
        return [self[spec["name"]] for spec in walk(self.spec)]

    @property
    def living(self):
        return {spec["name"] for spec in walk(self.spec) if self[spec["name"]].alive}

    @property
    def whole(self):
        return all(member.alive for member in self.members)

    def ready(self):
        """Wait until every member has started."""
        assert self.whole
        return self

    def seen_by(self, rig):
        """Wait until the daemon has read every member."""
        self.ready()
        for spec in walk(self.spec):
            if "mib" in spec:
                rig.known(self[spec["name"]].pid)
        caught_up(rig)
        return self

    def client_of(self, name):
        """Connect to a member, and wait until it has taken the connection. A client that is left waiting is no use."""
        member = psutil.Process(self[name].pid)
        threads_before = member.num_threads()
        client = tree_member.connect(name, self.folder)
        wait_for(lambda: member.num_threads() > threads_before, f"{name} to take its client")
        return client

    def end(self):
        for member in self.members:
            member.kill()
        with contextlib.suppress(ProcessLookupError):
            self.process.kill()
        self.process.wait()


def caught_up(rig):
    """Wait until the daemon has read every process that it has met.

    Three threads read them, so one that is known says nothing of an earlier one, whose reader may have lost the CPU.
    """
    rig.status()
    marker = Tree(rig, node("marker", mib=1))
    rig.known(marker["marker"].pid)
    marker["marker"].kill()
    tids = proc.threads(rig.daemon.pid)
    # A thread that waited for the GIL at the first look has run by the second.
    for _ in range(2):
        for tid in tids:
            wait_for(partial(_is_asleep, rig.daemon.pid, tid), "the daemon's threads to rest")
    rig.status()


def _is_asleep(pid, tid):
    stat = proc.parse_stat(read_or_empty(f"/proc/{pid}/task/{tid}/stat"))
    return not stat or stat.state == "S"


@contextlib.contextmanager
def stopped(process):
    """Keep every thread of a child still. A running daemon renames its files under whoever walks its folders."""
    process.send_signal(signal.SIGSTOP)
    try:
        wait_for(lambda: {state_of(tid) for tid in proc.threads(process.pid)} == {"T"}, "every thread to stop")
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def gone(members):
    """Wait until all of these have ended."""
    wait_for(lambda: not any(member.alive for member in members), "the processes to end")


RANK = """
    import os, signal, sys
    from tests.live.tree_member import live
    live({"name": "rank" + os.environ["LOCAL_RANK"], "mib": 64}, sys.argv[1])
"""
TRAINER = """
    import os, sys, threading, torch
    from tests.live.tree_member import announce
    from tests.cuda import Cuda

    class Data(torch.utils.data.IterableDataset):
        def __iter__(self):
            announce(f"loader{torch.utils.data.get_worker_info().id}", sys.argv[1])
            if sys.argv[2] == "stuck":
                threading.Event().wait()
            yield 0

    cuda = Cuda()
    cuda.init()
    cuda.alloc(64 << 20)
    batches = iter(torch.utils.data.DataLoader(Data(), num_workers=2))
    announce("top", sys.argv[1])
    threading.Event().wait()
"""


class TorchTree(Tree):
    """Real torchrun with two ranks, or a trainer with two real DataLoader workers that are "stuck" or "idle"."""

    def __init__(self, rig, kind):
        self.folder = rig.folder / f"tree{next(rig.numbers)}"
        self.folder.mkdir()
        script = rig.write(f"{self.folder.name}/job.py", RANK if kind == "torchrun" else TRAINER)
        if kind == "torchrun":
            self.spec = node("top", node("rank0", mib=64), node("rank1", mib=64))
            flags = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", f"--log-dir={self.folder}"]
            command = [os.path.join(os.path.dirname(sys.executable), "torchrun"), *flags, script, self.folder]
        else:
            self.spec = node("top", node("loader0"), node("loader1"), mib=64)
            command = [sys.executable, script, self.folder, kind]
        self.process = rig.spawn(command)
        self._members = {"top": Member(self.process.pid)}
