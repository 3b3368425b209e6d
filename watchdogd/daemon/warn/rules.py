"""The rules that decide when a job is watched for a leak, and when it is warned about. They never act."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from watchdogd.daemon.view.forecast import Forecast
from watchdogd.evidence.leaks import SHORTEST_S
from watchdogd.host.room import Allowance
from watchdogd.host.thresholds import Thresholds

EPISODE_S = 600.0  # the least time between two warnings about one job, while a wall stays near
_EPISODE_ENDS_AFTER_S = 60.0  # this long with no wall near makes the next shortage a new one
# One buffer of a few GiB takes this long to fill, page by page, and looks like growth meanwhile.
_ONE_STEP_S = 2.0
_ONE_STEP_AT_THE_WALL_S = 1.0  # a job that is about to hit its wall gets less benefit of the doubt
FILLING_A_LIMIT_S = 5.0  # an engine sizes its cache to nearly all of its limit, and takes it within this time

_LONGEST_LOAD_S = 120.0  # most models are loaded by then, so growth that goes on for longer is watched
_TAKEN_PER_LEFT = 1 / 2  # and so is growth that has taken a third of the room that it had
_WATCH_NEEDS_S = 3.0  # to start, to see a fast leak, and to give its memory back
_WATCH_HORIZON_S = 86400.0  # growth that is further than this from its wall is left in peace
# The rest after a watch doubles each time, so a job that grows for a day is watched for about 2 % of it at most.
LONGEST_WATCH_S = 60.0
_FIRST_REST_S = 60.0
_LONGEST_REST_S = 3600.0
_LOOK_AT_A_LOAD_EVERY_S = 2.0
_STARTING_S = 900.0  # a large model has been loaded by this age
# /proc gives a file's real path. In the caches of Hugging Face and Ollama that is a digest, with no extension.
_WEIGHTS = re.compile(
    r""".*(
        \.(safetensors|gguf|ckpt|pth?|onnx|onnx_data|engine|tensors|distcp)
      | model[^/]*\.bin
      | /models(--[^/]+)?/blobs/[^/]+
    )""",
    re.VERBOSE,
)
_RACING_WITHIN_S = 30.0  # a job this close to a wall must be sampled faster, for its trend to show in time


@dataclass
class Past:
    """What has been done about one job's growth."""

    noted_at: float = -math.inf
    warned_at: float = -math.inf
    near_at: float = -math.inf  # when a wall was last near
    wall_at: float = math.inf  # when it will hit the nearest, by the latest forecast that had it growing
    settled_bytes: int = 0  # its largest size in the time after its warning
    no_watch_before: float = -math.inf
    rest_s: float = 0.0

    def follow(self, now: float, size_bytes: int, forecasts: Sequence[Forecast]) -> None:
        """Bring the episode up to date. Call it on each pass."""
        if (forecast := nearest(forecasts)).growth:
            self.wall_at = now + forecast.seconds_left
        if any(forecast.is_near for forecast in forecasts):
            self.near_at = now
        elif now - self.near_at > _EPISODE_ENDS_AFTER_S:
            self.warned_at = -math.inf
        if now - self.warned_at < EPISODE_S:
            self.settled_bytes = max(self.settled_bytes, size_bytes)

    def record_warning(self, now: float, size_bytes: int) -> None:
        self.warned_at = now
        self.settled_bytes = size_bytes

    def record_watch(self, ended_at: float) -> None:
        self.rest_s = min(max(_FIRST_REST_S, 2 * self.rest_s), _LONGEST_REST_S)
        self.no_watch_before = ended_at + self.rest_s

    def record_loading(self, now: float) -> None:
        self.no_watch_before = now + _LOOK_AT_A_LOAD_EVERY_S


def nearest(forecasts: Sequence[Forecast]) -> Forecast:
    """Choose the wall that the job will hit first by its own growth."""
    return min(forecasts, key=lambda forecast: (forecast.is_bystander, forecast.seconds_left))


def is_warning_due(
    now: float, size_bytes: int, forecasts: Sequence[Forecast], past: Past, thresholds: Thresholds
) -> bool:
    """Tell whether a wall is near and the job is heading for it. It is warned again only after it has grown on."""
    if now - past.warned_at < EPISODE_S:
        return False
    was_warned = past.warned_at > -math.inf
    if was_warned and size_bytes < past.settled_bytes + 2 * thresholds.margin_bytes:
        return False
    return any(_deserves_warning(forecast, thresholds) for forecast in forecasts)


def _deserves_warning(forecast: Forecast, thresholds: Thresholds) -> bool:
    if not forecast.growth or not forecast.is_near:
        return False
    if isinstance(forecast.wall, Allowance) and forecast.growth.duration_s < FILLING_A_LIMIT_S:
        return False
    return _is_heading_for(forecast, thresholds) and _is_a_trend(forecast)


def is_note_due(now: float, forecast: Forecast, past: Past, thresholds: Thresholds) -> bool:
    """Tell whether to log growth that would be warned about if its wall were near."""
    if now - max(past.noted_at, past.warned_at) < EPISODE_S or forecast.is_a_guess:
        return False
    return not forecast.is_near and _is_heading_for(forecast, thresholds)


def is_watch_due(now: float, forecast: Forecast, past: Past) -> bool:
    """Tell whether to look for the line that leaks. A short load that leaves most of the room is never watched."""
    if not forecast.growth or forecast.is_a_guess or now < past.no_watch_before:
        return False
    if forecast.seconds_left > _WATCH_HORIZON_S:
        return False
    patience_s = min(_LONGEST_LOAD_S, (forecast.seconds_left - _WATCH_NEEDS_S) * _TAKEN_PER_LEFT)
    return forecast.growth.duration_s >= patience_s and _is_a_trend(forecast)


def has_time_for_a_watch(forecast: Forecast) -> bool:
    """Tell whether a watch can see anything before the wall. It takes RAM, so it must be gone before the host's."""
    return forecast.seconds_left >= (SHORTEST_S if forecast.wall else _WATCH_NEEDS_S)


def is_loading(age_s: float, paths_in_use: Iterable[str]) -> bool:
    """Tell whether a process is reading a model's weights as it starts. To a watch, that would look like a leak."""
    return age_s < _STARTING_S and any(map(_WEIGHTS.fullmatch, paths_in_use))


def is_racing(forecast: Forecast) -> bool:
    return 0 < forecast.room_bytes < forecast.spurt_bytes_per_s * _RACING_WITHIN_S


def _is_heading_for(forecast: Forecast, thresholds: Thresholds) -> bool:
    return forecast.seconds_left <= thresholds.warn_horizon_s and not forecast.is_bystander


def _is_a_trend(forecast: Forecast) -> bool:
    """Tell whether the growth is more than one buffer being filled."""
    if not forecast.growth:
        return False
    if forecast.is_by_calls:
        return True
    return forecast.growth.duration_s >= min(_ONE_STEP_S, max(_ONE_STEP_AT_THE_WALL_S, forecast.seconds_left))
