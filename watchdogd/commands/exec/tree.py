"""Finding and ending the descendants of this process, which must be a subreaper."""

import collections
import os
import time
from collections.abc import Collection
from functools import partial

from watchdogd.base import proc
from watchdogd.commands.exec import forks
from watchdogd.commands.exec.messages import say
from watchdogd.host.actions.ladder import end_now
from watchdogd.host.actions.mps import detach_clients
from watchdogd.host.actions.scope import Scope
from watchdogd.host.actions.signals import Signaller

# Helpers such as `tee` and multiprocessing's resource tracker finish by themselves once the job has gone.
_LINGER_S = 0.5
# Short enough that nobody notices the delay before `exec` returns.
_POLL_S = 0.02
# A message names this many processes, so that it fits a line.
_MAX_NAMES = 5


def descendants(root_pid: int, spared: Collection[proc.Stat] = ()) -> list[proc.Stat]:
    """List a process's live descendants, parents first. Leave out `spared`, and everything below those."""
    spared_identities = {stat.identity for stat in spared}
    children = collections.defaultdict(list)
    for pid in proc.pids():
        stat = proc.stat(pid)
        if stat and stat.identity not in spared_identities:
            children[stat.ppid].append(stat)

    found = []
    queue = collections.deque(children.pop(root_pid, []))
    while queue:
        stat = queue.popleft()
        queue.extend(children.pop(stat.pid, []))
        if not stat.ended:
            found.append(stat)
    return found


def end_tree(grace_s: float, spared: Collection[proc.Stat] = ()) -> None:
    """End our descendants with SIGTERM, and with SIGKILL after `grace_s`. With no grace, send SIGKILL at once."""
    scope = Scope(os.getpid())
    linger_s = _LINGER_S if grace_s else 0
    leftovers = wait_for_tree(linger_s, spared)
    if not leftovers:
        return
    if grace_s:
        say(f"ending what the job left behind: {_list_names(leftovers)}.")
    # An MPS client that dies with work in flight takes its server's other clients with it.
    for problem in detach_clients(leftovers, scope).problems:
        say(f"{problem}.")
    _, survivors = end_now(Signaller(scope), partial(wait_for_tree, 0, spared), grace_s)
    if survivors:
        say(f"could not end {_list_names(survivors)}: another user's, or in uninterruptible sleep.")


def wait_for_tree(timeout_s: float, spared: Collection[proc.Stat]) -> list[proc.Stat]:
    """Wait for our descendants to end, and return those that are left at the timeout."""
    deadline = time.monotonic() + timeout_s
    while True:
        alive = descendants(os.getpid(), spared)
        collected = forks.collect_children()
        if alive:
            if time.monotonic() >= deadline:
                return alive
            time.sleep(_POLL_S)
        # A process that forks and exits during the scan hides its child, but leaves us a child to collect.
        elif not collected:
            return []


def _list_names(stats: list[proc.Stat]) -> str:
    names = ", ".join(f"{stat.comm} ({stat.pid})" for stat in stats[:_MAX_NAMES])
    if len(stats) > _MAX_NAMES:
        names += f" and {len(stats) - _MAX_NAMES} more"
    return names
