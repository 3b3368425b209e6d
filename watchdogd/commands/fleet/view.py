"""The hosts' reports as three tables. `print_table` escapes every cell."""

import contextlib
import io
import time
from collections.abc import Callable, Iterator, Sequence

from watchdogd.base.units import format_duration, format_room, format_size
from watchdogd.commands.fleet.reports import Incident, Job, Report
from watchdogd.commands.render import clock, print_table, rate

_NAME_WIDTH, _TEXT_WIDTH = 48, 400


def print_reports(reports: Sequence[Report], rows: int | None = None) -> None:
    print_table(("HOST", "STATE", ">ROOM", ">TOTAL", ">JOBS", ">INCIDENTS", "NOTE"), map(_host_row, reports))
    if jobs := [(report.host, *_job_row(job)) for report in reports for job in report.jobs[:rows]]:
        print("\nLargest jobs")
        print_table(("HOST", ">JOB", "NAME", "USER", ">GPU", ">RAM", ">GROWTH", ">LEFT"), jobs)
    if incidents := [(report.host, *_incident_row(found)) for report in reports for found in report.incidents[:rows]]:
        print("\nLatest incidents that your login may read")
        print_table(("HOST", ">ID", "TIME", "KIND", "NAME", "USER", "LINE"), incidents)
    elif {report.incident_count for report in reports} - {None} == {0}:
        print("\nNo recent incidents that your login may read.")


def frame(reports: Sequence[Report], height: int) -> list[str]:
    """Each host gets as many jobs and incidents as fit."""
    for rows in range(min(height, max(len(r.jobs) + len(r.incidents) for r in reports)), -1, -1):
        with contextlib.redirect_stdout(io.StringIO()) as tables:
            print_reports(reports, rows)
        lines = [f"{clock(time.time())}  Ctrl-C to quit", *tables.getvalue().splitlines()]
        if len(lines) <= height:
            return lines
    return [*lines[: height - 1], "The rest needs a taller terminal."]


@contextlib.contextmanager
def screen() -> Iterator[Callable[[Sequence[Report]], None]]:
    """Gives a function that redraws the terminal."""
    from rich.live import Live
    from rich.text import Text

    def draw(reports: Sequence[Report]) -> None:
        lines = frame(reports, live.console.height)
        live.update(Text("\n".join(lines), no_wrap=True, overflow="ellipsis"), refresh=True)

    with Live(screen=True, auto_refresh=False, redirect_stdout=False) as live:
        yield draw


def _cut(text: str | None, width: int = _NAME_WIDTH) -> str | None:
    return text[: width - 1] + "~" if text and len(text) > width else text


def _host_row(report: Report) -> tuple[object, ...]:
    sizes: tuple[str | None, ...] = (None, None)
    if report.memory and report.room_bytes is not None:
        total = sum(gpu.total_bytes or 0 for gpu in report.gpus) or report.memory.total_bytes
        sizes = format_room(report.room_bytes), format_size(total)
    note = _cut(" ".join(_notes(report)), _TEXT_WIDTH)
    return report.host, _state(report), *sizes, report.job_count, report.incident_count, note


def _state(report: Report) -> str:
    """A host that answers is "ok" only if it is guarded and has memory."""
    if not (report.daemon and report.memory):
        return report.state.replace("_", " ")
    flags = {
        "low": report.memory.available_bytes < report.memory.warn_bytes,
        "dry run": report.daemon.dry_run,
        "paused": report.daemon.paused,
        "no gate": not (report.daemon.gate_armed or report.daemon.dry_run or report.daemon.paused),
    }
    return ", ".join(name for name, raised in flags.items() if raised) or "ok"


def _notes(report: Report) -> Iterator[str]:
    if report.problem:
        yield report.problem
    if report.daemon and report.daemon.older_release:
        yield "Older release: room ignores limits."
    if report.room_limit_title:
        yield f"Room is what is left of the limit on {report.room_limit_title}."
    elif report.memory and report.room_bytes is None:
        yield "The GPU's memory is unknown."
    elif report.gpus:
        yield "Room is on the emptiest GPU." if len(report.gpus) > 1 else "Discrete GPU."
    if report.daemon and (missing := len(report.daemon.missing)):
        yield f"{missing} feature{'s' * (missing > 1)} missing: see `status` there."
    if report.incidents_problem and not report.problem:
        yield f"Incidents unknown. {report.incidents_problem}"


def _job_row(job: Job) -> tuple[object, ...]:
    left = None if job.seconds_to_exhaustion is None else format_duration(job.seconds_to_exhaustion)
    sizes = format_size(job.gpu_bytes), format_size(job.host_bytes)
    return job.pid, _cut(job.title or job.name), _cut(job.user), *sizes, rate(job.growth_bytes_per_s), left


def _incident_row(incident: Incident) -> tuple[object, ...]:
    kind = incident.kind + f" x{incident.count}" * (incident.count > 1) + " (dry run)" * incident.dry_run
    process, line = incident.process, _cut(str(incident.line), _TEXT_WIDTH) if incident.line else None
    who = _cut(process.title or process.name), _cut(process.user)
    return _cut(incident.id), clock(incident.last_time or incident.time), _cut(kind), *who, line
