"""`history`: print the flight recorder's series.

It prints as it reads, so a week takes no more memory than an hour.
"""

import argparse
import contextlib
import csv
import datetime
import itertools
import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec

from watchdogd.base.errors import WatchdogError
from watchdogd.base.text import printable
from watchdogd.base.units import format_duration, format_size, parse_duration
from watchdogd.base.users import user_name
from watchdogd.commands.incidents import add_since, moment
from watchdogd.commands.options import add_user, add_value, pid, typed
from watchdogd.commands.render import clock, counted
from watchdogd.config import Config
from watchdogd.evidence import digest, history, incidents
from watchdogd.evidence.samples import FORMAT_VERSION, PARTS, JobSample, ProcessSample, Sample
from watchdogd.protocol.control import ask_status

_HOST_COLUMNS = ("available_bytes", "swap_free_bytes", "stall_share", "temperature_c", "danger", "event")
_PROCESS_COLUMNS = ("pid", "name", "job", "gpu_bytes", "host_bytes", "in_flight_bytes", "gpus", "title", "user")
_EVENTS = {"start": "daemon started", "stop": "daemon stopped", "reset": "watchdog reset near"}
_MOST_ROWS = 60  # about one screen
_NAMED_PROCESSES = 2  # the largest, in each row
_STATUS_WITHIN_S = 1  # the daemon only adds notebooks' names, so it is not worth a wait
_ROW = "{:<19}  {:>10}  {:>5}  {:>6}  {:>10}  {}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_since(parser, "1h")
    parser.add_argument("--until", metavar="TIME", type=typed(moment), default=math.inf, help="Up to this time.")
    parser.add_argument("--pid", type=pid, help="Only this process, or the job that it leads.")
    add_user(parser)
    explanation = (
        f"Only the worst record of each such period, or with 0 every record. Default: what leaves {_MOST_ROWS} rows "
        "at most, and 0 for JSON and CSV."
    )
    add_value(parser, "--step", "DURATION", lambda text: parse_duration(str(text)), explanation)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="Print JSON.")
    form.add_argument("--csv", action="store_true", help="Print CSV, with a row for each process in each record.")


def run(arguments: argparse.Namespace, config: Config) -> None:
    foreign = [segment for segment in history.segments(config.state_dir) if segment.version != FORMAT_VERSION]
    if foreign:
        print(f"Skipped {len(foreign)} files that another release wrote in another format.", file=sys.stderr)
    series = history.read(config.state_dir, arguments.since, arguments.until)
    series = history.with_notebooks(series, _known_processes(config))
    slack = _host_slack
    whose = ""
    if arguments.uid is not None:
        series = _of_user(arguments.uid, series)
        slack = _own_slack
        whose = " of this user"
    if arguments.pid:
        series = _of_pid(arguments.pid, series)
        slack = _own_slack
        whose = f" of PID {arguments.pid}"

    if arguments.json:
        _print_json(digest.thinned(series, arguments.step or 0, slack))
    elif arguments.csv:
        _print_csv(digest.thinned(series, arguments.step or 0, slack))
    elif first := next(series, None):
        _print_table(first, series, arguments.step, slack)
    else:
        print(f"No records{whose} in {config.state_dir} for that time. Try an earlier --since.", file=sys.stderr)


def _known_processes(config: Config) -> Iterator[Mapping[str, Any]]:
    """Yield the processes that this user may see in incidents and in the daemon's status."""
    with contextlib.suppress(OSError):
        for incident in incidents.readable(config.state_dir):
            yield incident.process
    with contextlib.suppress(WatchdogError):
        yield from ask_status(config.runtime_dir, _STATUS_WITHIN_S)["processes"]


def _of_pid(pid: int, series: Iterable[Sample]) -> Iterator[Sample]:
    """Cut each sample down to one process, or to the job that it leads."""
    for sample in series:
        sample.processes = [process for process in sample.processes if pid in (process.pid, process.job)]
        related = {pid}
        for process in sample.processes:
            related.update((process.pid, process.job))
        sample.jobs = [job for job in sample.jobs if job.pid in related]
        sample.calls = [call for call in sample.calls if call.pid in related]
        if sample.processes or sample.jobs or sample.calls:
            yield sample


def _of_user(uid: int, series: Iterable[Sample]) -> Iterator[Sample]:
    """Cut each sample down to one user's jobs."""
    for sample in series:
        sample.jobs = [job for job in sample.jobs if job.uid == uid]
        roots = {job.pid for job in sample.jobs}
        sample.processes = [process for process in sample.processes if process.job in roots]
        pids = {process.pid for process in sample.processes}
        sample.calls = [call for call in sample.calls if call.pid in pids]
        if sample.jobs:
            yield sample


def _host_slack(sample: Sample) -> int:
    return sample.slack_bytes


def _own_slack(sample: Sample) -> int:
    """Score a sample of chosen processes. Their worst moment is when they held most, whatever the others did."""
    return -sum(map(_size, sample.processes or sample.jobs))


def _size(holder: JobSample | ProcessSample) -> int:
    return max(holder.gpu_bytes, holder.host_bytes)


def _users_by_job(sample: Sample) -> dict[int, str]:
    return {job.pid: user_name(job.uid) for job in sample.jobs}


