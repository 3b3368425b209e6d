import argparse
import os
from typing import Any

from watchdogd.cli.options import add_scope, add_setting, config_from, typed
from watchdogd.config import Config, values
from watchdogd.config.settings import SETTINGS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_setting(parser, "--memory-model", "memory_model", "auto|unified|discrete")
    add_setting(parser, "--reserve", "reserve", "SIZE")
    add_setting(parser, "--process-limit", "process_limit", "SIZE")
    add_setting(parser, "--orphan-grace", "orphan_grace_s", "TIME")
    add_setting(parser, "--loader", "loader", "auto|libbpf|bcc|none")
    path: dict[str, Any] = {"type": typed(values.path), "default": argparse.SUPPRESS}
    parser.add_argument("--libcuda", metavar="PATH", action="append", help=SETTINGS["libcuda"].help, **path)
    parser.add_argument("--proc-root", metavar="DIR", help="For tests: read the host's memory from here.", **path)
    add_scope(parser)


def run(arguments: argparse.Namespace, config: Config) -> None:
    from watchdogd.daemon.main import Daemon

    Daemon(config, lambda: config_from(arguments)).run()
    os._exit(0)  # a thread may be stuck in the kernel, on a disk or a worker's lock
