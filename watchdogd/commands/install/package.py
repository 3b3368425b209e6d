"""The Debian package's own steps, which its maintainer scripts run as `python -m`. debhelper's snippets do the rest.

On a host that `install` set up, the package takes over the config, the evidence and the choice to observe.
"""

import contextlib
import os
import shutil
import sys
from pathlib import Path

from watchdogd import NAME
from watchdogd.base.errors import WatchdogError
from watchdogd.commands.install import places, service, settings, system
from watchdogd.commands.install.changes import Content, put
from watchdogd.commands.install.command import describe
from watchdogd.config import load
from watchdogd.config.load import hide_secrets
from watchdogd.protocol.control import OtherRelease, ask_status


def configure() -> None:
    """Write the config and the drop-ins, and take over from a copy that `install` made."""
    files, config = settings.prepare(None, load(None), None, places.PACKAGE_COMMAND)
    _delete_replaced_releases()
    takes_over = places.CURRENT.is_symlink()
    if takes_over:
        outcome = "stays masked" if _is_masked() else "will be enabled and started"
        system.say(f"Taking over from the copy in {places.HOME}. The service {outcome}.")
        files |= _takeover_changes()

    # To debhelper a takeover is a first install, so it would leave the old daemon running.
    # systemd is looked for first, since in a chroot systemctl calls every unit active.
    if takes_over and system.has_systemd() and service.is_active():
        service.apply_and_restart(files, config)
    else:
        for path, content in files.items():
            put(path, content)
        hide_secrets()  # users need the config's public copy, even if the service may not start
    put(places.CURRENT, None)  # last, so that a takeover that was cut off is done again


def _is_masked() -> bool:
    """Say whether the operator has masked the unit, which makes its file a link to /dev/null."""
    return places.UNIT.is_symlink()


def _takeover_changes() -> dict[Path, Content]:
    """Return the changes that keep the files of `install` from hiding the package's unit, command and manuals."""
    files: dict[Path, Content] = dict.fromkeys((places.ENABLED, *places.MANUALS))
    if not _is_masked():
        files[places.UNIT] = None
    if service.command_links_into(places.HOME):
        files[places.COMMAND] = places.PACKAGE_COMMAND  # operators' own units name this path
    return files


def _delete_replaced_releases() -> None:
    """Delete what `install` built, if an earlier run took over from it.

    The run that takes over keeps it, since jobs under `exec` may still be running from it.
    """
    if places.HOME.exists() and not places.CURRENT.is_symlink():
        shutil.rmtree(places.HOME)


def report() -> None:
    """Say whether the service runs, which debhelper does not. It is no error if not: policy-rc.d may forbid a start."""
    try:
        config = load(None)
        status = ask_status(config.runtime_dir)
        describe(status, config)
    except OtherRelease as error:
        system.say(f"{NAME}: {error}")
    except (WatchdogError, OSError):
        system.say(f"{NAME} is not running, so nothing guards this host. See `systemctl status {NAME}`.")


def remove() -> None:
    """Remove the files that dpkg does not know of, but for the config and the evidence."""
    if service.command_links_into(places.PACKAGE_COMMAND):
        places.COMMAND.unlink()
    _delete_replaced_releases()
    with contextlib.suppress(WatchdogError):  # a bad config must not keep the package here
        service.remove_metrics(load(None))


def main() -> None:
    steps = {"configure": configure, "report": report, "remove": remove}
    step = steps[sys.argv[1]]
    os.umask(0o022)
    try:
        step()
    except (WatchdogError, OSError) as error:
        system.say(f"{NAME}: {error}")
        sys.exit(1)


if __name__ == "__main__":
    main()
