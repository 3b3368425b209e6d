import argparse
import dataclasses
import json
import re
from pathlib import Path

from watchdogd.base.units import Size, format_size
from watchdogd.commands.options import add_json
from watchdogd.commands.render import print_json, print_table
from watchdogd.config import Config, Selector
from watchdogd.config.reference import commented_config
from watchdogd.config.settings import SETTINGS
from watchdogd.config.values import Limit, Url
from watchdogd.daemon.startup import check_fits
from watchdogd.host.sensors.host import Host


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--example", action="store_true", help="Print a commented config file with the defaults.")
    parser.add_argument("--check", action="store_true", help="Print only what is wrong or doubtful in the file.")
    add_json(parser)


def _plain(value: object, units: bool) -> object:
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
    if isinstance(value, Url):
        return str(value)
    if isinstance(value, tuple):
        return [_plain(item, units) for item in value]
    if dataclasses.is_dataclass(value):
        return {name: _plain(item, units) for name, item in vars(value).items()}
    return value.pattern if isinstance(value, re.Pattern) else str(value) if isinstance(value, Path) else value


def run(arguments: argparse.Namespace, config: Config) -> None:
    if arguments.example:
        return print(commented_config(), end="")
    check_fits(config, Host(config.proc_root).total)
    if arguments.check:
        return None
    values = {
        setting.key: setting.default
        if getattr(config, name) is None
        else _plain(getattr(config, name), not arguments.json)
        for name, setting in SETTINGS.items()
    }
    if arguments.json:
        return print_json(values)
    rows = ((key, v if isinstance(v, str) else json.dumps(v, ensure_ascii=False)) for key, v in values.items())
    return print_table(("KEY", "VALUE"), rows)
