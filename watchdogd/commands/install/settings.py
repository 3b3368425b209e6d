"""The installed config file, and the unit's drop-ins that follow from the operator's choices."""

import contextlib
import json
from pathlib import Path

from watchdogd.base.errors import WatchdogError
from watchdogd.commands.install import places, system
from watchdogd.commands.install.changes import Content, Secret
from watchdogd.config import DEFAULT_PATH, Config, privacy
from watchdogd.config.load import hide_secrets, parse
from watchdogd.config.reference import commented_config

_FOLDER_SETTINGS = ("state_dir", "runtime_dir")
_SPECIAL_IN_UNITS = frozenset("\"'\\%$;")


def prepare(
    given: Path | None, wanted: Config, observe: bool | None, command: Path
) -> tuple[dict[Path, Content], Config]:
    """Return the config and drop-ins to write, and the settings that the service will then have.

    `given` is the file of --config, and `wanted` has the flags applied. With `observe` None, the earlier choice stands.
    An installed config is never rewritten, but it is closed to other users here.
    """
    installed = None
    if DEFAULT_PATH.exists():
        installed = DEFAULT_PATH.read_bytes()
    text, config = choose(given, wanted, installed)
    for path in (DEFAULT_PATH, config.state_dir, config.runtime_dir):
        system.require_root_only(path)

    if observe is None:
        observe = places.OBSERVE.exists()
    files: dict[Path, Content] = {places.FOLDERS: folders_drop_in(config), places.OBSERVE: None}
    if observe:
        files[places.OBSERVE] = f"[Service]\nExecStart=\nExecStart={command} run --dry-run\n".encode()
    if installed is None:
        files[DEFAULT_PATH] = text
    else:
        _close_installed_config()
    return files, config


def _close_installed_config() -> None:
    """Make the config unreadable to other users, before anyone types a secret URL into it."""
    with DEFAULT_PATH.open("rb") as file, contextlib.suppress(OSError):  # it may be on a read-only mount
        privacy.make_private(file.fileno())
    hide_secrets(DEFAULT_PATH)


def choose(given: Path | None, wanted: Config, installed: bytes | None) -> tuple[bytes, Config]:
    """Return the text and the settings of the service's config: the installed one, else the given one, else a new one.

    The file is root's alone from the start, so that a URL which is typed in later is never open.
    """
    if installed is not None:
        if given and given.read_bytes() != installed:
            raise WatchdogError(f"{DEFAULT_PATH} exists and is kept", f"Copy {given} over it first, or drop --config.")
        text = installed
    elif given:
        text = given.read_bytes()
    else:
        text = _first_config(wanted)

    source = given or DEFAULT_PATH
    config = Config(**parse(text, str(source)))
    for name in _FOLDER_SETTINGS:
        folder = getattr(config, name)
        if folder != getattr(wanted, name):
            problem = f"the service takes {name} from its config, where it is {folder}"
            raise WatchdogError(problem, f"Change it in {source}.")
    return Secret(text), config


def _first_config(wanted: Config) -> bytes:
    """List every setting, commented out at its default, but for the folders that flags have moved."""
    text = commented_config()
    defaults = Config()
    for name, folder in _moved_folders(wanted).items():
        commented_line = f'#{name} = "{getattr(defaults, name)}"'
        quoted = json.dumps(str(folder), ensure_ascii=False)
        text = text.replace(commented_line, f"{name} = {quoted}")
    return text.encode()


def _moved_folders(config: Config) -> dict[str, Path]:
    """Return the folder settings that differ from their defaults, by name."""
    defaults = Config()
    moved = {}
    for name in _FOLDER_SETTINGS:
        folder = getattr(config, name)
        if folder != getattr(defaults, name):
            moved[name] = folder
    return moved


def extra_folders(config: Config) -> list[Path]:
    """List the folders that the daemon writes to, besides the default ones."""
    folders = list(_moved_folders(config).values())
    if config.metrics_textfile:
        folders.append(config.metrics_textfile.parent)
    return folders


def folders_drop_in(config: Config) -> bytes | None:
    """Return a drop-in that lets the service write to its extra folders. The unit makes all others read-only."""
    folders = extra_folders(config)
    if not folders:
        return None
    unit_section = ["[Unit]"]
    service_section = ["[Service]"]
    for folder in folders:
        if not str(folder).isprintable() or _SPECIAL_IN_UNITS.intersection(str(folder)):
            raise WatchdogError(f"a unit file cannot name {folder}", "Choose a folder with a plainer name.")
        unit_section.append(f'RequiresMountsFor="{folder}"')
        service_section.append(f'ExecStartPre=+mkdir -p "{folder}"')
        service_section.append(f'ReadWritePaths="-{folder}"')
    return "\n".join([*unit_section, *service_section, ""]).encode()
