"""Install, upgrade and remove the service. An upgrade that fails is rolled back."""

import contextlib
import fcntl
import importlib.metadata
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import watchdogd
from watchdogd import NAME, __version__
from watchdogd.base.errors import WatchdogError
from watchdogd.commands import completion, manual
from watchdogd.commands.install import places, release, settings, system
from watchdogd.commands.install.changes import Changes, Content
from watchdogd.commands.install.places import SERVICE
from watchdogd.config import Config
from watchdogd.protocol.control import ask_status
from watchdogd.protocol.status import Status

_SHOWN_JOURNAL_LINES = 15  # of a service that did not start


def install(config_file: Path | None, wanted: Config, observe: bool | None) -> Status:
    """Install or upgrade the service, and return the new daemon's status."""
    with _install_lock():
        if _is_packaged():
            return _reconfigure_package(config_file, wanted, observe)

        source = release.running_distribution()
        files, config = settings.prepare(config_file, wanted, observe, places.COMMAND)
        files |= _program_files()
        for path in (places.PYTHON, places.RELEASES, places.COMMAND.parent):
            system.require_root_only(path)
        if _runs_from(places.CURRENT):  # this is the installed copy, so only its settings can have changed
            return apply_and_restart(files, config)
        return _install_release(source, files, config)


@contextlib.contextmanager
def _install_lock() -> Iterator[None]:
    """Check that the service can be changed from here, and keep other installers out meanwhile."""
    if os.geteuid() != 0:
        raise WatchdogError("only root can change the service", "Run this with sudo.")
    if not system.has_systemd():
        raise WatchdogError("systemd is not running here", f"Have your own supervisor start `{NAME} run`.")
    os.umask(0o022)  # every user runs the installed command
    fd = os.open(places.LOCK, os.O_RDWR | os.O_CREAT, 0o600)
    with open(fd) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise WatchdogError("another install or uninstall is running", "Wait for it to end.") from None
        yield


def _is_packaged() -> bool:
    return (places.PACKAGE / "pyvenv.cfg").exists()


def _runs_from(folder: Path) -> bool:
    return Path(watchdogd.__file__).resolve().is_relative_to(folder.resolve())


def _reconfigure_package(config_file: Path | None, wanted: Config, observe: bool | None) -> Status:
    """Apply the settings to a service whose code belongs to the Debian package."""
    if not _runs_from(places.PACKAGE):
        remedy = f"Upgrade it with apt, or change its settings with `sudo {places.PACKAGE_COMMAND} install`."
        raise WatchdogError("this host has the package, which this copy would hide", remedy)
    files, config = settings.prepare(config_file, wanted, observe, places.PACKAGE_COMMAND)
    return apply_and_restart(files, config)


def _program_files() -> dict[Path, Content]:
    """Return the files that go with this version of the code, outside its own folder."""
    files: dict[Path, Content] = {
        places.COMMAND: places.CURRENT / "bin" / NAME,
        places.UNIT: release.shipped(SERVICE).read_bytes(),
        places.CATALOG: release.shipped(places.CATALOG.name).read_bytes(),
        places.MAN_PAGE: manual.man_page().encode(),
    }
    for shell, path in places.COMPLETIONS.items():
        files[path] = completion.script(shell).encode()
    return files


def _install_release(source: importlib.metadata.Distribution, files: dict[Path, Content], config: Config) -> Status:
    """Build a new release and switch to it. The old service runs on until the new copy is built and loads."""
    system.provide_packages()
    systemd_module = system.find_systemd_module()
    system.require_root_only(systemd_module)

    places.RELEASES.mkdir(parents=True, exist_ok=True)
    previous = places.RELEASES / places.CURRENT.resolve().name
    folder = Path(tempfile.mkdtemp(prefix=f"{__version__}-", dir=places.RELEASES))
    try:
        folder.chmod(0o755)
        system.say(f"Building {folder}.")
        release.build(source, folder, systemd_module)
        # The host may be about to crash. The link must not reach the disk before the files do.
        system.run("write to the disk", "sync", "--file-system", folder)
        status = apply_and_restart({places.CURRENT: folder, **files}, config)
    except BaseException:
        shutil.rmtree(folder)
        raise

    # The previous release stays, since jobs under `exec` may still be running from it.
    for unused in set(places.RELEASES.iterdir()) - {folder, previous}:
        shutil.rmtree(unused)
    return status


