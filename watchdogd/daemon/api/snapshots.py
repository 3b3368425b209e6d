"""Snapshots that someone asks for. `_take` is the story."""

import asyncio
from collections.abc import Iterator

from watchdogd.base import tasks
from watchdogd.base.units import format_size
from watchdogd.daemon.api.commands import own_process
from watchdogd.daemon.incidents.open_incidents import Incidents, OpenIncident
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.sockets.control import Client
from watchdogd.daemon.sockets.server import Throttle
from watchdogd.daemon.sockets.shims import Link
from watchdogd.daemon.view.view import HostView
from watchdogd.host.actions.scope import Scope
from watchdogd.host.model import Process
from watchdogd.protocol.control import Request

_AT_ONCE = 2  # for one user, which leaves a thread free for everyone else


class Snapshots:
    def __init__(self, mode: Mode, view: HostView, scope: Scope, incidents: Incidents) -> None:
        self._mode, self._view, self._scope, self._incidents = mode, view, scope, incidents
        self._taking: dict[Process, tuple[asyncio.Future[OpenIncident], int]] = {}  # each with the user who asked
        self._throttle = Throttle(per_s=1, burst=10)

    async def _take(self, process: Process, occasion: str) -> OpenIncident:
        self._view.tracker.watch(process.pid, 10)
        self._view.refresh()
        summary = f"Snapshot {occasion}: {process.label} holds {format_size(process.gpu_bytes)} of GPU memory."
        incident = self._incidents.open(self._incidents.draft("snapshot", process, summary), process)
        self._incidents.conclude(incident, "", key=process.stat.identity)
        await incident.filed
        return incident

    async def handle(self, request: Request, client: Client) -> None:
        if not (process := own_process(self._view, self._scope, request, client)):
            return None
        if not (taking := self._begin(process, "on request", client.uid)):
            return client.refuse("too many snapshots for this user. Try again in a moment.")
        if (incident := await taking).failure:
            return client.refuse(f"no evidence was stored: {incident.failure}.")
        return client.reply({"id": incident.record.id, "state_dir": str(self._mode.config.state_dir)})

    def signalled(self, link: Link) -> None:
        process = self._view.tracker.table.find(link.stat.pid)
        if process and process.stat.start == link.stat.start and self._scope.contains(process.pid):
            self._begin(process, "after a signal", link.peer)

    def take_all(self) -> None:
        """Of every GPU process, in turn, so that each has its whole deadline."""

        async def lane(processes: Iterator[Process]) -> None:
            for process in processes:
                if process.alive and (taking := self._begin(process, "of every GPU process", 0)):
                    await taking

        members, target = self._view.tracker.members, self._incidents.gatherer.target
        waiting = iter([p for p in members if (p.gpu or target(p).link) and self._scope.contains(p.pid)])
        for _ in range(_AT_ONCE):
            tasks.spawn(lane(waiting))

    def _begin(self, process: Process, occasion: str, uid: int) -> asyncio.Future[OpenIncident] | None:
        """Joins one under way. None if the user has asked for too many."""
        self._taking = {p: entry for p, entry in self._taking.items() if not entry[0].done()}
        if process not in self._taking:
            user = self._view.subuids.quota_owner(uid)
            taken = sum(asker == user for _, asker in self._taking.values())
            if uid and (taken >= _AT_ONCE or not self._throttle.allows(user)):
                return None
            self._taking[process] = (tasks.spawn(self._take(process, occasion)), user)
        return self._taking[process][0]
