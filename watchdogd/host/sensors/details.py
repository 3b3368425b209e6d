"""Reads what a process is running. These reads can block on its mmap lock, so the daemon's loop must not do them."""

import contextlib
import functools
import os
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from watchdogd.base import proc
from watchdogd.base.files import read_or_empty
from watchdogd.base.masking import masked_words
from watchdogd.base.text import printable
from watchdogd.base.users import look_up_user
from watchdogd.host.programs import KERNEL, SYSTEM_PROGRAMS, Program, program_of
from watchdogd.host.sensors.rank_variables import RankPlace, place_of

# A process chooses its own command line and environment, and what is taken of them stays in locked memory.
MAX_COMMAND_CHARS = 2048
_MAX_RANK_CHARS = 64
_MAX_NOTEBOOK_CHARS = 512
# The conventions of torch.distributed and of MPI, which launchers follow whatever they are called.
_RANK_VARIABLES = ("LOCAL_RANK", "PMIX_RANK", "PMI_RANK", "TORCHELASTIC_RUN_ID")
_DEVICE = re.compile(r"/dev/(nvidia(?:\d+|ctl|-uvm)|nvgpu/\S+|nvhost-(?:ctrl-)?gpu)$")
_HIDEPID = re.compile(rb"^\S+ /proc proc \S*hidepid=(?!0|off)", re.MULTILINE)


class Executable(NamedTuple):
    """The file that a process runs."""

    name: str
    owner: int | None  # a uid, which is read only for a system program's name


@dataclass(frozen=True)
class Details:
    """What a process is running, from its command line, its environment and its descriptors."""

    argv: tuple[str, ...] = ()
    uid: int = 0
    user: str = ""  # the name of `uid`
    devices: frozenset[str] = frozenset()  # the /dev/nvidia* files that it has open
    rank_variables: str = ""  # those that gave it its place in a distributed run, as NAME=VALUE words
    rank_place: RankPlace | None = None  # where its variables also say which run that is
    ignored: int = 0  # bit N is signal N
    handled: int = 0  # likewise
    namespace_init: bool = False
    visible_devices: str | None = None  # CUDA_VISIBLE_DEVICES as it started with, unless a title has overwritten it
    image: tuple[str, bool] | None = None  # its name and forked flag when this was read: an exec changes one
    shown_argv: tuple[str, ...] = ()  # with its secrets masked. `argv` and `command` are for decisions only.
    program: Program = field(default_factory=Program)
    notebook: str = ""  # if it is a notebook's kernel. This is from the environment, so only its owner may see it
    public: bool = True  # whether `ps` shows its command line to every user
    executable: Executable | None = None  # None if the reader may not look into the process

    @property
    def opened_a_gpu(self) -> bool:
        """Tell whether a GPU is open. The control device shows only that the process asked the driver something."""
        return bool(self.devices - {"nvidiactl"})

    @property
    def command(self) -> str:
        return " ".join(self.argv)


def inspect(pid: int) -> Details | None:
    """Read a process's details. Return None if it has ended, or may not be read."""
    stat = proc.stat(pid)
    task = proc.live_thread(pid)
    try:
        words = _command_line(task)
    except OSError:
        return None
    usage = proc.usage(pid)
    if not usage:
        return None
    environment = _environment(task)

    argv, shown_argv = _plain_and_masked(words)
    program = program_of(shown_argv)
    notebook = ""
    if program.name == KERNEL:
        notebook = printable(environment.get("JPY_SESSION_NAME", "")[:_MAX_NOTEBOOK_CHARS])
    return Details(
        argv=argv,
        uid=usage.uid,
        user=look_up_user(usage.uid),
        devices=open_devices(task),
        rank_variables=_rank_words(environment),
        rank_place=place_of(task, environment),
        ignored=proc.signal_mask(f"/proc/{pid}/status", b"SigIgn"),
        handled=proc.signal_mask(f"/proc/{pid}/status", b"SigCgt"),
        namespace_init=proc.inner_id(pid, pid) == 1,
        visible_devices=environment.get("CUDA_VISIBLE_DEVICES"),
        image=(stat.comm, stat.forked) if stat else None,
        shown_argv=shown_argv,
        program=program,
        notebook=notebook,
        public=proc_is_public(),
        executable=_executable(task),
    )


