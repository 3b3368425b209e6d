"""Runs leak watches as children, and adds what they find to an incident."""

from functools import partial

from watchdogd.base.children import ChildFailed
from watchdogd.base.errors import WatchdogError
from watchdogd.base.units import MIB
from watchdogd.base.workers import in_thread
from watchdogd.daemon.incidents.incidents import Incidents
from watchdogd.daemon.incidents.open_incidents import OpenIncident
from watchdogd.daemon.leaks import launch
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence.incidents import Incident
from watchdogd.evidence.leaks import Watch

_WATCH_BYTES = {"libbpf": 48 * MIB, "bcc": 256 * MIB}  # the room that a watch needs, by its loader


class Watches:
    """Finds the line that leaks, for a warning or for the `leaks` command."""

    def __init__(self, mode: Mode, view: HostView, incidents: Incidents, loader: str) -> None:
        self._mode = mode
        self._view = view
        self._incidents = incidents
        self._loader = loader

    async def run(self, record: Incident, seconds: float) -> Watch:
        """Watch the record's process for leaks. Raise ChildFailed if that cannot be done."""
        if not self._view.can_spare(_WATCH_BYTES[self._loader], record.kind):
            raise ChildFailed("the host has too little memory for a watch")
        notebook = record.process.get("notebook") or ""
        watch = partial(launch.watch, record.pid or 0, seconds, self._loader, record.uid, notebook)
        try:
            return await in_thread("watch", watch)
        except WatchdogError as error:
            raise ChildFailed(str(error)) from None

    def add(self, incident: OpenIncident, watch: Watch) -> None:
        """Store a watch with an incident. A leak that it found stays with the job."""
        if incident.process:
            self._incidents.leaks.remember(incident.process, incident.record.uid, watch)
        self._incidents.add_watch(incident, watch)
