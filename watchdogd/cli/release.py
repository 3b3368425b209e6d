import argparse
import sys

from watchdogd.actions.release import release_after_exit
from watchdogd.config import Config
from watchdogd.daemon.startup import claim


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(survives_bad_config=True)


def run(arguments: argparse.Namespace, config: Config) -> None:
    claim(config.runtime_dir, "--runtime-dir")  # a live daemon's holds are its own to release
    if count := release_after_exit(config.runtime_dir):
        print(f"Resumed {count} process{'es' * (count != 1)}.", file=sys.stderr)
