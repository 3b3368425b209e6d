"""Judges what part a process plays, from its name, its command line and its place in the tree.

A host of jobs, such as sshd or tmux, starts work that is unrelated. A launcher, such as torchrun or vLLM's server,
starts workers that are of no use without it. Jobs are grouped and orphans are found by these roles.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from watchdogd.host.model import Process
from watchdogd.host.programs import PYTHON, SYSTEM_PROGRAMS

_SHELLS = frozenset(["sh", "bash", "dash", "ash", "zsh", "ksh", "mksh", "csh", "tcsh", "fish", "nu", "xonsh"])
# Programs that start unrelated jobs, matched on the kernel's 15 characters.
_HOSTS = re.compile(
    r"systemd|init|\(sd-pam\)|tmux(:.*)?|screen|SCREEN|zellij|sshd(-.*)?|mosh-server|login|crond?|atd|supervisord"
    r"|runsv|s6-(supervise|svscan)|containerd-shim.*|conmon|runc|crun|tini|docker-init|dumb-init|catatonit|slurmstepd"
    r"|jupyter-.*|jupyterhub.*|gnome-(shell|terminal.*|session.*)|gdm3?|gdm-.*|plasmashell|konsole|xterm|kitty"
    r"|alacritty|Runner\.Worker|gitlab-runner"
)
# A container's init starts one command, and adopts the rest.
_INITS = frozenset(["tini", "docker-init", "dumb-init", "catatonit"])
# These keep a container open as its PID 1, and start nothing.
_IDLERS = frozenset(["sleep", "tail", "cat", "pause"])
_NOTEBOOK_SERVER = re.compile(
    r"(^|[ /])(jupyter[- ](lab|notebook|server)|-m (jupyterlab|notebook|jupyter_server))( |$)"
)
_WITH_SUBCOMMANDS = frozenset(["vllm", "vllm-omni", "sglang", "ollama", "dask"])
_SHARED_RUNTIME = re.compile(r"(^|[ /])(raylet|dask([- ]cuda)?[- ]worker|-m distributed\.cli\.dask_worker)( |$)")
LAUNCHER_PATTERN = re.compile(
    r"(^|[ /])(vllm(-omni)? serve|sglang serve|ollama serve|raylet|torchrun|deepspeed|accelerate launch)( |$)"
    r"|-m ?(vllm(_omni)?\.entrypoints|sglang(_omni)?\.|torch\.distributed\.(run|launch)|ipykernel)"
    r"|^[\w-]+::APIServer"
)
TORCHRUN_PATTERN = re.compile(
    r"^pt_elastic$|(^|[ /])torchrun( |$)|-m ?torch\.distributed\.(run|launch)|accelerate launch"
)
_SERVER = re.compile(
    r"(^|[ /])((vllm(-omni)?|sglang) serve( |$)|sglang[./](launch_server|bench|data_parallel|srt))"
    r"|-m ?(vllm(_omni)?\.entrypoints|sglang\.(launch_server|bench|data_parallel|srt))|^[\w-]+::APIServer"
)
# The titles of processes that only a launcher starts. vLLM lets its users change the prefix.
WORKER_TITLE_PATTERN = re.compile(
    r"[\w-]+::(EngineCor|Worker|StageEngin|DiffusionWorker)|vLLM-Omni::Diff|sgl_diffusion::|ray::"
    r"|sglang::(schedul|detoken|data_pa)"
)
# The same stacks also title their front ends, which a user may start directly.
STACK_TITLE_PATTERN = re.compile(r"(VLLM|vLLM-Omni|sglang)::(?!APIServer|router|server|http)")
MULTIPROCESSING_PATTERN = re.compile(r"-c (import sys; )?from multiprocessing\.(spawn|forkserver) import")
KERNEL_PATTERN = re.compile(r"-m ?ipykernel")
RANK_STARTER_PATTERN = re.compile(r"-m ?deepspeed\.launcher\.launch")
OLLAMA_RUNNER_PATTERN = re.compile(r"(ollama runner|ollama_llama_server)( |$)")
_OPTION_WITH_VALUE = re.compile(r" --[\w-]+(=| (?!-))\S*")

KEEPER = "gpu-job-keeper"  # the parent and subreaper of a job under `exec`
_START_ONE_COMMAND = _INITS | {KEEPER}


@dataclass(frozen=True)
class Role:
    """A kind of worker that is known by name or by convention."""

    name: str
    needs_launcher: bool = False  # only a launcher starts such a process, so its end need not have been seen
    spins: bool = False  # it burns CPU and keeps ports open while it waits, so neither shows that it is in use


ENGINE = Role("an engine process", needs_launcher=True, spins=True)
LOADER = Role("a DataLoader worker", needs_launcher=True, spins=True)
RUNNER = Role("an Ollama runner", needs_launcher=True, spins=True)
ELASTIC_RANK = Role("a torchrun rank", needs_launcher=True, spins=True)
CHILD = Role("a multiprocessing child", needs_launcher=True)
RANK = Role("a rank", spins=True)
RANK_STARTER = Role("a launcher's starter of ranks", spins=True)
CONFIGURED = Role("a configured worker", spins=True)
KERNEL = Role("a notebook kernel")
FORK = Role("a forked worker")


def command(process: Process) -> str:
    """Return a process's command line, or its name until that has been read."""
    if process.details and process.details.argv:
        return process.details.command
    return process.stat.comm