class _Totals:
    """The lines under the table. They cover every record, including those that thinning leaves out."""

    def __init__(self, first: Sample) -> None:
        self._count = 0
        self._first = first
        self._last = first
        self._lowest = first
        self._largest_job: JobSample | None = None
        self._largest_time = 0.0

    def count(self, series: Iterable[Sample]) -> Iterator[Sample]:
        """Pass a series through, and take note of each sample."""
        for sample in series:
            self._count += 1
            self._last = sample
            if sample.available_bytes < self._lowest.available_bytes:
                self._lowest = sample
            for job in sample.jobs:
                if not self._largest_job or _size(job) > _size(self._largest_job):
                    self._largest_job = job
                    self._largest_time = sample.time
            yield sample

    def print(self) -> None:
        print(f"{counted(self._count, 'record')}, from {clock(self._first.time)} to {clock(self._last.time)}.")
        print(f"Least available: {format_size(self._lowest.available_bytes)}, at {clock(self._lowest.time)}.")
        if job := self._largest_job:
            who = printable(f"{job.title or job.name} ({job.pid}, {user_name(job.uid)})")
            print(f"Largest job: {who} with {format_size(_size(job))}, at {clock(self._largest_time)}.")


def _print_table(first: Sample, rest: Iterable[Sample], step_s: float | None, slack: digest.Slack) -> None:
    """Print the table and its totals. With no step, choose one that fits a screen."""
    totals = _Totals(first)
    series = totals.count(itertools.chain([first], rest))
    chosen_step_s = 0.0
    if step_s is None:
        rows, chosen_step_s = digest.fitted(series, _MOST_ROWS, slack)
        print_series(rows)
    else:
        print_series(digest.thinned(series, step_s, slack))
    print()
    totals.print()
    if chosen_step_s:
        print(f"Each row is the worst record of {format_duration(chosen_step_s)}. --step 0 prints them all.")


def print_series(series: Iterable[Sample]) -> None:
    """Print a row for each sample. The widths are fixed, so that no row waits for a later one."""
    print(_ROW.format("TIME", "AVAILABLE", "STALL", "TEMP", "GPU", "LARGEST"))
    for sample in series:
        available = format_size(sample.available_bytes)
        stall = "-" if sample.stall_share is None else f"{sample.stall_share:.0%}"
        temperature = "-" if sample.temperature_c is None else f"{sample.temperature_c:.0f} °C"
        gpu = format_size(sum(process.gpu_bytes for process in sample.processes))
        notes = printable(", ".join(_notes(sample)))
        print(_ROW.format(clock(sample.time), available, stall, temperature, gpu, notes).rstrip())


def _notes(sample: Sample) -> Iterator[str]:
    for process in sample.processes[:_NAMED_PROCESSES]:
        yield _describe(process, sample)
    for call in sample.calls:
        if call.in_flight:
            yield f"{call.pid} is allocating {format_size(call.size_bytes)}"
    if sample.event:
        yield _EVENTS.get(sample.event, sample.event)


def _describe(process: ProcessSample, sample: Sample) -> str:
    who = str(process.pid)
    if user := _users_by_job(sample).get(process.job):
        who += f", {user}"
    text = f"{process.title or process.name} ({who}) {format_size(_size(process))}"
    is_on_discrete_gpu = sample.gpus and process.gpus and process.gpu_bytes >= process.host_bytes
    if is_on_discrete_gpu:
        text += f" on GPU {','.join(map(str, process.gpus))}"
    return text


def as_json(sample: Sample) -> dict[str, Any]:
    """Convert a sample, which is stored as arrays, to objects with named fields."""
    record = msgspec.structs.asdict(sample)
    del record["parts"]
    for name in ("jobs", "processes", "calls", "gpus"):
        record[name] = [msgspec.structs.asdict(entry) for entry in record[name]]
    for job in record["jobs"]:
        job["user"] = user_name(job["uid"])
    record["total_bytes"] = sample.total_bytes
    record["breakdown"] = sample.breakdown
    return record


def _print_json(series: Iterable[Sample]) -> None:
    output = sys.stdout.buffer
    output.write(b"[")
    separator = b"\n"
    for sample in series:
        output.write(separator + msgspec.json.encode(as_json(sample)))
        separator = b",\n"
    output.write(b"\n]\n")


def _print_csv(series: Iterable[Sample]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    part_columns = [f"{part}_bytes" for part in PARTS]
    writer.writerow(["time", *_HOST_COLUMNS, *part_columns, *_PROCESS_COLUMNS])
    for sample in series:
        host_cells = _host_cells(sample)
        users = _users_by_job(sample)
        for process in sample.processes:
            writer.writerow(host_cells + _process_cells(process, sample, users.get(process.job, "")))
        if not sample.processes:
            writer.writerow(host_cells + [None for _ in _PROCESS_COLUMNS])


def _host_cells(sample: Sample) -> list[object]:
    when = datetime.datetime.fromtimestamp(sample.time, datetime.timezone.utc)
    figures = [getattr(sample, name) for name in _HOST_COLUMNS]
    parts = map(sample.breakdown.get, PARTS)
    return [when.isoformat(timespec="milliseconds"), *figures, *parts]


def _process_cells(process: ProcessSample, sample: Sample, user: str) -> list[object]:
    in_flight_bytes = sum(call.size_bytes for call in sample.calls if call.in_flight and call.pid == process.pid)
    return [
        process.pid,
        _as_text(process.name),
        process.job,
        process.gpu_bytes,
        process.host_bytes,
        in_flight_bytes,
        " ".join(map(str, process.gpus)),
        _as_text(process.title or process.name),
        _as_text(user),
    ]


def _as_text(name: str) -> str:
    """Escape a name for CSV. A spreadsheet would run a cell that looks like a formula."""
    name = printable(name)
    if name.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{name}"
    return name
