"""Leak watches that someone asks for."""

from watchdogd.base.children import ChildFailed
from watchdogd.daemon.api.commands import own_process
from watchdogd.daemon.incidents.incidents import Incidents
from watchdogd.daemon.leaks.watches import Watches
from watchdogd.daemon.sockets.control import Client
from watchdogd.daemon.view.tracker import BRIEF_WATCH_S
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence import facts
from watchdogd.evidence.facts import Result
from watchdogd.evidence.leaks import LONGEST_S, SHORTEST_S
from watchdogd.protocol.control import Request

_MOST_AT_ONCE = 4  # for all users together, who get one each. Root is never refused.


class LeakRequests:
    """Answers `leaks`: watches a process for a while, and stores the findings as an incident."""

    def __init__(self, view: HostView, incidents: Incidents, watches: Watches) -> None:
        self._view = view
        self._incidents = incidents
        self._watches = watches
        self._users: list[int] = []  # who asked for each watch that is running

    async def handle(self, request: Request, client: Client) -> None:
        seconds = request.seconds or 0
        if not SHORTEST_S <= seconds <= LONGEST_S:
            client.refuse(f"a watch takes {SHORTEST_S} to {LONGEST_S} seconds.")
            return
        process = own_process(self._view, request, client)
        if not process:
            return
        user = self._view.quota_owner(client.uid)
        if client.uid and (user in self._users or len(self._users) >= _MOST_AT_ONCE):
            client.refuse("too many watches at once. Try again when one has ended.")
            return

        self._users.append(user)
        try:
            self._view.tracker.watch(process.pid, BRIEF_WATCH_S)
            self._view.refresh()
            reader_uid = client.uid or None  # the process may just have run a setuid program
            draft = self._incidents.draft("snapshot", process, facts.LeakWatch(process.label), reader_uid)
            watch = await self._watches.run(draft.record, seconds)
        except ChildFailed as error:
            client.refuse(str(error))
            return
        finally:
            self._users.remove(user)

        draft.amend(who=process.label, verdict="" if watch.leak else watch.verdict())
        incident = self._incidents.open(draft, stacks_of=[])
        await incident.filed
        self._watches.add(incident, watch)
        self._incidents.conclude(incident, Result.RECORDED, key=process.stat.identity)
        await self._incidents.written(incident)
        incident_id = None if incident.failure else incident.record.id
        client.reply({"watch": watch, "id": incident_id})