def _program(process: Process) -> str:
    """Return the first word of a process's command line, without its folder."""
    path, _, _ = command(process).partition(" ")
    return path.rpartition("/")[2]


def is_python(process: Process) -> bool:
    return bool(PYTHON.fullmatch(_program(process)) or PYTHON.fullmatch(process.stat.comm))


def invocation(process: Process) -> str:
    """Reduce a command line to what the process itself runs.

    `tmux new torchrun`, `grep "vllm serve"` and `train.py --launcher torchrun` only mention a launcher.
    """
    line, _, _ = command(process).partition(" -- ")
    if is_python(process):
        return _OPTION_WITH_VALUE.sub("", line)
    program = _program(process)
    if program in _WITH_SUBCOMMANDS and " " in line:
        subcommand = line.split(" ")[1]
        return f"{program} {subcommand}"
    return program


def is_shell(process: Process) -> bool:
    # A script takes its file's name as its own, so look at the interpreter too. A login shell's begins with a dash.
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
    """Tell whether the process has a title that a serving stack gives its workers, such as VLLM::EngineCore."""
    line = command(process)
    return bool(WORKER_TITLE_PATTERN.match(line) or STACK_TITLE_PATTERN.match(line))


def is_server(process: Process) -> bool:
    """Tell whether the process is the front end of vLLM or SGLang."""
    return bool(_SERVER.search(invocation(process)))


def is_kernel(process: Process) -> bool:
    """Tell whether the process is a notebook's kernel."""
    return bool(KERNEL_PATTERN.search(invocation(process)))


def runs_kernels(process: Process) -> bool:
    """Tell whether the process is a notebook server, or another of Jupyter's programs."""
    return process.stat.comm.startswith("jupyter-") or _is_notebook_server(process)


def _is_notebook_server(process: Process) -> bool:
    return bool(_NOTEBOOK_SERVER.search(invocation(process)))


def _is_torchrun(process: Process) -> bool:
    return bool(TORCHRUN_PATTERN.search(process.stat.comm) or TORCHRUN_PATTERN.search(invocation(process)))


def _leads_session(process: Process) -> bool:
    return process.stat.session == process.pid


def _is_namespace_init(process: Process) -> bool:
    """Tell whether the process is PID 1 in its own namespace, as a container's first process is."""
    return process.details is not None and process.details.namespace_init


