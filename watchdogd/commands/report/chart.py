"""Memory over time as inline SVG: a band for each job, with the incidents pinned above."""

import datetime
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from watchdogd.base.units import format_size
from watchdogd.commands.report.gather import PageData, moment_of, overlaps
from watchdogd.commands.report.markup import tag
from watchdogd.commands.report.timeline import Point, Timeline
from watchdogd.evidence.incidents import Incident

# The picture, and the edges of the plot within it, in SVG units.
_WIDTH = 960
_HEIGHT = 290
_LEFT = 62
_RIGHT = 930
_TOP = 34
_BOTTOM = 264
_LAST_RECORD_WIDTH = 2  # a stretch's last record has no length, yet is the one that a post-mortem is about
_GAP_LABEL_WIDTH = 70
_BADGE_TOP = 4  # of an incident's number
_BADGE_HEIGHT = 20
_BADGE_PADDING = 6
_DIGIT_WIDTH = 8

_HOUR_S = 3600
_DAY_S = 24 * _HOUR_S
_TICK_STEPS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, *(_HOUR_S * hours for hours in (1, 2, 3, 6, 12)))
_MOST_TIME_TICKS = 8
_MOST_SIZE_TICKS = 6

Zone = datetime.tzinfo | None  # None is local time
_Layers = Callable[[Point], list[int]]  # the thickness of each band at a point, in the order of layer_styles()


@dataclass(frozen=True)
class _Scale:
    """Maps times and sizes to positions in the plot."""

    start: float
    end: float
    top_bytes: int

    def x(self, moment: float) -> float:
        share = min(1, max(0, (moment - self.start) / (self.end - self.start)))
        return round(_LEFT + share * (_RIGHT - _LEFT), 1)

    def y(self, size: float) -> float:
        return round(_BOTTOM - size / self.top_bytes * (_BOTTOM - _TOP), 1)


def ram_chart(report: PageData, zone: Zone) -> Element:
    points = report.timeline.points
    top_bytes = max(max(point.total_bytes, sum(_ram_layers(point))) for point in points)
    scale = _scale(report, top_bytes)
    chart = _chart("RAM in use over time, by job", report, zone, scale, _ram_layers)
    chart.extend(_reserve_line(report.timeline, scale))
    return chart


def gpu_chart(report: PageData, zone: Zone) -> Element:
    peak = max(sum(point.gpu_bytes) for point in report.timeline.points)
    margin = peak // 10
    return _chart("GPU memory over time, by job", report, zone, _scale(report, peak + margin), _gpu_layers)


def layer_styles(job_count: int) -> list[str]:
    """List the bands' CSS classes from the bottom: what belongs to no job, each job, and the remaining jobs."""
    job_styles = [f"job{index}" for index in range(job_count)]
    return ["rest", *job_styles, "others"]


def _ram_layers(point: Point) -> list[int]:
    in_no_job = point.total_bytes - point.available_bytes - sum(point.host_bytes)
    return [max(0, in_no_job), *point.host_bytes]


def _gpu_layers(point: Point) -> list[int]:
    return [0, *point.gpu_bytes]


def _scale(report: PageData, top_bytes: int) -> _Scale:
    """Fit the scale to what there is, so that an hour of history in a week's range still fills the chart."""
    points = report.timeline.points
    moments = [points[0].start, points[-1].end]
    for event in report.events:
        if report.since <= moment_of(event) <= report.until:
            moments.append(moment_of(event))
    start = min(moments)
    end = max(*moments, start + 1)
    return _Scale(start, end, max(1, top_bytes))


def _chart(title: str, report: PageData, zone: Zone, scale: _Scale, layers: _Layers) -> Element:
    chart = tag("svg", viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=title)
    chart.extend(_gaps(report.timeline.stretches, scale))
    chart.extend(_size_axis(scale))
    chart.extend(_time_axis(scale, zone))
    chart.extend(_bands(report.timeline, scale, layers))
    chart.extend(_pins(report, scale))
    return chart


def _bands(timeline: Timeline, scale: _Scale, layers: _Layers) -> Iterator[Element]:
    """Draw each layer on top of those before it, as one closed outline for each stretch."""
    job_names = [f"{job.title or job.name} (PID {job.pid})" for job in timeline.jobs]
    names = ["Not in any job", *job_names, "Other jobs"]
    for index, style in enumerate(layer_styles(len(timeline.jobs))):
        outline = ""
        for stretch in timeline.stretches:
            lower = [sum(layers(point)[:index]) for point in stretch]
            upper = [sum(layers(point)[: index + 1]) for point in stretch]
            if lower != upper:
                corners = [*_corners(stretch, upper, scale), *reversed(_corners(stretch, lower, scale))]
                outline += f"M{'L'.join(corners)}Z"
        if outline:
            yield tag("path", style, tag("title", "", names[index]), d=outline)


