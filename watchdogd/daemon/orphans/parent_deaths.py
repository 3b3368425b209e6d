"""Learns how the parents of GPU processes end. One that exits cleanly may have meant to leave its children."""

import asyncio
import os
from collections.abc import Callable
from functools import partial

from watchdogd.daemon.view.tracker import Tracker
from watchdogd.host.actions.signals import open_pidfd
from watchdogd.host.model import Process
from watchdogd.host.sensors.wait_status import wait_status

_MOST = 512  # each costs a descriptor, and an end that goes unseen only makes a verdict more careful


class ParentDeaths:
    def __init__(self, tracker: Tracker, changed: Callable[[], object]) -> None:
        self._loop = asyncio.get_running_loop()
        self._tracker, self._changed = tracker, changed
        self._pidfds: dict[Process, int] = {}

    def follow(self, parents: set[Process]) -> None:
        """These and no others."""
        for process in self._pidfds.keys() - parents:
            self._drop(process)
        for process in parents - self._pidfds.keys():
            if process.alive and len(self._pidfds) < _MOST and (pidfd := open_pidfd(process.stat)) is not None:
                self._pidfds[process] = pidfd
                self._loop.add_reader(pidfd, partial(self._ended, process))

    def _ended(self, process: Process) -> None:
        self._drop(process)
        # The tracker samples only the members of jobs, which a shell above a job is not.
        for relative in (*(process.children or ()), process):
            if relative not in self._tracker.members:
                self._tracker.find(relative.pid)
        self._changed()

    def _drop(self, process: Process) -> None:
        pidfd = self._pidfds.pop(process)
        process.record_exit(wait_status(*process.stat.identity, pidfd))
        self._loop.remove_reader(pidfd)
        os.close(pidfd)
