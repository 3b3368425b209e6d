"""Decides who is told of an incident, and when: on their job's stderr, and through its shim in torch's error."""

import asyncio
import itertools
import math
import time

from watchdogd.base import tasks
from watchdogd.base.units import MIB
from watchdogd.base.workers import Workers
from watchdogd.daemon.incidents.notices.courier_link import CourierLink
from watchdogd.daemon.incidents.store import Store
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.sockets.server import Throttle
from watchdogd.daemon.sockets.shims import Shims
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence.incidents import Incident
from watchdogd.evidence.wording import layout
from watchdogd.host.jobs import job_root
from watchdogd.host.model import Process

_ENDS = ("stopped", "orphan")
_KINDS = ("warning", "refused", *_ENDS)
COURIERS_PER_USER = 8  # each is a Python process, and a hung file system keeps it
_COURIER_BYTES = 8 * MIB  # what one does not share with the daemon, on Python 3.11
_LOOK_FOR_ROOM_EVERY_S = 0.25
WAIT_S = 0.5  # the longest that a job is kept for its courier
STORED_WITHIN_S = 2.0  # a courier outstays its job by 3 s
_ENDING_WITHIN_S = 2.0  # for the signal to follow the decision to end a process
_LOOK_EVERY_S = 0.02
# A job that is refused in a loop must not have its output flooded. Stop notices are not rate-limited.
_NOTICES_PER_S = 1 / 60
_NOTICES_AT_FIRST = 3


