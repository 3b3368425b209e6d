"""What part a process plays, judged by its name and command line."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from watchdogd.host.model import Process
from watchdogd.host.programs import SYSTEM_PROGRAMS

_SHELLS = frozenset(["sh", "bash", "dash", "ash", "zsh", "ksh", "mksh", "csh", "tcsh", "fish", "nu", "xonsh"])
# Programs that start unrelated jobs, matched on the kernel's 15 characters.
_HOSTS = re.compile(
    r"systemd|init|\(sd-pam\)|tmux(:.*)?|screen|SCREEN|zellij|sshd(-.*)?|mosh-server|login|crond?|atd|supervisord"
    r"|runsv|s6-(supervise|svscan)|containerd-shim.*|conmon|runc|crun|tini|docker-init|dumb-init|catatonit|slurmstepd"
    r"|jupyter-.*|jupyterhub.*|gnome-(shell|terminal.*|session.*)|gdm3?|gdm-.*|plasmashell|konsole|xterm|kitty"
    r"|alacritty|Runner\.Worker|gitlab-runner"
)
# They start one command, and adopt the rest.
_INITS = frozenset(["tini", "docker-init", "dumb-init", "catatonit"])
# They keep a container open as its PID 1, and start nothing.
_IDLERS = frozenset(["sleep", "tail", "cat", "pause"])
_NOTEBOOK_SERVER = re.compile(
    r"(^|[ /])(jupyter[- ](lab|notebook|server)|-m (jupyterlab|notebook|jupyter_server))( |$)"
)
_SHARED_RUNTIME = re.compile(r"(^|[ /])(raylet|dask([- ]cuda)?[- ]worker|-m distributed\.cli\.dask_worker)( |$)")
_LAUNCHER = re.compile(
    r"(^|[ /])(vllm(-omni)? serve|sglang serve|ollama serve|raylet|torchrun|deepspeed|accelerate launch)( |$)"
    r"|-m ?(vllm(_omni)?\.entrypoints|sglang(_omni)?\.|torch\.distributed\.(run|launch)|ipykernel)"
    r"|^[\w-]+::APIServer"
)
_TORCHRUN = re.compile(r"^pt_elastic$|(^|[ /])torchrun( |$)|-m ?torch\.distributed\.(run|launch)|accelerate launch")
_SERVER = re.compile(
    r"(^|[ /])((vllm(-omni)?|sglang) serve( |$)|sglang[./](launch_server|bench|data_parallel|srt))"
    r"|-m ?(vllm(_omni)?\.entrypoints|sglang\.(launch_server|bench|data_parallel|srt))|^[\w-]+::APIServer"
)
# Only a launcher starts these. vLLM lets its users change the prefix.
_WORKER_TITLE = re.compile(
    r"[\w-]+::(EngineCor|Worker|StageEngin|DiffusionWorker)|vLLM-Omni::Diff|sgl_diffusion::|ray::"
    r"|sglang::(schedul|detoken|data_pa)"
)
# The same stacks also title their front ends, which a user may start directly.
_STACK_TITLE = re.compile(r"(VLLM|vLLM-Omni|sglang)::(?!APIServer|router|server|http)")
_MULTIPROCESSING = re.compile(r"-c (import sys; )?from multiprocessing\.(spawn|forkserver) import")
_KERNEL = re.compile(r"-m ?ipykernel")
_RANK_STARTER = re.compile(r"-m ?deepspeed\.launcher\.launch")
_OLLAMA_RUNNER = re.compile(r"(ollama runner|ollama_llama_server)( |$)")
_PYTHON = re.compile(r"(python|pypy)[\d.]*t?")
_OPTION_WITH_VALUE = re.compile(r" --[\w-]+(=| (?!-))\S*")

KEEPER = "gpu-job-keeper"  # the parent and subreaper of a job under `exec`


@dataclass(frozen=True)
class Role:
    """A kind of worker that is known by name or by convention."""

    name: str
    certain: bool = False  # only a launcher starts such a process, so a missing launcher need not have been seen
    spins: bool = False  # it burns CPU and keeps ports open while it waits, so neither shows that it is in use


ENGINE = Role("an engine process", certain=True, spins=True)
LOADER = Role("a DataLoader worker", certain=True, spins=True)
RUNNER = Role("an Ollama runner", certain=True, spins=True)
ELASTIC_RANK = Role("a torchrun rank", certain=True, spins=True)
CHILD = Role("a multiprocessing child", certain=True)
RANK = Role("a rank", spins=True)
RANK_STARTER = Role("a launcher's starter of ranks", spins=True)
CONFIGURED = Role("a configured worker", spins=True)
KERNEL = Role("a notebook kernel")
FORK = Role("a forked worker")


def command(process: Process) -> str:
    return process.details.command if process.details and process.details.argv else process.stat.comm


def _program(process: Process) -> str:
    return command(process).partition(" ")[0].rpartition("/")[2]


def is_python(process: Process) -> bool:
    return bool(_PYTHON.fullmatch(_program(process)) or _PYTHON.fullmatch(process.stat.comm))


def invocation(process: Process) -> str:
    """What the process itself runs. `tmux new torchrun` and `grep "vllm serve"` only mention a launcher."""
    line = command(process).partition(" -- ")[0]
    if is_python(process):
        return _OPTION_WITH_VALUE.sub("", line)  # as does `--launcher torchrun`
    verb = line.split(" ")[1:2] if _program(process) in ("vllm", "vllm-omni", "sglang", "ollama", "dask") else []
    return " ".join([_program(process), *verb])


def is_shell(process: Process) -> bool:
    # A script takes its file's name as its own, so look at the interpreter too.
    return process.stat.comm in _SHELLS or _program(process).lstrip("-") in _SHELLS


def is_system_program(process: Process) -> bool:
    """Tell whether the process runs a display server, sshd or an NVIDIA daemon from a file that root owns."""
    executable = process.details.executable if process.details else None
    if executable is None:
        # It has not been read yet, or cannot be: a compositor with capabilities is closed even to its own user.
        return bool(SYSTEM_PROGRAMS.fullmatch(process.stat.comm))
    return executable.owner == 0 and bool(SYSTEM_PROGRAMS.fullmatch(executable.name))


def is_shared_runtime(process: Process) -> bool:
    """Tell whether each of the process's workers may serve another user or driver."""
    return bool(_SHARED_RUNTIME.search(invocation(process)))