def is_active() -> bool:
    return system.attempt("systemctl", "is-active", SERVICE).succeeded


def apply_and_restart(files: dict[Path, Content], config: Config) -> Status:
    """Write the files, restart the service and return its status. On any failure, restore the files and the service."""
    was_enabled = system.attempt("systemctl", "is-enabled", SERVICE).succeeded
    was_active = is_active()
    changes = Changes()
    try:
        for path, content in files.items():
            changes.put(path, content)
        for folder in settings.extra_folders(config):
            folder.mkdir(parents=True, exist_ok=True)
        system.run("update the journal's catalog", "journalctl", "--update-catalog")
        system.run("enable the service", "systemctl", "enable", SERVICE)  # this also reloads the unit
        system.say("Starting the service.")
        if not system.attempt("systemctl", "restart", SERVICE).succeeded:
            _show_journal()
            outcome = "The previous version is back." if was_active else "Nothing was changed."
            raise WatchdogError("the new service did not start", outcome)
        return ask_status(config.runtime_dir)
    except BaseException:
        _roll_back(changes, was_enabled, was_active)
        raise


def _show_journal() -> None:
    journal = system.attempt("journalctl", "--unit", SERVICE, f"--lines={_SHOWN_JOURNAL_LINES}", "--output=cat")
    system.say(journal.output)


def _roll_back(changes: Changes, was_enabled: bool, was_active: bool) -> None:
    # These two come first, since they need the new unit file.
    if not was_active:
        system.attempt("systemctl", "stop", SERVICE)
    if not was_enabled:
        system.attempt("systemctl", "disable", SERVICE)
    changes.undo()
    system.attempt("journalctl", "--update-catalog")
    system.attempt("systemctl", "daemon-reload")
    if was_active:
        system.run("restart the previous version", "systemctl", "restart", SERVICE)


def uninstall(config: Config) -> bool:
    """Remove the service, and say whether there was one. The config, the evidence and an operator's drop-ins stay."""
    with _install_lock():
        if _is_packaged():
            remedy = f"Run `sudo apt remove {NAME}`, which keeps the config and the evidence."
            raise WatchdogError("the service belongs to a package", remedy)
        if not places.UNIT.exists() and not places.HOME.exists():
            return False
        if places.UNIT.exists():
            system.run("stop the service", "systemctl", "disable", "--now", SERVICE)
        for path in (places.UNIT, places.OBSERVE, places.FOLDERS, places.CATALOG, *places.MANUALS):
            path.unlink(missing_ok=True)
        remove_metrics(config)
        if command_links_into(places.HOME):
            places.COMMAND.unlink()
        with contextlib.suppress(OSError):  # it may hold an operator's drop-ins
            places.OBSERVE.parent.rmdir()
        system.run("reload systemd", "systemctl", "daemon-reload")
        system.attempt("systemctl", "reset-failed", SERVICE)
        system.run("update the journal's catalog", "journalctl", "--update-catalog")
        if places.HOME.exists():
            shutil.rmtree(places.HOME)
        return True


def command_links_into(path: Path) -> bool:
    """Say whether the command in /usr/local/bin is a link to this path, or to something under it."""
    return places.COMMAND.is_symlink() and places.COMMAND.readlink().is_relative_to(path)


def remove_metrics(config: Config) -> None:
    """Remove the metrics' text file, whose last figures node_exporter would otherwise serve for ever."""
    if config.metrics_textfile:
        config.metrics_textfile.unlink(missing_ok=True)