def _reserve_line(timeline: Timeline, scale: _Scale) -> Iterator[Element]:
    path = ""
    for stretch in timeline.stretches:
        levels = [point.total_bytes - point.reserve_bytes for point in stretch]
        path += "M" + "L".join(_corners(stretch, levels, scale))
    yield tag("path", "reserve", d=path)
    last = timeline.points[-1]
    caption = f"{format_size(last.total_bytes)} of RAM, less a reserve of {format_size(last.reserve_bytes)}"
    yield tag("text", "halo", caption, x=_LEFT + 8, y=scale.y(last.total_bytes - last.reserve_bytes) + 16)


def _corners(stretch: Sequence[Point], sizes: Sequence[int], scale: _Scale) -> list[str]:
    """List the corners of a staircase through the sizes. A slope would invent growth that may have been one call."""
    corners = []
    heights = map(scale.y, sizes)
    for y, level in itertools.groupby(zip(stretch, heights, strict=True), lambda pair: pair[1]):
        points = [point for point, _ in level]
        left = scale.x(points[0].start)
        right = scale.x(points[-1].end)
        if points[-1] is stretch[-1]:
            right += _LAST_RECORD_WIDTH
        corners += [f"{left:g} {y:g}", f"{right:g} {y:g}"]
    return corners


def _gaps(stretches: Sequence[Sequence[Point]], scale: _Scale) -> Iterator[Element]:
    for before, after in itertools.pairwise(stretches):
        left = scale.x(before[-1].end)
        right = scale.x(after[0].start)
        if right - left > _GAP_LABEL_WIDTH:
            yield tag("text", "middle", "no record", x=round((left + right) / 2), y=_BOTTOM - 10)


def _size_axis(scale: _Scale) -> Iterator[Element]:
    """Draw a labelled grid line at each multiple of a power of two."""
    exponent = math.ceil(math.log2(scale.top_bytes / _MOST_SIZE_TICKS))
    step_bytes = 1 << max(0, exponent)
    for size in range(0, scale.top_bytes + 1, step_bytes):
        label = format_size(size).replace(".0", "") if size else "0"
        yield tag("path", "grid", d=f"M{_LEFT} {scale.y(size)}H{_RIGHT}")
        yield tag("text", "end", label, x=_LEFT - 6, y=scale.y(size) + 4)


def _time_axis(scale: _Scale, zone: Zone) -> Iterator[Element]:
    """Draw labelled ticks at times that are round in the reader's zone."""
    step_s = _tick_step_s(scale.end - scale.start)
    start = datetime.datetime.fromtimestamp(scale.start, datetime.timezone.utc).astimezone(zone)
    offset = start.utcoffset()
    offset_s = int(offset.total_seconds()) if offset else 0
    first = math.ceil((scale.start + offset_s) / step_s) * step_s - offset_s
    for moment in range(first, int(scale.end) + 1, step_s):
        label = datetime.datetime.fromtimestamp(moment, zone).strftime(_tick_layout(step_s))
        yield tag("path", "grid", d=f"M{scale.x(moment)} {_BOTTOM}v5")
        yield tag("text", "middle", label, x=scale.x(moment), y=_BOTTOM + 19)


def _tick_step_s(span_s: float) -> int:
    shortest_s = span_s / _MOST_TIME_TICKS
    for step_s in _TICK_STEPS_S:
        if step_s >= shortest_s:
            return step_s
    return _DAY_S * math.ceil(shortest_s / _DAY_S)


def _tick_layout(step_s: int) -> str:
    if step_s < 60:
        return "%H:%M:%S"
    if step_s < 3 * _HOUR_S:
        return "%H:%M"
    if step_s < _DAY_S:
        return "%b %d %H:%M"
    return "%b %d"


def _pins(report: PageData, scale: _Scale) -> Iterator[Element]:
    """Draw a line for every incident. Where they crowd, the focus and then the gravest get a badge with their id."""

    def rank(event: Incident) -> tuple[bool, bool, bool]:
        is_focus = report.focus is not None and event.id == report.focus.id
        return not is_focus, event.kind == "snapshot", event.kind == "warning"

    badges: list[tuple[float, int]] = []  # the centre and the half width of each
    pins = []
    for event in sorted(report.events, key=rank):
        if not overlaps(event, report.since, report.until):
            continue
        x = scale.x(moment_of(event))
        pin = tag("a", f"pin {event.kind}", href=f"#incident-{event.id}")
        pin.append(tag("title", "", f"Incident {event.id}: {event.label}"))
        pin.append(tag("path", d=f"M{x} {_BADGE_TOP + _BADGE_HEIGHT}V{_BOTTOM}"))
        half = _BADGE_PADDING + len(event.id) * _DIGIT_WIDTH // 2
        if all(abs(x - other_x) > half + other_half for other_x, other_half in badges):
            badges.append((x, half))
            pin.append(tag("rect", x=round(x - half, 1), y=_BADGE_TOP, width=2 * half, height=_BADGE_HEIGHT, rx=10))
            pin.append(tag("text", "middle", event.id, x=x, y=18))
        pins.append(pin)
    return reversed(pins)  # what comes later is drawn on top
