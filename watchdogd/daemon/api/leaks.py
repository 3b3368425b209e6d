"""Leak watches that someone asks for."""

from watchdogd.base.children import ChildFailed
from watchdogd.daemon.api.commands import own_process
from watchdogd.daemon.incidents.open_incidents import Incidents
from watchdogd.daemon.leaks.watches import Watches
from watchdogd.daemon.sockets.control import Client
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence.leaks import LONGEST_S, SHORTEST_S
from watchdogd.host.actions.scope import Scope
from watchdogd.protocol.control import Request

_AT_ONCE = 4


class LeakRequests:
    def __init__(self, view: HostView, scope: Scope, incidents: Incidents, watches: Watches) -> None:
        self._view, self._scope, self._incidents, self._watches = view, scope, incidents, watches
        self._askers: list[int] = []

    async def handle(self, request: Request, client: Client) -> None:
        if not SHORTEST_S <= (seconds := request.seconds or 0) <= LONGEST_S:
            return client.refuse(f"a watch takes {SHORTEST_S} to {LONGEST_S} seconds.")
        if not (process := own_process(self._view, self._scope, request, client)):
            return None
        user = self._view.subuids.quota_owner(client.uid)
        if client.uid and (user in self._askers or len(self._askers) >= _AT_ONCE):
            return client.refuse("too many watches at once. Try again when one has ended.")
        self._askers.append(user)
        try:
            self._view.tracker.watch(process.pid, 10)
            self._view.refresh()
            record = self._incidents.draft("snapshot", process, "")
            record.uid = client.uid or record.uid  # it may just have run a setuid program
            watch = await self._watches.run(record, seconds)
        except ChildFailed as error:
            return client.refuse(str(error))
        finally:
            self._askers.remove(user)
        record.summary = f"Leak watch of {process.label}." + f" {watch.verdict()}" * (not watch.leak)
        incident = self._incidents.open(record, process, targets=[])
        await incident.filed
        self._watches.add(incident, watch)
        self._incidents.conclude(incident, "", key=process.stat.identity)
        await self._incidents.written(incident)
        return client.reply({"watch": watch, "id": None if incident.failure else record.id})
