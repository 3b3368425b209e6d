"""One frame of `top`, as lines of styled text. Colour and highlight only repeat what the characters say."""

import textwrap
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size

from watchdogd import NAME
from watchdogd.base.text import printable
from watchdogd.base.units import format_duration, format_size
from watchdogd.commands.render import age, rate, title_of
from watchdogd.commands.status import discrete_gpus, gpu_outlook, headline
from watchdogd.commands.top.jobs import JobList, Row
from watchdogd.evidence.incidents import Incident
from watchdogd.protocol.status import DeviceStatus, Status


class Span(NamedTuple):
    text: str
    style: str = ""  # words among bold, reverse and the colours


Line = list[Span]

KEYS = "up/down select  enter processes  left/right sort  s snapshot  q quit"
# Each part of RAM has a letter in the bar, a colour and a name.
_PARTS = {
    "gpu_device": ("G", "green", "GPU device"),
    "gpu_other": ("O", "cyan", "GPU other"),
    "gpu_pinned": ("P", "green", "GPU pinned"),
    "gpu_managed": ("M", "cyan", "GPU managed"),
    "driver_pool": ("d", "magenta", "driver pool"),
    "anonymous": ("a", "blue", "anonymous"),
    "shared": ("s", "magenta", "shared"),
    "cache": ("c", "yellow", "cache"),
    "kernel": ("k", "blue", "kernel"),
    "unexplained": ("?", "red", "unexplained"),
    "free": (".", "", "free"),
}
_LEGEND_CELL = 26
# A row's columns, with their widths. A negative one is aligned left, and the name gets what the others leave.
_COLUMNS = {"pid": 7, "name": 0, "user": -8, "gpu": 10, "on": -5, "ram": 10, "age": 7, "growth": 13, "left": 7}
_NAME_WIDTHS = (12, 48)
_URGENT_S = 600.0


def frame(
    status: Status,
    jobs: JobList,
    incidents: Sequence[Incident],
    size: tuple[int, int],
    problem: str = "",
    notice: str = "",
    withheld: str = "",
) -> list[Line]:
    """`size` is columns and lines. On a small screen the jobs are the last to go."""
    width, height = size
    host = status["host"]
    gpus = discrete_gpus(status)
    lines = [_headline(status), _bar(host["breakdown"], width), *_legend(host["breakdown"], width)]
    bars = [_gpu_bar(gpu, width) for gpu in gpus]
    fullest = max(gpus, key=_used_share, default=None)
    if fullest and _used_share(fullest) > 1 - host["available_bytes"] / host["total_bytes"]:
        lines = [_gpu_headline(fullest), *bars, *lines[:2], *_notes(status, width), *lines[2:]]
    else:
        lines += [*_notes(status, width), *bars]
    if len(users := status.get("users", ())) > 1:
        totals = (f"{u['user']} {format_size(u['gpu_bytes'])} / {format_size(u['host_bytes'])}" for u in users)
        lines.append([Span("GPU / RAM by user: ", "bold"), Span(", ".join(totals))])
    if problem:
        lines[0] = [Span(f"STALE since {_when(status['time'])}: {problem}", "bold red")]
    head = [*lines[: max(2, height - 8)], []]
    room = height - len(head) - 2
    shown = min(len(incidents) or 1, max(3, room - len(jobs.rows) - 2), room - 6)
    tail: list[Line] = []
    if shown > 0:
        listed = [_incident(incident) for incident in incidents[:shown]] or [[Span(withheld or "None.")]]
        tail = [[], [Span("RECENT INCIDENTS", "bold")], *listed]
    room = max(1, room - len(tail))
    visible = jobs.visible(room)
    columns = _columns(width, bool(gpus))
    body = [_row(jobs, index, columns) for index in visible] or [[Span("No job is using a GPU or growing.")]]
    body += [[]] * (room - len(body))
    place = f"  {visible.start + 1}-{visible.stop}/{len(jobs.rows)}" if len(visible) < len(jobs.rows) else ""
    foot = [Span(notice, "bold")] if notice else [Span(KEYS + place)]
    lines = [*head, _header(jobs, columns), *body, *tail, foot]
    return [_clip(line, width) for line in lines[-height:]]


def _fit(text: str, width: int) -> str:
    text = printable(text)
    return set_cell_size(text, width - 1) + "~" if cell_len(text) > width else set_cell_size(text, width)


def _clip(line: Line, width: int) -> Line:
    """Every span passes through here, so no process can put a control character on the terminal."""
    clipped = []
    for text, style in line:
        if width > 0:
            text = printable(text)
            clipped.append(Span(_fit(text, width) if cell_len(text) > width else text, style))
            width -= cell_len(text)
    return clipped


def _when(timestamp: float) -> str:
    return time.strftime("%H:%M:%S" if time.time() - timestamp < 86400 else "%b %d", time.localtime(timestamp))


def _used_share(gpu: DeviceStatus) -> float:
    return (gpu["used_bytes"] or 0) / (gpu["total_bytes"] or 1)


def _gpu_headline(gpu: DeviceStatus) -> Line:
    total, outlook = gpu["total_bytes"] or 0, gpu_outlook(gpu)
    free = f"{format_size(total - (gpu['used_bytes'] or 0))} of {format_size(total)} free"
    return [Span(f"GPU {gpu['index']} ({gpu['name']}) has {free}. {outlook}", "bold red" if outlook else "bold")]


