"""The `doctor` command: its flags, and its report as text or as JSON."""

import argparse
import collections
import os
import shutil
import sys
import textwrap

import msgspec
from rich.console import Console
from rich.text import Text

from watchdogd import __version__
from watchdogd.base.text import printable
from watchdogd.commands.doctor.facts import Facts, gather
from watchdogd.commands.doctor.findings import Figures, Finding
from watchdogd.commands.options import add_json, add_proc_root, add_value
from watchdogd.commands.render import print_json
from watchdogd.config import Config, values
from watchdogd.host.sensors.host import Host

_LONGEST_TIMEOUT_S = 3600
_STYLES = {"ok": "green", "warn": "yellow", "fail": "bold red", "skip": "dim"}
# Widths in columns. A row is the status, the check's name, and then its text, wrapped.
_STATUS_WIDTH = 6
_NAME_WIDTH = 11
_INDENT = _STATUS_WIDTH + _NAME_WIDTH
_NARROWEST_TEXT = 30
_WIDEST_ROW = 120
_PIPE_WIDTH = 1000  # more than any row, so that rich leaves the rows of a pipe alone


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_json(parser)
    add_value(parser, "--timeout", "TIME", _parse_timeout, "How long a check may take.", default="15s")
    add_proc_root(parser, "the host")


def _parse_timeout(text: str) -> float:
    parse = values.duration(_LONGEST_TIMEOUT_S)
    seconds = float(parse(text))
    if seconds == 0:
        raise ValueError("it must be longer than 0s")
    return seconds


def run(arguments: argparse.Namespace, config: Config) -> int:
    # Imported late, since the man page and the completions import every command, and this brings in the daemon.
    from watchdogd.commands.doctor.checks import examine
    from watchdogd.commands.doctor.proof import is_proven

    facts = gather(config, arguments.config, arguments.timeout)
    findings = {}
    for name, finding in examine(facts):
        findings[name] = finding
        if not arguments.json:
            _print_finding(name, finding)

    counts = collections.Counter(finding.status for finding in findings.values())
    passed = counts["fail"] == 0
    if arguments.json:
        checks = [{"name": name} | finding.published() for name, finding in findings.items()]
        hardware = _hardware_report(facts, findings["driver"].figures, is_proven(facts))
        print_json({"ok": passed, "hardware": hardware, "checks": checks})
    else:
        print(f"\n{counts['ok']} ok, {counts['warn']} to look at, {counts['fail']} failed, {counts['skip']} skipped.")
    return 0 if passed else 1


def _print_finding(name: str, finding: Finding) -> None:
    row_width = min(_WIDEST_ROW, shutil.get_terminal_size().columns)
    text_width = max(_NARROWEST_TEXT, row_width - _INDENT)
    paragraphs = [finding.detail]
    if finding.remedy:
        paragraphs.append(f"-> {finding.remedy}")
    lines = []
    for paragraph in paragraphs:
        lines += textwrap.wrap(printable(paragraph), text_width, break_long_words=False, break_on_hyphens=False)
    line_break = "\n" + " " * _INDENT

    row = Text()
    row.append(finding.status.ljust(_STATUS_WIDTH), _STYLES[finding.status])
    row.append(name.ljust(_NAME_WIDTH))
    row.append(line_break.join(lines))
    width = None if sys.stdout.isatty() else _PIPE_WIDTH
    console = Console(markup=False, emoji=False, highlight=False, width=width)
    console.print(row, soft_wrap=True)


def _hardware_report(facts: Facts, figures: Figures | None, proven_on_record: bool) -> dict[str, object]:
    """Describe the host for a bug report. Each field is chosen here, and none names a host, user, job or serial."""
    gate_method = None
    if figures and figures.gate_method:
        gate_method = figures.gate_method
    elif facts.daemon:
        gate_method = facts.daemon["gate"]["method"]

    proven = proven_on_record
    if figures and figures.passed is not None:
        proven = figures.passed

    return {
        "version": __version__,
        "kernel": os.uname().release,
        "architecture": os.uname().machine,
        "page_bytes": os.sysconf("SC_PAGE_SIZE"),
        "ram_bytes": Host(facts.config.proc_root).total,
        "driver": facts.nvml.driver or None,
        "gpus": [{"name": device.name, "total_bytes": device.total_bytes} for device in facts.nvml.devices],
        "memory_model": "unified" if facts.unified else "discrete",
        "gate_method": gate_method,
        "proven": proven,
        "proof": msgspec.to_builtins(figures),
    }
