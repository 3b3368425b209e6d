"""What `reap` found and did. The structs are its --json, and the functions word them for people."""

import os
import sys
import syslog

import msgspec

from watchdogd import NAME
from watchdogd.base.text import printable
from watchdogd.base.units import format_size
from watchdogd.base.users import user_name
from watchdogd.commands.reap.causes import Cause
from watchdogd.commands.render import print_table

ENDED = "ended"
WOULD_END = "would_end"
SURVIVED = "survived"


class ProcessResult(msgspec.Struct):
    pid: int
    name: str
    user: str
    role: str  # why it was chosen
    gpu_bytes: int
    outcome: str
    signal: str | None = None  # the last that it was sent
    mps_detached: bool = False
    cause: str | None = None
    explanation: str | None = None
    remedy: str | None = None
    title: str = ""

    def mark_survived(self, cause: Cause) -> None:
        self.outcome = SURVIVED
        self.cause = cause.code
        self.explanation = cause.text
        self.remedy = cause.remedy


class GpuResult(msgspec.Struct):
    label: str
    uuid: str | None
    total_bytes: int | None
    before_bytes: int | None
    after_bytes: int | None
    clean: bool  # under --clean-below
    cause: str | None = None
    explanation: str | None = None
    remedy: str | None = None

    def explain(self, cause: Cause) -> None:
        self.cause = cause.code
        self.explanation = cause.text
        self.remedy = cause.remedy


class DoubtfulProcess(msgspec.Struct):
    """A process that has lost its parent, and is left alone."""

    pid: int
    name: str
    reason: str
    title: str = ""
    gpu_bytes: int = 0
    protected: bool = False


class Report(msgspec.Struct):
    clean: bool
    dry_run: bool
    driver: str | None = None
    memory_model: str | None = None
    rounds: int = 0
    gpus: list[GpuResult] = []
    processes: list[ProcessResult] = []
    doubtful: list[DoubtfulProcess] = []


def note(message: str) -> None:
    """Print a line of progress to stderr, so that stdout carries only the result."""
    print(f"{NAME}: {printable(message)}", file=sys.stderr)


def print_report(report: Report, all_jobs: bool) -> None:
    print(f"Driver {report.driver or 'unknown'}, {report.memory_model} memory")
    for gpu in report.gpus:
        line = f"{gpu.label}: {_format_use(gpu.before_bytes, gpu)} in use"
        if not report.dry_run:
            line += f" before, {_format_use(gpu.after_bytes, gpu)} after"
        print(printable(line))
    if report.processes:
        print()
        print_table((">PID", "NAME", "USER", "ROLE", ">GPU", "OUTCOME"), map(_row, report.processes))
    print()
    if not report.clean:
        _print_remedies(report)
    for process in report.doubtful:
        print(printable(f"Doubtful, and so left alone: {process.title} (PID {process.pid}): {process.reason}."))
    if report.dry_run:
        print("Dry run: nothing was touched.")
    if conclusion := _conclusion(report, all_jobs):
        print(conclusion)


def _format_use(size: int | None, gpu: GpuResult) -> str:
    if size is None or not gpu.total_bytes:
        return "an unknown amount"
    return f"{format_size(size)} ({size / gpu.total_bytes:.1%})"


def _row(process: ProcessResult) -> tuple[object, ...]:
    if process.outcome == WOULD_END:
        outcome = "would be ended"
    elif process.outcome == SURVIVED:
        outcome = f"survived: {process.explanation}"
    elif process.signal:
        outcome = f"ended on {process.signal}"
    else:
        outcome = "ended by itself"
    if process.mps_detached:
        outcome += ", after MPS let it go"
    size = format_size(process.gpu_bytes) if process.gpu_bytes else None
    return process.pid, process.title or None, process.user or None, process.role, size, outcome


def _print_remedies(report: Report) -> None:
    for gpu in report.gpus:
        if gpu.cause:
            print(printable(f"{gpu.label} is not clean: {gpu.explanation}. {gpu.remedy}"))
    pids_by_remedy: dict[str, list[str]] = {}
    for process in report.processes:
        if process.remedy:
            pids_by_remedy.setdefault(process.remedy, []).append(str(process.pid))
    for remedy, pids in pids_by_remedy.items():
        print(f"PID {', '.join(pids)}: {remedy}")


def _conclusion(report: Report, all_jobs: bool) -> str:
    """Word the report's last line, if it has one."""
    outcomes = [process.outcome for process in report.processes]
    would_end = outcomes.count(WOULD_END)
    if would_end == 1:
        return "1 process would be ended."
    if would_end:
        return f"{would_end} processes would be ended."
    if all_jobs:
        return "Clean." if report.clean else "Dirty."
    if doubtful := [process for process in report.doubtful if not process.protected]:
        return _doubtful_remain(doubtful)
    if not outcomes:
        return "Clean: only protected processes are in doubt." if report.doubtful else "There are no orphans."
    if report.dry_run:
        return ""
    if not report.clean:
        return "Dirty: orphans remain."
    if SURVIVED in outcomes:
        return "Clean: only protected orphans remain."
    return "Clean: the orphans are gone."


def _doubtful_remain(doubtful: list[DoubtfulProcess]) -> str:
    size_bytes = sum(process.gpu_bytes for process in doubtful)
    held = f"{format_size(size_bytes)} of GPU memory" if size_bytes else "a GPU"
    if len(doubtful) == 1:
        return f"Dirty: a doubtful process holds {held}. End it if nobody needs it."
    return f"Dirty: {len(doubtful)} doubtful processes hold {held}. End those that nobody needs."


def log_ending(process: ProcessResult) -> None:
    """Record a victim in the system log. Call this before any signal, since our caller may not outlive the victim."""
    message = (
        f"reap, run by user {user_name(os.getuid())}, is ending {process.title} "
        f"(PID {process.pid}, user {process.user}). Role: {process.role}. GPU memory: {format_size(process.gpu_bytes)}."
    )
    _log(syslog.LOG_WARNING, message)


def log_survival(process: ProcessResult) -> None:
    _log(syslog.LOG_ERR, f"reap could not end {process.title} (PID {process.pid}): {process.explanation}.")


def _log(priority: int, message: str) -> None:
    """Write to the system log, which is open to any user, with or without a daemon."""
    syslog.openlog(NAME, syslog.LOG_PID, syslog.LOG_DAEMON)
    syslog.syslog(priority, printable(message))
