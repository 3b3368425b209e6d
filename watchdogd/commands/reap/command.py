"""The flags of `reap`, and its steps from the first survey to the exit status."""

import argparse
import sys

from watchdogd.commands.options import add_json, add_proc_root, add_scope, add_value
from watchdogd.commands.reap.plan import Planner
from watchdogd.commands.reap.report import Report, note, print_report
from watchdogd.commands.reap.survey import take_survey
from watchdogd.commands.reap.sweep import Sweep
from watchdogd.commands.reap.targets import choose_targets
from watchdogd.commands.render import print_json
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


def run(arguments: argparse.Namespace, config: Config) -> int:
    scope = Scope(config.only_under)
    survey = take_survey(config)
    if not survey.has_gpu:
        _print_nothing_to_reap("This host has no NVIDIA GPU", arguments, config)
        return 0
    targets = choose_targets(arguments.gpus, survey)
    if not targets.choices and not targets.all_gpus:
        _print_nothing_to_reap(f"{visible.VARIABLE} is empty, so it selects no GPU", arguments, config)
        return 0
    if arguments.all and not targets.named:
        note(f"warning: neither --gpus nor {visible.VARIABLE} is set, so every GPU is a target.")
    if survey.reading.error:
        note(f"NVML is unavailable ({survey.reading.error}), so holders are found by their descriptors.")

    planner = Planner(config, scope, targets, arguments.all, arguments.orchestrator)
    report = Sweep(planner, survey, arguments.clean_below, arguments.timeout).run()
    if arguments.json:
        print_json(report)
    else:
        print_report(report, arguments.all)
    return 0 if report.clean else 1


def _print_nothing_to_reap(why: str, arguments: argparse.Namespace, config: Config) -> None:
    message = f"{why}. There is nothing to reap."
    if arguments.json:
        print_json(Report(clean=True, dry_run=config.dry_run))
        print(message, file=sys.stderr)
    else:
        print(message)
