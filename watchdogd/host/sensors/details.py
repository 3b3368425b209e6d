"""What a process is running. These reads can block on its mmap lock, so they stay out of the loop."""

import contextlib
import functools
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import psutil

from watchdogd.base import proc
from watchdogd.base.masking import masked_words
from watchdogd.base.text import printable
from watchdogd.host.programs import KERNEL, SYSTEM_PROGRAMS, Program, program_of

MAX_COMMAND_CHARS = 2048
# The conventions of torch.distributed and of MPI, which launchers follow whatever they are called.
_RANKS = ("LOCAL_RANK", "PMIX_RANK", "PMI_RANK", "TORCHELASTIC_RUN_ID")
_DEVICE = re.compile(r"/dev/(nvidia(?:\d+|ctl|-uvm)|nvgpu/\S+|nvhost-(?:ctrl-)?gpu)$")
_HIDEPID = re.compile(rb"^\S+ /proc proc \S*hidepid=(?!0|off)", re.MULTILINE)


class Executable(NamedTuple):
    name: str
    owner: int | None  # read only for a system program's name


@dataclass(frozen=True)
class Details:
    argv: tuple[str, ...] = ()
    uid: int = 0
    user: str = ""  # the name of `uid`
    devices: frozenset[str] = frozenset()  # the /dev/nvidia* files that it has open
    rank: str = ""  # the variables that gave it its place in a distributed run, as NAME=VALUE words
    ignored: int = 0  # bit N is signal N
    namespace_init: bool = False
    visible_devices: str | None = None  # CUDA_VISIBLE_DEVICES as it started with, unless a title has overwritten it
    image: tuple[str, bool] | None = None  # its name and forked flag when this was read: an exec changes one
    shown_argv: tuple[str, ...] = ()  # with its secrets masked. `argv` and `command` are for decisions only.
    program: Program = field(default_factory=Program)
    notebook: str = ""  # a kernel's. It comes from the environment, so only its owner may be told.
    public: bool = True  # whether `ps` shows its command line to every user
    executable: Executable | None = None  # None if the reader may not look into the process

    @property
    def opened_a_gpu(self) -> bool:
        """The control device alone shows only that it has asked the driver something."""
        return bool(self.devices - {"nvidiactl"})

    @property
    def command(self) -> str:
        return " ".join(self.argv)


def open_devices(task: int) -> frozenset[str]:
    found = set()
    with contextlib.suppress(OSError), os.scandir(f"/proc/{task}/fd") as entries:
        for entry in entries:
            with contextlib.suppress(OSError):
                if device := _DEVICE.search(os.readlink(entry.path)):
                    found.add(device[1])
    return frozenset(found)


def _executable(task: int) -> Executable | None:
    link = f"/proc/{task}/exe"
    try:
        # An upgrade unlinks the file of a program that goes on running.
        path = os.readlink(link).removesuffix(" (deleted)")
        name = os.path.basename(path)
        # Only where it matters, since this asks the file system, and a user's Python may be on a mount that hangs.
        return Executable(name, os.stat(link).st_uid if SYSTEM_PROGRAMS.fullmatch(name) else None)
    except OSError:
        return None


def pid_namespace(pid: int) -> str | None:
    """None if it has ended, or is another user's."""
    try:
        return os.readlink(f"/proc/{pid}/task/{proc.live_thread(pid)}/ns/pid")
    except OSError:
        return None


@functools.cache
def proc_is_public() -> bool:
    """Whether `ps` shows other users' processes. Init's mounts count too: a service may have a /proc of its own."""
    with contextlib.suppress(OSError):
        return not any(_HIDEPID.search(Path(f"/proc/{who}/mounts").read_bytes()) for who in (1, "self"))
    return False


def _less_its_end(argv: tuple[str, ...]) -> tuple[str, ...]:
    return (*argv[:-1], argv[-1][: argv[-1].rfind(" ") + 1] + "...")


def inspect(pid: int) -> Details | None:
    stat, task = proc.stat(pid), proc.live_thread(pid)
    try:
        process = psutil.Process(task)
        words = process.cmdline()
        with process.oneshot():  # one reading for both, since the process may change its user
            uid = process.uids().real
            user = process.username()
    except (psutil.Error, OSError):
        return None
    environment: dict[str, str] = {}
    with contextlib.suppress(psutil.Error, OSError):
        environment = process.environ()
    if environment.get("WORLD_SIZE", "1") == "1":
        environment.pop("LOCAL_RANK", None)  # with no peers, it only chooses a GPU
    line = printable("\0".join(filter(None, words))[:MAX_COMMAND_CHARS], keep="\0")
    argv = tuple(filter(None, line.split("\0")))
    # Half of a secret has lost the shape that would give it away.
    shown_argv = masked_words(argv if len(line) < MAX_COMMAND_CHARS else _less_its_end(argv))
    program = program_of(shown_argv)
    return Details(
        argv=argv,
        uid=uid,
        user=printable(user),
        devices=open_devices(task),
        rank=" ".join(f"{name}={printable(environment[name][:64])}" for name in _RANKS if name in environment),
        ignored=proc.signal_mask(f"/proc/{pid}/status", b"SigIgn"),
        namespace_init=proc.inner_id(pid, pid) == 1,
        visible_devices=environment.get("CUDA_VISIBLE_DEVICES"),
        image=(stat.comm, stat.forked) if stat else None,
        shown_argv=shown_argv,
        program=program,
        notebook=printable(environment.get("JPY_SESSION_NAME", "")[:512]) * (program.name == KERNEL),
        public=proc_is_public(),
        executable=_executable(task),
    )
