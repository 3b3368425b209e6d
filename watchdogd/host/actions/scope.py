"""--only-under: which processes may be held or signalled."""

from watchdogd.base import proc
from watchdogd.base.errors import WatchdogError
from watchdogd.kernel.layout import IN_SCOPE, MARK_UNIT, ROOTS_CHILD, SCOPE_ROOT, Flag
from watchdogd.kernel.ledger import Ledger


def descends_from(pid: int, root: proc.Stat) -> bool:
    stat = proc.stat(pid)
    while stat and stat.start >= root.start:
        stat = proc.stat(stat.ppid)
        if stat and (stat.pid, stat.start) == (root.pid, root.start):
            return True
    return False


class Scope:
    def __init__(self, root_pid: int | None) -> None:
        self._ledger: Ledger | None = None
        self.root = None if root_pid is None else proc.stat(root_pid)
        if root_pid is not None and (not self.root or self.root.is_thread):
            raise WatchdogError(f"--only-under: there is no process {root_pid}", "Give the PID of a running one.")

    def enforce_in(self, ledger: Ledger) -> None:
        """From here on the probes mark each descendant as it is forked, so reparenting hides none."""
        if not self.root:
            return
        self._ledger = ledger
        ledger.set_flag(Flag.SCOPED, True)
        ledger.set_member(self.root.pid, SCOPE_ROOT, 0)
        while unmarked := [p for p in proc.pids() if not ledger.member(p)[0] and descends_from(p, self.root)]:
            for pid in unmarked:
                ledger.set_member(pid, IN_SCOPE, 0)

    def contains(self, pid: int) -> bool:
        if not self.root:
            return True
        return bool(self._ledger and self._ledger.member(pid)[0] & IN_SCOPE) or descends_from(pid, self.root)

    def root_forked(self, pid: int) -> bool:
        """Whether the probes saw the root itself start the process, which it then did not adopt."""
        return bool(self._ledger and self._ledger.member(pid)[0] % MARK_UNIT == ROOTS_CHILD)
