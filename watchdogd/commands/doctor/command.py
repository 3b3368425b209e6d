import argparse
import collections
import shutil
import sys
import textwrap

from rich.console import Console
from rich.text import Text

from watchdogd.base.text import printable
from watchdogd.commands.doctor.findings import Finding
from watchdogd.commands.options import add_json, add_proc_root, add_value
from watchdogd.commands.render import print_json
from watchdogd.config import Config, values

_STYLES = {"ok": "green", "warn": "yellow", "fail": "bold red", "skip": "dim"}
_INDENT = 17


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_json(parser)
    add_value(parser, "--timeout", "TIME", _timeout, "How long a check may take.", default="15s")
    add_proc_root(parser, "the host")


def _timeout(text: str) -> float:
    if not (seconds := float(values.duration(3600)(text))):
        raise ValueError("it must be longer than 0s")
    return seconds


def run(arguments: argparse.Namespace, config: Config) -> int:
    from watchdogd.commands.doctor.checks import examine
    from watchdogd.commands.doctor.facts import gather
    from watchdogd.commands.doctor.hardware import hardware_report

    facts = gather(config, arguments.config, arguments.timeout)
    findings = {}
    for name, finding in examine(facts):
        findings[name] = finding
        if not arguments.json:
            _show(name, finding)
    counts = collections.Counter(finding.status for finding in findings.values())
    if arguments.json:
        checks = [{"name": name} | finding.published() for name, finding in findings.items()]
        hardware = hardware_report(facts, findings["driver"].figures)
        print_json({"ok": not counts["fail"], "hardware": hardware, "checks": checks})
    else:
        print(f"\n{counts['ok']} ok, {counts['warn']} to look at, {counts['fail']} failed, {counts['skip']} skipped.")
    return 1 if counts["fail"] else 0


def _show(name: str, finding: Finding) -> None:
    width = max(30, min(120, shutil.get_terminal_size().columns) - _INDENT)
    lines = [
        line
        for text in filter(None, (finding.detail, finding.remedy and f"-> {finding.remedy}"))
        for line in textwrap.wrap(printable(text), width, break_long_words=False, break_on_hyphens=False)
    ]
    body = f"\n{' ' * _INDENT}".join(lines)
    Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 1000).print(
        Text.assemble((f"{finding.status:<6}", _STYLES[finding.status]), f"{name:<11}{body}"), soft_wrap=True
    )
