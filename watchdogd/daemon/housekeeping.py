"""The slow, regular tidying that keeps the daemon's tables and the kernel's maps small and true."""

import contextlib
import gc
import time

from watchdogd.base import proc, tasks
from watchdogd.base.workers import Busy, Workers
from watchdogd.daemon.alerts import Alerts
from watchdogd.daemon.libraries.libraries import Libraries
from watchdogd.daemon.libraries.patchers import describe_ungated
from watchdogd.daemon.view.view import HostView
from watchdogd.host.sensors.poller import Poller
from watchdogd.kernel.ledger import Ledger

EVERY_S = 30.0
_SWEEP_EVERY_S = 2.0


class Housekeeping:
    """Decides on the loop what needs tidying, and leaves the slow work to threads."""

    def __init__(
        self,
        view: HostView,
        alerts: Alerts,
        chores: Workers,
        ledger: Ledger | None,
        libraries: Libraries | None,
    ) -> None:
        self._view = view
        self._alerts = alerts
        self._chores = chores
        self._ledger = ledger
        self._libraries = libraries
        # Apart from the chores: a directory service can hang, and so can the driver.
        self._directory = Workers("subuids", backlog=1)
        self._driver = Poller("driver", view.host.driver_has_pools)
        self._swept_at = 0.0
        self._fingerprint = b""

    def on_heartbeat(self, now: float) -> None:
        """Follow the driver's pools, sweep the ledger, and report what the probes cannot see."""
        self._view.breakdown.follow_pools()
        ledger = self._ledger
        if not ledger or now - self._swept_at < _SWEEP_EVERY_S:
            return
        self._swept_at = now
        if self._libraries:
            self._report_ungated(self._libraries)
        if ledger.has_exports():
            self._chores.submit(ledger.sweep_exports)
        self._view.tracker.sweep_ledger(self._chores)
        if ledger.shared.lost:
            self._alerts.degraded(
                "ledger",
                "The ledger lost updates, so the processes that status marks as inexact hold more or less than it "
                "shows. Raise probes.max_allocations and restart.",
            )

    def tidy(self) -> None:
        """Drop what has ended, and read again what changes unannounced. Call it once in EVERY_S."""
        tracker = self._view.tracker
        tracker.expire(time.monotonic())
        tracker.refresh_details(tracker.members)
        fingerprint = tracker.fingerprint()
        if fingerprint != self._fingerprint:  # some process has started or ended
            self._fingerprint = fingerprint
            tasks.spawn(self._forget_ended_processes())
            self.sweep_members()
        if self._driver.may_ask():
            tasks.spawn(self._ask_for_pools())
        self._view.host.look_for_zfs()
        self._directory.submit(self._view.reload_subuids)
        if self._libraries:
            self._chores.submit(self._libraries.retire_unused)

    def sweep_members(self) -> None:
        """Make room in the map from which children inherit a budget, and say so if a child has found none."""
        if not self._ledger:
            return
        self._chores.submit(self._ledger.sweep_members)
        if lost := self._ledger.shared.members_lost:
            problem = f"{lost} processes were started while the probes' table of 32,768 was full."
            self._alerts.degraded("members", f"{problem} They are outside their `exec --limit`. Restart those jobs.")

    def _report_ungated(self, libraries: Libraries) -> None:
        """Report the processes that can call an allocator without passing its probe."""
        gaps = []
        for library in libraries.exposed:
            if pids := library.exposed.ungated():
                gaps.append(describe_ungated(library.path, library.points.exposed, pids))
        if gaps and "functions" in self._alerts.missing:
            self._alerts.show_in_status("functions", " ".join(gaps))  # with no alert for each job
        else:
            self._alerts.degraded("functions", " ".join(gaps) or None)

    async def _forget_ended_processes(self) -> None:
        tracker = self._view.tracker
        known = set(tracker.processes)
        with contextlib.suppress(Busy):
            ended = await self._chores.run(lambda: known - set(proc.pids()))
            tracker.forget(ended)
        gc.collect()  # ended processes leave cycles. It is cheap, since the objects of the start are frozen.

    async def _ask_for_pools(self) -> None:
        has_pools = await self._driver.ask()
        self._view.breakdown.set_pools(has_pools)
