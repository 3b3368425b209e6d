import argparse
import sys

from watchdogd import NAME
from watchdogd.base.text import printable
from watchdogd.base.units import format_size
from watchdogd.commands.options import add_json, add_proc_root, add_scope, add_value
from watchdogd.commands.reap import survey, targets
from watchdogd.commands.reap.plan import Planner
from watchdogd.commands.reap.report import ENDED, SURVIVED, WOULD_END, Fate, GpuResult, Report
from watchdogd.commands.reap.sweep import Sweep
from watchdogd.commands.render import print_json, print_table
from watchdogd.config import Config, values
from watchdogd.host.actions.scope import Scope
from worker_shim import visible


def _gpu_list(text: str) -> str:
    if not visible.parse(text):
        raise ValueError("the list is empty")
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--all", action="store_true", help="End every job on the GPUs, as at the start of a CI job.")
    explanation = f"Indices, UUIDs or MIG names, with commas. Default: {visible.VARIABLE}, or else all."
    add_value(parser, "--gpus", "LIST", _gpu_list, explanation)
    explanation = "With --all, also end a holder's ancestors whose command line matches. May be repeated."
    add_value(parser, "--orchestrator", "REGEX", values.expression, explanation, action="append", default=[])
    explanation = "With --all, a GPU is clean when less than this is in use."
    add_value(parser, "--clean-below", "SIZE", values.size, explanation, default="10%")
    add_value(parser, "--timeout", "TIME", values.duration(), "How long to keep trying.", default="100s")
    add_proc_root(parser)
    add_scope(parser)
    add_json(parser)


def _note(message: str) -> None:
    print(f"{NAME}: {printable(message)}", file=sys.stderr)


def run(arguments: argparse.Namespace, config: Config) -> int:
    scope, found = Scope(config.only_under), survey.take(config)
    chosen = targets.choose(arguments.gpus, found) if found.has_gpu else None
    if not chosen or not (chosen.choices or chosen.everything):
        why = f"{visible.VARIABLE} is empty, so it selects no GPU" if chosen else "This host has no NVIDIA GPU"
        if arguments.json:
            print_json(Report(True, config.dry_run))
        print(f"{why}. There is nothing to reap.", file=sys.stderr if arguments.json else sys.stdout)
        return 0
    if arguments.all and not chosen.named:
        _note(f"warning: neither --gpus nor {visible.VARIABLE} is set, so every GPU is a target.")
    if found.reading.error:
        _note(f"NVML is unavailable ({found.reading.error}), so holders are found by their descriptors.")
    planner = Planner(config, scope, chosen, arguments.all, arguments.orchestrator)
    report = Sweep(planner, arguments.clean_below, arguments.timeout, _note).run(found)
    if arguments.json:
        print_json(report)
    else:
        _print(report, arguments.all)
    return 0 if report.clean else 1


def _print(report: Report, everything: bool) -> None:
    print(f"Driver {report.driver or 'unknown'}, {report.memory_model} memory")
    for gpu in report.gpus:
        after = "" if report.dry_run else f" before, {_amount(gpu.after_bytes, gpu)} after"
        print(printable(f"{gpu.label}: {_amount(gpu.before_bytes, gpu)} in use{after}"))
    if report.processes:
        print()
        print_table((">PID", "NAME", "USER", "ROLE", ">GPU", "OUTCOME"), map(_row, report.processes))
    print()
    if not report.clean:
        for gpu in report.gpus:
            if gpu.cause:
                print(printable(f"{gpu.label} is not clean: {gpu.explanation}. {gpu.remedy}"))
        for remedy in dict.fromkeys(fate.remedy for fate in report.processes if fate.remedy):
            print(f"PID {', '.join(str(fate.pid) for fate in report.processes if fate.remedy == remedy)}: {remedy}")
    for doubt in report.doubtful:
        print(printable(f"Doubtful, and so left alone: {doubt.title} (PID {doubt.pid}): {doubt.reason}."))
    if report.dry_run:
        print("Dry run: nothing was touched.")
    if doomed := sum(fate.outcome == WOULD_END for fate in report.processes):
        print("1 process would be ended." if doomed == 1 else f"{doomed} processes would be ended.")
    elif everything:
        print("Clean." if report.clean else "Dirty.")
    elif not report.processes:
        print("There are no orphans.")
    elif not report.dry_run:
        print(_verdict_on_orphans(report))


def _verdict_on_orphans(report: Report) -> str:
    if not report.clean:
        return "Dirty: orphans remain."
    if any(fate.outcome == SURVIVED for fate in report.processes):
        return "Clean: only protected orphans remain."
    return "Clean: the orphans are gone."


def _amount(size: int | None, gpu: GpuResult) -> str:
    if size is None or not gpu.total_bytes:
        return "an unknown amount"
    return f"{format_size(size)} ({size / gpu.total_bytes:.1%})"


def _row(fate: Fate) -> tuple[object, ...]:
    outcome = {
        ENDED: f"ended on {fate.signal}" if fate.signal else "ended by itself",
        WOULD_END: "would be ended",
        SURVIVED: f"survived: {fate.explanation}",
    }[fate.outcome] + ", after MPS let it go" * fate.mps_detached
    size = format_size(fate.gpu_bytes) if fate.gpu_bytes else None
    return fate.pid, fate.title or None, fate.user or None, fate.role, size, outcome
