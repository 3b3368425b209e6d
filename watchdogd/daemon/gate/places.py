"""Turns the probes' places into the users, units and containers that limits name.

A place is a cgroup's id and a uid, which is all that a probe can know of where a process runs. The probes report each
new place at an exec, so that its limits are ready by the program's first call.
"""

import time
from functools import partial

from watchdogd.base import proc, tasks
from watchdogd.daemon.view.view import HostView
from watchdogd.host.model import Process
from watchdogd.host.sensors import cgroups
from watchdogd.kernel.layout import PLACE, Hold
from watchdogd.kernel.ledger import Ledger

# Longer than a program takes to reach the driver. After that, the next exec there asks again.
_KEEP_S = 600.0
_MOST_PLACES = 256
_READ_WITHIN_S = 5.0


class Places:
    """The places that the probes have reported lately, and the place of each GPU process."""

    def __init__(self, view: HostView, ledger: Ledger) -> None:
        self._read_for: dict[Process, tuple[int, int]] = {}  # the place that each was in before it was last read
        self._reading: set[Process] = set()
        self._view = view
        self._terms = ledger.maps["terms"]
        self._known: dict[bytes, tuple[Process, float]] = {}  # an example process, and when it was read

    @property
    def examples(self) -> dict[bytes, Process]:
        """By the probes' key, a process that stands for any that will start there."""
        return {key: process for key, (process, _) in self._known.items()}

    async def learn(self, event: Hold) -> None:
        """Read the place that a PLACE event reports, from the process that has just started there."""
        cgroup_id, uid = event.place
        key = PLACE.pack(cgroup_id, uid)
        stat = proc.stat(event.pid)
        placement = await self._view.read_cgroups(_READ_WITHIN_S, partial(_placement_in, cgroup_id, event.pid))
        if stat and placement and proc.is_running(*stat.identity):
            nameless = stat._replace(comm="")  # it stands for any program
            example = Process(nameless, usage=proc.Usage(uid=uid), placement=placement)
            example.subuid_owner = self._view.subuid_owner(example.uid)
            self._known[key] = (example, time.monotonic())
        else:
            self._terms.remove(key)  # it ended or moved too soon, so let the next one ask

    def is_current(self, process: Process) -> bool:
        """Tell whether the process's user and cgroup have been read since it last moved. If not, have them read."""
        if not process.gpu:
            return False
        place = process.gpu.account.place
        if self._read_for.get(process) == place:
            return True
        if process not in self._reading:
            self._reading.add(process)
            tasks.spawn(self._read_again(process, place))
        return False

    async def _read_again(self, process: Process, place: tuple[int, int]) -> None:
        tracker = self._view.tracker
        placement = await self._view.read_cgroups(_READ_WITHIN_S, partial(cgroups.placement, process.pid))
        self._reading.remove(process)
        if placement and process.alive:
            tracker.record_placement(process, placement)
            self._view.refresh()  # which reads its uid
            self._read_for[process] = place
            tracker.wake()

    def forget_old(self, now: float) -> None:
        self._read_for = {process: place for process, place in self._read_for.items() if process.gpu}
        for key, (_, since) in list(self._known.items()):
            if now - since > _KEEP_S or len(self._known) > _MOST_PLACES:
                del self._known[key]
                self._terms.remove(key)


def _placement_in(cgroup_id: int, pid: int) -> cgroups.Placement | None:
    """Read the process's placement, unless it has left that cgroup, as one under `systemd-run --scope` does."""
    placement = cgroups.placement(pid)
    return placement if cgroups.id_of(pid) in (cgroup_id, None) else None
