"""The incident record, and reading the folder that holds them. docs/formats.md gives the format."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

import msgspec

from watchdogd.base.errors import WatchdogError
from watchdogd.evidence.incident_fields import check_fields
from watchdogd.evidence.stored import read_json
from watchdogd.evidence.wording import layout

FORMAT_VERSION = 1
RECORD = "incident.json"
IncidentKind = Literal[
    "snapshot", "warning", "refused", "stopped", "orphan", "postmortem", "failed", "shortage", "killed", "gave_up"
]
ACTIONS = ("refused", "stopped", "orphan")  # the kinds that a dry run only reports


class Artefact(msgspec.Struct):
    name: str
    state: str  # present, truncated or missing
    bytes: int = 0
    reason: str = ""


class Line(msgspec.Struct):
    """A line of a job's source, or for native code the function."""

    file: str
    line: int
    function: str
    source: str = ""
    bytes: int | None = None  # what it holds, where torch recorded that
    notebook: str = ""
    cell: int | None = None  # its place in the saved notebook, from 1
    execution_count: int | None = None
    blanked_source: str = ""  # with no string literal or comment, for all but its owner and root

    def __str__(self) -> str:
        place = [self.notebook] if self.notebook else []
        if self.cell:
            place.append(f"cell {self.cell}")
        if self.execution_count:
            place.append(f"In[{self.execution_count}]")
        if self.cell or self.execution_count:
            return f"{', '.join(place)}, line {self.line} in {self.function}"
        if self.notebook:
            return f"{self.notebook}, line {self.line} of a cell in {self.function}"
        if self.line:
            return f"{self.file}:{self.line} in {self.function}"
        return f"{self.file} in {self.function}"


class Incident(msgspec.Struct, kw_only=True):
    version: int = FORMAT_VERSION
    id: str
    kind: IncidentKind
    pid: int | None
    uid: int
    time: float
    summary: str
    action: str = ""
    dry_run: bool = False
    line: Line | None = None
    stack_line: Line | None = None  # what `line` would be, where a leak has taken its place
    count: int = 1  # repeats are counted in the first
    last_time: float | None = None
    process: dict[str, Any] = {}
    host: dict[str, Any] = {}
    details: dict[str, Any] = {}
    artefacts: list[Artefact] = []

    @property
    def label(self) -> str:
        label: str = self.kind
        if self.count > 1:
            label += f" x{self.count}"
        if self.dry_run:
            label += " (dry run)"
        if self.details.get("backed_off"):
            label += " (backed off)"
        return label

    def concerns(self, uid: int | None) -> bool:
        """Tell whether the incident is about that user's process. None is anyone."""
        return uid in (None, self.process.get("uid"))

    @property
    def has_leak(self) -> bool:
        return self.line is not None and "leak_bytes_per_s" in self.details

    @property
    def dumped_line(self) -> Line | None:
        """The line that a dump gave, whether or not a leak has since taken its place."""
        return self.stack_line if self.has_leak else self.line

    def name_leak(self, line: Line, bytes_per_s: int) -> None:
        """Make the line that leaks the incident's line."""
        if not self.has_leak:
            self.stack_line = self.line
        self.line = line
        self.details["leak_bytes_per_s"] = bytes_per_s
        self.details.pop("line_of", None)

    def name_stack_line(self, line: Line | None, owner: str = "") -> None:
        """Name the line that a dump gave. `owner` labels the process that it is in, if not the incident's own."""
        if self.has_leak:
            self.stack_line = line or self.stack_line
            return
        self.line = line or self.line
        if owner:
            self.details["line_of"] = owner

    def for_others(self) -> "Incident":
        """Return a copy that may go to a log, an alert or a hook, since its source text is blanked."""
        return msgspec.structs.replace(self, line=_blanked(self.line), stack_line=_blanked(self.stack_line))

    def story(self) -> str:
        """Tell the incident in one line, with its source text as it is."""
        return layout.in_one_line(self)


def _blanked(line: Line | None) -> Line | None:
    return line and msgspec.structs.replace(line, source=line.blanked_source)


def incidents_dir(state_dir: Path) -> Path:
    return state_dir / "incidents"


def stored_ids(state_dir: Path) -> list[str]:
    """List the ids, newest first. Ids count up, so the order survives a clock that jumps."""
    try:
        names = os.listdir(incidents_dir(state_dir))
    except FileNotFoundError:
        return []
    return sorted((name for name in names if name.isascii() and name.isdigit()), key=int, reverse=True)


def read(state_dir: Path, incident_id: str) -> Incident:
    """Read one record. Raise WatchdogError if it is damaged or of another version."""
    path = incidents_dir(state_dir) / incident_id / RECORD
    try:
        record = read_json(path)
        if record.get("version") != FORMAT_VERSION:
            raise WatchdogError(f"{path} has version {record.get('version')!r}", "Read it with a newer release.")
        check_fields(record)
        record["id"] = incident_id  # paths are built from it, so only the folder's name is trusted
        return msgspec.convert(record, Incident)
    except ValueError as error:
        raise WatchdogError(f"{path} is damaged: {error}") from None


def readable(state_dir: Path, skipped: Callable[[WatchdogError], object] = lambda _: None) -> Iterator[Incident]:
    """Yield the incidents that this user may read, newest first. A damaged one is reported to `skipped`."""
    for name in stored_ids(state_dir):
        try:
            yield read(state_dir, name)
        except OSError:
            pass  # another user's, or pruned just now
        except WatchdogError as error:
            skipped(error)


def withheld(state_dir: Path) -> str:
    """Say in a sentence how many incidents this user may not read. Return "" if there are none."""
    count = 0
    for name in stored_ids(state_dir):
        try:
            os.close(os.open(incidents_dir(state_dir) / name / RECORD, os.O_RDONLY | os.O_NONBLOCK))
        except PermissionError:
            count += 1
        except OSError:
            pass  # damaged, or pruned just now
    if not count:
        return ""
    noun = "incident" if count == 1 else "incidents"
    return f"Run as root to see {count} {noun} that this user may not read."
