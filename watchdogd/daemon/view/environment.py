"""Tells a real host from a simulated one, whose /proc is a folder of files, as in the demo and the tests."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from watchdogd.base import proc
from watchdogd.host.actions.scope import Scope


class Environment(NamedTuple):
    """How the host whose memory the daemon reads relates to the processes that the daemon sees."""

    lives_here: Callable[[int], bool]  # whether the process with this PID takes its memory from that host
    owns_host: bool  # whether the daemon may make that host's kernel drain its free lists

    @classmethod
    def of(cls, proc_root: Path, scope: Scope) -> "Environment":
        """Describe the host at `proc_root`. A real one has every process, and a simulated one only those in scope."""
        is_real = (proc_root / "self").exists()
        if is_real:
            return cls(lives_here=lambda pid: True, owns_host=scope.root is None)
        return cls(lives_here=scope.contains, owns_host=True)

    def pids(self) -> list[int]:
        """List the processes that take their memory from the host."""
        return [pid for pid in proc.pids() if self.lives_here(pid)]
