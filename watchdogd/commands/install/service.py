"""Installing, upgrading and removing the service."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import watchdogd
from watchdogd import NAME, __version__
from watchdogd.base.errors import WatchdogError
from watchdogd.commands.install import manuals, places, release, settings, system
from watchdogd.commands.install.changes import Changes, Content
from watchdogd.commands.install.places import SERVICE
from watchdogd.config import DEFAULT_PATH, Config, privacy
from watchdogd.config.load import protect
from watchdogd.protocol.control import ask_status
from watchdogd.protocol.status import Status


@contextlib.contextmanager
def _sole_installer() -> Iterator[None]:
    if os.geteuid():
        raise WatchdogError("only root can change the service", "Run this with sudo.")
    if not system.has_systemd():
        raise WatchdogError("systemd is not running here", f"Have your own supervisor start `{NAME} run`.")
    os.umask(0o022)
    with open(os.open(places.LOCK, os.O_RDWR | os.O_CREAT, 0o600)) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise WatchdogError("another install or uninstall is running", "Wait for it to end.") from None
        yield


def _is_packaged() -> bool:
    return (places.PACKAGE / "pyvenv.cfg").exists()


def _runs_from(folder: Path) -> bool:
    return Path(watchdogd.__file__).resolve().is_relative_to(folder.resolve())


def configured(
    config_file: Path | None, wanted: Config, observe: bool | None, command: Path
) -> tuple[dict[Path, Content], Config]:
    """The files that follow from the operator's choices, however the code came here. A config is never rewritten.

    One that an earlier release left open to other users is closed, before anyone types a URL into it.
    """
    installed = DEFAULT_PATH.read_bytes() if DEFAULT_PATH.exists() else None
    text, config = settings.choose(config_file, wanted, installed)
    for path in (DEFAULT_PATH, config.state_dir, config.runtime_dir):
        system.require_root_only(path)
    observing = places.OBSERVE.exists() if observe is None else observe
    files: dict[Path, Content] = {
        places.FOLDERS: settings.folders_drop_in(config),
        places.OBSERVE: settings.observe_drop_in(command) if observing else None,
    }
    if installed is None:
        files[DEFAULT_PATH] = text
    else:
        with DEFAULT_PATH.open("rb") as file, contextlib.suppress(OSError):  # it may be on a read-only mount
            privacy.close(file.fileno())
        protect(DEFAULT_PATH)
    return files, config


def install(config_file: Path | None, wanted: Config, observe: bool | None) -> Status:
    """Returns the new daemon's status. The old service runs on until the new copy is built and loads."""
    with _sole_installer():
        if _is_packaged():
            if not _runs_from(places.PACKAGE):
                remedy = f"Upgrade it with apt, or change its settings with `sudo {places.PACKAGE_COMMAND} install`."
                raise WatchdogError("this host has the package, which this copy would hide", remedy)
            return switch(*configured(config_file, wanted, observe, places.PACKAGE_COMMAND))

        source = release.distribution()
        files, config = configured(config_file, wanted, observe, places.COMMAND)
        files |= {
            places.COMMAND: places.CURRENT / "bin" / NAME,
            places.UNIT: release.shipped(SERVICE).read_bytes(),
            places.CATALOG: release.shipped(places.CATALOG.name).read_bytes(),
            **manuals.files(),
        }
        for path in (places.PYTHON, places.RELEASES, places.COMMAND.parent):
            system.require_root_only(path)
        system.provide_packages()

        if _runs_from(places.CURRENT):
            return switch(files, config)  # the installed copy itself: only its settings can have changed

        places.RELEASES.mkdir(parents=True, exist_ok=True)
        previous = places.RELEASES / places.CURRENT.resolve().name
        folder = Path(tempfile.mkdtemp(prefix=f"{__version__}-", dir=places.RELEASES))
        try:
            folder.chmod(0o755)
            system.say(f"Building {folder}.")
            release.build(source, folder)
            # The host may be about to crash, and must not find the link ahead of the files.
            system.run("write to the disk", "sync", "--file-system", folder)
            status = switch({places.CURRENT: folder, **files}, config)
        except BaseException:
            shutil.rmtree(folder)
            raise
        # The previous one stays, since jobs under `exec` may still be running from it.
        for unused in set(places.RELEASES.iterdir()) - {folder, previous}:
            shutil.rmtree(unused)
        return status


def switch(files: dict[Path, Content], config: Config) -> Status:
    """Writes the files and restarts the service. If that fails, both are put back."""
    was_enabled, was_active = (system.attempt("systemctl", verb, SERVICE)[0] for verb in ("is-enabled", "is-active"))
    changes = Changes()
    try:
        for path, content in files.items():
            changes.put(path, content)
        for folder in settings.own_folders(config):
            folder.mkdir(parents=True, exist_ok=True)
        system.run("update the journal's catalog", "journalctl", "--update-catalog")
        system.run("enable the service", "systemctl", "enable", SERVICE)
        system.say("Starting the service.")
        if not system.attempt("systemctl", "restart", SERVICE)[0]:
            system.say(system.attempt("journalctl", "--unit", SERVICE, "--lines=15", "--output=cat")[1])
            outcome = "The previous version is back." if was_active else "Nothing was changed."
            raise WatchdogError("the new service did not start", outcome)
        return ask_status(config.runtime_dir)
    except BaseException:
        if not was_active:
            system.attempt("systemctl", "stop", SERVICE)
        if not was_enabled:
            system.attempt("systemctl", "disable", SERVICE)
        changes.undo()
        system.attempt("journalctl", "--update-catalog")
        system.attempt("systemctl", "daemon-reload")
        if was_active:
            system.run("restart the previous version", "systemctl", "restart", SERVICE)
        raise


def remove_metrics(config: Config) -> None:
    if config.metrics_textfile:
        config.metrics_textfile.unlink(missing_ok=True)  # node_exporter would serve its last figures for ever


def uninstall(config: Config) -> bool:
    """Whether there was anything to remove. The config, the evidence and an operator's own drop-ins stay."""
    with _sole_installer():
        if _is_packaged():
            remedy = f"Run `sudo apt remove {NAME}`, which keeps the config and the evidence."
            raise WatchdogError("the service belongs to a package", remedy)
        if not places.UNIT.exists() and not places.HOME.exists():
            return False
        if places.UNIT.exists():
            system.run("stop the service", "systemctl", "disable", "--now", SERVICE)
        for path in (places.UNIT, places.OBSERVE, places.FOLDERS, places.CATALOG, *manuals.PATHS):
            path.unlink(missing_ok=True)
        remove_metrics(config)
        if places.COMMAND.is_symlink() and places.COMMAND.readlink().is_relative_to(places.HOME):
            places.COMMAND.unlink()
        with contextlib.suppress(OSError):
            places.OBSERVE.parent.rmdir()
        system.run("reload systemd", "systemctl", "daemon-reload")
        system.attempt("systemctl", "reset-failed", SERVICE)
        system.run("update the journal's catalog", "journalctl", "--update-catalog")
        if places.HOME.exists():
            shutil.rmtree(places.HOME)
        return True
