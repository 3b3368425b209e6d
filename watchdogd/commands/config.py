"""`config`: check the config file, and print the settings that are in force."""

import argparse
import dataclasses
import json
import os
import re
import sys
from pathlib import Path

from watchdogd.base.errors import WatchdogError
from watchdogd.base.units import Size, format_size
from watchdogd.commands.options import add_json
from watchdogd.commands.render import print_json, print_table
from watchdogd.config import DEFAULT_PATH, Config, Selector
from watchdogd.config.reference import commented_config
from watchdogd.config.settings import SETTINGS
from watchdogd.config.values import Limit, Url
from watchdogd.daemon.outbox.delivery import unreadable_urls
from watchdogd.daemon.startup import check_fits_host


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--example", action="store_true", help="Print a commented config file with the defaults.")
    parser.add_argument("--check", action="store_true", help="Print only what is wrong or doubtful in the file.")
    add_json(parser)


def run(arguments: argparse.Namespace, config: Config) -> None:
    if arguments.check:
        _require_readable(arguments.config or DEFAULT_PATH)
    if arguments.example:
        print(commented_config(), end="")
        return
    check_fits_host(config)
    if arguments.check:
        for message in unreadable_urls(config.notify_urls):
            print(message, file=sys.stderr)
        return
    if arguments.json:
        print_json(_settings(config, units=False))
        return
    rows = []
    for key, value in _settings(config, units=True).items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        rows.append((key, text))
    print_table(("KEY", "VALUE"), rows)


def _require_readable(source: Path) -> None:
    """Refuse to vouch for a file when only its public copy was loaded."""
    if source.exists() and not os.access(source, os.R_OK, effective_ids=True):
        raise WatchdogError(f"cannot check {source}: this user may read only its public copy", "Run as root.")


def _settings(config: Config, units: bool) -> dict[str, object]:
    """Map each key of the config file to its value in force."""
    settings = {}
    for name, setting in SETTINGS.items():
        value = getattr(config, name)
        settings[setting.key] = setting.default if value is None else _plain(value, units)
    return settings


def _plain(value: object, units: bool) -> object:
    """Convert a setting's value to what JSON can hold. With `units`, sizes and durations become text."""
    if isinstance(value, Size) and value.percent:
        return f"{value.amount:g}%"
    if isinstance(value, Size):
        return format_size(value.amount) if units else int(value.amount)
    if isinstance(value, float) and units:
        return f"{value:g} s"
    if isinstance(value, Selector):
        return f"{value.by} {value.pattern}"
    if isinstance(value, Limit) and value.size is None:
        return {"selector": _plain(value.selector, units), "size": "none"}
    if isinstance(value, Url | Path):
        return str(value)
    if isinstance(value, re.Pattern):
        return value.pattern
    if isinstance(value, tuple):
        return [_plain(item, units) for item in value]
    if dataclasses.is_dataclass(value):
        return {name: _plain(item, units) for name, item in vars(value).items()}
    return value