def inspect_running(stat: proc.Stat) -> Details | None:
    """Read a process's details. Return None unless the same process is still running afterwards."""
    found = inspect(stat.pid)
    # A process that is exiting has already lost its command line.
    if found and found.argv and proc.is_running(*stat.identity):
        return found
    return None


def _command_line(task: int) -> list[str]:
    """Read a command line as words. psutil does the same, but would add 0.6 MiB to the daemon's locked memory."""
    with open(f"/proc/{task}/cmdline", "rb") as file:
        text = os.fsdecode(file.read())
    if not text:
        return []
    # A process that has set its own title may separate the words with spaces, and may leave out the last NUL.
    if not text.endswith("\0"):
        return text.removesuffix(" ").split(" ")
    words = text.removesuffix("\0").split("\0")
    if len(words) == 1:
        return words[0].split(" ")
    return words


def _environment(task: int) -> dict[str, str]:
    """Read the environment that a process started with. It is empty if that may not be read."""
    environment = {}
    for entry in os.fsdecode(read_or_empty(f"/proc/{task}/environ")).split("\0"):
        if not entry:
            break  # what follows is not part of it
        name, equals, value = entry.partition("=")
        if name and equals:
            environment[name] = value
    return environment


def _plain_and_masked(words: list[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Cap a command line and make it printable. Return its words as they are, and with their secrets masked."""
    line = "\0".join(word for word in words if word)
    line = printable(line[:MAX_COMMAND_CHARS], keep="\0")
    argv = tuple(word for word in line.split("\0") if word)
    if len(line) < MAX_COMMAND_CHARS:
        return argv, masked_words(argv)
    # Half of a secret has lost the shape that would give it away, so drop what follows the last space.
    *whole_words, last_word = argv
    before_space, space, _ = last_word.rpartition(" ")
    return argv, masked_words([*whole_words, f"{before_space}{space}..."])


def _rank_words(environment: dict[str, str]) -> str:
    """Return the variables that place a process in a distributed run, as NAME=VALUE words."""
    has_peers = environment.get("WORLD_SIZE", "1") != "1"
    words = []
    for name in _RANK_VARIABLES:
        if name == "LOCAL_RANK" and not has_peers:
            continue  # then it only chooses a GPU
        if name in environment:
            value = printable(environment[name][:_MAX_RANK_CHARS])
            words.append(f"{name}={value}")
    return " ".join(words)


def open_devices(task: int) -> frozenset[str]:
    """Name the GPU devices in /dev that a thread has open."""
    names = set()
    with contextlib.suppress(OSError), os.scandir(f"/proc/{task}/fd") as entries:
        for entry in entries:
            try:
                target = os.readlink(entry.path)
            except OSError:  # it has just been closed
                continue
            if device := _DEVICE.search(target):
                names.add(device[1])
    return frozenset(names)


def _executable(task: int) -> Executable | None:
    link = f"/proc/{task}/exe"
    try:
        # An upgrade unlinks the file of a program that goes on running.
        path = os.readlink(link).removesuffix(" (deleted)")
        name = os.path.basename(path)
        owner = None
        # Ask the file system only where the owner matters, since a user's Python may be on a mount that hangs.
        if SYSTEM_PROGRAMS.fullmatch(name):
            owner = os.stat(link).st_uid
    except OSError:
        return None
    return Executable(name, owner)


def pid_namespace(pid: int) -> str | None:
    """Name a process's PID namespace. Return None if the process has ended, or may not be looked into."""
    try:
        return os.readlink(f"/proc/{pid}/task/{proc.live_thread(pid)}/ns/pid")
    except OSError:
        return None


@functools.cache
def proc_is_public() -> bool:
    """Tell whether `ps` shows other users' processes. If that cannot be told, assume that it does not."""
    # Init's mounts count too, since a service may have a /proc of its own.
    for path in ("/proc/1/mounts", "/proc/self/mounts"):
        mounts = read_or_empty(path)
        if not mounts or _HIDEPID.search(mounts):
            return False
    return True
