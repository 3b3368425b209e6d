"""A refusal is in doubt until the thread's next request: if that gets the memory, nothing went wrong."""

import asyncio
import time
from typing import NamedTuple

from watchdogd.base import tasks
from watchdogd.daemon.gate.refusal_incidents import FOLD_WITHIN_S, Refusal, RefusalIncidents, Report
from watchdogd.daemon.gate.requests import Ask, is_met, is_retry
from watchdogd.host.model import Process
from watchdogd.kernel.layout import Call, Flag, Hold
from watchdogd.kernel.ledger import Ledger

# Before it retries, torch waits for the GPU and frees its cache, which shows as calls to the driver.
_QUIET_S = 2.0
_LONGEST_S = 30.0
_LOOK_EVERY_S = 0.1
_Key = tuple[int, int]  # a thread, and the time of its refused call


class _Doubt(NamedTuple):
    report: Report
    granted: asyncio.Future[Hold | None]


class Refusals:
    def __init__(self, ledger: Ledger, records: RefusalIncidents) -> None:
        self._ledger, self._records = ledger, records
        self._doubts: dict[_Key, _Doubt] = {}
        self._stack_wasted_at: dict[Process, float] = {}
        self.recovered = 0

    async def report(self, process: Process, refusal: Refusal) -> None:
        """Takes what needs the thread to be held, and returns when it may have its error."""
        thread = self._ledger.latest_call(refusal.hold.tid) or Call()
        report = self._records.note(process, refusal.after_run(thread.run))
        await self._file_or_doubt(report, refusal, thread)
        self._records.explain(report)

    async def _file_or_doubt(self, report: Report, refusal: Refusal, thread: Call) -> None:
        process, records = report.process, self._records
        own = self._doubts.pop((refusal.hold.tid, thread.refused_ns), None)
        if own and is_retry(own.report.refusal.ask, report.refusal.ask, bool(thread.freed)):
            report.stacks, report.source = own.report.stacks, own.report.source
            report.calls += own.report.calls
            return await records.confirm(report, refusal)
        if self._ledger.shared.flags & Flag.NO_RETURNS:  # no outcome will ever be heard of
            return await records.confirm(report, refusal)
        if earlier := own or self._take_doubt_beside(report):
            await records.confirm(earlier.report, refusal)
        if earlier or time.monotonic() - self._stack_wasted_at.get(process, -FOLD_WITHIN_S) >= FOLD_WITHIN_S:
            # Now, since the job may exit on the error. One that lives on retries is not stopped for it each time.
            await records.take_stacks(report, refusal)
        tasks.spawn(self._see_what_follows(report))
        return None

    def report_failure(self, process: Process, failure: Refusal) -> None:
        """The driver's own failure is in the same doubt. Its thread is not held, and has its error already."""
        report = self._records.note(process, failure)
        # If the thread's last failure is still in doubt, this one settles it.
        for key, (earlier, granted) in list(self._doubts.items()):
            if key[0] == failure.hold.tid and earlier.refusal.by_driver and not granted.done():
                del self._doubts[key]
                retried = is_retry(earlier.refusal.ask, failure.ask, True)
                if retried:
                    earlier.calls += report.calls
                tasks.spawn(self._file_once_located(earlier))
                if retried:
                    return
        tasks.spawn(self._see_what_follows(report))

    async def _file_once_located(self, report: Report) -> None:
        if report.located:
            await report.located
        self._records.file(report)

    async def _see_what_follows(self, report: Report) -> None:
        """Files the refusal, unless the thread's next request gets the memory."""
        key = (report.refusal.hold.tid, report.refusal.hold.time_ns)
        doubt = self._doubts[key] = _Doubt(report, asyncio.Future())
        since, active_at, seen, waiting = time.monotonic(), 0.0, None, True
        # Giving up waits a turn too, by when any word of a grant has been read.
        while not await tasks.within(_LOOK_EVERY_S, doubt.granted) and waiting and key in self._doubts:
            now, thread = time.monotonic(), self._ledger.latest_call(key[0])
            if thread and (thread != seen or thread.started_ns > key[1]):  # it made a call, or is in a later one
                seen, active_at = thread, now
            waiting = bool(thread) and now - active_at < _QUIET_S and now - since < _LONGEST_S
        if report.source and not doubt.granted.done():
            await tasks.within(_LONGEST_S, report.source, doubt.granted)
        if report.located and not doubt.granted.done():
            await tasks.within(_LONGEST_S, report.located, doubt.granted)
        if not self._doubts.pop(key, None):
            return  # a later refusal has settled it
        grant = doubt.granted.result() if doubt.granted.done() else None
        if not grant or not is_met(report.refusal.ask, Ask(grant.size, grant.host_size)):
            self._records.file(report)
            return
        self._records.drop(report)
        if report.process.job:
            report.process.job.forget_refusal()
        self.recovered += not report.refusal.by_driver
        if report.stacks:
            self._stack_wasted_at = {p: at for p, at in self._stack_wasted_at.items() if p.alive}
            self._stack_wasted_at[report.process] = time.monotonic()

    def granted(self, event: Hold) -> None:
        """The probe's word that a refused thread's next request has succeeded."""
        doubt = self._doubts.get((event.tid, event.time_ns))
        if doubt and not doubt.granted.done():
            doubt.granted.set_result(event)

    def outlive_a_process(self) -> bool:
        """Whether one is still in doubt although its process has ended."""
        return any(not doubt.report.process.alive for doubt in self._doubts.values())

    def give_up_all(self) -> bool:
        """Files every refusal that is in doubt. True once none is left."""
        for doubt in self._doubts.values():
            if not doubt.granted.done():
                doubt.granted.set_result(None)
        return not self._doubts

    def _take_doubt_beside(self, report: Report) -> _Doubt | None:
        """Another thread's refusal that still stands. It is final, as torch lets no other thread in before a retry."""
        for (tid, time_ns), (other, _) in self._doubts.items():
            if other.topic == report.topic:
                # The kernel is asked, since word of a grant may not have been read yet.
                thread = self._ledger.latest_call(tid) or Call()
                if thread.refused_ns == time_ns or self._ledger.is_held(other.refusal.hold):
                    return self._doubts.pop((tid, time_ns))
        return None
