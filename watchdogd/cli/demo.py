import argparse

from watchdogd.config import Config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(survives_bad_config=True)  # it brings its own config and folders


def run(arguments: argparse.Namespace, config: Config) -> None:
    from watchdogd.demo.story import play

    play()
