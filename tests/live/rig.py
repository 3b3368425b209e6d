"""A real daemon, confined to this process's descendants, with real workers over the simulated GPU."""

import contextlib
import functools
import itertools
import json
import os
import re
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import psutil

import watchdogd
from tests.live.altered import set_figures
from tests.live.fork_server import ForkServer
from watchdogd.base import libc, proc
from watchdogd.base.errors import WatchdogError
from watchdogd.base.units import GIB
from watchdogd.demo.gpu import SimulatedGpu
from watchdogd.evidence import incidents
from watchdogd.kernel import layout
from watchdogd.protocol.control import Request, ask

SPARK_BYTES = 127600524 * 1024
# Deadlines only end a test that has failed. An emulated guest needs longer ones.
DEADLINE_S = float(os.environ.get("GPU_WATCHDOGD_TEST_DEADLINE", "30"))
POLL_S = 0.02
# A long wait looks less and less often. At POLL_S, answering `status` takes a daemon a tenth of a core.
SLOWEST_POLL_S = 0.05
SLOWEST_STATUS_POLL_S = 0.1
PUPPET = Path(__file__).with_name("puppet.py")
UNIT = Path(__file__).parents[2] / "systemd/gpu-watchdogd.service"
# The kernel spends a tenth of a start on clearing a ledger of the default size.
FEW_ALLOCATIONS = 16384
# Config for a test that only counts many verdicts. Each incident would start three helpers: for its stack, for its
# line's text and for its notice.
NO_EVIDENCE = "dump.enabled = false\nnotices.enabled = false\n"
# Beside the other tests, py-spy can take longer than the default 2 s to start, and the line is then lost.
PATIENT_WITH_STACKS = "gate.stack_deadline = '20s'\n"
FORK_SERVER = ForkServer()


def wait_for(condition, what="the condition", deadline_s=None):
    began_at = time.monotonic()
    while True:
        statuses_before = Rig.statuses_asked
        if value := condition():
            return value
        waited_s = time.monotonic() - began_at
        assert waited_s < (deadline_s or DEADLINE_S), f"waited in vain for {what}"
        slowest_s = SLOWEST_POLL_S if Rig.statuses_asked == statuses_before else SLOWEST_STATUS_POLL_S
        time.sleep(min(POLL_S + waited_s / 5, slowest_s))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def state_of(pid):
    """The kernel's state letter, or None once the process has ended."""
    stat = proc.stat(pid)
    return stat.state if stat and not stat.ended else None


def service_env():
    """Return the variables that the systemd unit sets."""
    return dict(re.findall(r"^Environment=(\w+)=(.*)$", UNIT.read_text(), re.MULTILINE))


@functools.cache
def why_no_probes():
    if not proc.in_host_pid_namespace():
        return "the probes need the host's PID namespace"
    try:
        with contextlib.ExitStack() as undo:
            layout.create_maps(16, undo)
    except OSError as error:
        return f"eBPF is not allowed here: {error}"
    return None


class Worker:
    def __init__(self, rig, command, **options):
        self._rig = rig
        self.process = rig.spawn(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, **options)
        self.pid = self.result()

    def start(self, source):
        """Begin a snippet. Returns the file that it runs from."""
        path = self._rig.write(f"snippet{next(self._rig.numbers)}.py", source)
        assert self.alive, f"the worker ended with {self.process.returncode}\n{self._rig.log}"
        self.process.stdin.write(json.dumps(str(path)).encode() + b"\n")
        return path

    def result(self):
        assert select.select([self.process.stdout], [], [], DEADLINE_S)[0], f"no answer\n{self._rig.log}"
        line = self.process.stdout.readline()
        assert line, f"the worker ended with {self.process.wait()}\n{self._rig.log}"
        reply = json.loads(line)
        assert "error" not in reply, reply["error"]
        return reply["value"]

    def run(self, source):
        """Run a snippet, and return the value of its last line."""
        self.start(source)
        return self.result()

    @property
    def alive(self):
        return self.process.poll() is None


