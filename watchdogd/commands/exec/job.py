"""What is run, in which environment, and what is cleared away after it."""

import errno
import os
import shutil
import signal
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import psutil

import worker_shim
from watchdogd.base import proc
from watchdogd.commands.exec.messages import NOT_FOUND, NOT_RUNNABLE, say
from watchdogd.commands.exec.mps import PrivateMps
from watchdogd.commands.exec.tree import await_end, end_tree

_BOOT_FOLDER = str(Path(worker_shim.__file__).with_name("boot"))


def environment(runtime_dir: Path, shim: bool) -> dict[str, str]:
    env = psutil.Process().environ()  # as we were given it: Python adds LC_CTYPE to its own
    env["GPU_WATCHDOGD_RUNTIME_DIR"] = str(runtime_dir)
    # An empty entry means the working folder, so none may be added or dropped.
    entries = env["PYTHONPATH"].split(":") if env.get("PYTHONPATH") else []
    if shim or _BOOT_FOLDER in entries:
        env["PYTHONPATH"] = ":".join([_BOOT_FOLDER] * shim + [entry for entry in entries if entry != _BOOT_FOLDER])
    return env


@dataclass(frozen=True)
class Launch:
    command: Sequence[str]
    env: dict[str, str]
    grace_s: float
    mps: PrivateMps | None = None

    def execute(self, blocked: Iterable[int]) -> NoReturn:
        """Replace this process, with the signals as the supervisor found them."""
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        try:
            os.execvpe(self.command[0], list(self.command), self.env)
        except OSError as error:
            if error.errno == errno.ENOEXEC and (script := shutil.which(self.command[0])):
                os.execve("/bin/sh", ["sh", script, *self.command[1:]], self.env)  # no #! line; as execvp(3) does
            say(f"cannot run {self.command[0]}: {error.strerror}.")
            os._exit(NOT_FOUND if isinstance(error, FileNotFoundError) else NOT_RUNNABLE)

    def clear_away(self, at_once: bool, spared: Collection[proc.Stat] = ()) -> None:
        daemon = self.mps and self.mps.daemon()
        end_tree(0 if at_once else self.grace_s, [*spared, daemon] if daemon else spared)
        if self.mps and self.mps.quit():
            await_end(self.grace_s, spared)
            end_tree(0, spared)
            self.mps.remove()
