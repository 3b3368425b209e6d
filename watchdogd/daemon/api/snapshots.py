"""Snapshots that someone asks for."""

import asyncio
from collections.abc import Iterator
from typing import NamedTuple

from watchdogd.base import tasks
from watchdogd.daemon.api.commands import own_process
from watchdogd.daemon.incidents.incidents import Incidents
from watchdogd.daemon.incidents.open_incidents import OpenIncident
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.sockets.control import Client
from watchdogd.daemon.sockets.server import Throttle
from watchdogd.daemon.sockets.shims import Link
from watchdogd.daemon.view.tracker import BRIEF_WATCH_S
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence import facts
from watchdogd.evidence.facts import Result
from watchdogd.host.model import Process
from watchdogd.protocol.control import Request

_AT_ONCE = 2  # for one user, which leaves a thread free for everyone else


class _Pending(NamedTuple):
    """A snapshot that is being taken."""

    incident: asyncio.Future[OpenIncident]
    user: int  # who asked for it


class Snapshots:
    """Takes snapshots for the `snapshot` command, for a shim's signal, and for SIGUSR1."""

    def __init__(self, mode: Mode, view: HostView, incidents: Incidents) -> None:
        self._mode = mode
        self._view = view
        self._incidents = incidents
        self._pending: dict[Process, _Pending] = {}
        self._throttle = Throttle(per_s=1, burst=10)

    async def handle(self, request: Request, client: Client) -> None:
        process = own_process(self._view, request, client)
        if not process:
            return
        snapshot = self._start(process, "request", client.uid)
        if not snapshot:
            client.refuse("too many snapshots for this user. Try again in a moment.")
            return
        incident = await snapshot
        if incident.failure:
            client.refuse(f"no evidence was stored: {incident.failure}.")
        else:
            client.reply({"id": incident.record.id, "state_dir": str(self._mode.config.state_dir)})

    def signalled(self, link: Link) -> None:
        """Take a snapshot of a process whose shim has been sent the signal for one."""
        process = self._view.tracker.find(link.stat.pid)
        if process and process.stat.start == link.stat.start and self._view.scope.contains(process.pid):
            self._start(process, "signal", link.peer)

    def take_all(self) -> None:
        """Take a snapshot of every GPU process. Only a few run at once, so that each has its whole deadline."""
        processes = []
        for process in self._view.tracker.members:
            if (process.gpu or self._incidents.shim_of(process)) and self._view.scope.contains(process.pid):
                processes.append(process)
        shared_queue = iter(processes)
        for _ in range(_AT_ONCE):
            tasks.spawn(self._take_in_turn(shared_queue))

    async def _take_in_turn(self, processes: Iterator[Process]) -> None:
        for process in processes:
            if not process.alive:
                continue
            if snapshot := self._start(process, "all", uid=0):
                await snapshot

    def _start(self, process: Process, trigger: facts.SnapshotTrigger, uid: int) -> asyncio.Future[OpenIncident] | None:
        """Start a snapshot, or join the one under way. Return None if the user has asked for too many."""
        self._pending = {each: pending for each, pending in self._pending.items() if not pending.incident.done()}
        if process in self._pending:
            return self._pending[process].incident
        user = self._view.quota_owner(uid)
        users_own = [pending for pending in self._pending.values() if pending.user == user]
        if uid != 0 and (len(users_own) >= _AT_ONCE or not self._throttle.allows(user)):
            return None
        incident = tasks.spawn(self._take(process, trigger))
        self._pending[process] = _Pending(incident, user)
        return incident

    async def _take(self, process: Process, trigger: facts.SnapshotTrigger) -> OpenIncident:
        self._view.tracker.watch(process.pid, BRIEF_WATCH_S)
        self._view.refresh()
        cause = facts.Snapshot(process.label, process.gpu_bytes, trigger)
        draft = self._incidents.draft("snapshot", process, cause)
        incident = self._incidents.open(draft)
        self._incidents.conclude(incident, Result.RECORDED, key=process.stat.identity)
        await incident.filed
        return incident
