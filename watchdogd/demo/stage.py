"""A private daemon, confined to this process's descendants. The demo and `doctor` run their workers under it."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import psutil

import watchdogd
from watchdogd.base import libc
from watchdogd.base.children import module_command, spawn
from watchdogd.base.errors import WatchdogError
from watchdogd.base.files import write_atomically
from watchdogd.base.text import decode
from watchdogd.daemon.gate.rules import STAGE_NAME
from watchdogd.demo.gpu import Backing, SimulatedGpu
from watchdogd.protocol.control import Request, ask

T = TypeVar("T")

_POLL_S = 0.05
_EXIT_WAIT_S = 5  # For the daemon and the workers to exit, after each signal.


class ExpectationFailed(Exception):
    """Something did not happen. The message says what was expected, such as "the daemon to start"."""


class Stage:
    """A temporary folder with a private daemon. Workers reach that daemon if they are started with `env`."""

    def __init__(self, folder: Path, proc_root: Path, patience_s: float) -> None:
        self.folder = folder
        self.state = folder / "state"
        self.proc_root = proc_root
        self.patience_s = patience_s
        self._runtime = folder / "run"
        self._config = folder / "config.toml"
        self._log = folder / "daemon.log"
        self._log.touch()
        self._daemon: subprocess.Popen[bytes] | None = None
        self.env = os.environ | {"GPU_WATCHDOGD_RUNTIME_DIR": str(self._runtime), "TMPDIR": str(folder)}
        self.env["PYTHONPATH"] = str(Path(watchdogd.__file__).parent.parent)
        self.env.pop("NOTIFY_SOCKET", None)  # The private daemon must not notify systemd for a unit that runs us.

    @property
    def log(self) -> str:
        return decode(self._log.read_bytes())

    def start_daemon(self, flags: Mapping[str, object], settings: str) -> dict[str, Any]:
        """Start the daemon with these `run` flags and this TOML, and return its status once it is ready."""
        self.configure(settings)
        all_flags = {
            **flags,
            "config": self._config,
            "runtime-dir": self._runtime,
            "state-dir": self.state,
            "only-under": os.getpid(),
            "proc-root": self.proc_root,
        }
        arguments = [f"--{name}={value}" for name, value in all_flags.items()]
        command = module_command("watchdogd", "run", *arguments)
        with self._log.open("wb") as log:
            daemon = spawn(command, env=self.env, stderr=log)
        self._daemon = daemon

        def ready() -> dict[str, Any]:
            self.expect(daemon.poll() is None, "the daemon to start")
            return self.status()

        return self.wait("the daemon to start", ready)

    def configure(self, settings: str) -> None:
        """Write the daemon's config. A running daemon reloads it a moment later."""
        config = f"{settings}[alerts]\njournal = false\n"
        write_atomically(self._config, config.encode(), sync=False)
        if self._daemon:
            self._daemon.send_signal(signal.SIGHUP)

    def status(self) -> dict[str, Any]:
        """Ask the daemon for its status. Return {} if it does not answer."""
        try:
            return ask(self._runtime, Request("status"))
        except WatchdogError:
            return {}

    def process(self, pid: int) -> dict[str, Any]:
        """Return a process's entry in the status, or {} if it has none."""
        processes: list[dict[str, Any]] = self.status().get("processes", [])
        for process in processes:
            if process["pid"] == pid:
                return process
        return {}

    def wait(self, what: str, probe: Callable[[], T | None]) -> T:
        """Poll until `probe` gives a true value, and return it. Raise ExpectationFailed(what) after `patience_s`."""
        deadline = time.monotonic() + self.patience_s
        while True:
            result = probe()
            if result:
                return result
            self.expect(time.monotonic() < deadline, what)
            time.sleep(_POLL_S)

    @staticmethod
    def expect(happened: bool, what: str) -> None:
        if not happened:
            raise ExpectationFailed(what)


def _end_descendants() -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)  # A second Ctrl-C must not leave the daemon behind.
    for number in (signal.SIGTERM, signal.SIGKILL):
        children = psutil.Process().children(recursive=True)
        for child in children:
            with contextlib.suppress(psutil.Error):
                child.send_signal(number)
        psutil.wait_procs(children, timeout=_EXIT_WAIT_S)


@contextlib.contextmanager
def staged_on_host(prefix: str, patience_s: float, proc_root: Path) -> Iterator[Stage]:
    """Yield a Stage that uses the host's own driver. On the way out, even by SIGTERM, end every descendant.

    This must be the last thing that a process does, since it changes the process's name and signal handlers.
    """
    libc.prctl(libc.PR_SET_CHILD_SUBREAPER, 1)
    libc.prctl(libc.PR_SET_NAME, STAGE_NAME.encode())
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix=prefix) as folder:
        try:
            yield Stage(Path(folder), proc_root, patience_s)
        finally:
            _end_descendants()


@contextlib.contextmanager
def staged(prefix: str, patience_s: float, backing: Backing, host_total: int | None = None) -> Iterator[Stage]:
    """Yield a Stage as `staged_on_host` does, but with a simulated GPU."""
    # The GPU is closed last, after the processes that use it have ended.
    with contextlib.ExitStack() as afterwards, staged_on_host(prefix, patience_s, Path("/proc")) as stage:
        gpu = afterwards.enter_context(SimulatedGpu(stage.folder / "gpu", backing=backing, host_total=host_total))
        stage.env |= gpu.env
        stage.proc_root = gpu.proc_root
        yield stage