def is_engine(process: Process) -> bool:
    """A titled process of a serving stack."""
    return bool(_WORKER_TITLE.match(command(process)) or _STACK_TITLE.match(command(process)))


def is_server(process: Process) -> bool:
    """The front end of vLLM or SGLang."""
    return bool(_SERVER.search(invocation(process)))


def is_kernel(process: Process) -> bool:
    return bool(_KERNEL.search(invocation(process)))


def runs_kernels(process: Process) -> bool:
    return process.stat.comm.startswith("jupyter-") or bool(_NOTEBOOK_SERVER.search(invocation(process)))


def _is_torchrun(process: Process) -> bool:
    return any(_TORCHRUN.search(name) for name in (process.stat.comm, invocation(process)))


@dataclass(frozen=True)
class Roles:
    launchers: Sequence[re.Pattern[str]] = ()
    workers: Sequence[re.Pattern[str]] = ()
    scope_root: int | None = None

    def hosts_jobs(self, process: Process) -> bool:
        """No job reaches across such a process."""
        stat = process.stat
        return bool(
            stat.pid == self.scope_root
            or (stat.pid == 1 and not process.used_gpu and not self.is_launcher(process))
            or _HOSTS.fullmatch(stat.comm)
            or _NOTEBOOK_SERVER.search(invocation(process))
            or (is_shell(process) and stat.terminal_group > 0 and stat.pid == stat.session)
        )

    def is_launcher(self, process: Process) -> bool:
        if _is_torchrun(process) or is_engine(process) or _LAUNCHER.search(invocation(process)):
            return True
        return any(pattern.search(command(process)) for pattern in self.launchers)

    def starts_workers(self, process: Process) -> bool:
        if self.is_launcher(process):
            return True
        return not is_shell(process) and (process.used_gpu or bool(_NOTEBOOK_SERVER.search(invocation(process))))

    def worker_role(self, process: Process) -> Role | None:
        line, stat, parent = command(process), process.stat, process.first_parent
        leads_session = stat.pid == stat.session
        if parent and leads_session and _is_torchrun(parent) and not _is_torchrun(process):
            return ELASTIC_RANK  # with --no-python, it may be a shell
        if is_shell(process):
            return self._rank(process)
        if is_engine(process):
            return replace(ENGINE, certain=bool(_WORKER_TITLE.match(line)))
        if any(pattern.search(line) for pattern in self.workers):
            return CONFIGURED
        if stat.comm == "pt_data_worker" and stat.forked:
            return LOADER
        if _OLLAMA_RUNNER.match(invocation(process)):
            # A script can start one too, and a shell rarely adopts unless it is a container's first process.
            scripted = parent and is_shell(parent) and not (parent.details and parent.details.namespace_init)
            return replace(RUNNER, certain=not scripted)
        if parent and invocation(process) == "llama-server" and invocation(parent) == "ollama serve":
            return RUNNER
        if not stat.forked and (is_kernel(process) or _RANK_STARTER.search(invocation(process))):
            return KERNEL if is_kernel(process) else RANK_STARTER
        if rank := self._rank(process):
            return rank
        if leads_session or forked_to_detach(process):
            return None
        if _MULTIPROCESSING.search(line):
            return CHILD
        return FORK if stat.forked and is_python(process) else None

    def _rank(self, process: Process) -> Role | None:
        """Whatever a rank starts has its variables too, so they count only where the parent had others."""
        details, parent = process.details, process.first_parent
        if not details or not details.rank or not parent or process.stat.forked or self.is_launcher(process):
            return None
        if is_kernel(parent) or not parent.details or parent.details.rank == details.rank:
            return None
        if process.stat.session != process.pid:
            return CHILD if _MULTIPROCESSING.search(command(process)) else RANK
        if parent.used_gpu:
            return None  # it may have set them for itself, which /proc does not show
        by_torchrun = "TORCHELASTIC_RUN_ID" in details.rank and details.argv[1:2] == ("-u",)
        return ELASTIC_RANK if by_torchrun else RANK

    def collects_orphans(self, process: Process) -> bool:
        """Whether the kernel hands orphans to it. /proc does not show which processes asked for that."""
        first = process.pid == 1 or bool(process.details and process.details.namespace_init)
        known = first or process.pid == self.scope_root or process.stat.comm == "systemd"
        return known and self.adopts(process)

    def adopts(self, process: Process) -> bool:
        """Whether a worker under this process must have been handed to it."""
        if process.used_gpu or self.is_launcher(process) or _NOTEBOOK_SERVER.search(invocation(process)):
            return False
        if process.pid == self.scope_root or process.stat.comm in (KEEPER, *_IDLERS):
            return True
        if process.pid == 1 and not is_shell(process):
            return bool(_HOSTS.fullmatch(process.stat.comm))  # anything else may be a container's main program
        if self.hosts_jobs(process):
            return True
        # A launcher may start its workers through a shell. Under a keeper, orphans go to the keeper.
        for above in (process, *process.ancestors()):
            if not is_shell(above):
                return above is not process and above.stat.comm != KEEPER and not self.starts_workers(above)
        return True

    def was_adopted(self, process: Process, parent: Process) -> bool:
        """Whether this parent cannot have started the process, unless as its main command."""
        stat = process.stat
        if parent.stat.comm in (KEEPER, *_INITS, *_IDLERS):
            return True
        # A child is born into its parent's session, and can leave it only for one of its own.
        return stat.session not in (stat.pid, parent.stat.session) and not self.starts_workers(parent)


def is_main_command(process: Process, parent: Process) -> bool:
    """The eldest child of a program that starts one command, and adopts the rest."""
    return parent.stat.comm in (KEEPER, *_INITS) and _is_eldest(process, parent.children or ())


def is_service(process: Process, manager: Process) -> bool:
    """The manager's eldest child in a service's unit. The others are what that one left behind."""
    unit = _unit(process)
    return unit.endswith(".service") and _is_eldest(process, (c for c in manager.children or () if _unit(c) == unit))


def _unit(process: Process) -> str:
    return (process.placement and process.placement.unit) or ""


def _is_eldest(process: Process, among: Iterable[Process]) -> bool:
    return process is min(among, key=lambda other: (other.stat.start, other.pid), default=process)


def forked_to_detach(process: Process) -> bool:
    """The double fork: a fork opens a session, forks again and leaves."""
    parent = process.first_parent
    return bool(parent and process.stat.forked and parent.stat.forked and process.stat.session == parent.pid)