class Rig:
    statuses_asked = 0  # by all rigs

    def __init__(self, loader="auto", quick=False):
        """A `quick` rig's daemons are mostly forked from fork_server.py, have a smaller ledger, and give py-spy 20 s.

        A benchmark does without that, to measure them as they ship. Only a daemon that is not forked gets the unit's
        variables.
        """
        libc.prctl(libc.PR_SET_CHILD_SUBREAPER, 1)
        self._before = set(psutil.Process().children(recursive=True))
        self.loader = loader
        self._quick = quick
        self._children = []
        # Not /tmp, which may be a tmpfs: a simulated managed range needs a disk.
        self.folder = Path(tempfile.mkdtemp(prefix="rig-", dir="/var/tmp"))
        self.folder.chmod(0o755)
        self.runtime, self.state = self.folder / "run", self.folder / "state"
        self.numbers = itertools.count()
        self.gpu = self.daemon = None
        self.final_log = ""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        self.final_log = self.log
        print(self.final_log)
        while left := self._own_processes():
            for process in left:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            psutil.wait_procs(left, timeout=DEADLINE_S)
        for child in self._children:
            with contextlib.suppress(OSError), child:
                pass
        if self.gpu:
            self.gpu.close()
        shutil.rmtree(self.folder)

    def _own_processes(self):
        """List the descendants that are younger than the rig, but for the fork server, which outlasts it."""
        descendants = psutil.Process().children(recursive=True)
        return [process for process in descendants if process not in self._before and process.pid != FORK_SERVER.pid]

    def simulate(self, available=100 * GIB, total=SPARK_BYTES, **options):
        """A simulated GPU on a simulated host, by default of a DGX Spark's size. total=None is the real host."""
        self.gpu = SimulatedGpu(self.folder / "gpu", host_total=total, host_available=total and available, **options)
        return self.gpu

    @property
    def env(self):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("TORCH_MEM_")}
        own = {"GPU_WATCHDOGD_RUNTIME_DIR": str(self.runtime), "PYTHONPATH": str(Path(watchdogd.__file__).parents[1])}
        return inherited | (self.gpu or self.simulate()).env | own

    @property
    def folders(self):
        config = self.folder / "config.toml"
        if not config.exists():
            config.touch()
        return [f"--config={config}", f"--runtime-dir={self.runtime}", f"--state-dir={self.state}"]

    def write(self, name, text):
        path = self.folder / name
        path.write_text(textwrap.dedent(text).strip() + "\n")
        return path

    def spawn(self, command, env=None, **options):
        options.setdefault("stdin", subprocess.DEVNULL)
        child = subprocess.Popen(list(map(str, command)), env=self.env | (env or {}), **options)
        self._children.append(child)
        return child

    def start(self, *flags, config="", env=None, prefix=(), only_under=None):
        """Start the daemon, and wait until it is ready."""
        if self._quick and "stack_deadline" not in config and "[gate]" not in config:
            config = PATIENT_WITH_STACKS + config
        self.write("config.toml", config)
        gpu = self.gpu or self.simulate()
        command = [*prefix, sys.executable, "-m", "watchdogd", "run", *self.folders, f"--loader={self.loader}"]
        command += [f"--only-under={only_under or os.getpid()}", f"--proc-root={gpu.proc_root}", *map(str, flags)]
        if self._quick and "max_allocations" not in config:
            command.append(f"--max-allocations={FEW_ALLOCATIONS}")
        # A wrapper such as setpriv, or a variable for the dynamic linker, acts only on a new program.
        needs_exec = env or command[:2] != [sys.executable, "-m"]
        with open(self.folder / "daemon.log", "ab") as log:
            if self._quick and not needs_exec:
                self.daemon = FORK_SERVER.start(command[2:], self.env, log)
            else:
                FORK_SERVER.stop()  # this daemon would not take it for a helper
                self.daemon = self.spawn(command, env=service_env() | (env or {}), stderr=log, start_new_session=True)

        def ready():
            assert self.daemon.poll() is None, self.log
            with contextlib.suppress(WatchdogError):  # a daemon that is not ready says so cheaply
                return ask(self.runtime, Request("status"), DEADLINE_S)

        return wait_for(ready, "the daemon to start", 4 * DEADLINE_S)

    def altered(self, change, *arguments):
        """Make a prefix for start() that first calls `change(*arguments)` in the daemon. See altered.py."""
        return [sys.executable, "-m", "tests.live.altered", change.__module__, change.__name__, json.dumps(arguments)]

    def with_figures(self, module, **figures):
        """Make a prefix for start() that gives some public constants of a module other values in the daemon."""
        return self.altered(set_figures, module.__name__, figures)

    def stop(self):
        if self.daemon and self.daemon.poll() is None:
            self.daemon.send_signal(signal.SIGCONT)
            self.daemon.terminate()
            self.daemon.wait(4 * DEADLINE_S)

    def worker(self, *arguments, prefix=(), gpu=True, **options):
        """A Python process with `cuda` initialised. `arguments` only show in its command line."""
        return Worker(self, [*prefix, sys.executable, PUPPET, *arguments, *["--no-gpu"] * (not gpu)], **options)

    def cli(self, command, *arguments, prefix=(), **options):
        words = [*prefix, sys.executable, "-m", "watchdogd", command, *self.folders, *map(str, arguments)]
        return subprocess.run(words, env=self.env, capture_output=True, text=True, timeout=4 * DEADLINE_S, **options)

    @property
    def log(self):
        """What the daemon has written so far. A thread writes it, so it lags behind every other effect."""
        path = self.folder / "daemon.log"
        return path.read_text() if path.exists() else ""

    def logged(self, *texts, times=1):
        """Wait for that many lines of the log that each hold all of the texts, and return the first."""

        def lines():
            found = [line for line in self.log.splitlines() if all(text in line for text in texts)]
            return found if len(found) >= times else None

        return wait_for(lines, f"{texts} in the log")[0]

    def status(self):
        Rig.statuses_asked += 1
        return ask(self.runtime, Request("status"), DEADLINE_S)

    def caught_up(self):
        """Wait until the daemon has, by itself, made a pass over the host as it is now. `status` never causes one."""

        def agree():
            status = self.status()
            return (
                status["gate"]["headroom_bytes"] == status["host"]["available_bytes"] - status["host"]["reserve_bytes"]
            )

        for change in (self.gpu.take, self.gpu.give):  # only a pass can follow this
            change(4096)
            wait_for(agree, "a pass of the decision loop")

    def process(self, pid):
        """The process's entry in status, or {}."""
        return next((process for process in self.status()["processes"] if process["pid"] == pid), {})

    def known(self, pid):
        """Wait until the daemon has read the process's details."""
        return wait_for(lambda: (entry := self.process(pid)).get("command") and entry.get("cgroup") and entry)

    def incidents(self, kind=None, pid=None):
        found = []
        for name in incidents.stored_ids(self.state):
            with contextlib.suppress(FileNotFoundError):
                found.append(incidents.read(self.state, name))
        return [i for i in found if kind in (None, i.kind) and pid in (None, i.pid)]

    def incident(self, kind, pid=None, action="", once=lambda incident: True):
        """Wait for an incident whose recorded action contains `action`, and of which `once` is true.

        A record is first stored with its cause and its stacks. The action, the count, a leak, and the name and command
        of a new process come in later writes, and the alert, the hook and the notice each in their own time.
        """

        def find():
            return next((each for each in self.incidents(kind, pid) if action in each.action and once(each)), None)

        return wait_for(find, f"a {kind} incident")

    def artefact(self, incident, name):
        return incidents.incidents_dir(self.state) / incident.id / name
