"""The life of a refusal, from the verdict to its incident. `Refusals._follow` takes it as far as the filing.

A refusal need not be an error. torch answers one by freeing its cache and asking once more, and if that call gets the
memory then nothing went wrong. So a refusal is filed only when its retry is refused too, or when no retry comes.

    NEW -> AWAITING_RETRY -> RECOVERED
     |           |
     +-----------+--> FINAL -> FILED, REPEAT or IGNORED
     +-----------+--> MERGED

With no retry, the path is `_follow`, `_examine_held`, `_gather_or_file`, `_wait_for_retry` and `_file`.
With torch there are usually two refusals. The first has its stack taken, and awaits the retry. The retry is refused
too, so its `_gather_or_file` merges the first into it, and files it while the thread is still held.

A filed refusal has a tally: its incident, to which repeats of the call are added. `_report_unless_backed_off` holds
its alert until back_off.py says that the program has not got over it by asking for less, and then sets `is_reported`.
The story goes on in incidents/incidents.py, where `open` stores the evidence and `conclude` sends the alert.
In repeats.py, `find` gives the tally that a call repeats, if any. A seeming repeat now and then gets a line check: its
stack is taken, in case it is from another line.
"""

import asyncio
import enum
import time
from dataclasses import dataclass, field

from watchdogd.base import proc, tasks
from watchdogd.base.tasks import Latch, errors_logged
from watchdogd.daemon.gate.back_off import BackOffs
from watchdogd.daemon.gate.refused_call import RefusedCall, draft_incident
from watchdogd.daemon.gate.repeats import REPEAT_WITHIN_S, Repeats, Tally
from watchdogd.daemon.gate.rules import STAGE_NAME
from watchdogd.daemon.incidents.collect.collection import Collection, Depth
from watchdogd.daemon.incidents.collect.gatherer import HeldThread, has_python_stacks
from watchdogd.daemon.incidents.incidents import Incidents
from watchdogd.daemon.incidents.open_incidents import Draft, OpenIncident
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.sockets.shims import Link
from watchdogd.daemon.stop.blame import largest, runs
from watchdogd.daemon.tracer.link import TracerLink
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence import facts
from watchdogd.evidence.facts import Result
from watchdogd.evidence.incidents import Line
from watchdogd.host.model import Job, Process, Run
from watchdogd.kernel.layout import Call, Command, Flag, Hold
from watchdogd.kernel.ledger import Ledger

# Before it retries, torch waits for the GPU and frees its cache, which shows as calls to the driver.
# So no retry is coming once the thread has been quiet for a while.
_QUIET_S = 2.0
_LONGEST_WAIT_S = 30.0
_CHECK_THREAD_EVERY_S = 0.1
# How long the probe may refuse repeats by itself. Short, since it does not see memory that comes back by other ways.
_PROBE_REFUSES_FOR_NS = 100_000_000
_ASK_SHIM_WITHIN_S = 0.25  # short, since a thread is held meanwhile
_NVML_WITHIN_S = 1.0
_SAMPLED_WITHIN_S = 0.25  # a job's last step before a call shows in its figures by then


class State(enum.Enum):
    NEW = enum.auto()  # its thread is held, unless it was the driver that failed the call
    AWAITING_RETRY = enum.auto()  # the thread has its error, and may yet ask again
    FINAL = enum.auto()  # no retry will get the memory, so it is about to be filed
    # A refusal ends in one of these.
    RECOVERED = enum.auto()  # the retry got the memory, so there is no incident
    MERGED = enum.auto()  # a call and its retry both failed, and the other of the two stands for both
    FILED = enum.auto()  # it has an incident of its own
    REPEAT = enum.auto()  # it is counted in the incident of an earlier refusal like it
    IGNORED = enum.auto()  # `doctor` or `demo` provoked it, to test a private daemon


