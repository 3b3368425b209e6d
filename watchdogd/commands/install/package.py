"""The Debian package's own steps, which its maintainer scripts run as `python -m`. debhelper's snippets do the rest."""

import contextlib
import os
import shutil
import sys
from pathlib import Path

from watchdogd import NAME
from watchdogd.base.errors import WatchdogError
from watchdogd.commands.install import manuals, places, service, system
from watchdogd.commands.install.changes import Content, put
from watchdogd.commands.install.command import describe
from watchdogd.config import load
from watchdogd.config.load import protect
from watchdogd.protocol.control import ask_status


def _takeover() -> dict[Path, Content]:
    """What `install` left would hide the package's unit, command and manuals."""
    files: dict[Path, Content] = dict.fromkeys((places.ENABLED, *manuals.PATHS))
    if not places.UNIT.is_symlink():  # the operator's mask
        files[places.UNIT] = None
    if places.COMMAND.is_symlink() and places.COMMAND.readlink().is_relative_to(places.HOME):
        files[places.COMMAND] = places.PACKAGE_COMMAND  # operators' own units name this path
    return files


def _delete_old_copies() -> None:
    if places.HOME.exists() and not places.CURRENT.is_symlink():
        shutil.rmtree(places.HOME)


def configure() -> None:
    files, config = service.configured(None, load(None), None, places.PACKAGE_COMMAND)
    _delete_old_copies()  # not in the run that takes over, since jobs under `exec` may still be running from one
    if takes_over := places.CURRENT.is_symlink():
        outcome = "stays masked" if places.UNIT.is_symlink() else "will be enabled and started"
        system.say(f"Taking over from the copy in {places.HOME}. The service {outcome}.")
        files |= _takeover()
    # To debhelper this is a first install, so it would leave the old daemon running. In a chroot any unit is "active".
    if takes_over and system.has_systemd() and system.attempt("systemctl", "is-active", places.SERVICE)[0]:
        service.switch(files, config)
    else:
        for path, content in files.items():
            put(path, content)
        protect()  # users need the public copy even if the service may not start
    put(places.CURRENT, None)  # last, so that a takeover that was cut off is done again


def report() -> None:
    """debhelper says nothing of a service that did not start. That is no failure: policy-rc.d may forbid it."""
    try:
        config = load(None)
        describe(ask_status(config.runtime_dir), config)
    except (WatchdogError, OSError):
        system.say(f"{NAME} is not running, so nothing guards this host. See `systemctl status {NAME}`.")


def remove() -> None:
    if places.COMMAND.is_symlink() and places.COMMAND.readlink() == places.PACKAGE_COMMAND:
        places.COMMAND.unlink()
    _delete_old_copies()
    with contextlib.suppress(WatchdogError):  # a bad config must not keep the package here
        service.remove_metrics(load(None))


if __name__ == "__main__":
    os.umask(0o022)
    try:
        {"configure": configure, "report": report, "remove": remove}[sys.argv[1]]()
    except (WatchdogError, OSError) as error:
        system.say(f"{NAME}: {error}")
        sys.exit(1)
