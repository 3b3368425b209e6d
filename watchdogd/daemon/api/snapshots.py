"""Snapshots that someone asks for. `_take` is the story."""

import asyncio
from collections.abc import Iterator

from watchdogd.base import tasks
from watchdogd.daemon.api.commands import own_process
from watchdogd.daemon.incidents.incidents import Incidents
from watchdogd.daemon.incidents.open_incidents import OpenIncident
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.sockets.control import Client
from watchdogd.daemon.sockets.server import Throttle
from watchdogd.daemon.sockets.shims import Link
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence import facts
from watchdogd.evidence.facts import Result
from watchdogd.host.model import Process
from watchdogd.protocol.control import Request

_AT_ONCE = 2  # for one user, which leaves a thread free for everyone else


class Snapshots:
    def __init__(self, mode: Mode, view: HostView, incidents: Incidents) -> None:
        self._mode = mode
        self._view = view
        self._incidents = incidents
        self._taking: dict[Process, tuple[asyncio.Future[OpenIncident], int]] = {}  # each with the user who asked
        self._throttle = Throttle(per_s=1, burst=10)

    async def _take(self, process: Process, trigger: facts.SnapshotTrigger) -> OpenIncident:
        self._view.tracker.watch(process.pid, 10)
        self._view.refresh()
        cause = facts.Snapshot(process.label, process.gpu_bytes, trigger)
        incident = self._incidents.open(self._incidents.draft("snapshot", process, cause))
        self._incidents.conclude(incident, Result.RECORDED, key=process.stat.identity)
        await incident.filed
        return incident

    async def handle(self, request: Request, client: Client) -> None:
        if not (process := own_process(self._view, request, client)):
            return None
        if not (taking := self._begin(process, "request", client.uid)):
            return client.refuse("too many snapshots for this user. Try again in a moment.")
        if (incident := await taking).failure:
            return client.refuse(f"no evidence was stored: {incident.failure}.")
        return client.reply({"id": incident.record.id, "state_dir": str(self._mode.config.state_dir)})

    def signalled(self, link: Link) -> None:
        process = self._view.tracker.find(link.stat.pid)
        if process and process.stat.start == link.stat.start and self._view.scope.contains(process.pid):
            self._begin(process, "signal", link.peer)

    def take_all(self) -> None:
        """Of every GPU process, in turn, so that each has its whole deadline."""

        async def lane(processes: Iterator[Process]) -> None:
            for process in processes:
                if process.alive and (taking := self._begin(process, "all", 0)):
                    await taking

        dumpable = [each for each in self._view.tracker.members if each.gpu or self._incidents.shim_of(each)]
        waiting = iter([each for each in dumpable if self._view.scope.contains(each.pid)])
        for _ in range(_AT_ONCE):
            tasks.spawn(lane(waiting))

    def _begin(self, process: Process, trigger: facts.SnapshotTrigger, uid: int) -> asyncio.Future[OpenIncident] | None:
        """Joins one under way. None if the user has asked for too many."""
        self._taking = {p: entry for p, entry in self._taking.items() if not entry[0].done()}
        if process not in self._taking:
            user = self._view.quota_owner(uid)
            taken = sum(asker == user for _, asker in self._taking.values())
            if uid and (taken >= _AT_ONCE or not self._throttle.allows(user)):
                return None
            self._taking[process] = (tasks.spawn(self._take(process, trigger)), user)
        return self._taking[process][0]
