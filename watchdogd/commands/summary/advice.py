"""The setting that would have spared a program, from the figures in its incidents and the settings in force now."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from watchdogd import NAME
from watchdogd.base.proc import Stat, Usage
from watchdogd.base.units import GIB, MIB, format_room, format_size
from watchdogd.base.users import user_id
from watchdogd.commands.render import describe_limit
from watchdogd.config import Config, Selector
from watchdogd.evidence.incidents import Incident
from watchdogd.host.model import Process
from watchdogd.host.programs import PYTHON
from watchdogd.host.selectors import match
from watchdogd.host.sensors.cgroups import Placement
from watchdogd.host.sensors.details import Details
from watchdogd.host.thresholds import usual_reserve_bytes
from watchdogd.protocol import limits


@dataclass(frozen=True)
class Advice:
    setting: str | None  # None if no setting helps
    text: str
    bytes: int | None = None  # the value for it


def advise(alike: Sequence[Incident], config: Config) -> Advice | None:
    """Find the setting that would have spared a program. `alike` are of one kind, program and limit, newest first."""
    latest = alike[0]
    if latest.kind == "orphan":
        setting, how = _protection(latest)
        if _is_protected_now(latest, config):
            return None
        return Advice(setting, f"If it is meant to outlive its launcher, {how}.")
    if latest.kind not in ("refused", "stopped") or latest.details.get("backed_off"):
        return None
    if latest.details.get("gave_way_to"):
        return Advice(
            "guarantee", f"It gave way to {latest.details['gave_way_to']}. A [[guarantee]] would keep its memory."
        )
    if latest.has_leak and not latest.details.get("leak_bound"):
        return Advice(None, f"It leaks at {latest.line}, so mend that before you give it more memory.")
    # A stop may be for a call that could not be refused, for touched memory, or for growth. Only the first has a size.
    was_for_a_call = bool(_asked_bytes(latest))
    alike = [each for each in alike if bool(_asked_bytes(each)) == was_for_a_call]
    if not all(map(_has_figures, alike)):
        return None
    if latest.details.get("limit"):
        return _for_limit(alike, config)
    if was_for_a_call:
        return _for_host(max(alike, key=_short_bytes), config)
    if latest.kind == "stopped" and not _is_protected_now(latest, config):
        # No limit would have helped: what a limit can refuse, the gate refuses at the reserve.
        setting, how = _protection(latest)
        text = "It took the host to its floor with memory that no call asks for, so make it use less."
        return Advice(setting, f"{text} To let it run at the host's risk, {how}.")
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


def _uid_of(user: str | None) -> int | None:
    try:
        return user_id(user or "")
    except ValueError:
        return None


def _is_favoured(user: str | None, config: Config) -> bool:
    """Tell whether the config exempts a user from limits or gives them a guarantee, as it would a server's account."""
    own = Selector("user", str(_uid_of(user)))
    is_exempt = any(limit.selector == own and limit.size is None for limit in config.limits)
    return is_exempt or any(guarantee.selector == own for guarantee in config.guarantees)


def _user_limit_bytes(user: str | None, config: Config, total_bytes: int) -> int | None:
    """Return the smallest limit that the config now puts on a user or on a group of theirs, if any."""
    uid = _uid_of(user)
    own = [rule for rule in config.limits if rule.selector.by == "user" and rule.selector.pattern in ("*", str(uid))]
    of_groups = [rule for rule in config.limits if uid in (rule.selector.members or ())]
    return min((rule.size.of(total_bytes) for rule in own[:1] + of_groups if rule.size), default=None)


def _idle_cache(incident: Incident) -> Advice | None:
    """Point to another job whose cache alone would have made the room."""
    for holder in incident.details.get("held_by", ()):
        if holder.get("cache_bytes", 0) >= _short_bytes(incident):
            cache = f"{_whose(holder)} had {format_size(holder['cache_bytes'])} in torch's cache"
            return Advice(None, f"{cache}, and was busy or protected. Have it call torch.cuda.empty_cache().")
    return None


def _whose(holder: dict[str, Any]) -> str:
    return f"{holder['user']}'s {holder['label']}" if holder["user"] else str(holder["label"])


def _for_limit(alike: Sequence[Incident], config: Config) -> Advice | None:
    """Advise on a program that ran into a limit."""
    latest = alike[0]
    if latest.details["limit"] == limits.UNGUARANTEED:
        return _for_guarantees(max(alike, key=_short_bytes))
    setting, what = _setting_behind(latest.details["limit"])
    raise_it = f"Raise {what} from {format_size(latest.details['limit_bytes'])}"
    if "touched_bytes" in latest.details:
        touched = max(each.details.get("touched_bytes", 0) for each in alike)
        return Advice(setting, f"{raise_it}: it touched {format_size(touched)} of managed memory.")
    wanted = max(each.details["limit_bytes"] + _short_bytes(each) for each in alike)
    if latest.host.get("memory_model") == "unified" and wanted > _most_bytes(latest):
        return Advice(None, f"It needed {format_size(wanted)}, more than the host has, so no limit would do.")
    if latest.host.get("memory_model") == "unified" and not _host_had_room(latest):
        return _for_host(latest, config, _asked_bytes(latest) - _host_room_bytes(latest))
    if cache := _idle_cache(max(alike, key=_short_bytes)):
        return cache
    uid = limits.limited_uid(latest.details["limit"])
    if uid is not None and (_user_limit_bytes(str(uid), config, latest.host["total_bytes"]) or 0) >= wanted:
        return None  # it has been raised since
    unit = GIB if wanted > GIB else MIB
    rounded = math.ceil(wanted / unit) * unit
    caveat = f"That admits one more call: `{NAME} history` has how far the job grew."
    return Advice(setting, f"{raise_it} to at least {format_size(rounded)}. {caveat}", rounded)


