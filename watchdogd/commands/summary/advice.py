"""The setting that would have spared a program, from the figures in its incidents."""

from collections.abc import Sequence
from dataclasses import dataclass

from watchdogd import NAME
from watchdogd.base.units import GIB, MIB, format_room, format_size
from watchdogd.commands.render import limit_of
from watchdogd.evidence.incidents import Incident
from watchdogd.host.programs import PYTHON
from watchdogd.host.thresholds import usual_reserve_bytes


@dataclass(frozen=True)
class Advice:
    setting: str | None  # none if no setting helps
    text: str
    bytes: int | None = None  # the value for it


def advise(alike: Sequence[Incident]) -> Advice | None:
    """For incidents of one kind, program and limit, newest first."""
    latest = alike[0]
    # A stop may be for a call that could not be refused, for touched memory, or for growth.
    alike = [each for each in alike if bool(_asked_bytes(each)) == bool(_asked_bytes(latest))]
    if latest.kind in ("refused", "stopped") and not all(map(_has_figures, alike)):
        return None
    if latest.kind in ("refused", "stopped") and latest.details.get("limit"):
        return _for_limit(alike)
    if latest.kind in ("refused", "stopped") and _asked_bytes(latest):
        return _for_host(max(alike, key=_short_bytes))
    if latest.kind == "stopped":
        text = "It took the host to its floor. A [[limit]] would give it an error first, if that was GPU memory."
        return Advice("limit", f"{text} To let it run at the host's risk, {_protection(latest)[1]}.")
    if latest.kind == "orphan":
        setting, how = _protection(latest)
        return Advice(setting, f"If it is meant to outlive its launcher, {how}.")
    return None


def _has_figures(incident: Incident) -> bool:
    """Tell whether it has what advice is worked out from. A damaged record may not."""
    if incident.details.get("limit") and incident.details.get("limit_bytes") is None:
        return False
    return "total_bytes" in incident.host and "reserve_bytes" in incident.host


def _asked_bytes(incident: Incident) -> int:
    return int(max(incident.details.get(key) or 0 for key in ("size_bytes", "last_size_bytes")))


def _short_bytes(incident: Incident) -> int:
    return _asked_bytes(incident) - int(incident.details.get("headroom_bytes") or 0)


def _for_limit(alike: Sequence[Incident]) -> Advice:
    latest = alike[0]
    name, limit = latest.details["limit"], latest.details["limit_bytes"]
    if name == "the process":
        setting, what = "gate.process_limit", "gate.process_limit"
    elif name.startswith("the job of PID"):
        setting, what = "exec --limit", "its `exec --limit`"
    elif name.startswith("memory.max of"):
        setting, what = "memory.max", name
    else:
        setting, what = "limit", limit_of(name)
    if "touched_bytes" in latest.details:
        touched = format_size(max(each.details.get("touched_bytes", 0) for each in alike))
        return Advice(setting, f"Raise {what} from {format_size(limit)}: it touched {touched} of managed memory.")
    wanted = max(each.details["limit_bytes"] + _short_bytes(each) for each in alike)
    if latest.host.get("memory_model") == "unified" and wanted > _most_bytes(latest):
        return Advice(None, f"It needed {format_size(wanted)}, more than the host has, so no limit would do.")
    step = GIB if wanted > GIB else MIB
    wanted = -(-wanted // step) * step
    text = f"Raise {what} from {format_size(limit)} to at least {format_size(wanted)}."
    return Advice(setting, f"{text} That admits one more call: `{NAME} history` has how far the job grew.", wanted)


def _most_bytes(incident: Incident) -> int:
    total: int = incident.host["total_bytes"]
    return total - usual_reserve_bytes(total)


def _for_host(worst: Incident) -> Advice:
    asked, short, host = _asked_bytes(worst), _short_bytes(worst), worst.host
    if asked > _most_bytes(worst):
        return Advice(None, f"It asked for {format_size(asked)}, more than the host has, so no setting would do.")
    # With no headroom at all, the record does not say how far below the reserve the host was.
    lower = host["reserve_bytes"] - short
    if worst.details.get("headroom_bytes") and lower >= usual_reserve_bytes(host["total_bytes"]):
        text = f"Lower memory.reserve from {format_size(host['reserve_bytes'])} to {format_room(lower)} or less."
        return Advice("memory.reserve", text, lower)
    text, user = f"The host was {format_size(short)} short", worst.process.get("user")
    for holder in worst.details.get("holders", ()):
        if holder["user"] not in (None, user) and holder["gpu_bytes"] >= short:
            held = f"{holder['user']}'s {holder['label']} held {format_size(holder['gpu_bytes'])}"
            return Advice("limit", f"{text} while {held}. Give that user a [[limit]], or wait with `exec --need`.")
    return Advice(None, f"{text}. Make the job smaller, or have it wait for room with `{NAME} exec --need`.")


def _protection(incident: Incident) -> tuple[str, str]:
    """The setting, and what to do to it. By an interpreter's name it would cover every job."""
    name, title = incident.process.get("name", ""), incident.process.get("public_title", "")
    if PYTHON.fullmatch(name) or name.startswith("pt_"):
        name = title.partition(" ")[0]
    if name and not PYTHON.fullmatch(name):
        return "protect.names", f'add "{name}" to protect.names'
    return "protect.units", "run it in a unit that is in protect.units"
