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
from watchdogd.config.doubts import doubts
from watchdogd.config.load import protect
from watchdogd.config.settings import SETTINGS

RUNTIME_DIR_VARIABLE = "GPU_WATCHDOGD_RUNTIME_DIR"
_CLIENTS = (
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
# The first four must work whatever has gone wrong. For doctor a bad config is a finding, completion may run at every
# login, and demo brings its own.
_SURVIVE_BAD_CONFIG = ("pause", "resume", "uninstall", "doctor", "completion", "demo")


def typed(reader: values.Reader) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            return reader(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


pid = typed(values.count(1, 1 << 22))


def add_value(
    parser: argparse.ArgumentParser, flag: str, metavar: str, read: values.Reader, help: str, **options: Any
) -> None:
    """A default that is given as text goes through `read`, and shows in the help."""
    if isinstance(default := options.get("default"), str) and default != argparse.SUPPRESS:
        help += f" Default: {default}."
    parser.add_argument(flag, metavar=metavar, type=typed(read), help=help.replace("%", "%%"), **options)


def add_setting(
    parser: argparse.ArgumentParser, flag: str, name: str, metavar: str, read: values.Reader | None = None
) -> None:
    setting = SETTINGS[name]
    explanation = f"{setting.help} Default: {setting.default}."
    add_value(parser, flag, metavar, read or setting.read, explanation, dest=name, default=argparse.SUPPRESS)


def add_common(parser: argparse.ArgumentParser) -> None:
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
    explanation = "Probe, hold and signal only this process's descendants, and do no host-wide reclaim."
    parser.add_argument("--only-under", metavar="PID", type=pid, default=argparse.SUPPRESS, help=explanation)
    parser.add_argument("--dry-run", action="store_true", default=argparse.SUPPRESS, help=SETTINGS["dry_run"].help)


def config_from(arguments: argparse.Namespace) -> Config:
    names = {field.name for field in dataclasses.fields(Config)}
    given: dict[str, Any] = {
        k: tuple(v) if isinstance(v, list) else v for k, v in vars(arguments).items() if k in names
    }
    if folder := os.environ.get(RUNTIME_DIR_VARIABLE, "").strip():
        given.setdefault("runtime_dir", values.path(folder))
    # A file that was only named, perhaps to check it, is left as it is.
    if arguments.command == "run" or not arguments.config:
        protect(arguments.config)
    try:
        needs_secrets = arguments.command in ("run", "notify")
        loaded = config.load(arguments.config, given, needs_secrets, needs_latest=arguments.command == "reap")
    except WatchdogError as error:
        # A slip in the service's file, or its mode, must not lock users out of a daemon that runs on without it.
        only_finds_folders = arguments.command in _CLIENTS and not arguments.config
        # That file is root's alone, and has no public copy until root has loaded it. `orphans` then says less.
        is_private = isinstance(error.__cause__, PermissionError) and not arguments.config
        is_lesser = is_private and arguments.command == "orphans"
        if not (only_finds_folders or is_lesser or arguments.command in _SURVIVE_BAD_CONFIG):
            raise
        if is_lesser or not is_private:
            print(f"Going on without the config file: {printable(str(error))}", file=sys.stderr)
        return Config(**given)
    source = arguments.config or config.DEFAULT_PATH
    if getattr(arguments, "check", False) and source.exists() and not os.access(source, os.R_OK, effective_ids=True):
        raise WatchdogError(f"cannot check {source}: this user may read only its public copy", "Run as root.")
    for doubt in doubts(loaded) if arguments.command in ("config", "install", "notify", "orphans", "reap") else ():
        print(printable(doubt), file=sys.stderr)
    return loaded
