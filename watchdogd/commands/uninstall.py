"""`uninstall`: remove the service, and keep the config and the evidence."""

import argparse

from watchdogd.commands.install import service
from watchdogd.commands.install.system import say
from watchdogd.config import DEFAULT_PATH, Config


def run(arguments: argparse.Namespace, config: Config) -> None:
    if service.uninstall(config):
        say(f"Removed the service. Kept: the config, {DEFAULT_PATH}, and the evidence in {config.state_dir}.")
    else:
        say("The service is not installed.")
