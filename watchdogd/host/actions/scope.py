"""--only-under: which processes may be held or signalled."""

from __future__ import annotations

from typing import TYPE_CHECKING

from watchdogd.base import proc
from watchdogd.base.errors import WatchdogError
from watchdogd.kernel.layout import IN_SCOPE, MARK_UNIT, ROOTS_CHILD, SCOPE_ROOT, Flag

if TYPE_CHECKING:  # `exec` and `reap` use this module, and have no need of the code that loads and places probes
    from watchdogd.kernel.ledger import Ledger


def descends_from(pid: int, root: proc.Stat) -> bool:
    """Tell whether `root` is among the process's present ancestors in the real /proc."""
    stat = proc.stat(pid)
    # No descendant is older than the root.
    while stat and stat.start >= root.start:
        stat = proc.stat(stat.ppid)
        if stat and stat.identity == root.identity:
            return True
    return False


class Scope:
    """The descendants of one root process, without the root itself. With no root, it is the whole host."""

    def __init__(self, root_pid: int | None) -> None:
        self._ledger: Ledger | None = None
        self.root: proc.Stat | None = None
        if root_pid is not None:
            self.root = proc.stat(root_pid)
            if not self.root or self.root.is_thread:
                raise WatchdogError(f"--only-under: there is no process {root_pid}", "Give the PID of a running one.")

    def enforce_in(self, ledger: Ledger) -> None:
        """Have the probes mark each descendant as it is forked, so that reparenting hides none."""
        if not self.root:
            return
        self._ledger = ledger
        ledger.set_flag(Flag.SCOPED, True)
        ledger.set_member(self.root.pid, SCOPE_ROOT, 0)
        # Mark those that exist already. One can fork before it is marked, so repeat until none is left.
        while unmarked := self._unmarked_descendants(self.root):
            for pid in unmarked:
                ledger.set_member(pid, IN_SCOPE, 0)

    def contains(self, pid: int) -> bool:
        if not self.root:
            return True
        if self._mark(pid) & IN_SCOPE:
            return True
        return descends_from(pid, self.root)

    def contains_fork(self, parent: int, child: int) -> bool:
        """Tell whether a new process is in scope, by the probes' marks alone.

        The child gets its mark a moment after its birth is announced, and the parent may have ended by now.
        """
        return not self.root or bool(self._mark(parent) or self._mark(child))

    def root_forked(self, pid: int) -> bool:
        """Tell whether the probes saw the root itself start the process, in which case the root did not adopt it."""
        return self._mark(pid) % MARK_UNIT == ROOTS_CHILD

    def _unmarked_descendants(self, root: proc.Stat) -> list[int]:
        return [pid for pid in proc.pids() if not self._mark(pid) and descends_from(pid, root)]

    def _mark(self, pid: int) -> int:
        """Return the probes' mark on a process, or 0 if there is none."""
        if not self._ledger:
            return 0
        return self._ledger.member(pid)[0]
