"""Leak watches that someone asks for."""

import asyncio
from typing import NamedTuple

from watchdogd.base import proc, tasks
from watchdogd.base.children import ChildFailed
from watchdogd.daemon.api.commands import own_process
from watchdogd.daemon.incidents.incidents import Incidents
from watchdogd.daemon.leaks.running import RunningWatch
from watchdogd.daemon.leaks.watches import Watches
from watchdogd.daemon.sockets.control import Client
from watchdogd.daemon.view.tracker import BRIEF_WATCH_S
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence import facts
from watchdogd.evidence.facts import Result
from watchdogd.evidence.incidents import Incident
from watchdogd.evidence.leaks import LONGEST_S, SHORTEST_S, Watch
from watchdogd.protocol.control import Request

_MOST_AT_ONCE = 4  # for all users together, who get one each. Root is never refused.
_CHECK_CLIENT_EVERY_S = 0.5


class _Asked(NamedTuple):
    client: Client
    user: int  # whose quota it counts against
    watch: RunningWatch


class LeakRequests:
    """Answers `leaks`: watches a job for a while, and stores the findings as an incident."""

    def __init__(self, view: HostView, incidents: Incidents, watches: Watches) -> None:
        self._view = view
        self._incidents = incidents
        self._watches = watches
        self._running: list[_Asked] = []

    async def handle(self, request: Request, client: Client) -> None:
        """Watch for the request's seconds, or with none until the watch has seen enough."""
        if request.seconds is not None and not SHORTEST_S <= request.seconds <= LONGEST_S:
            client.refuse(f"a watch takes {SHORTEST_S} to {LONGEST_S} seconds.")
            return
        process = own_process(self._view, request, client)
        if not process:
            return
        user = self._view.quota_owner(client.uid)
        users = [asked.user for asked in self._running]
        if client.uid and (user in users or len(users) >= _MOST_AT_ONCE):
            client.refuse("too many watches at once. Try again when one has ended.")
            return

        self._view.tracker.watch(process.pid, BRIEF_WATCH_S)
        self._view.refresh()
        reader_uid = client.uid or None  # the process may just have run a setuid program
        draft = self._incidents.draft("snapshot", process, facts.LeakWatch(process.label), reader_uid)
        try:
            watch = await self._watch(draft.record, request.seconds, client, user)
        except ChildFailed as error:
            client.refuse(str(error))
            return

        draft.amend(who=process.label, verdict="" if watch.leak else watch.verdict())
        incident = self._incidents.open(draft, stacks_of=[])
        await incident.filed
        self._watches.add(incident, watch)
        self._incidents.conclude(incident, Result.RECORDED, key=process.stat.identity)
        await self._incidents.written(incident)
        incident_id = None if incident.failure else incident.record.id
        client.reply({"watch": watch, "id": incident_id})

    async def _watch(self, record: Incident, seconds: float | None, client: Client, user: int) -> Watch:
        """Run a watch, and end it early if its client has gone. Raises ChildFailed."""
        running = self._watches.prepare(record, seconds or LONGEST_S, until_enough=not seconds)
        asked = _Asked(client, user, running)
        self._running.append(asked)
        tasks.spawn(self._finish_once_abandoned(asked))
        try:
            return await running.result()
        finally:
            self._running.remove(asked)

    async def _finish_once_abandoned(self, asked: _Asked) -> None:
        while asked in self._running and proc.stat(asked.client.pid):
            await asyncio.sleep(_CHECK_CLIENT_EVERY_S)
        asked.watch.finish()

    def handle_progress(self, request: Request, client: Client) -> None:
        """Tell a client the result so far of the watch that it is waiting for."""
        watch = self._watch_of(client)
        client.reply({"watch": watch.so_far if watch else None})

    def handle_finish(self, request: Request, client: Client) -> None:
        """End the watch that a client is waiting for."""
        if watch := self._watch_of(client):
            watch.finish()
        client.reply({})

    def _watch_of(self, client: Client) -> RunningWatch | None:
        for asked in self._running:
            if (asked.client.pid, asked.client.uid) == (client.pid, client.uid):
                return asked.watch
        return None
