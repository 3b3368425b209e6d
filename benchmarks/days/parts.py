"""Ways to leave one part of the rule out, to tell what it is worth."""

import contextlib
import math
from collections.abc import Callable
from functools import partial
from unittest.mock import patch

from watchdogd.config import Config
from watchdogd.daemon.stop import blame, falls, judge, unseen
from watchdogd.host.model import NO_RUN, Job

_history = judge._Shortage._history


def _sizes_for_peaks(shortage, job):
    _, sizes = _history(shortage, job)
    return sizes, sizes


WITHOUT: dict[str, Callable[[], contextlib.AbstractContextManager]] = {
    "the earlier peak": partial(patch.object, judge._Shortage, "_history", _sizes_for_peaks),
    "even thirds": partial(patch.object, blame, "_MOST_UNEVEN", 1e9),
    "the test that growth goes on": partial(patch.object, blame, "_GOING_SHARE", -math.inf),
    "growth that a refusal ended": partial(patch.object, Job, "refused_growth", NO_RUN),
    "rivals": partial(patch.object, blame, "_RIVAL_SHARE", math.inf),
    "small jobs' loads": partial(patch.object, blame, "_SMALL_SHARE", 0),
    "the wait": partial(patch.object, Config, "stop_pause_s", 0),
    "letting small growth run on": partial(patch.object, judge._Shortage, "_may_run_on", lambda *_: False),
    "the critical level": partial(patch.object, falls.Falls, "_is_critical", lambda *_: False),
    "waiting for NVML": partial(patch.object, judge._Shortage, "_find_late_takers", lambda *_: None),
    "trials": partial(patch.object, unseen.UnseenMemory, "needs_inquiry", lambda *_: False),
}
