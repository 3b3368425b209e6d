"""Reads config.toml into a Config, and says what is wrong with a bad one."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tomli

from watchdogd import NAME
from watchdogd.base.errors import WatchdogError
from watchdogd.base.units import MIB
from watchdogd.config import privacy
from watchdogd.config.settings import FORMAT_VERSION, RETIRED_KEYS, SETTINGS, TABLE_ARRAYS, Config

DEFAULT_PATH = Path(f"/etc/{NAME}/config.toml")
MAX_BYTES = MIB  # far more than any config needs, so a larger file is the wrong one

_REST_OF_URL = re.compile(r"(?<=://)[^\s'\"]+")
_FIELD_BY_KEY = {setting.key: field for field, setting in SETTINGS.items()}
_SECTIONS = {key.partition(".")[0] for key in _FIELD_BY_KEY if "." in key}


def load(
    path: Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    needs_secrets: bool = False,
    needs_latest: bool = False,
) -> Config:
    """Build the config from the defaults, then the file, then `overrides`. Only the default file may be missing.

    A user who may not read the file gets its public copy. That is an error if the caller `needs_secrets` and the file
    has some, or `needs_latest` and the file has changed since the copy was made.
    """
    source = path or DEFAULT_PATH
    try:
        fields = _read_file(source)
    except PermissionError as error:
        copied = _read_public_copy(source, needs_secrets, needs_latest)
        if copied is None:
            raise WatchdogError(f"cannot read {source}: {error.strerror}", "Run as root.") from error
        fields = copied
    except OSError as error:
        if path or not isinstance(error, FileNotFoundError):
            raise WatchdogError(f"cannot read {source}: {error.strerror}", "Check the path.") from error
        fields = {}
    for name, value in (overrides or {}).items():
        if isinstance(value, tuple):
            fields[name] = fields.get(name, ()) + value  # a flag adds to the file's list
        else:
            fields[name] = value
    return Config(**fields)


def hide_secrets(path: Path | None = None) -> None:
    """Close the file to other users if it holds a URL, and leave them a copy of its settings without the secrets.

    This does what the user and the mount allow, and raises nothing. `load` reports a file that is bad or still open.
    """
    source = path or DEFAULT_PATH
    with contextlib.suppress(OSError, WatchdogError):
        if not source.is_file():  # a pipe can be read only once
            return
        with source.open("rb") as file:
            info = os.fstat(file.fileno())
            data = file.read(MAX_BYTES + 1)
            if b"://" in data:  # in a comment or under the wrong heading, a URL is still a secret
                privacy.make_private(file.fileno())
        table = _parse_toml(data, str(source))
        _read_settings(table, str(source))  # so that only a valid file is copied
        privacy.write_public_copy(source, info, dict(_flatten(table)))


def parse(data: bytes, source: str) -> dict[str, Any]:
    """Parse a config file into values for the fields of Config. Errors call the file `source`."""
    return _read_settings(_parse_toml(data, source), source)


def _read_file(source: Path) -> dict[str, Any]:
    with source.open("rb") as file:
        fields = parse(file.read(MAX_BYTES + 1), str(source))
        if fields.get("notify_urls") and privacy.is_open(os.fstat(file.fileno())):
            fields["open_file"] = source
    return fields


def _read_public_copy(source: Path, needs_secrets: bool, needs_latest: bool) -> dict[str, Any] | None:
    """Read the public copy of a config file. Return None if there is none, or if it lacks secrets that are needed."""
    table = privacy.read_public_copy(source)
    if table is None:
        return None
    stamp = table.pop(privacy.SOURCE_KEY, None)
    if table and needs_latest and not privacy.is_unchanged(source, stamp):
        problem = f"{source} may have changed since its public copy was made, so what is protected is not known"
        raise WatchdogError(problem, "Run as root, or have root reload the daemon first.")
    fields = _read_settings(table, str(privacy.public_path(source)))
    has_secrets = fields.get("notify_urls") or fields.get("hook_command")
    if needs_secrets and has_secrets:
        return None
    return fields


def _parse_toml(data: bytes, source: str) -> dict[str, Any]:
    if len(data) > MAX_BYTES:
        raise WatchdogError(f"{source} is larger than 1 MiB", "Check that it is the config file.")
    try:
        return tomli.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise WatchdogError(f"{source} is not UTF-8 (byte {error.start})", "Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise WatchdogError(f"{source} is not valid TOML: {error}", _remedy_for_toml(error)) from None


def _remedy_for_toml(error: Exception) -> str:
    # tomli has one type of error. It says "Cannot declare", "Cannot overwrite" or "Cannot redefine" of a repeat.
    if "Cannot " in str(error):
        return "A section or key may stand only once, so move these lines into the one that is already there."
    return (
        'Use plain spaces, and put sizes, durations and names in plain quotes, as in reserve = "2GiB". '
        "Write true and false in lower case, and put text with a backslash in single quotes."
    )


def _read_settings(table: Mapping[str, Any], source: str) -> dict[str, Any]:
    """Check a file's version, keys and values, and return the values by their fields in Config."""
    version = table.get("version", FORMAT_VERSION)
    if str(version) != str(FORMAT_VERSION):
        problem = f"{source} has version {version!r}, and this release reads version {FORMAT_VERSION}"
        raise WatchdogError(problem, f"Upgrade {NAME}, or correct the version.")
    fields = {}
    for key, value in _flatten(table):
        if key == "version" or key in RETIRED_KEYS:
            continue
        if key not in _FIELD_BY_KEY:
            raise WatchdogError(f"{source}: unknown key {key!r}", _suggestion(key))
        field = _FIELD_BY_KEY[key]
        try:
            fields[field] = SETTINGS[field].read(value)
        except ValueError as error:
            cause = _REST_OF_URL.sub("***", str(error))  # a URL under the wrong key is still a secret
            raise WatchdogError(f"{source}: {key}: {cause}") from None
    return fields


def _flatten(table: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each value with its dotted key, such as `memory.reserve`."""
    for key, value in table.items():
        if not isinstance(value, dict):
            yield key, value
        elif key in _FIELD_BY_KEY:
            yield key, [value]  # take [limit] for [[limit]]
        elif not value and key not in _SECTIONS:
            yield key, value  # so that a misspelt section is reported even when it is empty
        else:
            for name, inner in value.items():
                yield f"{key}.{name}", inner


def _suggestion(unknown_key: str) -> str:
    """Say which setting was probably meant, and where in the file it goes."""
    key = _closest_key(unknown_key)
    if key is None:
        return f"`{NAME} config` lists the keys."
    if key in TABLE_ARRAYS:
        return f"Did you mean [[{key}]]?"
    section, _, name = key.rpartition(".")
    if section:
        return f"Did you mean {name} under [{section}]?"
    return f"Did you mean {name} above the first section?"


def _closest_key(unknown_key: str) -> str | None:
    """Find the one setting that has this name in another section, or else the one with the closest spelling."""
    import difflib  # only now, since the daemon would keep it in locked memory

    name = _without_section(unknown_key).lower().replace("-", "_")
    same_name = [key for key, field in _FIELD_BY_KEY.items() if name in (field, _without_section(key))]
    if len(same_name) == 1:
        return same_name[0]
    similar = difflib.get_close_matches(unknown_key.lower(), _FIELD_BY_KEY, n=1)
    return similar[0] if similar else None


def _without_section(key: str) -> str:
    return key.rpartition(".")[2]
