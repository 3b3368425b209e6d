"""Jobs under the real `exec`, over the simulated GPU."""

import itertools
import os
import sys
from subprocess import PIPE

from tests.live.rig import PUPPET, Worker, wait_for

_numbers = itertools.count()


def exec_words(rig, *flags):
    gpu = rig.gpu or rig.simulate()
    return [sys.executable, "-m", "watchdogd", "exec", *rig.folders, f"--proc-root={gpu.proc_root}", *flags, "--"]


class Guarded(Worker):
    """A puppet under `exec`. `process` is the supervisor, and `pid` the job's once `started()` has returned."""

    def __init__(self, rig, *flags, gpu=False, prefix=(), **options):
        self._rig, self._log = rig, rig.folder / f"exec{next(_numbers)}.log"
        command = [*prefix, *exec_words(rig, *flags), sys.executable, PUPPET, *["--no-gpu"] * (not gpu)]
        options.setdefault("start_new_session", True)
        with open(self._log, "wb") as log:
            self.process = rig.spawn(command, stdin=PIPE, stdout=PIPE, stderr=log, bufsize=0, **options)

    def started(self):
        self.pid = self.result()
        return self

    @property
    def messages(self):
        return self._log.read_text()

    def says(self, text, times=1):
        wait_for(lambda: self.messages.count(text) >= times, f"the message {text!r}")
        return self

    def finish(self):
        self.process.stdin.close()
        return self.process.wait()


def run_exec(rig, *words, flags=(), env=None, prefix=(), **options):
    """Run a job to its end. Returns its status, output and messages."""
    child = rig.spawn([*prefix, *exec_words(rig, *flags), *words], env, stdout=PIPE, stderr=PIPE, text=True, **options)
    output, messages = child.communicate()
    return child.returncode, output, messages


def as_user(uid):
    """An ordinary user. It keeps only the right to read, since the interpreter may be in root's home."""
    read = "+dac_read_search"
    drop = [
        "setpriv",
        f"--reuid={uid}",
        f"--regid={uid}",
        "--clear-groups",
        "--securebits=+no_setuid_fixup",
        f"--inh-caps={read}",
        f"--ambient-caps={read}",
    ]
    return drop if os.geteuid() == 0 else []
