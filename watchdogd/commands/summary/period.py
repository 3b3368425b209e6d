"""The incidents of a period, and how many more it had that cannot be read."""

from pathlib import Path
from typing import NamedTuple

from watchdogd.base.errors import WatchdogError
from watchdogd.evidence import incidents
from watchdogd.evidence.incidents import Incident


class Period(NamedTuple):
    incidents: list[Incident]  # newest first
    unreadable: int  # other users', or damaged
    pruned_at_most: int


def read(state_dir: Path, since: float) -> Period:
    """Read the incidents that began or were repeated after a Unix time."""
    found = []
    unreadable = 0
    start_times: dict[int, float] = {}  # by id
    for name in incidents.stored_ids(state_dir):
        try:
            incident = incidents.read(state_dir, name)
        except (OSError, WatchdogError):
            modified = _modified_time(incidents.incidents_dir(state_dir) / name)
            if modified is not None:
                start_times[int(name)] = modified  # it began no later than this
                if modified >= since:
                    unreadable += 1
            continue
        start_times[int(name)] = incident.time
        if (incident.last_time or incident.time) >= since:
            found.append(incident)
    return Period(found, unreadable, _pruned_at_most(start_times, since))


def _modified_time(folder: Path) -> float | None:
    try:
        return folder.stat().st_mtime
    except OSError:  # it was pruned just now
        return None


def _pruned_at_most(start_times: dict[int, float], since: float) -> int:
    """Count the ids that are missing after the last one from before the period. Ids count up, so any may be in it."""
    earlier = [number for number, time in start_times.items() if time < since]
    last_earlier = max(earlier, default=0)
    kept = [number for number in start_times if number > last_earlier]
    issued = max(start_times, default=0) - last_earlier
    return issued - len(kept)
