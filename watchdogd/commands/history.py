"""Prints as it reads, so a week takes no more memory than an hour."""

import argparse
import contextlib
import csv
import datetime
import itertools
import math
import operator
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
from watchdogd.commands.render import clock
from watchdogd.config import Config
from watchdogd.evidence import digest, history, incidents
from watchdogd.evidence.samples import FORMAT_VERSION, PARTS, JobSample, ProcessSample, Sample
from watchdogd.protocol.control import ask_status

_HOST_COLUMNS = ("available_bytes", "swap_free_bytes", "stall_share", "temperature_c", "danger", "event")
_PROCESS_COLUMNS = ("pid", "name", "job", "gpu_bytes", "host_bytes", "in_flight_bytes", "gpus", "title", "user")
_EVENTS = {"start": "daemon started", "stop": "daemon stopped", "reset": "watchdog reset near"}
_MOST_ROWS = 60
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
    if unread := sum(segment.version != FORMAT_VERSION for segment in history.segments(config.state_dir)):
        print(f"Skipped {unread} files that another release wrote in another format.", file=sys.stderr)
    series = history.read(config.state_dir, arguments.since, arguments.until)
    series = history.with_notebooks(series, _known_processes(config))
    if arguments.uid is not None:
        series = _of_user(arguments.uid, series)
    if arguments.pid:
        series = _only(arguments.pid, series)
    slack = _unheld if arguments.pid or arguments.uid is not None else operator.attrgetter("slack_bytes")
    if arguments.json or arguments.csv:
        (_print_json if arguments.json else _print_csv)(digest.thinned(series, arguments.step or 0, slack))
    elif first := next(series, None):
        _print_table(itertools.chain([first], series), _Summary(first), arguments.step, slack)
    else:
        whose = f" of PID {arguments.pid}" if arguments.pid else " of this user" * (arguments.uid is not None)
        print(f"No records{whose} in {config.state_dir} for that time. Try an earlier --since.", file=sys.stderr)


def _unheld(sample: Sample) -> int:
    """The worst moment of chosen processes is when they held most, whatever the others did."""
    return -sum(map(_size, sample.processes or sample.jobs))


def _size(holder: JobSample | ProcessSample) -> int:
    return max(holder.gpu_bytes, holder.host_bytes)


class _Summary:
    """Of every record, and not only of the rows."""

    def __init__(self, first: Sample) -> None:
        self._count, self._first, self._last, self._lowest = 0, first, first, first
        self._peak: tuple[JobSample, float] | None = None

    def add(self, sample: Sample) -> Sample:
        self._count, self._last = self._count + 1, sample
        if sample.available_bytes < self._lowest.available_bytes:
            self._lowest = sample
        job = max(sample.jobs, key=_size, default=None)
        if job and (not self._peak or _size(job) > _size(self._peak[0])):
            self._peak = job, sample.time
        return sample

    def lines(self) -> Iterator[str]:
        records = f"{self._count:,} record{'s' * (self._count > 1)}"
        yield f"{records}, from {clock(self._first.time)} to {clock(self._last.time)}."
        yield f"Least available: {format_size(self._lowest.available_bytes)}, at {clock(self._lowest.time)}."
        if self._peak:
            job, when = self._peak
            who = printable(f"{job.title or job.name} ({job.pid}, {user_name(job.uid)})")
            yield f"Largest job: {who} with {format_size(_size(job))}, at {clock(when)}."


def _print_table(series: Iterable[Sample], summary: _Summary, step_s: float | None, slack: digest.Slack) -> None:
    series, chosen_s = map(summary.add, series), 0.0
    if step_s is None:
        series, chosen_s = digest.fitted(series, _MOST_ROWS, slack)
    else:
        series = digest.thinned(series, step_s, slack)
    print_series(series)
    print("", *summary.lines(), sep="\n")
    if chosen_s:
        print(f"Each row is the worst record of {format_duration(chosen_s)}. --step 0 prints them all.")


def _known_processes(config: Config) -> Iterator[Mapping[str, Any]]:
    with contextlib.suppress(OSError):
        yield from (incident.process for incident in incidents.readable(config.state_dir))
    with contextlib.suppress(WatchdogError):
        yield from ask_status(config.runtime_dir, 1)["processes"]


