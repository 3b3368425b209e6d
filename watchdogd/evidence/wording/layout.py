"""Lays an incident out for the journal, a terminal, a job's notice and a phone.

Each leads with what happened and labels the rest. It needs only the stored record, of any release. Whatever may be
read by others than the job's owner and root has the source text blanked.
"""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from watchdogd import NAME
from watchdogd.base.text import printable
from watchdogd.base.units import format_duration, format_size
from watchdogd.host.sensors.cgroups import place_title

if TYPE_CHECKING:
    from watchdogd.evidence.incidents import Incident, Line

Row = tuple[str, str]  # a label and its text

# With these caps a notice stays under the 4,096 bytes that are one atomic write to a pipe.
_LONG_ROW_BYTES = 850
_SHORT_ROW_BYTES = 250
_SHORT_ROWS = ("where", "stack", "fits", "action", "evidence")
_ROWS_FOR_EXEC = ("leak", "fill", "why", "action")
_LAST_STRAW_S = 10.0
_LABEL_WIDTH = len("action: ")
_HEADLINES = {
    "snapshot": "took a snapshot of {who}",
    "warning": "memory warning for {who}",
    "refused": "refused {size} to {who}",
    "failed": "the driver could not give {size} to {who}",
    "stopped": "stopped {who}",
    "orphan": "found an orphan, {who}",
    "killed": "{who} was killed for memory",
    "shortage": "the host is short of memory",
    "postmortem": "the host went down",
    "gave_up": "{who} gave up waiting for memory",
    "unkillable": "could not end {who}",
    "idle": "{who} is idle",
    "suspect": "{who} may be an orphan",
}
_KINDS_OF_A_CALL = ("refused", "failed")
_DRY_RUN_HEADLINES = {"refused": "would have refused {size} to {who}", "stopped": "would have stopped {who}"}
_ADVICE = {
    "warning": "Fix or restart the job before it takes the last of the memory.",
    "refused": "Free some memory or make the job smaller, and then run it again.",
    "failed": "Free some GPU memory or make the job smaller, and then run it again.",
    "stopped": "Fix what grew before you start the job again.",
    "killed": "Find what took the memory before you start the job again.",
    "orphan": "Find out why its launcher left it behind.",
    "postmortem": "Check that the host's jobs have started again.",
    "gave_up": "Free some memory, or give the job a longer --need-timeout.",
    "unkillable": "If it stays, only a GPU reset or a reboot frees its memory.",
    "shortage": f"Look at `{NAME} top` now, and end what you can spare.",
    "blind": "Until it is mended, start no job that could fill the host.",
    "idle": "Ask its owner to end it, if nobody needs it.",
    "suspect": f"See `{NAME} orphans`, and end it if nobody needs it.",
    "degraded": f"Run `sudo {NAME} doctor`.",
}


def in_one_line(incident: Incident, alert_kind: str = "") -> str:
    """Tell an incident with its source text as it is. `alert_kind` is for an alert that is not of the record's kind."""
    return _one_line(_headline(incident, alert_kind), _rows(incident))


def for_terminal(incident: Incident) -> str:
    """Tell an incident to someone who may read its record, and so its source text."""
    return "\n".join([printable(_headline(incident)), *map(_indented, _rows(incident))])


def for_journal(incident: Incident, alert_kind: str, folder: str | None, failure: str) -> str:
    """Tell an incident in one line. `failure` says why its evidence was not stored, if it was not."""
    rows = _rows(incident.for_others()) + _repeats(incident)
    if folder:
        rows.append(("evidence", folder))
    elif failure:
        rows.append(("evidence", f"none was stored: {failure}"))
    return _one_line(_headline(incident, alert_kind), rows)


def for_phone(incident: Incident, alert_kind: str, failure: str) -> str:
    """Tell an incident in short lines, without the evidence's path, which is of no use on a phone."""
    rows = _rows(incident.for_others()) + _repeats(incident)
    if failure:
        rows.append(("evidence", f"none was stored: {failure}"))
    lines = [_headline(incident, alert_kind), *(f"{label}: {text}" for label, text in rows)]
    return "\n".join(map(printable, lines))