def _host_room_bytes(incident: Incident) -> int:
    return int(incident.host.get("available_bytes", incident.host["total_bytes"]) - incident.host["reserve_bytes"])


def _host_had_room(incident: Incident) -> bool:
    return _asked_bytes(incident) <= _host_room_bytes(incident)


def _for_guarantees(incident: Incident) -> Advice:
    short = format_size(_short_bytes(incident))
    return Advice(
        "guarantee", f"It was {short} short of what the guarantees leave. Make the job or a guarantee smaller."
    )


def _most_bytes(incident: Incident) -> int:
    """Return the most that the host could ever give, with the usual reserve."""
    total: int = incident.host["total_bytes"]
    return total - usual_reserve_bytes(total)


def _for_host(worst: Incident, config: Config, short: int = 0) -> Advice:
    """Advise on a call that the host had no room for. `short` is given if a limit refused it first."""
    asked = _asked_bytes(worst)
    if asked > _most_bytes(worst):
        return Advice(None, f"It asked for {format_size(asked)}, more than the host has, so no setting would do.")
    wanted = asked + worst.process.get("gpu_bytes", 0)
    if wanted > _most_bytes(worst):
        return Advice(None, f"It grew to need {format_size(wanted)}, more than the host has, so no setting would do.")
    if short:
        text = f"Raising its limit would not do, since the host was {format_size(short)} short too."
        return Advice(None, f"{text} Make the job smaller, or free some memory.")
    short = _short_bytes(worst)
    if worst.details.get("guaranteed_bytes", 0) >= short:
        return _for_guarantees(worst)
    reserve = worst.host["reserve_bytes"]
    lower = reserve - short
    # With no headroom at all, the record does not say how far below the reserve the host was.
    if worst.details.get("headroom_bytes") and lower >= usual_reserve_bytes(worst.host["total_bytes"]):
        text = f"Lower memory.reserve from {format_size(reserve)} to {format_room(lower)} or less."
        return Advice("memory.reserve", text, lower)
    return _idle_cache(worst) or _for_crowded_host(worst, config)


def _for_crowded_host(worst: Incident, config: Config) -> Advice:
    """Advise on a call that would have fitted but for other jobs."""
    short = _short_bytes(worst)
    text = f"The host was {format_size(short)} short"
    for holder in worst.details.get("holders", ()):
        is_another_user = holder["user"] not in (None, worst.process.get("user"))
        if not is_another_user or holder["gpu_bytes"] < short or _is_favoured(holder["user"], config):
            continue
        text += f" while {_whose(holder)} held {format_size(holder['gpu_bytes'])}."
        if _user_limit_bytes(holder["user"], config, worst.host["total_bytes"]) is None:
            return Advice("limit", f"{text} Give that user a [[limit]], or wait with `exec --need`.")
        return Advice("guarantee", f"{text} Give this job a [[guarantee]], or have it wait with `exec --need`.")
    return Advice(None, f"{text}. Make the job smaller, or have it wait for room with `{NAME} exec --need`.")


def _is_protected_now(incident: Incident, config: Config) -> bool:
    process = _as_process(incident)
    return any(match(selector, process) for selector in config.protected)


def _as_process(incident: Incident) -> Process:
    """Rebuild as much of an incident's process as selectors look at. Its ancestors are not on record."""
    recorded = incident.process
    stat = Stat(
        pid=incident.pid or 0,
        comm=recorded.get("name", ""),
        state="X",
        ppid=0,
        group=0,
        session=0,
        terminal_group=-1,
        flags=0,
        threads=0,
        start=0,
        is_thread=False,
    )
    return Process(
        stat,
        details=Details(argv=(_program(incident),)),
        usage=Usage(uid=recorded.get("uid", incident.uid)),
        placement=Placement(recorded.get("cgroup") or "/", container_name=recorded.get("container_name")),
    )


def _program(incident: Incident) -> str:
    """Return the name of an incident's program, which for Python is the script's."""
    title: str = incident.process.get("public_title", "")
    return title.partition(" ")[0]


def _protection(incident: Incident) -> tuple[str, str]:
    """Return the setting that would protect an incident's program, and what to do to that setting."""
    name = incident.process.get("name", "")
    # An interpreter's name, or one that torch gives its threads, would protect every job. So use the script's.
    if PYTHON.fullmatch(name) or name.startswith("pt_"):
        name = _program(incident)
    if name and not PYTHON.fullmatch(name):
        return "protect.names", f'add "{name}" to protect.names'
    return "protect.units", "run it in a unit that is in protect.units"
