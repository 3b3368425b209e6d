"""Ways to leave one part of the rule out, to tell what it is worth.

`python -m benchmarks.days --first-seed 6000000 --days 2000 --parts` gives these counts of days:

    Left out                        Host lost   Innocent job ended   Innocent job paused for over a minute
    nothing                                 0                    1                                     104
    trials                                175                   53                                     128
    waiting for NVML                        2                    1                                     105
    growth that a refusal ended             0                   99                                     220
    the wait                                0                   80                                      22
    the test that growth goes on            0                   57                                      81
    the earlier peak                        0                   46                                     136
    rivals                                  0                   19                                      47
    even thirds                             0                    2                                     120
    small jobs' loads                       0                    2                                     103
    letting small growth run on             0                    1                                     107
    the critical level                      0                    1                                     104

The last four parts are for rare days, and these 2,000 show little or no gain from them.
"""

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
