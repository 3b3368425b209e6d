"""One frame of `top`, as lines of styled text. Colour and highlight only repeat what the characters say."""

import math
import textwrap
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size

from watchdogd import NAME
from watchdogd.base.text import printable
from watchdogd.base.units import format_duration, format_size
from watchdogd.commands.render import is_flat, rate
from watchdogd.commands.status import describe_guarantee, discrete_gpus, gpu_outlook, headline
from watchdogd.commands.top.jobs import JobList, Row
from watchdogd.evidence.incidents import Incident
from watchdogd.evidence.wording import layout
from watchdogd.protocol.status import DeviceStatus, Status


class Span(NamedTuple):
    text: str
    style: str = ""  # words among bold, reverse and the colours


Line = list[Span]


class Messages(NamedTuple):
    problem: str = ""  # why the status is old
    notice: str = ""  # how the latest snapshot went
    withheld: str = ""  # why there are no incidents to show


class _Look(NamedTuple):
    """How a part of RAM is drawn."""

    letter: str
    colour: str
    label: str


KEYS = "up/down select  enter processes  left/right sort  s snapshot  q quit"
_LOOKS = {
    "gpu_device": _Look("G", "green", "GPU device"),
    "gpu_other": _Look("O", "cyan", "GPU other"),
    "gpu_pinned": _Look("P", "green", "GPU pinned"),
    "gpu_managed": _Look("M", "cyan", "GPU managed"),
    "driver_pool": _Look("d", "magenta", "driver pool"),
    "anonymous": _Look("a", "blue", "anonymous"),
    "shared": _Look("s", "magenta", "shared"),
    "cache": _Look("c", "yellow", "cache"),
    "kernel": _Look("k", "blue", "kernel"),
    "unexplained": _Look("?", "red", "unexplained"),
    "free": _Look(".", "", "free"),
}
_LEGEND_CELL_WIDTH = 26
# The job list's columns. The name gets the width that the others leave, within the bounds below.
_WIDTHS = {"pid": 7, "name": 0, "user": 8, "gpu": 10, "on": 5, "ram": 10, "age": 7, "growth": 13, "left": 7}
_LEFT_ALIGNED = ("name", "user", "on")
_NARROWEST_NAME = 12
_WIDEST_NAME = 48
# The columns that a narrow screen loses, first to last. It keeps the memory that is scarce.
_DROPPED_IF_UNIFIED = ("age", "user", "gpu", "left", "growth")
_DROPPED_IF_DISCRETE = ("age", "user", "ram", "left", "growth", "on")
_LINES_BELOW_OVERVIEW = 8  # that the overview must leave for the job list
_FEWEST_JOB_LINES = 4  # that the incidents must leave
_FEWEST_INCIDENTS = 3  # that a long job list must leave
_INCIDENTS_HEADING: list[Line] = [[], [Span("RECENT INCIDENTS", "bold")]]
_INCIDENT_COLOURS = {"snapshot": "", "warning": "yellow"}  # any other kind is red
_URGENT_S = 600.0  # a job with less time left is red
_NOTABLE_STALL_SHARE = 0.01  # the least that shows as 1%
_DAY_S = 86400


def frame(
    status: Status, jobs: JobList, incidents: Sequence[Incident], size: tuple[int, int], messages: Messages
) -> list[Line]:
    """Lay out a screen of `size` columns and lines. On a small screen the jobs are the last to go."""
    width, height = size
    overview = _overview(status, width)
    if messages.problem:
        overview[0] = [Span(f"STALE since {_when(status['time'])}: {messages.problem}", "bold red")]
    overview = overview[: max(2, height - _LINES_BELOW_OVERVIEW)]
    columns = _columns(width, discrete=bool(discrete_gpus(status)))
    top = [*overview, [], _header(jobs, columns)]

    free_lines = height - len(top) - 1  # the footer takes one
    bottom = _incident_lines(incidents, messages.withheld, free_lines, len(jobs.rows))
    list_height = max(1, free_lines - len(bottom))
    visible = jobs.visible(list_height)
    body = [_row(jobs, index, columns) for index in visible]
    if not body:
        body.append([Span("No job is using a GPU or growing.")])
    while len(body) < list_height:
        body.append([])

    lines = [*top, *body, *bottom, _footer(messages.notice, visible, len(jobs.rows))]
    return [_clip(line, width) for line in lines[-height:]]


def _clip(line: Line, width: int) -> Line:
    """Escape a line and cut it to the screen. Every span passes here, so no control character reaches the terminal."""
    clipped = []
    for span in line:
        if width <= 0:
            break
        text = printable(span.text)
        if cell_len(text) > width:
            text = _fit(text, width)
        clipped.append(Span(text, span.style))
        width -= cell_len(text)
    return clipped


def _fit(text: str, width: int) -> str:
    """Pad or cut a text to exactly `width` cells. A cut is marked with a tilde."""
    text = printable(text)
    if cell_len(text) > width:
        return set_cell_size(text, width - 1) + "~"
    return set_cell_size(text, width)


