"""`install`: install or upgrade the service, and say how it stands."""

import argparse

from watchdogd import NAME
from watchdogd.commands.install import places, service
from watchdogd.commands.install.system import say
from watchdogd.commands.status import headline
from watchdogd.config import DEFAULT_PATH, Config, load
from watchdogd.protocol.status import Status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    explanation = "Report only: refuse no call and end no process. An upgrade keeps the earlier choice."
    parser.add_argument("--observe", action=argparse.BooleanOptionalAction, help=explanation)


def run(arguments: argparse.Namespace, config: Config) -> None:
    status = service.install(arguments.config, config, arguments.observe)
    installed_config = load(None)
    describe(status, installed_config)


def describe(status: Status, config: Config) -> None:
    """Print the state of a service that has just been installed, and test its gate if the GPU is idle."""
    # Imported late, since the man page and the completions import every command, and this brings in the daemon.
    from watchdogd.commands.doctor.checks import prove_after_install

    say(f"{NAME} {status['version']} is running: {headline(status)}.")
    for problem in status["missing"].values():
        say(problem)
    if places.OBSERVE.exists():
        say(f"It only reports. `sudo {NAME} install --no-observe` lets it act.")
    say(prove_after_install(config))
    say(f"The config is {DEFAULT_PATH}. Try `{NAME} status`.")
