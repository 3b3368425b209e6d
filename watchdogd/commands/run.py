"""`run`: run the daemon in the foreground."""

import argparse
import os
import sys

from watchdogd.commands.options import add_proc_root, add_scope, add_setting, add_value, config_from
from watchdogd.config import Config, values
from watchdogd.config.settings import SETTINGS

# asyncio and msgspec load these if they can. The daemon has no use for them, and would keep 4 MiB and 0.3 MiB locked.
UNWANTED_MODULES = ("ssl", "typing_extensions")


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
    for name in UNWANTED_MODULES:
        sys.modules[name] = None  # type: ignore[assignment]
    from watchdogd.daemon import main

    main.run(config, lambda: config_from(arguments))
    os._exit(0)  # a thread may be stuck in the kernel, on a disk or a worker's lock
