import argparse

from watchdogd.config import DEFAULT_PATH, Config
from watchdogd.install import service
from watchdogd.install.system import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(survives_bad_config=True)


def run(arguments: argparse.Namespace, config: Config) -> None:
    if service.uninstall():
        say(f"Removed the service. The evidence in {config.state_dir} and {DEFAULT_PATH} are kept.")
    else:
        say("The service is not installed.")
