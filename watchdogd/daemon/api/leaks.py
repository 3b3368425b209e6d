"""Leak watches that someone asks for."""

from watchdogd.base.children import ChildFailed
from watchdogd.daemon.api.commands import own_process
from watchdogd.daemon.incidents.incidents import Incidents
from watchdogd.daemon.leaks.watches import Watches
from watchdogd.daemon.sockets.control import Client
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence import facts
from watchdogd.evidence.facts import Result
from watchdogd.evidence.leaks import LONGEST_S, SHORTEST_S
from watchdogd.protocol.control import Request

_AT_ONCE = 4


class LeakRequests:
    def __init__(self, view: HostView, incidents: Incidents, watches: Watches) -> None:
        self._view = view
        self._incidents = incidents
        self._watches = watches
        self._askers: list[int] = []

    async def handle(self, request: Request, client: Client) -> None:
        if not SHORTEST_S <= (seconds := request.seconds or 0) <= LONGEST_S:
            return client.refuse(f"a watch takes {SHORTEST_S} to {LONGEST_S} seconds.")
        if not (process := own_process(self._view, request, client)):
            return None
        user = self._view.quota_owner(client.uid)
        if client.uid and (user in self._askers or len(self._askers) >= _AT_ONCE):
            return client.refuse("too many watches at once. Try again when one has ended.")
        self._askers.append(user)
        try:
            self._view.tracker.watch(process.pid, 10)
            self._view.refresh()
            reader_uid = client.uid or None  # the process may just have run a setuid program
            draft = self._incidents.draft("snapshot", process, facts.LeakWatch(process.label), reader_uid)
            watch = await self._watches.run(draft.record, seconds)
        except ChildFailed as error:
            return client.refuse(str(error))
        finally:
            self._askers.remove(user)
        draft.amend(who=process.label, verdict="" if watch.leak else watch.verdict())
        incident = self._incidents.open(draft, stacks_of=[])
        await incident.filed
        self._watches.add(incident, watch)
        self._incidents.conclude(incident, Result.RECORDED, key=process.stat.identity)
        await self._incidents.written(incident)
        return client.reply({"watch": watch, "id": None if incident.failure else incident.record.id})
