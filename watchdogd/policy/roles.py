"""What part a process plays, judged by its name and command line."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from watchdogd.model import Process

_SHELLS = frozenset(["sh", "bash", "dash", "ash", "zsh", "ksh", "mksh", "csh", "tcsh", "fish", "nu", "xonsh"])
# Programs that start unrelated jobs, matched on the kernel's 15 characters.
_HOSTS = re.compile(
    r"systemd|init|\(sd-pam\)|tmux.*|screen|SCREEN|zellij|sshd.*|mosh-server|login|crond?|atd|supervisord|runsv"
    r"|s6-supervise|containerd-shim.*|conmon|runc|crun|tini|docker-init|dumb-init|catatonit|slurmstepd|jupyter-.*"
    r"|jupyterhub.*|gnome-(shell|terminal.*|session.*)|gdm.*|plasmashell|konsole|xterm|kitty|alacritty"
    r"|Runner\.Worker|gitlab-runner"
)
_NOTEBOOK_SERVER = re.compile(r"(^|[ /])(jupyter[- ](lab|notebook|server)|-m (jupyterlab|notebook|jupyter_server))\b")
# They hold the device under PID 1 by design.
SYSTEM_NAMES = re.compile(
    r"Xorg|X|Xwayland|gnome-shell|kwin_\w+|mutter.*|gdm.*|nvidia-persiste.*|nvidia-cuda-mps.*|nvidia-powerd"
    r"|nv-hostengine|nv-fabricmanage.*|systemd|sshd"
)
_LAUNCHER = re.compile(
    r"(^|[ /])(vllm(-omni)? serve|sglang serve|ollama serve|raylet|torchrun|deepspeed|accelerate launch)( |$)"
    r"|-m ?(vllm(_omni)?\.entrypoints|sglang(_omni)?\.|torch\.distributed\.(run|launch)|ipykernel)"
    r"|^\w+::APIServer"
)
_TORCHRUN = re.compile(r"(^|[ /])torchrun( |$)|-m ?torch\.distributed\.(run|launch)|accelerate launch")
# vLLM lets its users change the prefix.
ENGINE_TITLE = re.compile(
    r"(VLLM|vLLM-Omni|sglang|sgl_diffusion|ray)::(?!APIServer)|[\w-]+::(EngineCor|Worker|StageEngine)"
)
_MULTIPROCESSING = re.compile(r"-c from multiprocessing\.(spawn|forkserver) import")
_OLLAMA_RUNNER = re.compile(r"(\S*/)?(ollama runner|ollama_llama_server)( |$)")


@dataclass(frozen=True)
class Role:
    name: str
    certain: bool  # only a launcher starts such a process, so a missing launcher need not have been seen


def command(process: Process) -> str:
    return process.details.command if process.details and process.details.argv else process.stat.comm


def is_shell(process: Process) -> bool:
    # A script takes its file's name as its own, so look at the interpreter too.
    program = command(process).partition(" ")[0].rpartition("/")[2].lstrip("-")
    return process.stat.comm in _SHELLS or program in _SHELLS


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
            or _NOTEBOOK_SERVER.search(command(process))
            or (is_shell(process) and stat.terminal_group > 0 and stat.pid == stat.session)
        )

    def is_launcher(self, process: Process) -> bool:
        line = command(process)
        # `sh -c "vllm serve"` is a shell, whatever its arguments say.
        built_in = not is_shell(process) and (
            process.stat.comm == "pt_elastic" or _LAUNCHER.search(line) or ENGINE_TITLE.match(line)
        )
        return bool(built_in) or any(pattern.search(line) for pattern in self.launchers)

    def starts_workers(self, process: Process) -> bool:
        return process.used_gpu or self.is_launcher(process) or bool(_NOTEBOOK_SERVER.search(command(process)))

    def worker_role(self, process: Process) -> Role | None:
        line, stat, parent = command(process), process.stat, process.first_parent
        parent_line = command(parent) if parent else ""
        leads_session = stat.pid == stat.session
        if is_shell(process):
            return None
        if ENGINE_TITLE.match(line):
            return Role("engine process", True)
        if any(pattern.search(line) for pattern in self.workers):
            return Role("configured worker", False)
        if stat.comm == "pt_data_worker" and stat.forked:
            return Role("DataLoader worker", True)
        if _OLLAMA_RUNNER.match(line) or (stat.comm == "llama-server" and "ollama serve" in parent_line):
            return Role("Ollama runner", stat.comm != "llama-server")
        if parent and leads_session and (_TORCHRUN.search(parent_line) or parent.stat.comm == "pt_elastic"):
            return Role("torchrun rank", True)
        if leads_session and process.details and process.details.torchrun_rank and parent and self.adopts(parent):
            return Role("torchrun rank", True)
        if "-m ipykernel" in line and _NOTEBOOK_SERVER.search(parent_line):
            return Role("notebook kernel", False)
        if _MULTIPROCESSING.search(line) and not leads_session:
            return Role("multiprocessing child", True)
        # A program that detaches itself also forks, but it leaves its parent's session.
        if stat.forked and not leads_session and "python" in line.partition(" ")[0] + stat.comm:
            if parent and parent.stat.session != stat.session and not self.adopts(parent):
                return None
            return Role("forked worker", False)
        return None

    def adopts(self, process: Process) -> bool:
        """Whether a worker under this process must have been handed to it."""
        if process.used_gpu or self.is_launcher(process):
            return False
        if process.pid == 1 and process.pid != self.scope_root and process.stat.comm.startswith("python"):
            return False  # a container's main program
        return self.hosts_jobs(process) or is_shell(process)
