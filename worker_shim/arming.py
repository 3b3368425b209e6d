"""The shim's life in a process: arming, forking and exit. When one part fails, the others still run."""

from __future__ import annotations

import atexit
import os
import threading

from .agent import Agent
from .log import guarded, say
from .room import correct_psutil
from .settings import Settings, device_index
from .signals import DumpSignal, RescueSignal, has_faulthandler
from .torch_setup import TorchSetup
from .torch_state import StatsFile

_EXIT_WAIT_S = 2.0  # For each thread. One that is stuck in the driver must not hold up the worker's exit.

_lock = threading.RLock()
_shim: _Shim | None = None


def arm(device: object) -> None:
    """Start the shim on the first call. A later call can only name the device."""
    global _shim
    index = device_index(device)
    with _lock:
        if _shim is None:
            _shim = _Shim(index)
            _shim.start()
        elif index is not None:
            _shim.choose_device(index)


class _Shim:
    """The shim's parts. A fork keeps the signal handlers and the torch hooks, and gets new threads."""

    def __init__(self, device: int | None) -> None:
        self._settings = Settings.from_environment()
        self._torch = TorchSetup(self._settings, device, self._report_oom, self._refusal_note)
        self._rescue_signal = RescueSignal()
        self._dump_signal: DumpSignal | None = None
        self._agent: Agent | None = None
        self._stats_file: StatsFile | None = None

    def start(self) -> None:
        with guarded("installing the signal handler"):
            self._install_dump_signal()
        self._start_threads()
        os.register_at_fork(after_in_child=self._restart_in_child)
        atexit.register(self._stop)
        correct_psutil(self._settings.runtime_dir)
        self._torch.install()

    def choose_device(self, index: int) -> None:
        self._torch.choose_device(index)

    def _install_dump_signal(self) -> None:
        signum = self._settings.signum
        if signum is None:
            return
        if has_faulthandler(signum):
            say(f"the application's faulthandler keeps signal {signum}; name another in GPU_WATCHDOGD_SIGNAL")
        else:
            self._dump_signal = DumpSignal(signum, self._settings.trace_dir)

    def _start_threads(self) -> None:
        """Start the agent and the stats file. Those from before a fork are dropped, even if the new ones fail."""
        settings = self._settings
        self._agent = None
        self._stats_file = None
        with guarded("starting the shim's thread"):
            self._agent = Agent(
                settings.runtime_dir, self._dump_signal, self._rescue_signal, self._torch.cap_new_devices
            )
            self._agent.start()
        if settings.stats_dir:
            with guarded("TORCH_MEM_STATS_DIR"):
                self._stats_file = StatsFile(settings.stats_dir, settings.stats_interval_s, self._torch.chosen_device)
                self._stats_file.start()

    # The torch hooks outlive a fork and the agent does not, so they reach the current agent through these two.

    def _report_oom(self, size_bytes: int) -> None:
        if self._agent:
            self._agent.report_oom(size_bytes)

    def _refusal_note(self) -> str:
        if self._agent:
            return self._agent.refusal_note()
        return ""

    def _restart_in_child(self) -> None:
        """Drop the parent's descriptors after a fork, and start this process's own threads."""
        global _lock
        _lock = threading.RLock()  # The thread that held the old lock may not exist in the child.
        with guarded("re-arming after a fork"):
            if self._agent:
                self._agent.close_inherited_sockets()
            self._rescue_signal.mute()
            if self._dump_signal:
                self._dump_signal.reopen()
        self._start_threads()

    def _stop(self) -> None:
        """Stop the threads at exit.

        The daemon must be disconnected before the interpreter removes the signal handlers. Also, a thread that
        is still inside torch when the interpreter finalises would abort the process.
        """
        for thread in (self._agent, self._stats_file):
            if thread:
                with guarded("stopping"):
                    thread.stop(_EXIT_WAIT_S)
        if self._dump_signal:
            self._dump_signal.remove_unused_files()
