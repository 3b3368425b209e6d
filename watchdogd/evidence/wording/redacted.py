"""Words an incident from its figures alone, for a report that must name nobody."""

from collections.abc import Iterator
from typing import Any

from watchdogd.base.units import format_duration, format_size
from watchdogd.evidence.incidents import Incident

VERDICTS = {
    "exhausted": "It ran out of memory.",
    "falling": "Memory was running out.",
    "low": "Memory was low but steady.",
    "fine": "Memory was fine.",
    "unknown": "The end was not recorded.",
}
_ROLES = {"orphan": "was an orphan", "stopped": "was the victim", "postmortem": "was the cause"}
_USUAL_ACTIONS = {
    "warning": "Nothing has been stopped.",
    "refused": "The call was refused.",
    "stopped": "No end of it is recorded.",
    "orphan": "No end of it is recorded.",
}


def summary(incident: Incident) -> str:
    """Write the summary of a redacted incident. The daemon's own names processes, users and containers."""
    return " ".join(_sentences(incident))


def action(incident: Incident) -> str:
    """Say what the daemon did, as far as the incident's figures show it."""
    details = incident.details
    if incident.dry_run:
        return "Nothing was done, since the daemon was observing."
    if "returned_bytes" in details:
        return f"It has ended, and {_returned(details)} came back."
    if details.get("unkillable"):
        return "It was still there after SIGKILL."
    if details.get("paused"):
        return "Jobs were paused."
    return _USUAL_ACTIONS.get(incident.kind, "")


def _returned(details: dict[str, Any]) -> str:
    ram = f"{format_size(details['returned_bytes'])} of RAM"
    if gpu_bytes := details.get("returned_gpu_bytes"):
        return f"{format_size(gpu_bytes)} of GPU memory and {ram}"
    return ram


def _sentences(incident: Incident) -> Iterator[str]:
    details = incident.details
    if incident.kind == "postmortem":
        if details.get("watchdog_reset"):
            yield "The hardware watchdog reset the host."
        else:
            yield "The host did not shut down cleanly."
        if "verdict" in details:
            yield VERDICTS[details["verdict"]]
    if "name" in incident.process:
        yield _process_sentence(incident)
    if "size_bytes" in details:
        yield _request_sentence(incident)
    if incident.kind == "killed":
        yield f"It was killed by {details.get('killer', 'another program')}."
    if incident.kind == "shortage":
        yield "The host was short of memory, and no one job explained it."
    if "touched_bytes" in details:
        yield f"It touched managed memory past its {format_size(details.get('limit_bytes', 0))} limit."
    if "gpu" in details:
        yield f"This was on GPU {details['gpu']}."
    if "growth_bytes_per_s" in details:
        yield _growth_sentence(details)
    if details.get("last_dump"):
        yield "This was a last dump, as the host was stalling or about to be reset."
    if details.get("stalled"):
        yield "The host was stalling in reclaim."
    if "available_bytes" in incident.host:
        yield f"{format_size(incident.host['available_bytes'])} was available."


def _process_sentence(incident: Incident) -> str:
    who = f"{incident.process['name']} (PID {incident.pid})"
    held = f"held {format_size(incident.process.get('gpu_bytes', 0))} of GPU memory"
    if "needed_bytes" in incident.details:
        needed = format_size(incident.details["needed_bytes"])
        if incident.kind == "gave_up":
            return f"{who} gave up waiting for {needed}."
        return f"{who} {held}, and gave way to a call of higher rank for {needed}."
    if incident.kind in _ROLES:
        return f"{who} {_ROLES[incident.kind]}, and {held}."
    return f"{who} {held}."


def _request_sentence(incident: Incident) -> str:
    details = incident.details
    asked = f"It asked for {format_size(details['size_bytes'])}"
    if incident.kind == "failed":
        return f"{asked}, and the driver had no memory for it."
    limit = details.get("limit_bytes")
    bound = f"its {format_size(limit)} limit" if limit else "the host's reserve"
    return f"{asked}, with {format_size(details.get('headroom_bytes', 0))} left before {bound}."


def _growth_sentence(details: dict[str, Any]) -> str:
    verb = "may have been" if details.get("growth_is_a_guess") else "was"
    text = f"Its job {verb} growing by {format_size(details['growth_bytes_per_s'])}/s"
    if left_s := details.get("seconds_to_exhaustion"):
        end = "a full GPU" if "gpu" in details else "the reserve"
        if details.get("limit_bytes"):
            end = "a limit"
        text += f", {format_duration(left_s)} from {end}"
    return f"{text}."
