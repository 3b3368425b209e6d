"""The incidents of a period, and how many more it had that cannot be read."""

import contextlib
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
    found, unreadable = [], 0
    began: dict[int, float] = {}  # at the latest
    for name in incidents.stored_ids(state_dir):
        try:
            incident = incidents.read(state_dir, name)
        except (OSError, WatchdogError):
            with contextlib.suppress(OSError):  # pruned just now
                began[int(name)] = (incidents.incidents_dir(state_dir) / name).stat().st_mtime
                unreadable += began[int(name)] >= since
        else:
            began[int(name)] = incident.time
            found += [incident] * ((incident.last_time or incident.time) >= since)
    # Ids count up, so each that is missing after the last from before the period may have been in it.
    before = max((number for number, time in began.items() if time < since), default=0)
    return Period(found, unreadable, max(began, default=0) - before - sum(number > before for number in began))
