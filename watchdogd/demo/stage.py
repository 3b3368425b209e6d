"""A private daemon, confined to this process's descendants. The demo and `doctor` play on it."""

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
from watchdogd.base.text import decode
from watchdogd.daemon.gate.rules import STAGE_NAME
from watchdogd.demo.gpu import Backing, SimulatedGpu
from watchdogd.protocol.control import Request, ask

T = TypeVar("T")


class Unexpected(Exception):
    """Says what was expected."""


class Stage:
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
        self.env.pop("NOTIFY_SOCKET", None)  # it must not speak for a unit that runs us

    @property
    def log(self) -> str:
        return decode(self._log.read_bytes())

    def start_daemon(self, flags: Mapping[str, object], settings: str) -> dict[str, Any]:
        """Returns its status once it is ready."""
        self.configure(settings)
        flags = {**flags, "config": self._config, "runtime-dir": self._runtime, "state-dir": self.state}
        flags |= {"only-under": os.getpid(), "proc-root": self.proc_root}
        command = module_command("watchdogd", "run", *(f"--{name}={value}" for name, value in flags.items()))
        with self._log.open("wb") as log:
            daemon = spawn(command, env=self.env, stderr=log)
        self._daemon = daemon

        def ready() -> dict[str, Any]:
            self.expect(daemon.poll() is None, "the daemon to start")
            return self.status()

        return self.wait("the daemon to start", ready)

    def configure(self, settings: str) -> None:
        """Write the daemon's config. If it is running, it reloads a moment later."""
        unfinished = self._config.with_suffix(".new")
        unfinished.write_text(f"{settings}[alerts]\njournal = false\n")
        unfinished.replace(self._config)
        if self._daemon:
            self._daemon.send_signal(signal.SIGHUP)

    def status(self) -> dict[str, Any]:
        with contextlib.suppress(WatchdogError):
            return ask(self._runtime, Request("status"))
        return {}

    def process(self, pid: int) -> dict[str, Any]:
        return next((process for process in self.status().get("processes", ()) if process["pid"] == pid), {})

    def wait(self, what: str, probe: Callable[[], T | None]) -> T:
        deadline = time.monotonic() + self.patience_s
        while not (result := probe()):
            self.expect(time.monotonic() < deadline, what)
            time.sleep(0.05)
        return result

    @staticmethod
    def expect(happened: bool, what: str) -> None:
        if not happened:
            raise Unexpected(what)


def _end_descendants() -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)  # a second Ctrl-C must not leave the daemon behind
    for number in (signal.SIGTERM, signal.SIGKILL):
        children = psutil.Process().children(recursive=True)
        for child in children:
            with contextlib.suppress(psutil.Error):
                child.send_signal(number)
        psutil.wait_procs(children, timeout=5)


@contextlib.contextmanager
def staged_on_host(prefix: str, patience_s: float, proc_root: Path) -> Iterator[Stage]:
    """Set a stage on the host's own driver. This must be the last thing that a process does.

    On the way out, SIGTERM included, it ends every descendant.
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
    """Set a stage as `staged_on_host` does, but on a simulated GPU."""
    with contextlib.ExitStack() as afterwards, staged_on_host(prefix, patience_s, Path("/proc")) as stage:
        gpu = afterwards.enter_context(SimulatedGpu(stage.folder / "gpu", backing=backing, host_total=host_total))
        stage.env |= gpu.env
        stage.proc_root = gpu.proc_root
        yield stage
