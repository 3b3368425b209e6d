"""The limits that `exec --limit` sets. Such a budget covers its owner and everything that the owner forks.

A budget's number is its owner's PID. The probes hand that number down at each fork, and keep it through a restart.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from watchdogd.base import proc
from watchdogd.daemon.gate.limits import Group
from watchdogd.daemon.sockets.control import Client
from watchdogd.daemon.sockets.server import CONTAINED_ROOT
from watchdogd.daemon.view.view import HostView
from watchdogd.host.model import Process
from watchdogd.kernel.layout import BUDGET, ID
from watchdogd.kernel.ledger import Ledger
from watchdogd.protocol.control import Request
from watchdogd.protocol.limits import JOB_PREFIX

MAX_BUDGETS_PER_USER = 64  # so that one user cannot fill the kernel's table
_MOST_PASSES = 8  # over a tree that keeps forking while it is being marked
_MOST_NESTED = 64  # a bound on the walk outward, in case reused PIDs make a cycle


class _Budget(NamedTuple):
    start: int  # of its owner
    user: int  # whose quota it counts against
    limit_bytes: int
    outer: int  # the budget that the owner was already under, which goes on counting


class Budgets:
    """The budgets, here and in the kernel's table."""

    def __init__(self, view: HostView, ledger: Ledger) -> None:
        self._view = view
        self._ledger = ledger
        self._table = ledger.maps["budgets"]
        self._budgets: dict[int, _Budget] = {}
        for key, value in self._table.items():
            (number,) = ID.unpack(key)
            self._budgets[number] = _Budget(*BUDGET.unpack(value))

    def add(self, request: Request, client: Client) -> str:
        """Give the client itself a budget. Return why not, or an empty string."""
        self.forget_ended()
        owner = self._view.tracker.find(client.pid)
        # Root in a container has uid 0 in /proc, but a quota as any other user has.
        uid = 0 if client.uid == CONTAINED_ROOT else client.uid
        if not owner or not request.size or (uid and proc.owner(client.pid) != uid):
            return "a limit needs a size above 0, from a process that is still running."
        if not self._view.scope.contains(client.pid):
            return "this process is outside the daemon's --only-under scope."
        if owner.pid in self._budgets:
            return ""
        user = self._view.quota_owner(client.uid)
        users_budgets = [budget for budget in self._budgets.values() if budget.user == user]
        if user and len(users_budgets) >= MAX_BUDGETS_PER_USER:
            return f"a user may have {MAX_BUDGETS_PER_USER} limited jobs at once."

        current = self._number_of(owner.pid)
        outer = 0 if current == owner.pid else current
        self._store(owner.pid, _Budget(owner.stat.start, user, request.size, outer))
        # The owner's tree may be running already, if the ledger was lost.
        # A process that forks before it is marked hands down its old budget, so look again.
        for _ in range(_MOST_PASSES):
            if not self._move_tree(owner, current):
                break
        return ""

    def forget_ended(self) -> None:
        for number, budget in list(self._budgets.items()):
            if not proc.is_running(number, budget.start):
                del self._budgets[number]
                self._table.remove(ID.pack(number))

    def names_by_number(self) -> dict[int, list[str]]:
        """Return, for each budget, the names of the limits on a process under it."""
        return {number: list(self._names_outward(number)) for number in self._budgets}

    def names_for_child_of(self, pid: int) -> list[str]:
        """Return the names of the limits that a new child of the process would be under."""
        if not self._budgets:
            return []
        return list(self._names_outward(self._number_of(pid)))

    def groups(self) -> dict[str, Group]:
        """Return each budget by its name, with the GPU processes that are under it."""
        if not self._budgets:
            return {}
        found = {_name(number): Group(_name(number), budget.limit_bytes) for number, budget in self._budgets.items()}
        for process in self._view.tracker.gpu_processes:
            for name in self._names_outward(self._number_of(process.pid), process.stat.start):
                found[name].processes.append(process)
        return found

    def _number_of(self, pid: int) -> int:
        """Return the number of the innermost budget over a process, or 0."""
        _, number = self._ledger.member(pid)
        return number

    def _names_outward(self, number: int, start: float = math.inf) -> Iterator[str]:
        """Yield the name of a budget, and of each one around it, for a process that started at `start`."""
        for _ in range(_MOST_NESTED):
            budget = self._budgets.get(number)
            # A budget is older than what is under it, unless its PID has had another owner.
            if not budget or budget.start > start:
                return
            yield _name(number)
            number = budget.outer
            start = budget.start

    def _store(self, number: int, budget: _Budget) -> None:
        self._budgets[number] = budget
        self._table.put(ID.pack(number), BUDGET.pack(*budget))

    def _move_tree(self, owner: Process, outer: int) -> bool:
        """Move the owner's tree from the budget `outer` to its own. Return whether there may be more to move."""
        self._view.refresh()
        has_moved = False
        tree = [owner]
        for process in tree:  # which grows as it is walked
            scope, number = self._ledger.member(process.pid)
            if number == outer:
                self._ledger.set_member(process.pid, scope, owner.pid)
                has_moved = True
            if number in (outer, owner.pid):
                tree += process.children or ()
            elif number == process.pid:  # after a restart, a nested job may have asked first
                inner = self._budgets.get(number)
                if inner and inner.outer == outer:
                    self._store(number, inner._replace(outer=owner.pid))
        return has_moved or self._view.tracker.is_behind


def _name(number: int) -> str:
    return f"{JOB_PREFIX}{number}"
