"""An incident from its draft to its alert. Nothing here makes the loop wait for a process or for the disk.

A feature calls `draft` with the cause, `open` to have the evidence taken and stored, and `conclude` with the outcome.
`Incidents` has those steps first, in that order. From `conclude` the story goes on in announcer.py, which has it worded
by evidence/wording/layout.py and written to the journal by daemon/alerts.py.
"""

import asyncio
import contextlib
import copy
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Literal, NamedTuple

import msgspec

from watchdogd.base import proc, tasks
from watchdogd.base.tasks import errors_logged
from watchdogd.base.users import user_name
from watchdogd.base.workers import Busy, Workers, in_thread
from watchdogd.daemon.alerts import Alerts
from watchdogd.daemon.incidents.announcer import Announcer
from watchdogd.daemon.incidents.collect.collection import KERNEL_STACK, Collection, Depth, Target
from watchdogd.daemon.incidents.collect.gatherer import Gatherer, HeldThread
from watchdogd.daemon.incidents.collect.shim_dump import STACKS
from watchdogd.daemon.incidents.collect.stacks import kernel_stacks
from watchdogd.daemon.incidents.known_leaks import KnownLeaks
from watchdogd.daemon.incidents.notices.exit_causes import ExitCauses
from watchdogd.daemon.incidents.notices.holders import Holders
from watchdogd.daemon.incidents.notices.notices import WAIT_S, Notices
from watchdogd.daemon.incidents.open_incidents import Draft, OpenIncident
from watchdogd.daemon.incidents.store import Store
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.sockets.control import Client
from watchdogd.daemon.sockets.shims import Link, Shims
from watchdogd.daemon.view.reports import Reports, identity_of
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence.facts import Cause, Outcome, Result, Superseded
from watchdogd.evidence.incidents import Artefact, Incident, IncidentKind, Line
from watchdogd.evidence.leaks import LEAKS, Watch
from watchdogd.evidence.wording import sentences
from watchdogd.host.actions.signals import Signaller
from watchdogd.host.model import Job, Process

_TOO_MANY = "too many incidents at once"
_DISK_GRACE_S = 1.5  # after this an alert goes out without its evidence, so that a hung disk cannot silence it
_POLL_EVERY_S = 0.02
_IDENTIFY_FOR_S = 600  # reading a process's details can hang for as long as the process does
_KERNEL_STACKS_WITHIN_S = 2.0
# How long a directory service gets to name the owner. A thread may be held for the notice, so that waits less.
_NAME_FOR_ALERT_S = 1.0
_NAME_FOR_NOTICE_S = 0.1
_KINDS_WITH_HOLDERS = ("warning", "refused", "failed", "stopped", "shortage", "gave_up")
_KINDS_WITH_LEAK = ("warning", "refused", "failed", "stopped", "killed")
_LEAK_WITHIN_S = 1.0  # how long an alert waits for a watch that has been told to end
_WARNING_STANDS_S = 60.0  # after this long, a warning's line says little about where the process is
log = logging.getLogger(__name__)


class _Dump(NamedTuple):
    """What is to be gathered for one incident."""

    collection: Collection
    targets: Sequence[Target]
    labels: Mapping[int, str]  # of the targets, by PID
    depth: Depth
    deadline: float


