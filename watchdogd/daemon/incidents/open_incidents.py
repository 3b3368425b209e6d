"""An incident from its opening to its alert. Nothing here makes the loop wait for a process or for the disk."""

import asyncio
import contextlib
import copy
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from watchdogd.base import proc, tasks
from watchdogd.base.tasks import Latch, errors_logged
from watchdogd.base.users import user_name
from watchdogd.base.workers import Busy, Workers
from watchdogd.daemon.incidents.announcer import Announcer
from watchdogd.daemon.incidents.collect.collection import Collection, Depth, Target
from watchdogd.daemon.incidents.collect.gatherer import Gatherer
from watchdogd.daemon.incidents.notices.endings import Endings
from watchdogd.daemon.incidents.notices.holders import Holders
from watchdogd.daemon.incidents.notices.notices import Notices
from watchdogd.daemon.incidents.store import Store
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.view.reports import Reports, identity_of
from watchdogd.evidence.incidents import ACTIONS, Artefact, Incident, IncidentKind, Line
from watchdogd.host.model import Process

_TOO_MANY = "too many incidents at once"
_DISK_GRACE_S = 1.5
_IDENTIFY_FOR_S = 600
# How long a directory service gets to name the owner. A thread may be held for the notice, so that waits less.
_NAME_FOR_ALERT_S = 1.0
_NAME_FOR_NOTICE_S = 0.1
_WANT_OF_MEMORY = ("warning", "refused", "failed", "stopped", "shortage")
log = logging.getLogger(__name__)


class OpenIncident:
    """A record, and how far its evidence has come. Each step is reached by its deadline, whatever happens."""

    def __init__(self, record: Incident, process: Process | None) -> None:
        self.record, self.process = record, process
        self.told: asyncio.Future[None] | None = None  # its owner's notice is written, or has had its time
        self.asked = Latch()  # the shim has been sent the request for a dump
        self.named = Latch()  # the owner's name is in the record, or has had its time
        self.gathered = Latch()  # the process is no longer needed
        self.filed = Latch()  # the disk has had its time
        self.failure = "the disk did not answer in time"  # empty once it is stored
        self.unsaved: dict[str, bytes] | None = None  # further artefacts, if the record has changed
        self.writing = self.counted = False

    def found(self, line: Line | None) -> None:
        if "leak_bytes_per_s" not in self.record.details:  # a dump that is late may end after the watch
            self.record.line = line
        self.gathered.set()