def _gpu_bar(gpu: DeviceStatus, width: int) -> Line:
    used, total = gpu["used_bytes"] or 0, gpu["total_bytes"] or 0
    bar = _bar({"gpu_device": used, "free": max(0, total - used)}, width // 4)
    sizes = f" {format_size(used):>9} of {format_size(total)} used "
    return [Span(f"GPU {gpu['index']} "), *bar, Span(sizes), Span(gpu_outlook(gpu), "red")]


def _headline(status: Status) -> Line:
    low = status["host"]["available_bytes"] < status["host"]["warn_bytes"]
    return [Span(headline(status), "bold red" if low else "bold")]


def _look(name: str) -> tuple[str, str, str]:
    return _PARTS.get(name, ("+", "", name))  # a newer daemon may have more parts


def _bar(parts: dict[str, int], width: int) -> Line:
    total, cells = sum(parts.values()) or 1, max(0, width - 2)
    spans, so_far, drawn = [], 0, 0
    for name, size in parts.items():
        so_far += size
        letter, colour, _ = _look(name)
        spans.append(Span(letter * (round(cells * so_far / total) - drawn), colour))
        drawn += len(spans[-1].text)
    return [Span("["), *spans, Span("]")]


def _legend(parts: dict[str, int], width: int) -> list[Line]:
    cells = []
    for name, size in parts.items():
        letter, colour, label = _look(name)
        if size or name == "unexplained":
            cells.append([Span(f" {letter}", f"bold {colour}"), Span(f" {label:<11} {format_size(size):>10} ")])
    across = max(1, width // _LEGEND_CELL)
    down = -(-len(cells) // across)
    return [[span for cell in cells[row::down] for span in cell] for row in range(down)]


def _notes(status: Status, width: int) -> list[Line]:
    host, lines = status["host"], []
    if heading := [(left_s, job) for job in status["jobs"] if (left_s := job["seconds_to_exhaustion"]) is not None]:
        left_s, job = min(heading, key=lambda entry: entry[0])
        text = f"At this rate the host is at its reserve in {format_duration(left_s)}: {title_of(job)} ({job['pid']})"
        lines.append([Span(text, "bold red" if left_s < _URGENT_S else "")])
    if (host["stall_share"] or 0) >= 0.01:
        lines.append([Span(f"The host is stalled on memory {host['stall_share']:.0%} of the time.", "bold red")])
    return lines + _problems(status["missing"].values(), width)


def _problems(messages: Iterable[str], width: int) -> list[Line]:
    """Each one's first sentence, which says what is lost, in two lines at most."""
    if not (text := " ".join(message.partition(". ")[0].removesuffix(".") + "." for message in messages)):
        return []
    more = f" See `{NAME} status`."
    lines = textwrap.wrap(text + more, max(width, 2 * len(more)), max_lines=2, placeholder=f" ...{more}")
    return [[Span(line, "yellow")] for line in lines]


def _columns(width: int, discrete: bool) -> dict[str, int]:
    columns = {name: size for name, size in _COLUMNS.items() if discrete or name != "on"}
    spare = ["on", "growth", "left", "ram", "user", "age"] if discrete else ["growth", "left", "gpu", "user", "age"]
    while (room := width - sum(abs(size) + 1 for size in columns.values())) < _NAME_WIDTHS[0] and spare:
        del columns[spare.pop()]
    return columns | {"name": -max(1, min(room, _NAME_WIDTHS[1]))}


def _cells(mark: str, cells: Sequence[str], columns: dict[str, int]) -> str:
    shown = ((cell, columns[name]) for name, cell in zip(_COLUMNS, cells, strict=True) if name in columns)
    return mark + " ".join(cell.rjust(size) if size > 0 else _fit(cell, -size) for cell, size in shown)


def _header(jobs: JobList, columns: dict[str, int]) -> Line:
    titles = {name: f"[{name.upper()}]" if name == jobs.order else name.upper() for name in _COLUMNS}
    if any(row.protected for row in jobs.rows):
        titles["name"] += " *protected"
    return [Span(_cells(" ", list(titles.values()), columns), "bold")]


def _name(row: Row, opened: bool, width: int) -> str:
    # The mark comes first, so that a narrow screen cannot cut it off and a job cannot forge it in its name.
    mark = "*" if row.protected else " "
    if row.member:
        return f"|{mark}{row.name}"
    count = f" ({row.processes})" if row.processes > 1 else ""
    return f"{'-' if opened else '+'}{mark}{_fit(row.name, max(1, width - 2 - len(count))).rstrip()}{count}"


def _growth(row: Row) -> str:
    """Idle time takes the place of "flat", since 80 columns have none to spare."""
    growth = "" if row.growth_bytes_per_s is None else rate(row.growth_bytes_per_s)
    return f"idle {age(row.idle_s)}" if row.idle_s and growth == "flat" else growth


def _row(jobs: JobList, index: int, columns: dict[str, int]) -> Line:
    row, selected = jobs.rows[index], index == jobs.cursor
    cells = (
        str(row.pid),
        _name(row, row.job in jobs.opened, -columns["name"]),
        row.user,
        format_size(row.gpu_bytes) if row.gpu_bytes else "-",
        row.gpus,
        format_size(row.host_bytes),
        "" if row.member else age(row.age_s),
        _growth(row),
        "" if row.member else "-" if row.seconds_left is None else format_duration(row.seconds_left),
    )
    urgent = row.seconds_left is not None and row.seconds_left < _URGENT_S
    return [Span(_cells(">" if selected else " ", cells, columns), "reverse " * selected + "red" * urgent)]


def _incident(incident: Incident) -> Line:
    colour = {"snapshot": "", "warning": "yellow"}.get(incident.kind, "red")
    when = _when(incident.last_time or incident.time)
    return [Span(f"{incident.id:>4} {when:<8} "), Span(f"{incident.label:<8}", colour), Span(f" {incident.summary}")]
