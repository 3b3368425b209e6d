"""Runs leak watches as children, and adds what they find to an incident."""

from watchdogd.base.children import ChildFailed
from watchdogd.base.units import MIB
from watchdogd.daemon.incidents.incidents import Incidents
from watchdogd.daemon.incidents.open_incidents import OpenIncident
from watchdogd.daemon.leaks.messages import Means
from watchdogd.daemon.leaks.running import RunningWatch
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence.incidents import Incident
from watchdogd.evidence.leaks import Watch
from watchdogd.kernel.layout import Flag
from watchdogd.kernel.ledger import Ledger

_WATCH_BYTES = {"libbpf": 48 * MIB, "bcc": 256 * MIB}  # the room that a watch needs, by its loader


class Watches:
    """Finds the line that leaks, for a warning or for the `leaks` command."""

    def __init__(self, mode: Mode, view: HostView, incidents: Incidents, ledger: Ledger | None) -> None:
        self._mode = mode
        self._view = view
        self._incidents = incidents
        self._means = Means("libbpf")
        if ledger:
            self._means = Means(ledger.loader, not ledger.shared.flags & Flag.NO_RETURNS)

    def prepare(self, record: Incident, seconds: float, until_enough: bool = True) -> RunningWatch:
        """Make a watch of the record's job, which its `result` starts. Raise ChildFailed if there is no room."""
        if not self._view.can_spare(_WATCH_BYTES[self._means.loader], record.kind):
            raise ChildFailed("the host has too little memory for a watch")
        return RunningWatch(self._view, record, seconds, until_enough, self._means)

    def add(self, incident: OpenIncident, watch: Watch) -> None:
        """Store a watch with an incident. A leak that it found stays with the job."""
        if incident.process:
            self._incidents.leaks.remember(incident.process, incident.record.uid, watch)
        self._incidents.add_watch(incident, watch)
