"""Finding and ending the descendants of this process, which must be a subreaper."""

import collections
import os
import time
from collections.abc import Collection

from watchdogd.base import proc
from watchdogd.commands.exec import forks
from watchdogd.commands.exec.messages import say
from watchdogd.host.actions.ladder import end_now
from watchdogd.host.actions.mps import detach_clients
from watchdogd.host.actions.scope import Scope
from watchdogd.host.actions.signals import Signaller

# Helpers such as `tee` and multiprocessing's resource tracker finish by themselves once the job has gone.
_LINGER_S = 0.5
_POLL_S = 0.02


def descendants(root: int, spared: Collection[proc.Stat] = ()) -> list[proc.Stat]:
    """The live ones, parents first, without `spared` and what is below those."""
    skipped = {stat.identity for stat in spared}
    children = collections.defaultdict(list)
    for stat in filter(None, map(proc.stat, proc.pids())):
        if stat.identity not in skipped:
            children[stat.ppid].append(stat)
    found = children.pop(root, [])
    for stat in found:
        found += children.pop(stat.pid, [])
    return [stat for stat in found if not stat.ended]


def end_tree(grace_s: float, spared: Collection[proc.Stat] = ()) -> None:
    """SIGTERM, and SIGKILL after `grace_s`. With no grace, SIGKILL at once."""
    scope = Scope(os.getpid())
    if not (left := await_end(_LINGER_S if grace_s else 0, spared)):
        return
    if grace_s:
        say(f"ending what the job left behind: {_names(left)}.")
    # An MPS client that dies with work in flight takes its server's other clients with it.
    for problem in detach_clients(left, scope).problems:
        say(f"{problem}.")
    _, left = end_now(Signaller(scope), lambda: await_end(0, spared), grace_s)
    if left:
        say(f"could not end {_names(left)}: another user's, or in uninterruptible sleep.")


def await_end(seconds: float, spared: Collection[proc.Stat]) -> list[proc.Stat]:
    """Those that are still there when the time is up."""
    deadline = time.monotonic() + seconds
    while True:
        left = descendants(os.getpid(), spared)
        # A process that forks and exits during the scan hides its child, but leaves us a child to reap.
        settled = not list(forks.reap())
        if (left and time.monotonic() >= deadline) or (not left and settled):
            return left
        time.sleep(_POLL_S if left else 0)


def _names(stats: list[proc.Stat]) -> str:
    more = f" and {len(stats) - 5} more" if len(stats) > 5 else ""
    return ", ".join(f"{stat.comm} ({stat.pid})" for stat in stats[:5]) + more
