"""How the host whose memory the daemon reads relates to the processes that it can see."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from watchdogd.host.actions.scope import Scope


class Environment(NamedTuple):
    lives_here: Callable[[int], bool]  # whether the process takes its memory from that host
    owns_host: bool  # whether the daemon may make that host's kernel drain its free lists

    @classmethod
    def of(cls, proc_root: Path, scope: Scope) -> "Environment":
        """A real kernel's host has every process. Any other was made for the daemon's scope, and has only that."""
        if (proc_root / "self").exists():
            return cls(lambda _: True, scope.root is None)
        return cls(scope.contains, True)