@dataclass(eq=False)
class Refusal:
    """A refused call, and the evidence that was taken when it happened."""

    call: RefusedCall
    state: State = State.NEW
    call_count: int = 1  # 2 once its retry has been refused too
    is_self_test: bool = False
    draft: Draft | None = None  # None if it is expected to be a repeat
    stacks: Collection | None = None
    source: asyncio.Future[Line | None] | None = None  # its line with the text, for the notice
    gpu_found: asyncio.Future[None] | None = None  # done once NVML has had its time to say which GPU failed
    grant: asyncio.Future[Hold | None] = field(default_factory=asyncio.Future)  # the thread's next request succeeded

    @property
    def line(self) -> Line | None:
        return self.stacks.line() if self.stacks else None


def _is_elsewhere(refusal: Refusal, tally: Tally) -> bool:
    """Tell whether a refusal was taken for one more try of a call that awaits its alert, but is from another line."""
    return not tally.is_reported and tally.is_at_other_line(refusal.line)


def _growth_until_held(job: Job, hold: Hold) -> Run:
    """Measure a job's steady growth up to a call. The time for which the gate then held it was no rest of its own."""
    until = min(time.monotonic(), hold.time_ns / 1e9 + _SAMPLED_WITHIN_S)
    return largest(runs(job.growth.peaks, until))


