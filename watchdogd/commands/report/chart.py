"""Memory over time as inline SVG: a band for each job, with the incidents pinned above."""

import datetime
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from watchdogd.base.units import format_size
from watchdogd.commands.report.gather import Report, moment_of
from watchdogd.commands.report.markup import tag
from watchdogd.commands.report.timeline import Point
from watchdogd.evidence.incidents import Incident

_WIDTH, _HEIGHT = 960, 290
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 930, 34, 264
_STEPS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, *(3600 * hours for hours in (1, 2, 3, 6, 12, 24)))
_MOST_TICKS = 8

Zone = datetime.tzinfo | None


@dataclass(frozen=True)
class _Scale:
    start: float
    end: float
    top_bytes: int

    def x(self, moment: float) -> float:
        share = min(1, max(0, (moment - self.start) / (self.end - self.start)))
        return round(_LEFT + share * (_RIGHT - _LEFT), 1)

    def y(self, size: float) -> float:
        return round(_BOTTOM - size / self.top_bytes * (_BOTTOM - _TOP), 1)


def ram_chart(report: Report, zone: Zone) -> Element:
    def layers(point: Point) -> list[int]:
        return [max(0, point.total_bytes - point.available_bytes - sum(point.host_bytes)), *point.host_bytes]

    points = [point for run in report.timeline.runs for point in run]
    scale = _scale(report, max(max(point.total_bytes, sum(layers(point))) for point in points))
    last, limit = points[-1], points[-1].total_bytes - points[-1].reserve_bytes
    reserve = "".join(
        "M" + "L".join(_steps(run, [p.total_bytes - p.reserve_bytes for p in run], scale))
        for run in report.timeline.runs
    )
    caption = f"{format_size(last.total_bytes)} of RAM, less a reserve of {format_size(last.reserve_bytes)}"
    marks = [tag("path", "reserve", d=reserve), tag("text", "halo", caption, x=_LEFT + 8, y=scale.y(limit) + 16)]
    return _chart("RAM in use over time, by job", report, zone, scale, layers, marks)


