"""The setting that would have spared a program, from the figures in its incidents."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from watchdogd import NAME
from watchdogd.base.units import GIB, MIB, format_room, format_size
from watchdogd.commands.render import describe_limit
from watchdogd.evidence.incidents import Incident
from watchdogd.host.programs import PYTHON
from watchdogd.host.thresholds import usual_reserve_bytes
from watchdogd.protocol import limits


@dataclass(frozen=True)
class Advice:
    setting: str | None  # None if no setting helps
    text: str
    bytes: int | None = None  # the value for it


def advise(alike: Sequence[Incident]) -> Advice | None:
    """Find the setting that would have spared a program. `alike` are of one kind, program and limit, newest first."""
    latest = alike[0]
    if latest.kind == "orphan":
        setting, how = _protection(latest)
        return Advice(setting, f"If it is meant to outlive its launcher, {how}.")
    if latest.kind not in ("refused", "stopped"):
        return None
    # A stop may be for a call that could not be refused, for touched memory, or for growth. Only the first has a size.
    was_for_a_call = bool(_asked_bytes(latest))
    alike = [each for each in alike if bool(_asked_bytes(each)) == was_for_a_call]
    if not all(map(_has_figures, alike)):
        return None
    if latest.details.get("limit"):
        return _for_limit(alike)
    if was_for_a_call:
        return _for_host(max(alike, key=_short_bytes))
    if latest.kind == "stopped":
        _, how = _protection(latest)
        text = "It took the host to its floor. A [[limit]] would give it an error first, if that was GPU memory."
        return Advice("limit", f"{text} To let it run at the host's risk, {how}.")
    return None


def _has_figures(incident: Incident) -> bool:
    """Tell whether an incident has the figures that advice is worked out from. A damaged record may not."""
    if incident.details.get("limit") and incident.details.get("limit_bytes") is None:
        return False
    return "total_bytes" in incident.host and "reserve_bytes" in incident.host


def _asked_bytes(incident: Incident) -> int:
    """Return the larger of the first and the last request of an incident, or 0 if it was not about a call."""
    first = incident.details.get("size_bytes") or 0
    last = incident.details.get("last_size_bytes") or 0
    return int(max(first, last))


def _short_bytes(incident: Incident) -> int:
    """Return by how much the request did not fit."""
    return _asked_bytes(incident) - int(incident.details.get("headroom_bytes") or 0)


def _setting_behind(limit_name: str) -> tuple[str, str]:
    """Return the setting that makes a limit, and what to call the limit in a sentence."""
    if limit_name == limits.PROCESS:
        return "gate.process_limit", "gate.process_limit"
    if limit_name.startswith(limits.JOB_PREFIX):
        return "exec --limit", "its `exec --limit`"
    if limit_name.startswith(limits.CGROUP_PREFIX):
        return "memory.max", limit_name
    return "limit", describe_limit(limit_name)


def _for_limit(alike: Sequence[Incident]) -> Advice:
    """Advise on a program that ran into a limit."""
    latest = alike[0]
    setting, what = _setting_behind(latest.details["limit"])
    raise_it = f"Raise {what} from {format_size(latest.details['limit_bytes'])}"
    if "touched_bytes" in latest.details:
        touched = max(each.details.get("touched_bytes", 0) for each in alike)
        return Advice(setting, f"{raise_it}: it touched {format_size(touched)} of managed memory.")
    wanted = max(each.details["limit_bytes"] + _short_bytes(each) for each in alike)
    if latest.host.get("memory_model") == "unified" and wanted > _most_bytes(latest):
        return Advice(None, f"It needed {format_size(wanted)}, more than the host has, so no limit would do.")
    unit = GIB if wanted > GIB else MIB
    rounded = math.ceil(wanted / unit) * unit
    caveat = f"That admits one more call: `{NAME} history` has how far the job grew."
    return Advice(setting, f"{raise_it} to at least {format_size(rounded)}. {caveat}", rounded)


def _most_bytes(incident: Incident) -> int:
    """Return the most that the host could ever give, with the usual reserve."""
    total: int = incident.host["total_bytes"]
    return total - usual_reserve_bytes(total)


def _for_host(worst: Incident) -> Advice:
    """Advise on a call that the host had no room for."""
    asked = _asked_bytes(worst)
    if asked > _most_bytes(worst):
        return Advice(None, f"It asked for {format_size(asked)}, more than the host has, so no setting would do.")
    short = _short_bytes(worst)
    reserve = worst.host["reserve_bytes"]
    lower = reserve - short
    # With no headroom at all, the record does not say how far below the reserve the host was.
    if worst.details.get("headroom_bytes") and lower >= usual_reserve_bytes(worst.host["total_bytes"]):
        text = f"Lower memory.reserve from {format_size(reserve)} to {format_room(lower)} or less."
        return Advice("memory.reserve", text, lower)
    text = f"The host was {format_size(short)} short"
    for holder in worst.details.get("holders", ()):
        is_another_user = holder["user"] not in (None, worst.process.get("user"))
        if is_another_user and holder["gpu_bytes"] >= short:
            held = f"{holder['user']}'s {holder['label']} held {format_size(holder['gpu_bytes'])}"
            return Advice("limit", f"{text} while {held}. Give that user a [[limit]], or wait with `exec --need`.")
    return Advice(None, f"{text}. Make the job smaller, or have it wait for room with `{NAME} exec --need`.")


def _protection(incident: Incident) -> tuple[str, str]:
    """Return the setting that would protect an incident's program, and what to do to that setting."""
    name = incident.process.get("name", "")
    # An interpreter's name, or one that torch gives its threads, would protect every job. So use the script's.
    if PYTHON.fullmatch(name) or name.startswith("pt_"):
        name = incident.process.get("public_title", "").partition(" ")[0]
    if name and not PYTHON.fullmatch(name):
        return "protect.names", f'add "{name}" to protect.names'
    return "protect.units", "run it in a unit that is in protect.units"
