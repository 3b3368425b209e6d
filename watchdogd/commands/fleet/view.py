"""The hosts' reports as three tables. `print_table` escapes every cell."""

import contextlib
import io
import time
from collections.abc import Callable, Iterator, Sequence

from watchdogd.base.units import format_duration, format_room, format_size
from watchdogd.commands.fleet.reports import HostReport, Incident, Job
from watchdogd.commands.render import clock, counted, print_table, rate
from watchdogd.evidence.wording import layout

# A host's text is cut to these lengths, so that one host cannot wreck the table.
_NAME_WIDTH = 48
_TEXT_WIDTH = 400


def print_reports(reports: Sequence[HostReport], rows: int | None = None) -> None:
    """Print the hosts, then up to `rows` jobs and incidents of each."""
    jobs = []
    incidents = []
    for report in reports:
        jobs += [_job_row(report.host, job) for job in report.jobs[:rows]]
        incidents += [_incident_row(report.host, incident) for incident in report.incidents[:rows]]
    known_counts = [report.incident_count for report in reports if report.incident_count is not None]

    print_table(("HOST", "STATE", ">ROOM", ">TOTAL", ">JOBS", ">INCIDENTS", "NOTE"), map(_host_row, reports))
    if jobs:
        print("\nLargest jobs")
        print_table(("HOST", ">JOB", "NAME", "USER", ">GPU", ">RAM", ">GROWTH", ">LEFT"), jobs)
    if incidents:
        print("\nLatest incidents that your login may read")
        print_table(("HOST", ">ID", "TIME", "KIND", "NAME", "USER", "LINE"), incidents)
    elif known_counts and not any(known_counts):
        print("\nNo recent incidents that your login may read.")


def frame(reports: Sequence[HostReport], height: int) -> list[str]:
    """Lay out one screen, with as many jobs and incidents of each host as fit."""
    most_rows = max(len(report.jobs) + len(report.incidents) for report in reports)
    for rows in reversed(range(min(height, most_rows) + 1)):
        with contextlib.redirect_stdout(io.StringIO()) as tables:
            print_reports(reports, rows)
        lines = [f"{clock(time.time())}  Ctrl-C to quit", *tables.getvalue().splitlines()]
        if len(lines) <= height:
            return lines
    return [*lines[: height - 1], "The rest needs a taller terminal."]


@contextlib.contextmanager
def screen() -> Iterator[Callable[[Sequence[HostReport]], None]]:
    """Take over the terminal, and give a function that redraws it."""
    from rich.live import Live
    from rich.text import Text

    def draw(reports: Sequence[HostReport]) -> None:
        lines = frame(reports, live.console.height)
        live.update(Text("\n".join(lines), no_wrap=True, overflow="ellipsis"), refresh=True)

    with Live(screen=True, auto_refresh=False, redirect_stdout=False) as live:
        yield draw


def _cut(text: str | None, width: int = _NAME_WIDTH) -> str | None:
    if text and len(text) > width:
        return text[: width - 1] + "~"
    return text


def _host_row(report: HostReport) -> tuple[object, ...]:
    room = None
    total = None
    if report.memory and report.room_bytes is not None:
        room = format_room(report.room_bytes)
        gpu_bytes = sum(gpu.total_bytes or 0 for gpu in report.gpus)
        total = format_size(gpu_bytes or report.memory.total_bytes)
    note = _cut(" ".join(_notes(report)), _TEXT_WIDTH)
    return report.host, _state(report), room, total, report.job_count, report.incident_count, note


def _state(report: HostReport) -> str:
    """Word a host's state. One that answers is "ok" only if it is guarded and has memory."""
    daemon = report.daemon
    if not daemon or not report.memory:
        return report.state.replace("_", " ")
    concerns = []
    if report.memory.available_bytes < report.memory.warn_bytes:
        concerns.append("low")
    if daemon.dry_run:
        concerns.append("dry run")
    if daemon.paused:
        concerns.append("paused")
    if not (daemon.gate_armed or daemon.dry_run or daemon.paused):
        concerns.append("no gate")
    return ", ".join(concerns) or "ok"


def _notes(report: HostReport) -> Iterator[str]:
    if report.problem:
        yield report.problem
    if report.daemon and report.daemon.older_release:
        yield f"Older release: {report.daemon.version}."
    if report.room_limit_title:
        yield f"Room is what is left of the limit on {report.room_limit_title}."
    elif report.memory and report.room_bytes is None:
        yield "The GPU's memory is unknown."
    elif len(report.gpus) > 1:
        yield "Room is on the emptiest GPU."
    elif report.gpus:
        yield "Discrete GPU."
    if report.daemon and report.daemon.missing:
        yield f"{counted(len(report.daemon.missing), 'feature')} missing: see `status` there."
    if report.incidents_problem and not report.problem:
        yield f"Incidents unknown. {report.incidents_problem}"


def _job_row(host: str, job: Job) -> tuple[object, ...]:
    left = None if job.seconds_to_exhaustion is None else format_duration(job.seconds_to_exhaustion)
    gpu = format_size(job.gpu_bytes)
    ram = format_size(job.host_bytes)
    return host, job.pid, _cut(job.title), _cut(job.user), gpu, ram, rate(job.growth_bytes_per_s), left


def _incident_row(host: str, incident: Incident) -> tuple[object, ...]:
    kind = incident.kind
    if incident.count > 1:
        kind += f" x{incident.count}"
    if incident.dry_run:
        kind += " (dry run)"
    when = clock(incident.last_time or incident.time)
    name = _cut(incident.process.title or incident.process.name)
    line = layout.line_for_table(incident.kind, incident.line)
    if line:
        line = _cut(line, _TEXT_WIDTH)
    return host, _cut(incident.id), when, _cut(kind), name, _cut(incident.process.user), line