class Incidents:
    """All that the other features use of collecting, storing, alerts and notices."""

    def __init__(self, mode: Mode, view: HostView, alerts: Alerts, shims: Shims, signaller: Signaller) -> None:
        self._loop = asyncio.get_running_loop()
        self._mode = mode
        self._shims = shims
        self._reports = Reports(mode, view, shims)
        self._gatherer = Gatherer(mode, view, shims, signaller)
        self._store = self._gatherer.store
        self._announcer = Announcer(mode, alerts, view.quota_owner)
        self._notices = Notices(mode, view, shims, self._store)
        self._holders = Holders(view, shims)
        self._exit_causes = ExitCauses(mode, view, self._store)
        self._writer = Workers("records")
        self._namer = Workers("names")
        self.leaks = KnownLeaks(mode, view, self._writer)
        self._warnings: list[OpenIncident] = []  # those that are recent, or have yet to be sent
        self.counts: Counter[str] = Counter()
        self.dry_run_counts: Counter[str] = Counter()
        self.unwritten = 0  # records and alerts on their way, which a daemon that is stopping waits for

    def draft(
        self,
        kind: IncidentKind,
        process: Process | None,
        cause: Cause,
        reader_uid: int | None = None,
        *,
        is_dry_run: bool = False,
    ) -> Draft:
        """Record the state of things now, for `open`. A draft that is never opened leaves no trace.

        Root may read the incident, and by default so may the process's owner. `is_dry_run` says that the caller has
        decided only to report its action.
        """
        now = time.monotonic()
        if reader_uid is None:
            reader_uid = proc.owner(process.pid) if process else 0
        record = Incident(
            id="",
            kind=kind,
            pid=process.pid if process else None,
            uid=reader_uid,
            time=time.time(),
            summary="",
            dry_run=is_dry_run,
            process=dict(self._reports.process(process, now)) if process else {},
            host=dict(self._reports.host(now)),
        )
        sentences.record_cause(record, cause)
        if kind in _KINDS_WITH_HOLDERS:
            record.details["holders"] = self._holders.seen_by(record.uid, record.details.get("gpu_uuid"))
        if process:
            self._lead_with_leak(record, process)
            self._exit_causes.remember(process, record)
        return Draft(record, process, cause)

    def _lead_with_leak(self, record: Incident, process: Process) -> Watch | None:
        """Name the job's known leak as the record's line, and return the watch that found it.

        A job that has hit its wall stops growing, so this also keeps its leak from being taken for over.
        """
        if record.kind not in _KINDS_WITH_LEAK:
            return None
        if record.kind != "warning":
            self.leaks.record_wall(process)
        leak = self.leaks.leak_of(process)
        site = leak.watch.leak if leak else None
        if not leak or not site or record.uid not in (0, leak.uid):  # another user's line is private
            return None
        sentences.record_leak(record, site)
        return leak.watch

    def name_rivals(self, draft: Draft, sharers: Sequence[Process] | None) -> None:
        """Record which other jobs have the memory that a call wanted: of a limit's `sharers`, or of the host."""
        record = draft.record
        own_job = draft.process.job if draft.process else None
        rivals = self._holders.rivals_of(own_job, sharers, record.uid, record.details.get("gpu_uuid"))
        if rivals:
            record.details["held_by"] = rivals

    def open(
        self,
        draft: Draft,
        *,
        stacks_of: Sequence[Process] | None = None,
        held: HeldThread | None = None,
        depth: Depth = Depth.FULL,
        deadline_s: float | None = None,
        stacks: Collection | None = None,
    ) -> OpenIncident:
        """Start to gather the evidence and store it. The caller acts, and then calls `conclude`.

        It dumps the draft's process, in which a thread may be `held`, or else the first of `stacks_of`, and takes the
        stacks of the rest. `stacks` are those that were taken earlier, at the moment that the incident is about.
        """
        record = draft.record
        process = None if record.kind == "killed" else draft.process  # nothing is left of it to read or to tell
        record.id = self._store.new_id()
        incident = OpenIncident(record, process, draft.cause)
        self._follow_warnings(incident)
        tasks.spawn(self._name_owner(incident))

        collection = self._gatherer.collection(record, partial(self._loop.call_soon_threadsafe, incident.asked.set))
        if stacks:
            collection.keep_stacks(stacks)
        if stacks_of is None:
            stacks_of = [process] if process else []
        targets = []
        for each in stacks_of:
            held_thread = held if each is process else None
            targets.append(self._gatherer.target(each, held_thread))
        depth = self._gatherer.depth(record, depth)
        allowed_s = self.dump_deadline_s if deadline_s is None else deadline_s
        dump = _Dump(
            collection=collection,
            targets=self._gatherer.readable(record, targets, collection),
            labels={each.pid: each.label for each in stacks_of},
            depth=depth,
            deadline=time.monotonic() + allowed_s,
        )
        tasks.later(allowed_s, incident.gathered.set)
        tasks.later(allowed_s + _DISK_GRACE_S, incident.filed.set)
        is_requested = record.kind == "snapshot" and deadline_s is None
        workers = self._gatherer.workers_for(depth, is_requested)
        tasks.spawn(self._write_first(incident, dump, workers))
        tasks.spawn(self._add_leak(incident, draft.process))

        if process:
            tasks.spawn(self._identify(incident, process))
            if record.kind == "stopped":
                self._notices.expect(process, record)
        return incident

    async def _write_first(self, incident: OpenIncident, dump: _Dump, workers: Workers) -> None:
        """Have a thread gather and store the evidence, and then write whatever has changed in the meantime."""
        record = incident.record
        with self._writing(incident):
            try:
                # One piece of work, so that a finished dump never queues behind others for the disk.
                work = partial(self._gather_and_store, incident, copy.deepcopy(record), dump)
                record.artefacts = await workers.run(work)
                incident.failure = ""
            except Busy:
                incident.failure = _TOO_MANY
            except OSError as error:
                incident.failure = f"cannot write to {self._store.folder}: {error.strerror}"
            finally:
                incident.gathered.set()
                incident.filed.set()
            await incident.named
            await self._rewrite(incident)

    def _gather_and_store(self, incident: OpenIncident, stored: Incident, dump: _Dump) -> list[Artefact]:
        """Take the stacks and the dump, and store them. It runs on a thread, with its own copy of the record."""
        collection = dump.collection
        line = stored.dumped_line
        owner = ""
        with errors_logged():
            line = collection.gather(dump.targets, dump.depth, dump.deadline) or line
            if not line and collection.other_line:  # a compiler may have ended, while its server is there
                line = collection.other_line.line
                owner = dump.labels[collection.other_line.pid]
        self._loop.call_soon_threadsafe(incident.found, line, owner)
        self._loop.call_soon_threadsafe(incident.gathered.set)
        if line:
            line = collection.with_source(line, dump.deadline)
            self._loop.call_soon_threadsafe(incident.found, line, owner)
        stored.name_stack_line(line, owner)
        try:
            stored.artefacts = collection.save()
            self._store.commit(stored)
        except OSError:
            self._store.discard(stored)
            raise
        return stored.artefacts

    async def _add_leak(self, incident: OpenIncident, process: Process | None) -> None:
        """Store the watch that found the job's leak, and then wait for any watch that is under way."""
        record = incident.record
        try:
            if not process or record.kind not in _KINDS_WITH_LEAK:
                return
            if known := self._lead_with_leak(record, process):
                self.add_watch(incident, known)
            search = self.leaks.search_of(process)
            if not search or record.uid not in (0, search.uid):
                return
            await search.over
            if watch := self._lead_with_leak(record, process) or search.watch:
                self.add_watch(incident, watch)
            elif search.failure:
                await incident.filed
                incident.note_missing(LEAKS, search.failure)
                self.save(incident)
        finally:
            incident.searched.set()

    def add_watch(self, incident: OpenIncident, watch: Watch) -> None:
        """Store a leak watch with an incident, and name the line that leaks, if there is one."""
        if site := watch.leak:
            sentences.record_leak(incident.record, site)
        self.save(incident, {LEAKS: msgspec.json.encode(watch)})

    def conclude(self, incident: OpenIncident, outcome: Outcome, key: object = None, alert: str = "") -> None:
        """Record the outcome in the words of sentences.py, and have `_announce` send one alert once it is stored.

        Alerts with the same `key` are rate-limited. `alert` is the alert's kind, if that is not the incident's.
        """
        incident.set_outcome(outcome)
        is_first = not incident.concluded
        incident.concluded = True
        if is_first:  # counted only now, since until now a stop could turn into a warning
            counts = self.dry_run_counts if incident.record.dry_run else self.counts
            counts[incident.record.kind] += 1
        self.save(incident)
        tasks.spawn(self._announce(incident, alert, key, is_first))

    def conclude_quietly(self, incident: OpenIncident, outcome: Outcome) -> None:
        """Record an outcome that calls for no alert, no hook and no count."""
        incident.set_outcome(outcome)
        self.save(incident)
        log.info(f"{incident.record.summary} {incident.record.action} It is incident {incident.record.id}.")

    async def _announce(self, incident: OpenIncident, alert: str, key: object, is_first: bool) -> None:
        """Wait for the evidence's path and the owner's name. `Announcer.alert` then takes it to the journal."""
        with self._delaying_shutdown():
            if incident.record.kind != "warning":  # which has waited for as long as it could
                await tasks.within(_LEAK_WITHIN_S, incident.searched)
            await incident.filed
            await incident.named
            self._announcer.alert(incident.record, incident.failure, alert, key)
            if is_first:
                self.tell_owner(incident)
                self._announcer.run_hook(incident.record, incident.failure)

    def tell_owner(self, incident: OpenIncident) -> asyncio.Future[None]:
        """Send the job its notice, once only. `conclude` does so too, but a job that is about to end cannot wait."""

        async def tell() -> None:
            with errors_logged():  # a stop goes ahead, with or without it
                if incident.process:
                    await tasks.within(_NAME_FOR_NOTICE_S, incident.named)
                    await self._notices.tell(incident.process, incident.record, incident.filed)

        if not incident.told:
            incident.told = tasks.spawn(tell())
        return incident.told

    # Keeping an open incident's record up to date.

    def save(self, incident: OpenIncident, texts: Mapping[str, bytes] = {}) -> None:
        """Have the record written again, with further artefacts if any. One write runs at a time for an incident."""

        async def write() -> None:
            with self._writing(incident):
                await self._rewrite(incident)

        if incident.unsaved is None:
            incident.unsaved = {}
        incident.unsaved.update(texts)
        if not incident.writing:
            tasks.spawn(write())

    async def _rewrite(self, incident: OpenIncident) -> None:
        """Write a stored incident until no change is left, including those made during a write."""
        record = incident.record
        while incident.unsaved is not None and not incident.failure:
            texts = incident.unsaved
            incident.unsaved = None
            record.artefacts = [artefact for artefact in record.artefacts if artefact.name not in texts]
            record.artefacts += [Artefact(name, "present", len(data)) for name, data in texts.items()]
            try:
                await self._writer.run(partial(self._store.update, copy.deepcopy(record), texts))
            except OSError as error:
                log.warning(f"Cannot update an incident in {self._store.folder}: {error.strerror}.")
            except Busy:
                log.warning(f"Cannot update an incident in {self._store.folder}: {_TOO_MANY}.")

    async def written(self, incident: OpenIncident) -> None:
        """Wait a short while for the last `save` to reach the disk."""
        await tasks.until(lambda: not incident.writing, time.monotonic() + _DISK_GRACE_S, _POLL_EVERY_S)

    @contextlib.contextmanager
    def _writing(self, incident: OpenIncident) -> Iterator[None]:
        incident.writing = True
        try:
            with self._delaying_shutdown():
                yield
        finally:
            incident.writing = False

    @contextlib.contextmanager
    def _delaying_shutdown(self) -> Iterator[None]:
        self.unwritten += 1
        try:
            yield
        finally:
            self.unwritten -= 1

    async def _name_owner(self, incident: OpenIncident) -> None:
        """Replace the owner's number by a name. A process that is new, or has just changed its user, has none yet."""
        record = incident.record
        uid = record.process.get("uid")
        if uid is not None and record.process["user"] == str(uid):
            name = await self._namer.attempt(_NAME_FOR_ALERT_S, partial(user_name, uid))
            if name and name != str(uid):
                for entry in (record.process, *record.details.get("holders", ()), *record.details.get("held_by", ())):
                    if entry["user"] == str(uid):
                        entry["user"] = name
                self.save(incident)
        incident.named.set()

    async def _identify(self, incident: OpenIncident, process: Process) -> None:
        """Fill in who the process is, which at its very first call has not been read yet."""
        if process.details and process.placement:
            return
        await incident.filed
        for _ in range(_IDENTIFY_FOR_S):
            known = {**incident.record.process, **identity_of(process)}
            if process.uid != known["uid"] or process.user == str(process.uid):
                known["user"] = incident.record.process["user"]  # neither a later user nor a number replaces it
            if known != incident.record.process:
                incident.record.process = known
                self.save(incident)
            if process.details or not process.alive:
                return
            await asyncio.sleep(1)

    def _follow_warnings(self, later: OpenIncident) -> None:
        """Tie a new incident to the warnings that came before it, and keep it if it is one itself."""
        stands_since = time.monotonic() - _WARNING_STANDS_S
        self._warnings = [each for each in self._warnings if each.opened_at > stands_since or not each.is_sent]
        for warning in self._warnings:
            self._supersede(warning, later.record)
            if warning.opened_at > stands_since:
                _pass_on_line(warning, later)
        if later.record.kind == "warning":
            self._warnings.append(later)

    def _supersede(self, warning: OpenIncident, later: Incident) -> None:
        """Have a warning go out before the news that its job was refused or stopped, or else point to that news."""
        if not warning.awaits_sequel or warning.is_sent or later.kind == "snapshot":
            return
        if warning.record.process.get("job") != later.process.get("job"):
            return
        warning.superseded.set()
        if not warning.filed.done():
            warning.set_outcome(Superseded(later.id))
            self.save(warning)

    # News that needs no dump.

    def remind(self, alert: Literal["idle", "suspect"], process: Process, cause: Cause, gpu_bytes: int) -> None:
        """Send an alert about a job that is left alone. Nothing is stored or counted."""
        record = Incident(
            id="",
            kind="snapshot",  # never shown
            pid=process.pid,
            uid=process.uid,
            time=time.time(),
            summary="",
            process=dict(self._reports.process(process, time.monotonic())),
        )
        sentences.record_cause(record, cause)
        sentences.record_outcome(record, Result.LEFT_ALONE)
        self._announcer.alert(record, "", alert, gpu_bytes=gpu_bytes)

    async def file_finished(self, record: Incident, files: Mapping[str, bytes]) -> bool:
        """Store, count and announce an incident whose evidence is at hand. Return whether it could be stored."""
        record.id = self._store.new_id()
        failure = ""
        try:
            await in_thread("records", partial(_store_whole, self._store, record, files))
        except OSError as error:
            failure = f"cannot write to {self._store.folder}: {error.strerror}"
        self.counts[record.kind] += 1
        self._announcer.alert(record, failure)
        self._announcer.run_hook(record, failure)
        return not failure

    # What features need of the dumps and the notices, before an incident is opened or beside it.

    def configure(self) -> None:
        self._gatherer.configure()

    @property
    def dump_deadline_s(self) -> float:
        return self._gatherer.dump_deadline_s

    def limit_dumps_to(self, deadline_s: float) -> None:
        """Give each dump at most this long. Infinity restores the default."""
        self._gatherer.limit_dumps_to(deadline_s)

    def shim_of(self, process: Process) -> Link | None:
        return self._shims.link(process.stat)

    def cache_bytes(self, job: Job) -> int:
        return self._holders.cache_bytes(job)

    async def take_held_stacks(self, draft: Draft, process: Process, held: HeldThread) -> Collection:
        """Take a held thread's stack into memory, for an incident that may never be opened."""
        return await self._gatherer.stacks(draft.record, self._gatherer.target(process, held))

    def no_stacks(self, draft: Draft, reason: str) -> Collection:
        """Make the `stacks` for an incident whose moment has passed."""
        stacks = self._gatherer.collection(draft.record)
        stacks.problems[STACKS] = reason
        return stacks

    async def read_source(self, stacks: Collection, line: Line) -> Line | None:
        """Return the line with its text and its cell, unless that takes longer than a notice may wait."""
        return await self._gatherer.with_source(stacks, line, WAIT_S)

    async def add_kernel_stacks(self, incident: OpenIncident, pids: Sequence[int]) -> None:
        """Store where in the kernel these processes are, since they have outlived SIGKILL."""

        def read() -> str:
            return "\n".join(map(kernel_stacks, pids))

        if stacks := await self._gatherer.urgent.attempt(_KERNEL_STACKS_WITHIN_S, read):
            self.save(incident, {KERNEL_STACK: stacks.encode()})

    def prepare_notice(self, process: Process, draft: Draft) -> None:
        """Have the process's stderr taken now, since it may have ended by the time that there is something to say."""
        self._notices.expect(process, draft.record)

    def is_notice_prepared(self, process: Process) -> bool:
        return self._notices.is_expected(process)

    async def wait_for_stderr(self, process: Process) -> None:
        """Wait a short while for the stderr of a prepared notice to be taken."""
        await self._notices.until_taken(process)

    def cancel_notice(self, process: Process) -> None:
        self._notices.call_off(process)

    def will_tell_job(self, incident: OpenIncident) -> bool:
        """Tell whether the incident's process is to get a notice while it still runs."""
        return incident.process is not None and self._notices.concern(incident.process, incident.record)

    def tell_shim(self, process: Process, refusal: Draft) -> None:
        """Send the shim the notice that it adds to torch's error."""
        self._notices.tell_shim(process, refusal.record)

    async def explain_exit(self, client: Client, is_unfiled: Callable[[], bool]) -> None:
        """Tell an `exec` what befell its job. `is_unfiled` says whether an ended process has a refusal pending."""
        await self._exit_causes.answer(client, is_unfiled)


def _store_whole(store: Store, record: Incident, files: Mapping[str, bytes]) -> None:
    try:
        for name, data in files.items():
            store.write(record, name, data)
        store.commit(record)
    except OSError:
        store.discard(record)
        raise


def _pass_on_line(warning: OpenIncident, later: OpenIncident) -> None:
    """Give a stop the line of its process's warning. An urgent kill leaves no time to read another."""
    if later.record.kind != "stopped" or not later.process or warning.process is not later.process:
        return
    if not warning.record.has_leak and "line_of" not in warning.record.details:
        later.record.name_stack_line(warning.record.line)