class Notices:
    """`expect` starts a courier, which takes the job's stderr. `tell` gives it the notice, and courier.py writes it."""

    def __init__(self, mode: Mode, view: HostView, shims: Shims, store: Store) -> None:
        self._mode = mode
        self._view = view
        self._shims = shims
        self._store = store
        self._starter = Workers("couriers")
        self._per_job = Throttle(per_s=_NOTICES_PER_S, burst=_NOTICES_AT_FIRST)
        self._couriers: list[CourierLink] = []
        self._waiting: dict[Process, CourierLink] = {}  # those that have no notice yet

    def concern(self, process: Process, record: Incident) -> bool:
        """Tell whether the process is to hear of this while it still runs. Nobody watches an orphan's output."""
        return record.kind != "orphan" and self._is_wanted(process, record)

    def _is_wanted(self, process: Process, record: Incident) -> bool:
        config = self._mode.config
        if not config.notices or not self._mode.acting or record.dry_run or record.kind not in _KINDS:
            return False
        if record.kind == "warning" and process.is_ending:  # it says that nothing has been stopped
            return False
        if record.kind == "orphan" and not config.reap:
            return False
        return process in self._waiting or self._view.scope.contains(process.pid)

    def expect(self, process: Process, record: Incident) -> None:
        """Start a courier to take the process's stderr now, since it may have ended before the notice is ready."""
        self._couriers = [courier for courier in self._couriers if not courier.gone.done()]
        self._waiting = {each: courier for each, courier in self._waiting.items() if not courier.over.done()}
        if process in self._waiting or not process.alive or not self._is_wanted(process, record):
            return
        is_stop = record.kind in _ENDS
        if self._may_start_courier(record, is_stop):
            job, scripts = self._lineage(process)
            # A stop is told before the job ends. A failure is known only after, when a script may be writing again.
            if is_stop:
                scripts = []
            courier = CourierLink(self._starter, job, scripts, record.uid, is_stop)
            self._waiting[process] = courier
            self._couriers.append(courier)

    def _lineage(self, process: Process) -> tuple[list[Process], list[Process]]:
        """List those who may own the process's stderr, the innermost first: in its job, and the scripts above that."""
        roles = self._view.roles
        lineage = [process, *process.ancestors()]
        in_job = lineage.index(job_root(process, roles)) + 1
        scripts = itertools.takewhile(lambda above: not roles.hosts_jobs(above), lineage[in_job:])
        return lineage[:in_job], list(scripts)

    def _may_start_courier(self, record: Incident, is_stop: bool) -> bool:
        """Tell whether another courier may start. The user's oldest that only awaits a failure gives way to it.

        Stops are counted apart, since the refusals that lead up to one must not crowd it out.
        """
        alike = [courier for courier in self._couriers if courier.is_stop == is_stop]
        user = self._view.quota_owner(record.uid)
        own = [courier for courier in alike if self._view.quota_owner(courier.uid) == user]
        fits = is_stop or self._view.can_spare((len(alike) + 1) * _COURIER_BYTES, record.kind)
        if fits and len(own) < COURIERS_PER_USER:
            return True
        if len(own) >= 2 * COURIERS_PER_USER:
            return False  # those that gave way have not gone, as on a hung file system
        for courier in own:
            if courier.awaits_failure and not courier.over.done():
                courier.call_off()
                return True
        return False

    def is_expected(self, process: Process) -> bool:
        return process in self._waiting

    async def until_taken(self, process: Process) -> None:
        if courier := self._waiting.get(process):
            await tasks.within(WAIT_S, courier.taken)

    def call_off(self, process: Process) -> None:
        if courier := self._waiting.pop(process, None):
            courier.call_off()

    async def tell(self, process: Process, record: Incident, filed: asyncio.Future[None]) -> None:
        """Send a notice, and return once the job may go on or be ended, or soon anyway.

        `filed` is set when the incident is stored, or the disk has had its time.
        """
        if not self._is_wanted(process, record):
            return
        # A notice that replaces an unwritten one adds nothing to the job's output.
        is_free = record.kind in _ENDS or self._unwritten_for(process)
        root = process.job.root if process.job else process
        if not is_free and not self._per_job.allows(root.pid):
            self.call_off(process)
            return
        self.expect(process, record)
        courier = self._waiting.pop(process, None)
        if not courier:
            return
        delivered = tasks.spawn(self._deliver(courier, record, filed))
        await tasks.within(WAIT_S, courier.taken)
        if not self._is_for_now(courier, record):
            return
        if courier.kernel or not self._is_stored_after_release(process, record):
            await tasks.within(WAIT_S, delivered)
        if courier.kernel or delivered.done():
            await tasks.within(WAIT_S, courier.tried)

    def _is_stored_after_release(self, process: Process, record: Incident) -> bool:
        """Tell whether the dump must wait for the held thread. A shim needs the allocator's lock, which that has."""
        return record.kind == "refused" and self._shims.link(process.stat) is not None

    def _is_for_now(self, courier: CourierLink, record: Incident) -> bool:
        """Tell whether the notice is to be written while the job waits.

        A pipe or a file is written to only if the process that owns it fails, as one that is being stopped will.
        """
        if record.kind == "orphan":
            return False
        if record.kind == "stopped" and courier.stderr_owner is courier.process:
            return True
        return courier.stderr_owner is None

    async def _deliver(self, courier: CourierLink, record: Incident, filed: asyncio.Future[None]) -> None:
        """Hand the courier its notice, once it is known when to write it and whether the incident is stored."""
        launcher = courier.process.first_parent  # which the table forgets at the process's death
        job_succeeded = record.kind == "orphan" and launcher is not None and launcher.wait_status == 0
        await courier.taken
        at_once = self._is_for_now(courier, record)
        if record.kind in _ENDS and not at_once:
            # A stop may take only a part of the job, and an orphan may yet be spared.
            deadline = time.monotonic() + _ENDING_WITHIN_S
            await tasks.until(lambda: courier.process.is_ending, deadline, _LOOK_EVERY_S)
            if not courier.process.is_ending or (job_succeeded and courier.stderr_owner):
                courier.call_off()
                return
            at_once = courier.stderr_owner is None or courier.stderr_owner.is_ending
        await self._wait_for_store(courier, record, filed, at_once)
        for earlier in self._unwritten_for(courier.process):
            earlier.call_off()
        # On a line of its own, since a progress bar leaves its line open.
        courier.deliver(f"\n{self._text(record)}\n", at_once)
        if record.kind == "warning" and not at_once:
            tasks.spawn(self._give_way_near_the_reserve(courier))

    async def _wait_for_store(
        self, courier: CourierLink, record: Incident, filed: asyncio.Future[None], at_once: bool
    ) -> None:
        """Wait for as long as the notice can afford to, so that it can name a stored incident."""
        is_for_a_cell = courier.kernel and at_once
        if record.kind == "stopped":
            await tasks.within(WAIT_S / 2, filed)  # the signal waits for the notice
        elif not is_for_a_cell:
            await tasks.within(STORED_WITHIN_S, filed)
        elif not self._is_stored_after_release(courier.process, record):
            await tasks.within(WAIT_S, filed)  # the cell ends soon after its thread has the error

    async def _give_way_near_the_reserve(self, courier: CourierLink) -> None:
        """Keep a warning's courier from being why a job that only just fits is refused."""

        def is_over_or_in_the_way() -> bool:
            return courier.over.done() or not self._view.can_spare(_COURIER_BYTES, "warning")

        await tasks.until(is_over_or_in_the_way, math.inf, _LOOK_FOR_ROOM_EVERY_S)
        courier.call_off()

    def _unwritten_for(self, process: Process) -> list[CourierLink]:
        """List the couriers that hold a notice for the process, to be written only if its job fails."""
        lingering = (courier for courier in self._couriers if courier.awaits_failure and not courier.over.done())
        return [courier for courier in lingering if courier.process is process]

    def tell_shim(self, process: Process, record: Incident) -> None:
        """Send the shim a refusal's notice before the thread has its error, so that torch's error can carry it."""
        link = self._shims.link(process.stat)
        if link and link.uid == record.uid and self.concern(process, record):
            link.send_note(self._text(record))

    def _text(self, record: Incident) -> str:
        return layout.for_notice(record, self._store.has(record.id), self._mode.unusual_state_dir)