def _when(timestamp: float) -> str:
    is_recent = time.time() - timestamp < _DAY_S
    return time.strftime("%H:%M:%S" if is_recent else "%b %d", time.localtime(timestamp))


def _overview(status: Status, width: int) -> list[Line]:
    """Draw what stands above the job list. Whichever is fuller comes first: RAM, or a discrete GPU."""
    host = status["host"]
    is_low = host["available_bytes"] < host["warn_bytes"]
    ram = [[Span(headline(status), "bold red" if is_low else "bold")], _bar(host["breakdown"], width)]
    legend = _legend(host["breakdown"], width)
    notes = _notes(status, width)
    gpus = discrete_gpus(status)
    gpu_bars = [_gpu_bar(gpu, width) for gpu in gpus]
    fullest = max(gpus, key=_used_share, default=None)
    if fullest and _used_share(fullest) > 1 - host["available_bytes"] / host["total_bytes"]:
        lines = [_gpu_headline(fullest), *gpu_bars, *ram, *notes, *legend]
    else:
        lines = [*ram, *legend, *notes, *gpu_bars]
    if len(status["users"]) > 1:
        totals = [
            f"{user['user']} {format_size(user['gpu_bytes'])} / {format_size(user['host_bytes'])}"
            for user in status["users"]
        ]
        lines.append([Span("GPU / RAM by user: ", "bold"), Span(", ".join(totals))])
    return lines


def _used_share(gpu: DeviceStatus) -> float:
    return (gpu["used_bytes"] or 0) / (gpu["total_bytes"] or 1)


def _gpu_headline(gpu: DeviceStatus) -> Line:
    total = gpu["total_bytes"] or 0
    free = total - (gpu["used_bytes"] or 0)
    outlook = gpu_outlook(gpu)
    text = f"GPU {gpu['index']} ({gpu['name']}) has {format_size(free)} of {format_size(total)} free. {outlook}"
    return [Span(text, "bold red" if outlook else "bold")]


