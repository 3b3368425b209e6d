import argparse
import dataclasses
import re
from pathlib import Path

from watchdogd.cli.options import add_json
from watchdogd.cli.render import print_json, print_table
from watchdogd.config import Config, Selector
from watchdogd.config.reference import commented_config
from watchdogd.config.settings import SETTINGS
from watchdogd.units import Size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--example", action="store_true", help="Print a commented config file with the defaults.")
    add_json(parser)


def _plain(value: object) -> object:
    if isinstance(value, Size):
        return f"{value.amount:g}%" if value.percent else int(value.amount)
    if isinstance(value, Selector):
        return f"{value.by} {value.pattern}"
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if dataclasses.is_dataclass(value):
        return {name: _plain(item) for name, item in vars(value).items()}
    return value.pattern if isinstance(value, re.Pattern) else str(value) if isinstance(value, Path) else value


def run(arguments: argparse.Namespace, config: Config) -> None:
    if arguments.example:
        return print(commented_config(), end="")
    values = {
        setting.key: setting.default if getattr(config, name) is None else _plain(getattr(config, name))
        for name, setting in SETTINGS.items()
    }
    return print_json(values) if arguments.json else print_table(("KEY", "*VALUE"), values.items())
