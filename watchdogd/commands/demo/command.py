"""The entry point of `demo`."""

import argparse

from watchdogd.config import Config


def run(arguments: argparse.Namespace, config: Config) -> None:
    # Imported here, because building the full parser imports every command's module.
    from watchdogd.commands.demo.story import play

    play()
