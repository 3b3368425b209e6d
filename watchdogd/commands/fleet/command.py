"""`fleet`: its flags, and the choice of output."""

import argparse
import math
import os
import shutil
import sys
import time
from collections.abc import Sequence

import msgspec

from watchdogd import NAME
from watchdogd.base.errors import WatchdogError
from watchdogd.commands.fleet import ssh, survey, view
from watchdogd.commands.fleet.host import Question
from watchdogd.commands.fleet.reports import HostReport
from watchdogd.commands.incidents import add_since
from watchdogd.commands.options import add_json, add_value, typed
from watchdogd.commands.render import clock, print_json
from watchdogd.config import Config, values

_duration = values.duration(3600, positive=True)  # up to an hour


def _program(text: object) -> str:
    if not str(text).strip():
        raise ValueError("it is empty")
    return str(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    explanation = "As ssh takes it: an alias, user@name or ssh://name:port."
    parser.add_argument("hosts", metavar="HOST", nargs="+", type=typed(ssh.destination), help=explanation)
    parser.add_argument("--watch", action="store_true", help="Keep the view up to date, until Ctrl-C.")
    add_value(parser, "--interval", "TIME", _duration, "The time between updates of --watch.", default="3s")
    add_value(parser, "--timeout", "TIME", _duration, "How long a host may take.", default="10s")
    add_value(parser, "--rows", "N", values.count(0, 100000), "Jobs and incidents shown for each host.", default="3")
    add_since(parser, "7d")
    add_value(parser, "--ssh-config", "FILE", values.path, "For ssh to read in place of its own config.")
    explanation = f"How to run {NAME} on the hosts, such as 'sudo -n {NAME}'."
    add_value(parser, "--remote-command", "COMMAND", _program, explanation, default=NAME)
    add_json(parser)
    parser.epilog = "--state-dir and --runtime-dir name folders on the hosts."


def run(arguments: argparse.Namespace, config: Config) -> int:
    if not shutil.which("ssh"):
        raise WatchdogError("fleet needs `ssh`, which is not in PATH", "Install openssh-client.")
    if arguments.ssh_config:
        arguments.ssh_config.open().close()  # one error, and not one for each host
    question = Question(
        program=arguments.remote_command,
        flags=_folder_flags(arguments),
        since_s=max(0, math.ceil(time.time() - arguments.since)),
        rows=arguments.rows,
        timeout_s=arguments.timeout,
        ssh_config=arguments.ssh_config,
    )
    names = list(dict.fromkeys(arguments.hosts))  # each host once, in the order given
    if arguments.watch:
        _watch(names, question, arguments)
        return 0
    reports = survey.once(names, question)
    if arguments.json:
        print_json(_document(reports))
    else:
        view.print_reports(reports)
    all_answered = all(report.state == "ok" for report in reports)
    return 0 if all_answered else 1


def _folder_flags(arguments: argparse.Namespace) -> tuple[str, ...]:
    """Pass on the folders that were given as flags. The local config says nothing of the hosts' folders."""
    flags = []
    if "state_dir" in arguments:
        flags.append(f"--state-dir={arguments.state_dir}")
    if "runtime_dir" in arguments:
        flags.append(f"--runtime-dir={arguments.runtime_dir}")
    return tuple(flags)


def _watch(names: list[str], question: Question, arguments: argparse.Namespace) -> None:
    if arguments.json:
        survey.watch(names, question, arguments.interval, _print_line)
    elif _can_redraw():
        with view.screen() as redraw:
            survey.watch(names, question, arguments.interval, redraw)
    else:
        survey.watch(names, question, arguments.interval, _print_frame)


def _can_redraw() -> bool:
    return sys.stdout.isatty() and os.environ.get("TERM", "dumb") not in ("dumb", "unknown")


def _document(reports: Sequence[HostReport]) -> dict[str, object]:
    hosts = [msgspec.structs.replace(report, room_limit_title=msgspec.UNSET) for report in reports]
    return {"time": time.time(), "hosts": hosts}


def _print_line(reports: Sequence[HostReport]) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(_document(reports)) + b"\n")
    sys.stdout.buffer.flush()


def _print_frame(reports: Sequence[HostReport]) -> None:
    print(clock(time.time()))
    view.print_reports(reports)
    print(flush=True)
