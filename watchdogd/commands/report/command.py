"""`report`: its flags, the choice of what to cover, and saving the file."""

import argparse
import contextlib
import os
import stat
import sys
import time
from pathlib import Path

from watchdogd import NAME
from watchdogd.base.errors import WatchdogError
from watchdogd.base.files import write_atomically
from watchdogd.commands.incidents import add_since, moment, readable
from watchdogd.commands.options import add_value
from watchdogd.commands.report.gather import gather
from watchdogd.commands.report.page import NO_HISTORY, render
from watchdogd.commands.report.redact import redact
from watchdogd.commands.show import find
from watchdogd.config import Config
from watchdogd.evidence.incidents import Incident, withheld

_DAY_S = 86400
_YEAR_9000 = (9000 - 1970) * 365 * _DAY_S  # safely within what datetime takes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    explanation = "An incident or a post-mortem. Default: the latest, unless a time range is given."
    parser.add_argument("id", metavar="ID", nargs="?", help=explanation)
    add_since(parser)
    add_value(parser, "--until", "TIME", moment, "Up to this time.")
    explanation = "Leave out names, paths, command lines and source lines, for a public bug report."
    parser.add_argument("--redact", action="store_true", help=explanation)
    explanation = f"The file to write, or - for standard output. Default: {NAME}-ID.html."
    parser.add_argument("-o", "--output", metavar="FILE", help=explanation)


def run(arguments: argparse.Namespace, config: Config) -> None:
    since = arguments.since
    until = arguments.until
    _check_range(since, until)
    stored = list(readable(config.state_dir))
    has_range = since is not None or until is not None
    focus = None
    if arguments.id is not None:
        focus = find(config.state_dir, arguments.id)
    elif stored and not has_range:
        focus = stored[0]
    elif not has_range:
        text = f"There is no incident, so the report is of the last day. {withheld(config.state_dir)}"
        print(text.rstrip(), file=sys.stderr)
        since = time.time() - _DAY_S
    report = gather(config.state_dir, stored, focus, since, until)
    if report.since >= report.until:
        raise WatchdogError("that time range leaves out the incident", "Give both --since and --until, or neither.")
    if not report.timeline.stretches:
        print(NO_HISTORY, file=sys.stderr)
    if arguments.redact:
        report = redact(report)
    page = render(report).encode()
    if arguments.output == "-":
        sys.stdout.buffer.write(page)
        return
    path = Path(arguments.output or _default_name(focus, arguments.redact))
    _save(path, page, 0o644 if arguments.redact else 0o600)
    print(path)


def _check_range(since: float | None, until: float | None) -> None:
    if until is not None and not 0 < until < _YEAR_9000:
        raise WatchdogError("--until is outside the years 1970 to 9000")
    if since is None:
        return
    if until is None and since >= time.time():
        raise WatchdogError("--since is not before now")
    if until is not None and since >= until:
        raise WatchdogError("--since is not before --until")


def _default_name(focus: Incident | None, redacted: bool) -> str:
    subject = focus.id if focus else "range"
    suffix = "-redacted" if redacted else ""
    return f"{NAME}-{subject}{suffix}.html"


def _id_from(variable: str) -> int:
    """Read a uid or a gid from the environment. Without one, return -1, which chown takes as no change."""
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else -1


def _save(path: Path, page: bytes, mode: int) -> None:
    """Write a new file and rename it into place. An old one might be readable by others, or be a planted link."""
    with contextlib.suppress(FileNotFoundError):
        if not stat.S_ISREG(path.lstat().st_mode):
            raise WatchdogError(f"{path} exists and is not a plain file", "Give --output a file's name, or -.")
    owner = None
    if os.geteuid() == 0:  # under sudo the browser runs as the user, who could not open root's private file
        owner = (_id_from("SUDO_UID"), _id_from("SUDO_GID"))
    try:
        write_atomically(path, page, mode, owner=owner)
    except OSError as error:
        raise WatchdogError(f"cannot write {path}: {error.strerror}", "Choose another --output.") from None
