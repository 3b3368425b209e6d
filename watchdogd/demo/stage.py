"""A private daemon over a simulated GPU, confined to this process's descendants. The demo and `doctor` play on it."""

import contextlib
import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import psutil

import watchdogd
from watchdogd.children import module_command, spawn
from watchdogd.demo.gpu import Backing, SimulatedGpu
from watchdogd.errors import WatchdogError
from watchdogd.kernel import libc
from watchdogd.outputs.control import Request, ask
from watchdogd.text import decode

T = TypeVar("T")


class Unexpected(Exception):
    """Says what was expected."""


class Stage:
    def __init__(self, folder: Path, gpu: SimulatedGpu, patience_s: float) -> None:
        self.folder, self.gpu, self.state = folder, gpu, folder / "state"
        self._runtime, self._log, self._patience_s = folder / "run", folder / "daemon.log", patience_s
        self._log.touch()
        self.env = os.environ | gpu.env | {"GPU_WATCHDOGD_RUNTIME_DIR": str(self._runtime), "TMPDIR": str(folder)}
        self.env["PYTHONPATH"] = str(Path(watchdogd.__file__).parent.parent)
        self.env.pop("NOTIFY_SOCKET", None)  # it must not speak for a unit that runs us

    @property
    def log(self) -> str:
        return decode(self._log.read_bytes())

    def start_daemon(self, flags: Mapping[str, object], settings: str) -> dict[str, Any]:
        """Returns its status once it is ready."""
        config = self.folder / "config.toml"
        config.write_text(f"{settings}[alerts]\njournal = false\n")
        flags = {**flags, "config": config, "runtime-dir": self._runtime, "state-dir": self.state}
        flags |= {"only-under": os.getpid(), "proc-root": self.gpu.proc_root}
        command = module_command("watchdogd", "run", *(f"--{name}={value}" for name, value in flags.items()))
        with self._log.open("wb") as log:
            daemon = spawn(command, env=self.env, stderr=log)

        def ready() -> dict[str, Any]:
            self.expect(daemon.poll() is None, "the daemon to start")
            return self.status()

        return self.wait("the daemon to start", ready)

    def status(self) -> dict[str, Any]:
        with contextlib.suppress(WatchdogError):
            return ask(self._runtime, Request("status"))
        return {}

    def process(self, pid: int) -> dict[str, Any]:
        return next((process for process in self.status().get("processes", ()) if process["pid"] == pid), {})

    def wait(self, what: str, probe: Callable[[], T | None]) -> T:
        deadline = time.monotonic() + self._patience_s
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
def staged(prefix: str, patience_s: float, backing: Backing, host_total: int | None = None) -> Iterator[Stage]:
    """On the way out, SIGTERM included, it ends every descendant. For the last thing that a process does."""
    libc.prctl(libc.PR_SET_CHILD_SUBREAPER, 1)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        tempfile.TemporaryDirectory(prefix=prefix) as folder,
        SimulatedGpu(Path(folder, "gpu"), backing=backing, host_total=host_total) as gpu,
    ):
        try:
            yield Stage(Path(folder), gpu, patience_s)
        finally:
            _end_descendants()
