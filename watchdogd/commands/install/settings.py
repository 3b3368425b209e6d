"""The installed config file, and the unit's drop-ins that follow from it."""

import json
from pathlib import Path

from watchdogd.base.errors import WatchdogError
from watchdogd.commands.install.changes import Secret
from watchdogd.config import DEFAULT_PATH, Config
from watchdogd.config.load import parse
from watchdogd.config.reference import commented_config

FOLDER_SETTINGS = ("state_dir", "runtime_dir")


def choose(given: Path | None, wanted: Config, installed: bytes | None) -> tuple[bytes, Config]:
    """The file that the service will read. Flags shape a first one, and never overwrite an operator's.

    It is root's alone from the start, so that a URL which is typed in later is never open.
    """
    offered = given.read_bytes() if given else None
    if installed is not None and offered not in (None, installed):
        raise WatchdogError(f"{DEFAULT_PATH} exists and is kept", f"Copy {given} over it first, or drop --config.")
    data = offered if installed is None else installed
    if data is None:
        text = commented_config()
        for name in FOLDER_SETTINGS:
            if (folder := getattr(wanted, name)) != (default := getattr(Config(), name)):
                text = text.replace(f'#{name} = "{default}"', f"{name} = {json.dumps(str(folder), ensure_ascii=False)}")
        data = text.encode()
    config = Config(**parse(data, str(given or DEFAULT_PATH)))
    for name in FOLDER_SETTINGS:
        if getattr(config, name) != getattr(wanted, name):
            problem = f"the service takes {name} from its config, where it is {getattr(config, name)}"
            raise WatchdogError(problem, f"Change it in {given or DEFAULT_PATH}.")
    return Secret(data), config


def observe_drop_in(command: Path) -> bytes:
    return f"[Service]\nExecStart=\nExecStart={command} run --dry-run\n".encode()


def own_folders(config: Config) -> list[Path]:
    moved = [getattr(config, name) for name in FOLDER_SETTINGS if getattr(config, name) != getattr(Config(), name)]
    return [*moved, config.metrics_textfile.parent] if config.metrics_textfile else moved


def folders_drop_in(config: Config) -> bytes | None:
    """The unit makes the whole file system read-only, but for the default folders."""
    lines = []
    for folder in own_folders(config):
        if not str(folder).isprintable() or set(str(folder)) & set("\"'\\%$;"):
            raise WatchdogError(f"a unit file cannot name {folder}", "Choose a folder with a plainer name.")
        lines += [f'ExecStartPre=+mkdir -p "{folder}"', f'ReadWritePaths="-{folder}"']
        lines += ["[Unit]", f'RequiresMountsFor="{folder}"', "[Service]"]
    return "\n".join(["[Service]", *lines[:-1], ""]).encode() if lines else None
