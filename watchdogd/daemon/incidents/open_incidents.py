"""An incident while the daemon works on it. Features change its record only through these methods."""

import asyncio
import time
from typing import Any

import msgspec

from watchdogd.base.tasks import Latch
from watchdogd.evidence.facts import Cause, Outcome
from watchdogd.evidence.incidents import Artefact, Incident, Line
from watchdogd.evidence.wording import sentences
from watchdogd.host.model import Process


class Draft:
    """The state of things at one moment, for an incident that may be opened later or never."""

    def __init__(self, record: Incident, process: Process | None, cause: Cause | None = None) -> None:
        self.record = record
        self.process = process
        self.cause = cause

    def amend(self, **changes: Any) -> None:
        """Change some fields of the cause, and word it again."""
        if self.cause:
            self.cause = msgspec.structs.replace(self.cause, **changes)
            sentences.record_cause(self.record, self.cause)

    def stand_for(self, program: str) -> None:
        """Name the record after the program that its process was about to start."""
        self.record.process |= {"name": program, "title": program, "public_title": program}
        self.process = None

    def found(self, line: Line | None, owner: str = "") -> None:
        """Name the line. `owner` labels the process that it is in, if that is not the incident's own."""
        self.record.name_stack_line(line, owner)


class OpenIncident(Draft):
    """A record, and how far its evidence has come. Each step is reached by its deadline, whatever happens."""

    def __init__(self, record: Incident, process: Process | None, cause: Cause | None = None) -> None:
        super().__init__(record, process, cause)
        self.opened_at = time.monotonic()
        self.outcome: Outcome | None = None
        self.told: asyncio.Future[None] | None = None  # its owner's notice is written, or has had its time
        self.asked = Latch()  # the shim has been sent the request for a dump
        self.named = Latch()  # the owner's name is in the record, or has had its time
        self.gathered = Latch()  # the process is no longer needed
        self.filed = Latch()  # the disk has had its time
        self.searched = Latch()  # no leak watch that could name its line is under way
        self.awaits_sequel = False  # see watch_for_sequel
        self.superseded = Latch()  # of a warning: its job has had another incident
        self.failure = "the disk did not answer in time"  # empty once it is stored
        self.unsaved: dict[str, bytes] | None = None  # further artefacts, if the record has changed
        self.writing = False
        self.concluded = False

    @property
    def is_sent(self) -> bool:
        """Whether its alert is out or about to be: it is concluded, and the disk has had its time."""
        return self.concluded and self.filed.done()

    def set_outcome(self, outcome: Outcome) -> None:
        self.outcome = outcome
        sentences.record_outcome(self.record, outcome)

    def watch_for_sequel(self) -> None:
        """Have `superseded` set if the warning's job has another incident before the warning has been sent."""
        self.awaits_sequel = True

    def downgrade_to_warning(self) -> None:
        self.record.kind = "warning"

    def downgrade_to_dry_run(self) -> None:
        """Record that `pause` has come between the decision and the action."""
        self.record.dry_run = True

    def note_missing(self, artefact: str, reason: str) -> None:
        self.record.artefacts.append(Artefact(artefact, "missing", 0, reason))

    def add_repeats(self, count: int, size_bytes: int, when: float) -> None:
        """Count further refusals of the same request."""
        self.record.count += count
        self.record.last_time = when
        self.record.details["last_size_bytes"] = size_bytes
