"""`run`: run the daemon in the foreground."""

import argparse
import os
import sys

from watchdogd.commands.options import add_proc_root, add_scope, add_setting, add_value, config_from
from watchdogd.config import Config, values
from watchdogd.config.settings import SETTINGS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_setting(parser, "--memory-model", "memory_model", "auto|unified|discrete")
    add_setting(parser, "--reserve", "reserve", "SIZE")
    add_setting(parser, "--process-limit", "process_limit", "SIZE")
    add_setting(parser, "--orphan-grace", "orphan_grace_s", "TIME")
    add_setting(parser, "--loader", "loader", "auto|libbpf|bcc|none")
    add_setting(parser, "--max-allocations", "max_allocations", "COUNT")
    explanation = SETTINGS["libcuda"].help
    add_value(parser, "--libcuda", "PATH", values.path, explanation, action="append", default=argparse.SUPPRESS)
    add_proc_root(parser)
    add_scope(parser)


def run(arguments: argparse.Namespace, config: Config) -> None:
    # asyncio loads OpenSSL if it can. The daemon never uses it, and would keep its 4 MiB locked in memory.
    sys.modules["ssl"] = None  # type: ignore[assignment]
    from watchdogd.daemon import main

    main.run(config, lambda: config_from(arguments))
    os._exit(0)  # a thread may be stuck in the kernel, on a disk or a worker's lock