def gpu_chart(report: Report, zone: Zone) -> Element:
    peak = max(sum(point.gpu_bytes) for run in report.timeline.runs for point in run)
    scale = _scale(report, peak + peak // 10)
    return _chart("GPU memory over time, by job", report, zone, scale, lambda point: [0, *point.gpu_bytes], [])


def layer_styles(jobs: int) -> list[str]:
    """From the bottom: what belongs to no job, each job, and the remaining jobs."""
    return ["rest", *(f"job{index}" for index in range(jobs)), "others"]


def _scale(report: Report, top_bytes: int) -> _Scale:
    """Fitted to what there is, so that an hour of history in a week's range still fills the chart."""
    runs = report.timeline.runs
    moments = [runs[0][0].start, runs[-1][-1].end]
    moments += [moment for moment in map(moment_of, report.events) if report.since <= moment <= report.until]
    return _Scale(min(moments), max(*moments, min(moments) + 1), max(1, top_bytes))


def _chart(
    title: str, report: Report, zone: Zone, scale: _Scale, layers: Callable[[Point], list[int]], marks: list[Element]
) -> Element:
    timeline = report.timeline
    names = ["Not in any job", *(f"{job.title or job.name} (PID {job.pid})" for job in timeline.jobs), "Other jobs"]
    tops = [[[0, *itertools.accumulate(layers(point))] for point in run] for run in timeline.runs]
    bands = []
    for index, (style, name) in enumerate(zip(layer_styles(len(timeline.jobs)), names, strict=True)):
        outline = ""
        for run, heights in zip(timeline.runs, tops, strict=True):
            lower, upper = ([height[edge] for height in heights] for edge in (index, index + 1))
            if lower != upper:
                outline += f"M{'L'.join(_steps(run, upper, scale) + _steps(run, lower, scale)[::-1])}Z"
        if outline:
            bands.append(tag("path", style, tag("title", "", name), d=outline))
    parts = [*_gaps(timeline.runs, scale), *_axes(scale, zone), *bands, *_pins(report, scale), *marks]
    return tag("svg", "", *parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=title)


def _steps(run: Sequence[Point], sizes: Sequence[int], scale: _Scale) -> list[str]:
    """A level holds until the next record. A slope would invent growth that may have been one call."""
    corners = []
    for y, level in itertools.groupby(zip(run, map(scale.y, sizes), strict=True), lambda pair: pair[1]):
        points = [point for point, _ in level]
        left, right = scale.x(points[0].start), scale.x(points[-1].end)
        # A run's last record has no length, and is the one that a post-mortem is about.
        corners += [f"{left:g} {y:g}", f"{right + 2 * (points[-1] is run[-1]):g} {y:g}"]
    return corners


def _gaps(runs: Sequence[Sequence[Point]], scale: _Scale) -> Iterator[Element]:
    for before, after in itertools.pairwise(runs):
        left, right = scale.x(before[-1].end), scale.x(after[0].start)
        if right - left > 70:
            yield tag("text", "middle", "no record", x=round((left + right) / 2), y=_BOTTOM - 10)


def _axes(scale: _Scale, zone: Zone) -> Iterator[Element]:
    step_bytes = 1 << max(0, math.ceil(math.log2(scale.top_bytes / 6)))
    for size in range(0, scale.top_bytes + 1, step_bytes):
        yield tag("path", "grid", d=f"M{_LEFT} {scale.y(size)}H{_RIGHT}")
        yield tag("text", "end", format_size(size).replace(".0", "") if size else "0", x=_LEFT - 6, y=scale.y(size) + 4)
    wanted_s = (scale.end - scale.start) / _MOST_TICKS
    step_s = next((step for step in _STEPS_S if step >= wanted_s), 86400 * math.ceil(wanted_s / 86400))
    layout = "%H:%M:%S" if step_s < 60 else "%H:%M" if step_s < 3 * 3600 else "%b %d %H:%M"
    offset = datetime.datetime.fromtimestamp(scale.start, datetime.timezone.utc).astimezone(zone).utcoffset()
    first = math.ceil(scale.start + -(scale.start + (offset.total_seconds() if offset else 0)) % step_s - 0.001)
    for moment in range(first, int(scale.end) + 1, step_s):
        label = datetime.datetime.fromtimestamp(moment, zone).strftime(layout if step_s < 86400 else "%b %d")
        yield tag("path", "grid", d=f"M{scale.x(moment)} {_BOTTOM}v5")
        yield tag("text", "middle", label, x=scale.x(moment), y=_BOTTOM + 19)


def _pins(report: Report, scale: _Scale) -> Iterator[Element]:
    """Every incident gets a line. Where they crowd, the focus and then the gravest get the numbers."""

    def rank(event: Incident) -> tuple[bool, bool, bool]:
        return not report.focus or event.id != report.focus.id, event.kind == "snapshot", event.kind == "warning"

    taken: list[tuple[float, int]] = []
    pins = []
    for event in sorted(report.events, key=rank):
        if moment_of(event) > report.until or (event.last_time or moment_of(event)) < report.since:
            continue
        x, half = scale.x(moment_of(event)), 6 + 4 * len(event.id)
        parts = [tag("title", "", f"Incident {event.id}: {event.label}"), tag("path", "", d=f"M{x} 24V{_BOTTOM}")]
        if all(abs(x - other) > half + other_half for other, other_half in taken):
            taken.append((x, half))
            parts.append(tag("rect", "", x=round(x - half, 1), y=4, width=2 * half, height=20, rx=10))
            parts.append(tag("text", "middle", event.id, x=x, y=18))
        pins.append(tag("a", f"pin {event.kind}", *parts, href=f"#incident-{event.id}"))
    return reversed(pins)
