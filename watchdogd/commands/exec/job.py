"""The job: its command, its environment, and the clean-up after it."""

import errno
import os
import re
import shutil
import signal
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import psutil

import worker_shim
from watchdogd import MEMINFO_LIBRARY
from watchdogd.base import proc
from watchdogd.commands.exec.messages import NOT_FOUND, NOT_RUNNABLE, say
from watchdogd.commands.exec.mps import PrivateMps
from watchdogd.commands.exec.tree import end_tree, wait_for_tree

# The `sitecustomize` in this folder arms the shim in each Python process that has the folder on its path.
_BOOT_FOLDER = str(Path(worker_shim.__file__).with_name("boot"))


def job_environment(runtime_dir: Path, shim: bool) -> dict[str, str]:
    """Build the job's environment from ours. Without `shim`, also undo the arming by an outer `exec`."""
    # Read it as we were given it, since Python adds LC_CTYPE to os.environ.
    env = psutil.Process().environ()
    env["GPU_WATCHDOGD_RUNTIME_DIR"] = str(runtime_dir)

    # An empty entry means the working folder, so none may be added or dropped.
    entries = []
    if env.get("PYTHONPATH"):
        entries = env["PYTHONPATH"].split(":")
    own_entries = [entry for entry in entries if entry != _BOOT_FOLDER]
    if shim:
        env["PYTHONPATH"] = ":".join([_BOOT_FOLDER, *own_entries])
    elif _BOOT_FOLDER in entries:
        env["PYTHONPATH"] = ":".join(own_entries)
    return env


def with_own_meminfo(env: dict[str, str], is_wanted: bool) -> dict[str, str]:
    """Have the job preload the library that corrects its /proc/meminfo, or else undo that of an outer `exec`."""
    preloads = re.findall(r"[^ :]+", env.get("LD_PRELOAD", ""))
    if is_wanted == (MEMINFO_LIBRARY in preloads) or re.search("[ :]", MEMINFO_LIBRARY):  # which cannot be quoted
        return env
    if not is_wanted:
        preloads.remove(MEMINFO_LIBRARY)
        return env | {"LD_PRELOAD": ":".join(preloads)}
    # A program that is built with AddressSanitizer would refuse to start after another library.
    asan_options = ":".join(filter(None, ["verify_asan_link_order=0", env.get("ASAN_OPTIONS")]))
    return env | {"LD_PRELOAD": ":".join([*preloads, MEMINFO_LIBRARY]), "ASAN_OPTIONS": asan_options}


@dataclass(frozen=True)
class GuardedCommand:
    command: Sequence[str]
    env: dict[str, str]
    grace_s: float  # between SIGTERM and SIGKILL, for what the job leaves behind
    mps: PrivateMps | None = None

    def execute(self, signal_mask: Iterable[int]) -> NoReturn:
        """Replace this process with the job, which gets the signal settings that the supervisor was given."""
        # Python ignores these two, and the job would inherit that.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, signal_mask)
        program = self.command[0]
        try:
            os.execvpe(program, list(self.command), self.env)
        except OSError as error:
            # As execvp(3) does, hand a script with no #! line to the shell.
            if error.errno == errno.ENOEXEC and (script := shutil.which(program)):
                os.execve("/bin/sh", ["sh", script, *self.command[1:]], self.env)
            say(f"cannot run {program}: {error.strerror}.")
            if isinstance(error, FileNotFoundError):
                os._exit(NOT_FOUND)
            os._exit(NOT_RUNNABLE)

    def clean_up(self, at_once: bool, spared: Collection[proc.Stat] = ()) -> None:
        """End this process's descendants except `spared`, and last of all the private MPS daemon."""
        spared_for_now = list(spared)
        if self.mps and (mps_daemon := self.mps.daemon()):
            spared_for_now.append(mps_daemon)
        grace_s = 0 if at_once else self.grace_s
        end_tree(grace_s, spared_for_now)

        if self.mps and self.mps.quit():
            wait_for_tree(self.grace_s, spared)
            end_tree(0, spared)
            self.mps.remove_files()
