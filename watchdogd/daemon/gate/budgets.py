"""`exec --limit`: one GPU memory limit for a process and everything that it forks. Its number is that PID."""

from collections.abc import Iterator
from typing import NamedTuple

from watchdogd.base import proc
from watchdogd.daemon.gate.limits import Group
from watchdogd.daemon.sockets.control import Client
from watchdogd.daemon.sockets.server import CONTAINED_ROOT
from watchdogd.daemon.view.view import HostView
from watchdogd.host.actions.scope import Scope
from watchdogd.host.model import Process
from watchdogd.kernel.layout import BUDGET, ID
from watchdogd.kernel.ledger import Ledger
from watchdogd.protocol.control import Request

MAX_BUDGETS_PER_USER = 64
_MAX_PASSES = 8
_MOST_NESTED = 64


class _Budget(NamedTuple):
    start: int  # of its owner
    user: int  # whose quota it counts against
    limit_bytes: int
    outer: int  # the budget that the owner was already under, which goes on counting


class Budgets:
    def __init__(self, view: HostView, ledger: Ledger, scope: Scope) -> None:
        self._view, self._ledger, self._scope, self._kept = view, ledger, scope, ledger.maps["budgets"]
        self._budgets = {ID.unpack(key)[0]: _Budget(*BUDGET.unpack(value)) for key, value in self._kept.items()}

    def add(self, request: Request, client: Client) -> str:
        """Limits the client itself, or says why not. Its tree may be running already, if the ledger was lost."""
        self.forget_ended()
        owner = self._view.tracker.find(client.pid)
        # Root in a container has uid 0 in /proc, but a quota as any other user has.
        uid = 0 if client.uid == CONTAINED_ROOT else client.uid
        if not owner or not request.size or (uid and proc.owner(client.pid) != uid):
            return "a limit needs a size above 0, from a process that is still running."
        if not self._scope.contains(client.pid):
            return "this process is outside the daemon's --only-under scope."
        if owner.pid not in self._budgets:
            user, outer = self._view.quota_owner(client.uid), self._ledger.member(owner.pid)[1]
            if user and sum(budget.user == user for budget in self._budgets.values()) >= MAX_BUDGETS_PER_USER:
                return f"a user may have {MAX_BUDGETS_PER_USER} limited jobs at once."
            self._set(owner.pid, _Budget(owner.stat.start, user, request.size, outer if outer != owner.pid else 0))
            # A process that forks before it is marked hands down its old budget, so look again.
            for _ in range(_MAX_PASSES):
                if not self._cover(owner, outer):
                    break
        return ""

    def forget_ended(self) -> None:
        for pid in [pid for pid, budget in self._budgets.items() if not proc.is_running(pid, budget.start)]:
            del self._budgets[pid]
            self._kept.remove(ID.pack(pid))

    def names(self) -> dict[int, list[str]]:
        """For each budget, the groups that a process under it is in."""
        return {number: list(self._chain(number)) for number in self._budgets}

    def over(self, pid: int) -> list[str]:
        """The groups that a child of the process would be in."""
        return list(self._chain(self._ledger.member(pid)[1])) if self._budgets else []

    def groups(self) -> dict[str, Group]:
        found = {_name(pid): Group(_name(pid), budget.limit_bytes) for pid, budget in self._budgets.items()}
        for process in self._view.tracker.gpu_processes if found else ():
            for name in self._chain(self._ledger.member(process.pid)[1], process.stat.start):
                found[name].processes.append(process)
        return found

    def _chain(self, number: int, start: float = float("inf")) -> Iterator[str]:
        """Innermost first. A budget is older than what is under it, unless its PID has had another owner."""
        for _ in range(_MOST_NESTED):
            if not (budget := self._budgets.get(number)) or budget.start > start:
                return
            yield _name(number)
            number, start = budget.outer, budget.start

    def _set(self, pid: int, budget: _Budget) -> None:
        self._budgets[pid] = budget
        self._kept.put(ID.pack(pid), BUDGET.pack(*budget))

    def _cover(self, owner: Process, outer: int) -> bool:
        """Moves the owner's tree from `outer` to its own budget. Returns whether there may be more to move."""
        self._view.refresh()
        tree, moved = [owner], False
        for process in tree:
            scope, current = self._ledger.member(process.pid)
            if current == outer:
                self._ledger.set_member(process.pid, scope, owner.pid)
                moved = True
            if current in (outer, owner.pid):
                tree += process.children or ()
            elif current == process.pid and (inner := self._budgets.get(current)) and inner.outer == outer:
                self._set(current, inner._replace(outer=owner.pid))  # after a restart, a nested job may ask first
        return moved or self._view.tracker.is_behind


def _name(pid: int) -> str:
    return f"the job of PID {pid}"
