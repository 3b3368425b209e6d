"""Flags that several commands share, and the config that they add up to."""

import argparse
import dataclasses
import os
import sys
from collections.abc import Callable
from typing import Any

from watchdogd import config
from watchdogd.base.errors import WatchdogError
from watchdogd.base.text import printable
from watchdogd.base.users import user_id
from watchdogd.config import Config, values
from watchdogd.config.lint import probable_mistakes
from watchdogd.config.load import hide_secrets
from watchdogd.config.settings import SETTINGS

RUNTIME_DIR_VARIABLE = "GPU_WATCHDOGD_RUNTIME_DIR"
# These use the config only to find the folders, or to report. A slip in the service's file must not lock users out of
# a daemon that runs on without it.
_REPORTING = (
    "orphans",
    "status",
    "top",
    "snapshot",
    "leaks",
    "incidents",
    "summary",
    "show",
    "report",
    "history",
    "postmortem",
    "exec",
    "fleet",
)
# pause, resume and uninstall must work whatever has gone wrong. For doctor a bad config is a finding, completion may
# run at every login, and demo brings its own.
_SURVIVE_BAD_CONFIG = ("pause", "resume", "uninstall", "doctor", "completion", "demo")
_WARN_OF_DOUBTS = ("config", "install", "notify", "orphans", "reap")
_NEED_SECRETS = ("run", "notify")
_LARGEST_PID = 1 << 22  # the kernel's PID_MAX_LIMIT


def typed(reader: values.Reader) -> Callable[[str], Any]:
    """Make an argparse type of a setting's reader, so that the user sees the reader's own message."""

    def convert(text: str) -> Any:
        try:
            return reader(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


pid = typed(values.count(1, _LARGEST_PID))


def add_value(
    parser: argparse.ArgumentParser, flag: str, metavar: str, read: values.Reader, help: str, **options: Any
) -> None:
    """Add an argument whose value `read` parses. A default given as text is parsed too, and shows in the help."""
    default = options.get("default")
    if isinstance(default, str) and default != argparse.SUPPRESS:
        help += f" Default: {default}."
    parser.add_argument(flag, metavar=metavar, type=typed(read), help=help.replace("%", "%%"), **options)


def add_setting(
    parser: argparse.ArgumentParser, flag: str, name: str, metavar: str, read: values.Reader | None = None
) -> None:
    """Add a flag that overrides the setting `name` of the config file."""
    setting = SETTINGS[name]
    explanation = f"{setting.help} Default: {setting.default}."
    add_value(parser, flag, metavar, read or setting.read, explanation, dest=name, default=argparse.SUPPRESS)


def add_common(parser: argparse.ArgumentParser) -> None:
    """Add the flags that every command takes."""
    add_value(parser, "--config", "FILE", values.path, f"The config file. Default: {config.DEFAULT_PATH}.")
    add_setting(parser, "--state-dir", "state_dir", "DIR", values.path)
    add_setting(parser, "--runtime-dir", "runtime_dir", "DIR", values.path)


def add_proc_root(parser: argparse.ArgumentParser, what: str = "the host's memory") -> None:
    add_value(
        parser, "--proc-root", "DIR", values.path, f"For tests: read {what} from here.", default=argparse.SUPPRESS
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="Print JSON.")


def add_user(parser: argparse.ArgumentParser) -> None:
    add_value(parser, "--user", "USER", lambda name: user_id(str(name)), "Only this user's, by name or id.", dest="uid")


def add_scope(parser: argparse.ArgumentParser) -> None:
    """Add the flags that restrict what a command may touch."""
    explanation = "Probe, hold and signal only this process's descendants, and do no host-wide reclaim."
    parser.add_argument("--only-under", metavar="PID", type=pid, default=argparse.SUPPRESS, help=explanation)
    parser.add_argument("--dry-run", action="store_true", default=argparse.SUPPRESS, help=SETTINGS["dry_run"].help)


def config_from(arguments: argparse.Namespace) -> Config:
    """Load the config file and apply the flags. A command that can do without a bad file gets the defaults."""
    command = arguments.command
    overrides = _overrides(arguments)
    # A file that was only named, perhaps to check it, is left as it is.
    if command == "run" or not arguments.config:
        hide_secrets(arguments.config)
    try:
        loaded = config.load(arguments.config, overrides, command in _NEED_SECRETS, needs_latest=command == "reap")
    except WatchdogError as error:
        if not _can_do_without_file(arguments):
            raise
        if _should_mention(error, arguments):
            print(f"Going on without the config file: {printable(str(error))}", file=sys.stderr)
        return Config(**overrides)
    if command in _WARN_OF_DOUBTS:
        for mistake in probable_mistakes(loaded):
            print(printable(mistake), file=sys.stderr)
    return loaded


def _overrides(arguments: argparse.Namespace) -> dict[str, Any]:
    """Collect the settings that were given as flags or in the environment."""
    given = vars(arguments)
    overrides = {}
    for field in dataclasses.fields(Config):
        if field.name in given:
            value = given[field.name]
            overrides[field.name] = tuple(value) if isinstance(value, list) else value
    if folder := os.environ.get(RUNTIME_DIR_VARIABLE, "").strip():
        overrides.setdefault("runtime_dir", values.path(folder))
    return overrides


def _can_do_without_file(arguments: argparse.Namespace) -> bool:
    if arguments.command in _SURVIVE_BAD_CONFIG:
        return True
    return arguments.command in _REPORTING and not arguments.config


def _should_mention(error: WatchdogError, arguments: argparse.Namespace) -> bool:
    """Tell whether going on without the file is worth a message.

    It is no fault that the default file is root's alone, and it has no public copy until root has loaded it. Only
    `orphans` then gives a poorer answer, since it cannot tell what is protected.
    """
    is_private = isinstance(error.__cause__, PermissionError) and not arguments.config
    return not is_private or arguments.command == "orphans"
