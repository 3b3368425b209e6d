import argparse

from watchdogd.config import Config


def run(arguments: argparse.Namespace, config: Config) -> None:
    from watchdogd.commands.demo.story import play

    play()