def _users(sample: Sample) -> dict[int, str]:
    return {job.pid: user_name(job.uid) for job in sample.jobs}


def print_series(series: Iterable[Sample]) -> None:
    print(_ROW.format("TIME", "AVAILABLE", "STALL", "TEMP", "GPU", "LARGEST"))
    for sample in series:
        stall = "-" if sample.stall_share is None else f"{sample.stall_share:.0%}"
        temperature = "-" if sample.temperature_c is None else f"{sample.temperature_c:.0f} °C"
        gpu = format_size(sum(process.gpu_bytes for process in sample.processes))
        notes = [_largest(process, sample) for process in sample.processes[:2]]
        notes += [f"{call.pid} is allocating {format_size(call.size_bytes)}" for call in sample.calls if call.in_flight]
        notes += [_EVENTS.get(sample.event, sample.event)] * bool(sample.event)
        cells = (clock(sample.time), format_size(sample.available_bytes), stall, temperature, gpu)
        print(_ROW.format(*cells, printable(", ".join(notes))).rstrip())


def _largest(p: ProcessSample, sample: Sample) -> str:
    discrete, who = bool(sample.gpus), ", ".join(filter(None, (str(p.pid), _users(sample).get(p.job))))
    where = f" on GPU {','.join(map(str, p.gpus))}" * (discrete and bool(p.gpus) and p.gpu_bytes >= p.host_bytes)
    return f"{p.title or p.name} ({who}) {format_size(_size(p))}{where}"


def as_json(sample: Sample) -> dict[str, Any]:
    record = msgspec.structs.asdict(sample)
    del record["parts"]
    for name in ("jobs", "processes", "calls", "gpus"):
        record[name] = list(map(msgspec.structs.asdict, record[name]))
    record["jobs"] = [job | {"user": user_name(job["uid"])} for job in record["jobs"]]
    return record | {"total_bytes": sample.total_bytes, "breakdown": sample.breakdown}


def _only(wanted: int, series: Iterable[Sample]) -> Iterator[Sample]:
    for sample in series:
        sample.processes = [process for process in sample.processes if wanted in (process.pid, process.job)]
        related = {wanted, *(number for process in sample.processes for number in (process.pid, process.job))}
        sample.jobs = [job for job in sample.jobs if job.pid in related]
        sample.calls = [call for call in sample.calls if call.pid in related]
        if sample.processes or sample.jobs or sample.calls:
            yield sample


def _of_user(uid: int, series: Iterable[Sample]) -> Iterator[Sample]:
    for sample in series:
        sample.jobs = [job for job in sample.jobs if job.uid == uid]
        roots = {job.pid for job in sample.jobs}
        sample.processes = [process for process in sample.processes if process.job in roots]
        sample.calls = [call for call in sample.calls if any(call.pid == process.pid for process in sample.processes)]
        if sample.jobs:
            yield sample


def _print_json(series: Iterable[Sample]) -> None:
    write, separator = sys.stdout.buffer.write, b"\n"
    write(b"[")
    for sample in series:
        write(separator + msgspec.json.encode(as_json(sample)))
        separator = b",\n"
    write(b"\n]\n")


def _as_text(name: str) -> str:
    """A spreadsheet would run a cell that looks like a formula."""
    name = printable(name)
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name


def _print_csv(series: Iterable[Sample]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["time", *_HOST_COLUMNS, *(f"{part}_bytes" for part in PARTS), *_PROCESS_COLUMNS])
    for sample in series:
        when = datetime.datetime.fromtimestamp(sample.time, datetime.timezone.utc).isoformat(timespec="milliseconds")
        host = [when, *(getattr(sample, name) for name in _HOST_COLUMNS), *map(sample.breakdown.get, PARTS)]
        users = _users(sample)
        for p in sample.processes:
            names = map(_as_text, (p.title or p.name, users.get(p.job, "")))
            in_flight = sum(call.size_bytes for call in sample.calls if call.in_flight and call.pid == p.pid)
            sizes = (p.gpu_bytes, p.host_bytes, in_flight)
            writer.writerow([*host, p.pid, _as_text(p.name), p.job, *sizes, " ".join(map(str, p.gpus)), *names])
        if not sample.processes:
            writer.writerow([*host, *[None] * len(_PROCESS_COLUMNS)])