@dataclass(frozen=True)
class Roles:
    """The roles that also depend on the config: its extra launchers and workers, and the root of --only-under."""

    launchers: Sequence[re.Pattern[str]] = ()
    workers: Sequence[re.Pattern[str]] = ()
    scope_root: int | None = None

    def hosts_jobs(self, process: Process) -> bool:
        """Tell whether the process starts unrelated jobs, so that no job reaches across it."""
        if process.pid == self.scope_root:
            return True
        # In a container, PID 1 may be the job itself.
        if process.pid == 1 and not process.used_gpu and not self.is_launcher(process):
            return True
        if _HOSTS.fullmatch(process.stat.comm) or _is_notebook_server(process):
            return True
        has_terminal = process.stat.terminal_group > 0
        return has_terminal and _leads_session(process) and is_shell(process)

    def is_launcher(self, process: Process) -> bool:
        """Tell whether the process runs a program that is known to start workers."""
        if _is_torchrun(process) or is_engine(process) or LAUNCHER_PATTERN.search(invocation(process)):
            return True
        return any(pattern.search(command(process)) for pattern in self.launchers)

    def starts_workers(self, process: Process) -> bool:
        """Tell whether the process may have workers: it is a launcher, a GPU process or a notebook server."""
        if self.is_launcher(process):
            return True
        if is_shell(process):
            return False
        return process.used_gpu or _is_notebook_server(process)

    def worker_role(self, process: Process) -> Role | None:
        """Return the kind of worker that the process is, or None if nothing marks it as one."""
        parent = process.first_parent
        if parent and _leads_session(process) and _is_torchrun(parent) and not _is_torchrun(process):
            return ELASTIC_RANK  # with --no-python, it may be a shell
        if is_shell(process):
            return self._rank_role(process)
        return self._role_by_name(process) or self._rank_role(process) or _python_child_role(process)

    def _role_by_name(self, process: Process) -> Role | None:
        """Recognise a worker by its title or its command line."""
        line = command(process)
        if is_engine(process):
            return replace(ENGINE, needs_launcher=bool(WORKER_TITLE_PATTERN.match(line)))
        if any(pattern.search(line) for pattern in self.workers):
            return CONFIGURED
        if process.stat.comm == "pt_data_worker" and process.stat.forked:
            return LOADER

        invoked = invocation(process)
        parent = process.first_parent
        if OLLAMA_RUNNER_PATTERN.match(invoked):
            # If its parent is a shell, that probably started it, unless the shell is a container's first process.
            started_by_script = parent and is_shell(parent) and not _is_namespace_init(parent)
            return replace(RUNNER, needs_launcher=not started_by_script)
        if parent and invoked == "llama-server" and invocation(parent) == "ollama serve":
            return RUNNER

        if process.stat.forked:  # it only has its parent's command line
            return None
        if is_kernel(process):
            return KERNEL
        if RANK_STARTER_PATTERN.search(invoked):
            return RANK_STARTER
        return None

    def _rank_role(self, process: Process) -> Role | None:
        """Recognise a rank of a distributed run by the variables that its launcher set for it."""
        details = process.details
        if not details or not details.rank_variables:
            return None
        if process.stat.forked or self.is_launcher(process):
            return None  # a fork has only inherited the variables, and a launcher hands them on
        parent = process.first_parent
        if not parent or not parent.details:
            return None
        if is_kernel(parent):
            return None  # what a notebook starts is a job of its own
        # Whatever a rank starts has its variables too, so they count only where the parent had others.
        if parent.details.rank_variables == details.rank_variables:
            return None
        if not _leads_session(process):
            return CHILD if MULTIPROCESSING_PATTERN.search(command(process)) else RANK
        if parent.used_gpu:
            return None  # the parent may have set the variables for itself, which /proc does not show
        # torchrun starts each rank as `python -u`, in a session of its own.
        by_torchrun = "TORCHELASTIC_RUN_ID" in details.rank_variables and details.argv[1:2] == ("-u",)
        return ELASTIC_RANK if by_torchrun else RANK

    def is_init_or_subreaper(self, process: Process) -> bool:
        """Tell whether the kernel is known to hand orphans to the process. /proc does not show who is a subreaper."""
        is_init = process.pid == 1 or _is_namespace_init(process)
        is_subreaper = process.pid == self.scope_root or process.stat.comm == "systemd"
        return (is_init or is_subreaper) and self.starts_no_workers(process)

    def starts_no_workers(self, process: Process) -> bool:
        """Tell whether the process starts no workers, so that any worker under it must be an orphan."""
        if process.used_gpu or self.is_launcher(process) or _is_notebook_server(process):
            return False
        comm = process.stat.comm
        if process.pid == self.scope_root or comm == KEEPER or comm in _IDLERS:
            return True
        if process.pid == 1 and not is_shell(process):
            return bool(_HOSTS.fullmatch(comm))  # anything else may be a container's main program
        if self.hosts_jobs(process):
            return True
        if not is_shell(process):
            return False
        # A launcher may start its workers through a shell. Under a keeper, orphans go to the keeper.
        for ancestor in process.ancestors():
            if not is_shell(ancestor):
                return ancestor.stat.comm != KEEPER and not self.starts_workers(ancestor)
        return True

    def cannot_have_started(self, parent: Process, process: Process) -> bool:
        """Tell whether `parent` cannot have started the process, unless as its main command."""
        if parent.stat.comm in _START_ONE_COMMAND or parent.stat.comm in _IDLERS:
            return True
        # A child is born into its parent's session, and can leave it only for one of its own.
        if _leads_session(process) or process.stat.session == parent.stat.session:
            return False
        return not self.starts_workers(parent)


def _python_child_role(process: Process) -> Role | None:
    """Recognise a child of multiprocessing or a fork of Python, unless it has detached on purpose."""
    if _leads_session(process) or forked_to_detach(process):
        return None
    if MULTIPROCESSING_PATTERN.search(command(process)):
        return CHILD
    if process.stat.forked and is_python(process):
        return FORK
    return None


def forked_to_detach(process: Process) -> bool:
    """Tell whether the process came of a double fork, in which a fork opens a session, forks again and exits."""
    parent = process.first_parent
    if not parent:
        return False
    return process.stat.forked and parent.stat.forked and process.stat.session == parent.pid


def is_main_command(process: Process, parent: Process) -> bool:
    """Tell whether the process is the eldest child of a program that starts one command, and adopts the rest."""
    return parent.stat.comm in _START_ONE_COMMAND and _is_eldest(process, parent.children or ())


def is_service(process: Process, manager: Process) -> bool:
    """Tell whether the process is systemd's eldest child in a service. Any others are what that one left behind."""
    unit = _unit(process)
    if not unit or not unit.endswith(".service"):
        return False
    in_same_unit = [child for child in manager.children or () if _unit(child) == unit]
    return _is_eldest(process, in_same_unit)


def _unit(process: Process) -> str | None:
    return process.placement.unit if process.placement else None


def _is_eldest(process: Process, siblings: Iterable[Process]) -> bool:
    first = eldest(siblings)
    return first is None or first is process


def eldest(processes: Iterable[Process]) -> Process | None:
    """Return the process that started first, or None if there are none."""
    return min(processes, key=lambda process: (process.stat.start, process.pid), default=None)