def advice_for_phone(alert_kind: str, is_dry_run: bool, incident_id: str) -> str:
    """Say what the reader of an alert should do next."""
    advice = "The daemon is only observing, and did nothing." if is_dry_run else _ADVICE.get(alert_kind, "")
    if incident_id:
        advice += f" For more, run `sudo {NAME} show {incident_id}`."
    return advice.strip()


def for_notice(incident: Incident, is_stored: bool, state_dir: Path | None) -> str:
    """Tell an incident on its job's stderr. `state_dir` is None if it is the default.

    The source text is blanked, since logs are shared and a server may send torch's error to its clients.
    """
    rows = _rows(incident.for_others()) + _pointers(incident, is_stored, state_dir)
    lines = [_clipped(printable(_headline(incident)), _SHORT_ROW_BYTES)]
    short_rows = (*_SHORT_ROWS, "call", "most") if incident.has_leak else _SHORT_ROWS
    for label, text in rows:
        most_bytes = _SHORT_ROW_BYTES if label in short_rows else _LONG_ROW_BYTES
        lines.append(_clipped(_indented((label, text)), most_bytes))
    return "\n".join(f"{NAME}: {line}" for line in lines)


def for_exec(incident: Incident, age_s: float, is_stored: bool, state_dir: Path | None) -> str:
    """Tell `exec` what befell its job, for the line that it prints when the job has ended."""
    rows = [(label, text) for label, text in _rows(incident.for_others()) if label in _ROWS_FOR_EXEC]
    rows += _pointers(incident, is_stored, state_dir)
    return f"{format_duration(age_s)} earlier: {_one_line(_headline(incident), rows)}"


def _pointers(incident: Incident, is_stored: bool, state_dir: Path | None) -> list[Row]:
    """Say where the job's owner can read more."""
    rows = [("next", _next_command(incident, is_stored, state_dir))]
    if not is_stored:
        rows.insert(0, ("evidence", "not stored so far"))
    return rows


def in_brief(incident: Incident) -> str:
    """Give an incident's summary, after its job's leak if one is known. A load that will end only "grows"."""
    if not incident.has_leak:
        return incident.summary
    verb = "grows" if incident.details.get("leak_bound") else "leaks"
    return f"It {verb} at {incident.line}. {incident.summary}"


def line_for_table(kind: str, line: Line | None) -> str | None:
    """Give an incident's line for a column, marked if it is only where the job was."""
    if not line:
        return None
    return str(line) if line.bytes or kind in _KINDS_OF_A_CALL else f"(seen at {line})"


def _headline(incident: Incident, alert_kind: str = "") -> str:
    kind = alert_kind or incident.kind
    if incident.details.get("unkillable") and "ended" not in incident.details:
        kind = "unkillable"
    template = _HEADLINES[kind]
    if incident.dry_run:
        template = _DRY_RUN_HEADLINES.get(kind, template)
    return template.format(who=_who(incident), size=_size_asked_for(incident))


def _size_asked_for(incident: Incident) -> str:
    if "size_bytes" not in incident.details:
        return "memory"
    size = format_size(incident.details["size_bytes"])
    return size if incident.details.get("size_is_exact", True) else f"at least {size}"


def _who(incident: Incident) -> str:
    process = incident.process
    title = process.get("title") or process.get("name") or "a process"
    marks = []
    if incident.pid is not None:
        marks.append(f"PID {incident.pid}")
    if process.get("user"):
        marks.append(f"user {process['user']}")
    return f"{title} ({', '.join(marks)})" if marks else title