class Refusals:
    """Takes each refusal, and each of the driver's own failures, through its states."""

    def __init__(
        self, mode: Mode, view: HostView, ledger: Ledger, incidents: Incidents, tracer: TracerLink, back_offs: BackOffs
    ) -> None:
        self._mode = mode
        self._view = view
        self._ledger = ledger
        self._incidents = incidents
        self._tracer = tracer
        self._back_offs = back_offs
        self._repeats = Repeats(view, incidents, self._back_offs)
        self._withheld_alerts: dict[Tally, Refusal] = {}  # each with its latest refusal
        self._awaiting_retry: dict[tuple[int, int], Refusal] = {}  # by the thread, and the time of its call
        self._stack_wasted_at: dict[Process, float] = {}  # when each last recovered after its stack was taken
        self.refused_count = 0
        self.recovered_count = 0

    async def refuse(self, call: RefusedCall) -> None:
        """Refuse a held call. Return when its thread has been released, which is before the refusal's end."""
        released = Latch()
        tasks.spawn(self._follow(Refusal(call), released))
        await released

    def record_driver_failure(self, event: Hold) -> None:
        """Take the probe's word that the driver had no memory for a call that the gate let through."""
        process = self._view.tracker.enrol(event.pid)
        if process:
            call = RefusedCall(process, event, by_driver=True).after_pieces(event.earlier_pieces_bytes)
            tasks.spawn(self._follow(Refusal(call), released=None))

    async def _follow(self, refusal: Refusal, released: Latch | None) -> None:
        """Take a refusal from NEW to its end. `released` is None if no thread is held for it."""
        if released is None:
            self._record_moment(refusal)
            self._settle_earlier_failures(refusal)
        else:
            with errors_logged():  # the verdict stands, with or without evidence
                await self._examine_held(refusal)
            with errors_logged():
                self._leave_repeats_to_probe(refusal.call)
            self._tracer.answer(refusal.call.hold, refused=True)
            released.set()
        if refusal.state != State.NEW:
            return  # it was itself a retry, or its retry could not be seen

        self._set_state(refusal, State.AWAITING_RETRY)
        await self._wait_for_retry(refusal)
        if not self._is_awaiting_retry(refusal):
            return  # its retry got the memory (`record_grant`), or a later refusal has merged with it or filed it

        self._set_state(refusal, State.FINAL)
        self._file(refusal)

    def _set_state(self, refusal: Refusal, state: State) -> None:
        refusal.state = state
        key = (refusal.call.hold.tid, refusal.call.hold.time_ns)
        if state == State.AWAITING_RETRY:
            self._awaiting_retry[key] = refusal
        elif self._awaiting_retry.get(key) is refusal:
            del self._awaiting_retry[key]

    @staticmethod
    def _is_awaiting_retry(refusal: Refusal) -> bool:
        return refusal.state == State.AWAITING_RETRY

    # NEW

    async def _examine_held(self, refusal: Refusal) -> None:
        """Do all that needs the thread to be held: take its stack, and file whatever this refusal makes final."""
        if not refusal.call.allowance:
            await self._view.unheld.list_items(self._view.thresholds)
        # The probes' record of the thread: its unmapped cuMemCreate pieces, its last refusal, and any free since.
        thread = self._ledger.latest_call(refusal.call.hold.tid) or Call()
        call = refusal.call.after_pieces(thread.unmapped_bytes)
        refusal.call = call
        self._record_moment(refusal)
        with self._back_offs.clock_stopped(call.process):
            await self._gather_or_file(refusal, thread)

        # The shim is told even if the refusal is not final, since only torch knows whether it will retry.
        tally = self._repeats.find(call, refusal.line)
        explanation = tally.incident if tally and not _is_elsewhere(refusal, tally) else refusal.draft
        if explanation:
            self._incidents.tell_shim(call.process, explanation)

    async def _gather_or_file(self, refusal: Refusal, thread: Call) -> None:
        """File a refusal now if it is itself a retry. Otherwise gather what will be needed if no retry succeeds."""
        call = refusal.call
        previous = self._awaiting_retry.get((call.hold.tid, thread.refused_ns))  # the same thread's
        # A loop that frees nothing between its calls is not retrying, but asking anew.
        if previous and thread.freed and previous.call.hold.size == call.hold.size:
            self._merge(previous, into=refusal)
            await self._file_while_held(refusal, call.thread)
        elif self._ledger.shared.flags & Flag.NO_RETURNS:  # with no return probes, a retry's success is never seen
            await self._file_while_held(refusal, call.thread)
        else:
            await self._gather(refusal, final_refusal=previous or self._find_in_other_thread(call))

    def _merge(self, first: Refusal, into: Refusal) -> None:
        """Have a refused retry stand for the first call too, with that one's evidence."""
        self._set_state(first, State.MERGED)
        into.stacks = first.stacks
        into.source = first.source
        into.call_count += first.call_count

    async def _gather(self, refusal: Refusal, final_refusal: Refusal | None) -> None:
        """Take the stack of a refusal that stays NEW. First file any earlier one that it shows to be final."""
        call = refusal.call
        if final_refusal:
            await self._file_while_held(final_refusal, call.thread)
        # Now, since the job may exit on the error. One that lives on retries is spared that.
        if final_refusal or not self._has_just_recovered(call.process):
            await self._take_stacks(refusal, call.thread)

    def _record_moment(self, refusal: Refusal) -> None:
        """Count a refusal, and draft its incident from the state of the host now, unless it is a mere repeat."""
        call = refusal.call
        if not call.by_driver:
            self.refused_count += 1
        if self._is_self_test(call.process):
            refusal.is_self_test = True
            return
        self._back_offs.record_refusal(call.process, call.hold)
        job = call.process.job
        host_is_full = not call.allowance and not call.by_driver
        if job and host_is_full and not call.is_dry_run:
            # The refusal ends the job's growth, which a stop must still count as going on.
            job.record_refusal(_growth_until_held(job, call.hold), call.hold.size)

        self._repeats.detect_torch(call.process)
        tally = self._repeats.find(call)
        if tally and not self._repeats.is_line_check_due(call, tally):
            return
        refusal.draft = self._draft(call)
        if tally:
            tally.record_line_check()
        elif self._is_on_unknown_gpu(call):
            refusal.gpu_found = tasks.spawn(self._find_gpu(refusal))

    def _draft(self, call: RefusedCall) -> Draft:
        return draft_incident("failed" if call.by_driver else "refused", call, self._view, self._incidents)

    def _find_in_other_thread(self, call: RefusedCall) -> Refusal | None:
        """Find a like refusal that another thread has not overcome.

        That one is final, since torch lets no other thread in between a refusal and its retry.
        """
        for (tid, time_ns), other in self._awaiting_retry.items():
            if other.call.topic != call.topic:
                continue
            # Ask the kernel, since word of a grant may not have been read yet.
            thread = self._ledger.latest_call(tid) or Call()
            if thread.refused_ns == time_ns or self._ledger.is_held(other.call.hold):
                return other
        return None

    def _has_just_recovered(self, process: Process) -> bool:
        wasted_at = self._stack_wasted_at.get(process)
        return wasted_at is not None and time.monotonic() - wasted_at < REPEAT_WITHIN_S

    async def _take_stacks(self, refusal: Refusal, held: HeldThread) -> None:
        """Take the stacks of a refusal that has a draft and none yet, and get its notice ready."""
        if not refusal.draft or refusal.stacks:
            return
        incidents = self._incidents
        process = refusal.call.process
        tally = self._repeats.find(refusal.call)
        if not tally or (not tally.is_reported and tally.latest.size != refusal.call.hold.size):
            incidents.prepare_notice(process, refusal.draft)
        stacks = await incidents.take_held_stacks(refusal.draft, process, held)
        if refusal.call.is_dry_run and not self._ledger.is_in_flight(refusal.call.hold):
            return  # the call has run on, so they are of some later line
        refusal.stacks = stacks
        line = stacks.line()
        refusal.draft.found(line)
        if line and incidents.is_notice_prepared(process):
            refusal.source = tasks.spawn(incidents.read_source(refusal.stacks, line))
        await incidents.wait_for_stderr(process)

    def _leave_repeats_to_probe(self, call: RefusedCall) -> None:
        """Let the probe refuse more calls like this one, if it can and if they would only be counted."""
        if call.hold.probe_can_refuse and self._repeats.expect_from_probe(call):
            until_ns = time.monotonic_ns() + _PROBE_REFUSES_FOR_NS
            self._ledger.command_call(Command.REFUSE_REPEATS, call.hold, until_ns)

    def _settle_earlier_failures(self, failure: Refusal) -> None:
        """File the thread's earlier failures in the driver, since it has now failed again.

        If the new failure has the same size, it is the retry, and is counted in the earlier one's incident.
        """
        hold = failure.call.hold
        for earlier in list(self._awaiting_retry.values()):
            if earlier.call.hold.tid != hold.tid or not earlier.call.by_driver or earlier.grant.done():
                continue
            is_retry = earlier.call.hold.size == hold.size
            if is_retry:
                earlier.call_count += failure.call_count
                self._set_state(failure, State.MERGED)
            tasks.spawn(self._file_once_gpu_is_found(earlier))
            if is_retry:
                return

    # AWAITING_RETRY

    async def _wait_for_retry(self, refusal: Refusal) -> None:
        """Wait until the thread's next request succeeds, the thread goes quiet, or a later refusal settles this."""
        hold = refusal.call.hold
        started_at = time.monotonic()
        active_at = 0.0
        last_seen = None
        has_given_up = False
        # Giving up waits once more, by when any word of a grant has been read.
        while not await tasks.within(_CHECK_THREAD_EVERY_S, refusal.grant):
            if has_given_up or not self._is_awaiting_retry(refusal):
                break
            now = time.monotonic()
            thread = self._ledger.latest_call(hold.tid)
            # It is active if it has made a call, or is still in a later one.
            if thread and (thread != last_seen or thread.started_ns not in (0, hold.time_ns)):
                last_seen = thread
                active_at = now
            has_given_up = not thread or now - active_at >= _QUIET_S or now - started_at >= _LONGEST_WAIT_S

        for evidence in (refusal.source, refusal.gpu_found):
            if evidence and not refusal.grant.done():
                await tasks.within(_LONGEST_WAIT_S, evidence, refusal.grant)

    def record_grant(self, event: Hold) -> None:
        """Take the probe's word that a refused thread's next request has succeeded."""
        self._back_offs.record_grant(event)
        refusal = self._awaiting_retry.get((event.tid, event.time_ns))
        if not refusal or refusal.grant.done():
            return
        refusal.grant.set_result(event)
        # At once, since the process's next refusal may be read in this same turn of the loop, and must not be undone.
        if refusal.call.is_met_by(event):
            self._recover(refusal)

    def stop_waiting(self) -> bool:
        """Have every refusal that awaits a retry filed. Return True once none is left."""
        for refusal in self._awaiting_retry.values():
            if not refusal.grant.done():
                refusal.grant.set_result(None)
        self._back_offs.hurry()
        return not self._awaiting_retry and not self._withheld_alerts

    def awaits_ended_process(self) -> bool:
        """Tell whether a refusal is still to be filed although its process has ended."""
        pending = [*self._awaiting_retry.values(), *self._withheld_alerts.values()]
        return any(not refusal.call.process.alive for refusal in pending)

    # RECOVERED

    def _recover(self, refusal: Refusal) -> None:
        self._set_state(refusal, State.RECOVERED)
        process = refusal.call.process
        self._incidents.cancel_notice(process)
        if process.job:
            process.job.forget_refusal()
        if not refusal.call.by_driver:
            self.recovered_count += 1
        if refusal.stacks:
            self._stack_wasted_at = {other: at for other, at in self._stack_wasted_at.items() if other.alive}
            self._stack_wasted_at[process] = time.monotonic()

    # FINAL

    async def _file_while_held(self, refusal: Refusal, held: HeldThread) -> None:
        """File a refusal while a thread is held, so that the shim takes its snapshot before torch raises the error."""
        self._set_state(refusal, State.FINAL)
        await self._take_stacks(refusal, held)
        if refusal.source:
            await refusal.source
        incident = self._file(refusal, is_held=True)
        if not incident:
            return
        if self._incidents.shim_of(refusal.call.process):
            await tasks.within(_ASK_SHIM_WITHIN_S, incident.asked)
        if incident.told:
            await incident.told

    async def _file_once_gpu_is_found(self, failure: Refusal) -> None:
        self._set_state(failure, State.FINAL)
        if failure.gpu_found:
            await failure.gpu_found
        self._file(failure)

    async def file_dry_run(self, call: RefusedCall) -> None:
        """File a call that would have been refused. It is final at once, since a call that runs is not retried."""
        refusal = Refusal(call, State.FINAL)
        self._record_moment(refusal)
        await self._take_stacks(refusal, call.thread)
        self._file(refusal)

    def _file(self, refusal: Refusal, is_held: bool = False) -> OpenIncident | None:
        """End a refusal as FILED, REPEAT or IGNORED. Return its incident, if it has one of its own."""
        call = refusal.call
        if refusal.is_self_test:
            self._set_state(refusal, State.IGNORED)
            return None
        tally = self._repeats.find(call, refusal.line)
        if tally:
            self._set_state(refusal, State.REPEAT)
            self._repeats.count(tally, call, refusal.call_count)
            if tally.is_reported:
                self._incidents.cancel_notice(call.process)
        else:
            self._set_state(refusal, State.FILED)
            tally = self._open_incident(refusal, is_held)
        if not tally.is_reported:
            is_being_watched = tally in self._withheld_alerts
            self._withheld_alerts[tally] = refusal
            if not is_being_watched:
                tasks.spawn(self._report_unless_backed_off(tally, call.process))
        return tally.incident if refusal.state == State.FILED else None

    async def _report_unless_backed_off(self, tally: Tally, process: Process) -> None:
        """Send an incident's alert, unless its program gets by with less. A dry run never sees whether it would.

        A program has got by if it gets memory within seconds of its last try, and then runs on or exits with 0.
        """
        is_dry_run = tally.incident.record.dry_run
        has_succeeded = not is_dry_run and await self._back_offs.succeeds(process, tally.started_at)
        if self._back_offs.has_had_memory_since(process, tally.latest.time_ns):
            await self._wait_for_filing(process)
        latest = self._withheld_alerts.pop(tally)
        if has_succeeded:
            self._incidents.conclude_quietly(tally.incident, Result.BACKED_OFF)
            if not await self._fails_after_all(tally, process):
                return
        self._report(tally, latest)

    async def _fails_after_all(self, tally: Tally, process: Process) -> bool:
        """Wait to see whether a program that has backed off fails soon, and so needs its alert late."""
        has_failed = await self._back_offs.fails_soon(process)
        if tally.is_reported or tally in self._withheld_alerts:
            return False  # it was refused again meanwhile, and that refusal decides
        if not has_failed:
            self._incidents.cancel_notice(process)
        return has_failed

    def _report(self, tally: Tally, latest: Refusal) -> None:
        """Send the alert. If the program got over this call and ran out at another line, that gets the alert."""
        if _is_elsewhere(latest, tally):
            self._incidents.conclude_quietly(tally.incident, Result.BACKED_OFF)
            tally = self._open_incident(latest, is_held=False)
        elif tally.incident.told:
            self._incidents.cancel_notice(latest.call.process)
        tally.is_reported = True
        # Under the same key, repeats.py sends the count of repeats at most once a minute.
        self._incidents.conclude(tally.incident, tally.outcome, key=tally.incident.record.id)

    async def _wait_for_filing(self, process: Process) -> None:
        """Wait until the refusals of a process that await a retry now have come to their ends."""
        pending = [refusal for refusal in self._awaiting_retry.values() if refusal.call.process is process]

        def are_filed() -> bool:
            return not any(refusal.state in (State.AWAITING_RETRY, State.FINAL) for refusal in pending)

        await tasks.until(are_filed, time.monotonic() + _LONGEST_WAIT_S, _CHECK_THREAD_EVERY_S)

    def _open_incident(self, refusal: Refusal, is_held: bool) -> Tally:
        """Open a refusal's incident, and have the job's notice sent."""
        incidents = self._incidents
        call = refusal.call
        draft = refusal.draft or self._draft(call)
        stacks = refusal.stacks or incidents.no_stacks(draft, "the job had moved on")
        line_with_text = refusal.source.result() if refusal.source and refusal.source.done() else None
        draft.found(line_with_text or stacks.line())

        shim = incidents.shim_of(call.process)
        # A held job is still at its line, so its shim can give a stack that py-spy could not.
        shim_gives_stack = is_held and shim is not None and not has_python_stacks(stacks)
        depth = Depth.FULL if shim else Depth.OUTSIDE
        incident = incidents.open(draft, depth=depth, stacks=None if shim_gives_stack else stacks)
        if shim and call.earlier_pieces_bytes:
            tasks.spawn(self._correct_size(incident, call, shim))

        outcome: facts.Outcome = Result.FAILED if call.by_driver else Result.REFUSED
        if draft.record.dry_run:
            outcome = facts.WouldHave("refused", self._mode.why_not_acting)
        incident.set_outcome(outcome)
        incidents.save(incident)
        if shim_gives_stack:  # the line is known only once the dump is in
            incident.filed.add_done_callback(lambda _: incidents.tell_owner(incident))
        elif not self._back_offs.has_had_memory_since(call.process, call.hold.time_ns):
            incidents.tell_owner(incident)
        return self._repeats.start_tally(call, incident, outcome, stacks.line(), refusal.call_count)

    # Details, which the story can do without.

    def count_probe_refusals(self) -> None:
        self._repeats.count_probe_refusals()

    def _is_self_test(self, process: Process) -> bool:
        """Tell whether root's `doctor` or `demo` runs the process under a private daemon, other than this one."""
        for ancestor in process.ancestors():
            if ancestor.stat.comm != STAGE_NAME:
                continue
            if ancestor.pid == self._mode.config.only_under:
                return False
            usage = proc.usage(ancestor.pid)
            return usage is not None and usage.uid == 0  # any user's program could give itself that name
        return False

    def _is_on_unknown_gpu(self, call: RefusedCall) -> bool:
        """Tell whether a discrete GPU failed the call, and NVML has not yet said which one."""
        if not call.by_driver or call.kind == "pinned":
            return False
        devices = self._view.devices
        return bool(devices.discrete) and not devices.fullest_of(call.process)

    async def _find_gpu(self, failure: Refusal) -> None:
        """Draft a failure again once NVML lists its process. A job that fails at its start is not yet listed."""
        await self._view.await_driver(_NVML_WITHIN_S)
        if self._view.devices.fullest_of(failure.call.process):
            failure.draft = self._draft(failure.call)

    async def _correct_size(self, incident: OpenIncident, call: RefusedCall, shim: Link) -> None:
        """Give a request that was made in pieces its true size, which torch's shim has sent by the end of its dump."""
        await incident.filed
        said_at, size_bytes = shim.out_of_memory
        if said_at * 1e9 > call.hold.time_ns and size_bytes > call.earlier_pieces_bytes:
            incident.amend(size_bytes=size_bytes, size_is_exact=True)
            self._incidents.save(incident)
