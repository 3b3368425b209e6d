"""What several checks need, asked for once and under a deadline."""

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
    deadline_s: float
    daemon: Status | None
    silence: WatchdogError | None  # why a daemon that may be there gave no status
    nvml: nvml.Reading
    board: platform.Board

    @property
    def sys(self) -> Path:
        return platform.sys_root(self.config.proc_root)

    @property
    def missing(self) -> dict[str, str]:
        """What the daemon says that it lacks."""
        return self.daemon["missing"] if self.daemon else {}

    @property
    def looks_unified(self) -> bool:
        return self.board.is_unified(self.nvml.devices)

    @property
    def unified(self) -> bool:
        """As the running daemon has it, or else as one would."""
        model = self.daemon["host"]["memory_model"] if self.daemon else self.config.memory_model
        return self.board.is_unified(self.nvml.devices, model)

    @property
    def by_nvmap(self) -> bool:
        return self.board.tegra and nvmap.replaces_nvml(self.nvml.devices)

    def daemon_would_refuse(self, size: int) -> bool:
        """Say whether the running daemon has less than this left for a new process."""
        room = self.daemon.get("room") if self.daemon else None
        if not room:
            return False
        return room["bytes"] < size or (room["process_limit_bytes"] or size) < size


def gather(config: Config, config_file: Path | None, deadline_s: float) -> Facts:
    daemon = silence = None
    try:
        daemon = ask_status(config.runtime_dir, deadline_s)
    except NoDaemon:
        pass
    except WatchdogError as error:
        silence = error
    board = platform.read_board(platform.sys_root(config.proc_root))
    return Facts(config, config_file, deadline_s, daemon, silence, nvml.read_once(deadline_s), board)
