"""A real Python process that a test drives one snippet at a time."""

import json
import os
import select
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DEADLINE_S = 30


def wait_for(condition):
    """Poll until `condition()` is true, and return it. The deadline only ends a test that has failed."""
    deadline = time.monotonic() + DEADLINE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


def shim_environment(folder, **variables):
    """Build an environment in which the shim's socket and temporary files are all under `folder`."""
    (folder / "tmp").mkdir(parents=True, exist_ok=True)
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("TORCH_MEM_", "GPU_WATCHDOGD_"))}
    own = {"PYTHONPATH": ROOT, "TMPDIR": folder / "tmp", "GPU_WATCHDOGD_RUNTIME_DIR": folder / "run"}
    return inherited | {name: str(value) for name, value in (own | variables).items()}


class Worker:
    """Snippets run on the main thread, from real files, with os, signal, sys and worker_shim imported."""

    def __init__(self, folder, **variables):
        self.folder = folder
        environment = shim_environment(folder, **variables)
        self._snippets = 0
        self._log_start = 0
        with open(folder / "stderr.txt", "ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, Path(__file__).with_name("worker_main.py")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=environment,
                bufsize=0,
            )
        self.pid = self.process.pid
        self.run("import os, signal, sys, worker_shim")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()

    def run(self, source):
        """Run `source` and return the value of its last line, through JSON."""
        self.start(source)
        return self.result()

    def start(self, source):
        """Start `source` without waiting for it, and return the file that it runs from."""
        self._snippets += 1
        path = self.folder / f"snippet{self._snippets}.py"
        path.write_text(textwrap.dedent(source).strip() + "\n", encoding="utf-8")
        self.process.stdin.write(os.fsencode(path) + b"\n")
        return path

    def result(self):
        """Wait for the value of the snippet that was started last."""
        readable, _, _ = select.select([self.process.stdout], [], [], DEADLINE_S)
        assert readable, f"no answer:\n{self.stderr}"
        line = self.process.stdout.readline()
        assert line, f"the worker died with status {self.process.wait()}:\n{self.stderr}"
        reply = json.loads(line)
        assert "error" not in reply, reply["error"]
        return reply["value"]

    def finish(self):
        """Let the interpreter exit normally, and return its status."""
        self.process.stdin.close()
        self.process.stdin = None
        return self.process.wait(DEADLINE_S)

    @contextmanager
    def forked(self):
        """Drive a forked child until the block ends, then kill it. `pid` and `stderr` are the child's."""
        parent_pid = self.pid
        parent_log_start = self._log_start
        self._log_start = (self.folder / "stderr.txt").stat().st_size
        self.process.stdin.write(b"fork\n")
        self.pid = self.result()
        child = os.pidfd_open(self.pid)
        try:
            yield self
        finally:
            signal.pidfd_send_signal(child, signal.SIGKILL)
            os.close(child)
            self.pid = parent_pid
            self._log_start = parent_log_start
            self.result()

    @property
    def stderr(self):
        return (self.folder / "stderr.txt").read_bytes()[self._log_start :].decode(errors="replace")

    def wait_for_stderr(self, text, count=1):
        wait_for(lambda: self.stderr.count(text) >= count)