def _gpu_bar(gpu: DeviceStatus, width: int) -> Line:
    used = gpu["used_bytes"] or 0
    total = gpu["total_bytes"] or 0
    bar = _bar({"gpu_device": used, "free": max(0, total - used)}, width // 4)
    sizes = f" {format_size(used):>9} of {format_size(total)} used "
    return [Span(f"GPU {gpu['index']} "), *bar, Span(sizes), Span(gpu_outlook(gpu), "red")]


def _look(part: str) -> _Look:
    return _LOOKS.get(part, _Look("+", "", part))  # a newer daemon may have more parts


def _bar(parts: dict[str, int], width: int) -> Line:
    """Draw the parts side by side in brackets. Rounding their running total keeps the bar's length exact."""
    total_bytes = sum(parts.values()) or 1
    cells = max(0, width - 2)
    spans = []
    drawn_bytes = 0
    drawn_cells = 0
    for part, size in parts.items():
        drawn_bytes += size
        end = max(drawn_cells, round(cells * drawn_bytes / total_bytes))
        look = _look(part)
        spans.append(Span(look.letter * (end - drawn_cells), look.colour))
        drawn_cells = end
    return [Span("["), *spans, Span("]")]


def _legend(parts: dict[str, int], width: int) -> list[Line]:
    """List the parts' letters, names and sizes in columns that read downward."""
    shown = [part for part, size in parts.items() if size or part == "unexplained"]
    column_count = max(1, width // _LEGEND_CELL_WIDTH)
    lines: list[Line] = [[] for _ in range(math.ceil(len(shown) / column_count))]
    for index, part in enumerate(shown):
        look = _look(part)
        line = lines[index % len(lines)]
        line.append(Span(f" {look.letter}", f"bold {look.colour}"))
        line.append(Span(f" {look.label:<11} {format_size(parts[part]):>10} "))
    return lines


def _notes(status: Status, width: int) -> list[Line]:
    """Tell of the job that will exhaust the host first, a stall, memory that is spoken for, and missing features."""
    lines = []
    growing = [job for job in status["jobs"] if job["seconds_to_exhaustion"] is not None]
    if growing:
        job = min(growing, key=lambda job: job["seconds_to_exhaustion"] or 0)
        left_s = job["seconds_to_exhaustion"] or 0
        text = f"At this rate the host is at its reserve in {format_duration(left_s)}: {job['title']} ({job['pid']})"
        lines.append([Span(text, "bold red" if left_s < _URGENT_S else "")])
    stall_share = status["host"]["stall_share"] or 0
    if stall_share >= _NOTABLE_STALL_SHARE:
        lines.append([Span(f"The host is stalled on memory {stall_share:.0%} of the time.", "bold red")])
    if guarantees := status["gate"]["guarantees"]:
        lines.append([Span(" ".join(map(describe_guarantee, guarantees)))])
    if waiting := status["waiting"]:
        needs = [f"{waiter['program']} ({format_size(waiter['size_bytes'])})" for waiter in waiting]
        lines.append([Span("Waiting for room: ", "bold"), Span(", ".join(needs))])
    if status["missing"]:
        lines += _missing_features(status["missing"].values(), width)
    return lines


def _missing_features(messages: Iterable[str], width: int) -> list[Line]:
    """Show as much of the messages as fits in two lines, and where to read the rest."""
    pointer = f" See `{NAME} status`."
    text = " ".join(messages) + pointer
    width = max(width, 2 * len(pointer))  # textwrap refuses a placeholder that does not fit
    lines = textwrap.wrap(text, width, max_lines=2, placeholder=f" ...{pointer}", break_on_hyphens=False)
    return [[Span(line, "yellow")] for line in lines]


def _columns(width: int, discrete: bool) -> dict[str, int]:
    """Choose the job list's columns for a screen, and return their widths."""
    columns = dict(_WIDTHS)
    if not discrete:
        del columns["on"]

    def name_width() -> int:
        return width - sum(columns.values()) - len(columns)  # a space or the cursor stands before each column

    droppable = _DROPPED_IF_DISCRETE if discrete else _DROPPED_IF_UNIFIED
    for column in droppable:
        if name_width() < _NARROWEST_NAME:
            del columns[column]
    columns["name"] = max(1, min(name_width(), _WIDEST_NAME))
    return columns


def _aligned(cells: dict[str, str], columns: dict[str, int]) -> str:
    padded = []
    for column, width in columns.items():
        if column in _LEFT_ALIGNED:
            padded.append(_fit(cells[column], width))
        else:
            padded.append(cells[column].rjust(width))
    return " ".join(padded)


def _header(jobs: JobList, columns: dict[str, int]) -> Line:
    titles = {column: column.upper() for column in _WIDTHS}
    titles[jobs.order] = f"[{titles[jobs.order]}]"
    if any(row.protected for row in jobs.rows):
        titles["name"] += " *protected"
    return [Span(" " + _aligned(titles, columns), "bold")]


def _row(jobs: JobList, index: int, columns: dict[str, int]) -> Line:
    row = jobs.rows[index]
    cells = {
        "pid": str(row.pid),
        "name": _name(row, row.job in jobs.opened, columns["name"]),
        "user": row.user,
        "gpu": format_size(row.gpu_bytes) if row.gpu_bytes else "-",
        "on": row.gpus,
        "ram": format_size(row.host_bytes),
        "age": _job_duration(row, row.age_s),
        "growth": _growth(row),
        "left": _job_duration(row, row.seconds_left),
    }
    cursor = " "
    styles = []
    if index == jobs.cursor:
        cursor = ">"
        styles.append("reverse")
    if row.seconds_left is not None and row.seconds_left < _URGENT_S:
        styles.append("red")
    return [Span(cursor + _aligned(cells, columns), " ".join(styles))]


def _name(row: Row, opened: bool, width: int) -> str:
    """Write a row's name after `+` for a closed job, `-` for an opened one or `|` for one of its processes."""
    # The mark comes first, so that a narrow screen cannot cut it off and a job cannot forge it in its name.
    mark = "*" if row.protected else " "
    if row.is_member:
        return f"|{mark}{row.name}"
    prefix = f"-{mark}" if opened else f"+{mark}"
    count = f" ({row.processes})" if row.processes > 1 else ""
    name = _fit(row.name, max(1, width - len(prefix) - len(count))).rstrip()
    return prefix + name + count


def _job_duration(row: Row, seconds: float | None) -> str:
    """Write a duration that only jobs have, and not their processes."""
    if row.is_member:
        return ""
    return "-" if seconds is None else format_duration(seconds)


def _growth(row: Row) -> str:
    """Write the rate of growth. Idle time takes the place of "flat", since 80 columns have none to spare."""
    if row.growth_bytes_per_s is None:
        return ""
    if row.paused:
        return "paused"
    if row.idle_s and is_flat(row.growth_bytes_per_s):
        return f"idle {format_duration(row.idle_s)}"
    return rate(row.growth_bytes_per_s)


def _incident_lines(incidents: Sequence[Incident], withheld: str, free_lines: int, job_count: int) -> list[Line]:
    """List as many incidents as fit in the lines that they share with the jobs."""
    room = free_lines - len(_INCIDENTS_HEADING)
    count = max(_FEWEST_INCIDENTS, room - job_count)
    count = min(count, room - _FEWEST_JOB_LINES)
    if count <= 0:
        return []
    if not incidents:
        return [*_INCIDENTS_HEADING, [Span(withheld or "None.")]]
    return [*_INCIDENTS_HEADING, *map(_incident, incidents[:count])]


def _incident(incident: Incident) -> Line:
    colour = _INCIDENT_COLOURS.get(incident.kind, "red")
    when = _when(incident.last_time or incident.time)
    text = layout.in_brief(incident)
    return [Span(f"{incident.id:>4} {when:<8} "), Span(f"{incident.label:<8}", colour), Span(f" {text}")]


def _footer(notice: str, visible: range, row_count: int) -> Line:
    if notice:
        return [Span(notice, "bold")]
    if len(visible) < row_count:
        return [Span(f"{KEYS}  {visible.start + 1}-{visible.stop}/{row_count}")]
    return [Span(KEYS)]
