"""The facts that several checks need. They are gathered once, under a deadline."""

from dataclasses import dataclass
from pathlib import Path

from watchdogd.base.errors import WatchdogError
from watchdogd.config import Config
from watchdogd.host.sensors import nvmap, nvml, platform
from watchdogd.protocol.control import NoDaemon, ask_status
from watchdogd.protocol.status import Status


@dataclass(frozen=True)
class Facts:
    config: Config
    config_file: Path | None
    deadline_s: float  # for one check
    daemon: Status | None
    daemon_error: WatchdogError | None  # why a daemon that may be running gave no status
    nvml: nvml.Reading
    board: platform.Board

    @property
    def sys_root(self) -> Path:
        return platform.sys_root(self.config.proc_root)

    @property
    def missing(self) -> dict[str, str]:
        """Return the features that the running daemon lacks, each with its cause and remedy."""
        if not self.daemon:
            return {}
        return self.daemon["missing"]

    @property
    def looks_unified(self) -> bool:
        """Say whether the hardware's GPU memory seems to be RAM, whatever the config says."""
        return self.board.is_unified(self.nvml.devices)

    @property
    def unified(self) -> bool:
        """Say whether the running daemon treats GPU memory as RAM, or else whether a new one would."""
        if self.daemon:
            return self.board.is_unified(self.nvml.devices, self.daemon["host"]["memory_model"])
        return self.board.is_unified(self.nvml.devices, self.config.memory_model)

    @property
    def uses_nvmap(self) -> bool:
        """Say whether this is a Jetson whose memory figures come from nvmap and not from NVML."""
        return self.board.tegra and nvmap.replaces_nvml(self.nvml.devices)

    def daemon_would_refuse(self, size_bytes: int) -> bool:
        """Say whether the running daemon has less than this left for a new process."""
        if not self.daemon:
            return False
        room = self.daemon["room"]
        if not room:
            return False
        process_limit = room["process_limit_bytes"]
        if process_limit and process_limit < size_bytes:
            return True
        return room["bytes"] < size_bytes


def gather(config: Config, config_file: Path | None, deadline_s: float) -> Facts:
    daemon = None
    daemon_error = None
    try:
        daemon = ask_status(config.runtime_dir, deadline_s)
    except NoDaemon:
        pass
    except WatchdogError as error:
        daemon_error = error
    return Facts(
        config=config,
        config_file=config_file,
        deadline_s=deadline_s,
        daemon=daemon,
        daemon_error=daemon_error,
        board=platform.read_board(platform.sys_root(config.proc_root)),
        nvml=nvml.read_once(deadline_s),
    )