def _rows(incident: Incident) -> list[Row]:
    """List what there is to say. A leak comes first, since it is what to mend."""
    label = "fill" if incident.details.get("leak_bound") else "leak"
    rows = [(label, _leak(incident)), ("why", incident.details.get("why") or incident.summary)]
    if incident.kind == "postmortem" and incident.process:
        rows.append(("job", _who(incident)))
    if not incident.process.get("title"):  # a title has the place in it
        rows.append(("where", place_title(incident.process) or ""))
    rows.append(_line_row(incident))
    line = incident.line
    if not (line and line.line) and incident.kind not in ("postmortem", "gave_up"):
        for artefact in incident.artefacts:
            if artefact.name == "stacks.txt" and artefact.reason:
                rows.append(("stack", f"no Python stack: {artefact.reason}"))
    rows.append(("held", "; ".join(map(_holding, incident.details.get("held_by", ())))))
    rows.append(("fits", incident.details.get("would_fit", "")))
    rows.append(("action", incident.action))
    return [(label, text) for label, text in rows if text]


def _holding(holder: Mapping[str, Any]) -> str:
    owner = f"{holder['user']}'s " if holder["user"] else ""
    text = f"{format_size(holder['gpu_bytes'])} by {owner}{holder['label']}"
    if holder.get("cache_bytes"):
        text += f", {format_size(holder['cache_bytes'])} of it torch's cache"
    if holder.get("may_be_orphan"):
        text += ", which may be an orphan"
    return text


def _leak(incident: Incident) -> str:
    if not incident.line or not incident.has_leak:
        return ""
    details = incident.details
    remark = f", keeps {format_size(details['leak_bytes_per_s'])}/s"
    if details.get("leak_memory", "gpu") != "gpu":
        remark += f" of {details['leak_memory']} memory"
    if details.get("leak_pid") not in (None, 0, incident.pid):
        remark += f" in PID {details['leak_pid']}"
    return _quoted(incident, incident.line, remark)


def _line_row(incident: Incident) -> Row:
    """Label a dump's line by what is known of it: that it holds most, made the call, or only that the job was there."""
    line = incident.dumped_line
    if not line:
        return "", ""
    if line.bytes:
        return "most", _quoted(incident, line, f", holds {format_size(line.bytes)}")
    if incident.kind in _KINDS_OF_A_CALL or "call_bytes" in incident.details:
        return "call", _quoted(incident, line, ", which only came last" if _is_last_straw(incident) else "")
    if incident.has_leak:
        return "", ""
    return "seen", f"the job happened to be at {_quoted(incident, line, '')}"


def _is_last_straw(incident: Incident) -> bool:
    """Tell whether a refused process was growing by more than its last call in a few seconds."""
    rate: float = max(incident.process.get("growth_bytes_per_s", 0), incident.details.get("leak_bytes_per_s", 0))
    size_bytes: float = incident.details.get("size_bytes", 0)
    return 0 < size_bytes < rate * _LAST_STRAW_S


def _quoted(incident: Incident, line: Line, remark: str) -> str:
    text = f"{line}{remark}"
    if owner := incident.details.get("line_of"):
        text += f", in the job's {owner}"
    if line.source:
        text += f": `{line.source}`"
    return text


def _repeats(incident: Incident) -> list[Row]:
    return [("count", f"{incident.count} times")] if incident.count > 1 else []


def _next_command(incident: Incident, is_stored: bool, state_dir: Path | None) -> str:
    """Name the incident only if it is stored. A full disk may never take it, and its id may then go to another."""
    words = [NAME, "show", incident.id] if is_stored else [NAME, "incidents"]
    if state_dir:
        words.append(f"--state-dir={state_dir}")
    return shlex.join(words)


def _one_line(headline: str, rows: list[Row]) -> str:
    return " | ".join([headline, *(f"{label}: {text}" for label, text in rows)])


def _indented(row: Row) -> str:
    label, text = row
    return "  " + f"{label}: ".ljust(_LABEL_WIDTH) + printable(text)


def _clipped(text: str, most_bytes: int) -> str:
    return text.encode()[:most_bytes].decode(errors="ignore")