class Incidents:
    def __init__(
        self,
        mode: Mode,
        reports: Reports,
        gatherer: Gatherer,
        announcer: Announcer,
        notices: Notices,
        holders: Holders,
        endings: Endings,
    ) -> None:
        self.notices, self._holders, self._endings = notices, holders, endings
        self._loop = asyncio.get_running_loop()
        self._mode, self._reports, self._announcer = mode, reports, announcer
        self.gatherer, self._store = gatherer, gatherer.store
        self._writer = Workers("records")
        self._namer = Workers("names")
        self.counts: Counter[str] = Counter()
        self.dry_run_counts: Counter[str] = Counter()
        self.unwritten = 0
        self.on_open: Callable[[Incident], None] = lambda record: None

    def draft(
        self, kind: IncidentKind, process: Process | None, summary: str, details: Mapping[str, Any] = {}
    ) -> Incident:
        """Records the state of things now, for an incident that may be opened later or never."""
        now = time.monotonic()
        record = Incident(
            id="",
            kind=kind,
            pid=process.pid if process else None,
            uid=proc.owner(process.pid) if process else 0,
            time=time.time(),
            summary=summary,
            dry_run=not self._mode.acting and kind in ACTIONS,
            process=dict(self._reports.process(process, now)) if process else {},
            host=dict(self._reports.host(now)),
            details=dict(details),
        )
        if kind in _WANT_OF_MEMORY:
            record.details["holders"] = self._holders.seen_by(record.uid, details.get("gpu_uuid"))
        if process:
            self._endings.remember(process, record)
        return record

    def open(
        self,
        record: Incident,
        process: Process | None,
        targets: Sequence[Target] | None = None,
        depth: Depth = Depth.FULL,
        deadline_s: float | None = None,
        stacks: Collection | None = None,
    ) -> OpenIncident:
        """Starts gathering and storing. `targets` are whose stacks to take, by default the process's."""
        gatherer, incident = self.gatherer, OpenIncident(record, process)
        record.id, depth, collection = self._store.new_id(), gatherer.depth(record, depth), gatherer.collection(record)
        self.on_open(record)
        tasks.spawn(self._name_owner(incident))
        collection.asked = partial(self._loop.call_soon_threadsafe, incident.asked.set)
        if stacks:
            collection.keep_stacks(stacks)
        own = [gatherer.target(process)] if process else []
        targets = gatherer.readable(record, own if targets is None else targets, collection)
        requested = record.kind == "snapshot" and deadline_s is None
        workers = gatherer.requested if requested else gatherer.urgent if depth == Depth.OUTSIDE else gatherer.routine
        allowed_s = gatherer.dump_deadline_s if deadline_s is None else deadline_s
        tasks.later(allowed_s, incident.gathered.set)
        tasks.later(allowed_s + _DISK_GRACE_S, incident.filed.set)

        stored, deadline = copy.deepcopy(record), time.monotonic() + allowed_s

        def gather_and_store() -> list[Artefact]:
            """One job, so that a finished dump never queues behind others for the disk."""
            with errors_logged():
                stored.line = collection.gather(targets, depth, deadline) or stored.line
            self._loop.call_soon_threadsafe(partial(incident.found, stored.line))
            stored.line = stored.line and collection.with_source(stored.line, deadline)
            self._loop.call_soon_threadsafe(partial(incident.found, stored.line))
            return _commit(self._store, collection, stored)

        async def write() -> None:
            with self._writing(incident):
                try:
                    record.artefacts = await workers.run(gather_and_store)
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

        tasks.spawn(write())
        if process:
            tasks.spawn(self._identify(incident, process))
            if record.kind == "stopped":
                self.notices.expect(process, record)
        return incident

    def tell_owner(self, incident: OpenIncident) -> asyncio.Future[None]:
        """Once only: at its conclusion, unless the job is about to end."""

        async def tell() -> None:
            with errors_logged():  # a stop goes ahead, with or without it
                if incident.process:
                    await tasks.within(_NAME_FOR_NOTICE_S, incident.named)
                    await self.notices.tell(incident.process, incident.record, incident.filed)

        incident.told = incident.told or tasks.spawn(tell())
        return incident.told

    def conclude(self, incident: OpenIncident, action: str, key: object = None, alert: str = "") -> None:
        """Records what was done, and tells the whole story in one alert once the evidence is stored.

        Only now is it counted: until then a stop could turn into a warning.
        """
        first, incident.counted, incident.record.action = not incident.counted, True, action
        (self.dry_run_counts if incident.record.dry_run else self.counts)[incident.record.kind] += first
        self.save(incident)

        async def announce() -> None:
            await incident.filed
            await incident.named
            self._announcer.alert(incident.record, incident.failure, alert, key)
            if first:
                self.tell_owner(incident)
                self._announcer.run_hook(incident.record, incident.failure)

        tasks.spawn(announce())

    def announce_stored(self, record: Incident, failure: str) -> None:
        """Counts and announces an incident that was written elsewhere."""
        self.counts[record.kind] += 1
        self._announcer.alert(record, failure)
        self._announcer.run_hook(record, failure)

    def save(self, incident: OpenIncident, texts: Mapping[str, bytes] = {}) -> None:
        """Writes the record again, with further artefacts if any."""

        async def write() -> None:
            with self._writing(incident):
                await self._rewrite(incident)

        incident.unsaved = {**(incident.unsaved or {}), **texts}
        if not incident.writing:
            tasks.spawn(write())

    async def written(self, incident: OpenIncident) -> None:
        """Gives the disk its time for what was last saved."""
        await tasks.until(lambda: not incident.writing, time.monotonic() + _DISK_GRACE_S, 0.02)

    @contextlib.contextmanager
    def _writing(self, incident: OpenIncident) -> Iterator[None]:
        incident.writing, self.unwritten = True, self.unwritten + 1
        try:
            yield
        finally:
            incident.writing, self.unwritten = False, self.unwritten - 1

    async def _rewrite(self, incident: OpenIncident) -> None:
        record = incident.record
        while incident.unsaved is not None and not incident.failure:
            texts, incident.unsaved = incident.unsaved, None
            record.artefacts = [artefact for artefact in record.artefacts if artefact.name not in texts]
            record.artefacts += [Artefact(name, "present", len(data)) for name, data in texts.items()]
            try:
                await self._writer.run(partial(self._store.update, copy.deepcopy(record), texts))
            except (OSError, Busy) as error:
                log.warning(
                    f"Cannot update an incident in {self._store.folder}: {getattr(error, 'strerror', _TOO_MANY)}."
                )

    async def _name_owner(self, incident: OpenIncident) -> None:
        """Replace the owner's number by a name. A process that is new, or has just changed its user, has none yet."""
        record = incident.record
        uid = record.process.get("uid")
        if uid is not None and record.process["user"] == str(uid):
            name = await self._namer.attempt(_NAME_FOR_ALERT_S, partial(user_name, uid))
            if name and name != str(uid):
                for entry in (record.process, *record.details.get("holders", ())):
                    if entry["user"] == str(uid):
                        entry["user"] = name
                self.save(incident)
        incident.named.set()

    async def _identify(self, incident: OpenIncident, process: Process) -> None:
        """Fills in who the process is, which at its very first call has not been read yet."""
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


def _commit(store: Store, collection: Collection, record: Incident) -> list[Artefact]:
    try:
        record.artefacts = collection.save()
        store.commit(record)
    except OSError:
        store.discard(record)
        raise
    return record.artefacts
