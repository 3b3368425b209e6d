"""Learns how the parents of GPU processes end. One that exits cleanly may have meant to leave its children."""

import asyncio
import os
from collections.abc import Callable
from functools import partial

from watchdogd.daemon.view.tracker import Tracker
from watchdogd.host.actions.signals import open_pidfd
from watchdogd.host.model import Process
from watchdogd.host.sensors.wait_status import wait_status

_MOST_FOLLOWED = 512  # each costs a descriptor, and an end that goes unseen only makes a verdict more careful


class ParentDeaths:
    """Holds a pidfd for each parent. At its death, it records the exit status and calls `on_death`."""

    def __init__(self, tracker: Tracker, on_death: Callable[[], object]) -> None:
        self._loop = asyncio.get_running_loop()
        self._tracker = tracker
        self._on_death = on_death
        self._pidfds: dict[Process, int] = {}

    def follow(self, parents: set[Process]) -> None:
        """Follow these processes, and no longer any others."""
        for process in self._pidfds.keys() - parents:
            self._unfollow(process)
        for process in parents - self._pidfds.keys():
            if not process.alive or len(self._pidfds) >= _MOST_FOLLOWED:
                continue
            pidfd = open_pidfd(process.stat)
            if pidfd is not None:
                self._pidfds[process] = pidfd
                self._loop.add_reader(pidfd, partial(self._note_death, process))

    def _note_death(self, process: Process) -> None:
        self._unfollow(process)
        # The tracker samples only the members of jobs, which a shell above a job is not. So read the others now.
        children = process.children or ()
        for relative in [*children, process]:
            if relative not in self._tracker.members:
                self._tracker.find(relative.pid)
        self._on_death()

    def _unfollow(self, process: Process) -> None:
        """Close a process's pidfd, after recording its exit status if it has one by now."""
        pidfd = self._pidfds.pop(process)
        process.record_exit(wait_status(*process.stat.identity, pidfd))
        self._loop.remove_reader(pidfd)
        os.close(pidfd)
