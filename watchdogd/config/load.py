"""Reading config.toml."""

import contextlib
import difflib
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
from watchdogd.config.settings import FORMAT_VERSION, RETIRED_KEYS, SETTINGS, Config

DEFAULT_PATH = Path(f"/etc/{NAME}/config.toml")
MAX_BYTES = MIB

_AFTER_A_SCHEME = r"(?<=://)[^\s'\"]+"
_FIELDS = {setting.key: name for name, setting in SETTINGS.items()}
_SECTIONS = {key.partition(".")[0] for key in _FIELDS if "." in key}


def load(
    path: Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    needs_secrets: bool = False,
    needs_latest: bool = False,
) -> Config:
    """The defaults, then the file, then `overrides`. Only the default file may be missing.

    A user who may not read the file gets its public copy, unless that lacks secrets or changes that the caller needs.
    """
    source = path or DEFAULT_PATH
    try:
        with source.open("rb") as file:
            values = parse(file.read(MAX_BYTES + 1), str(source))
            if values.get("notify_urls") and privacy.is_open(os.fstat(file.fileno())):
                values["open_file"] = source
    except PermissionError as error:
        table = privacy.read_public_copy(source)
        copied_as = table.pop(privacy.SOURCE_KEY, None) if table else None
        if table and needs_latest and not privacy.is_unchanged(source, copied_as):
            problem = f"{source} may have changed since its public copy was made, so what is protected is not known"
            raise WatchdogError(problem, "Run as root, or have root reload the daemon first.") from error
        values = _values_of(table or {}, str(privacy.public_path(source)))
        has_secrets = values.get("notify_urls") or values.get("hook_command")
        if table is None or (needs_secrets and has_secrets):
            raise WatchdogError(f"cannot read {source}: {error.strerror}", "Run as root.") from error
    except OSError as error:
        if path or not isinstance(error, FileNotFoundError):
            raise WatchdogError(f"cannot read {source}: {error.strerror}", "Check the path.") from error
        values = {}
    for name, value in (overrides or {}).items():
        values[name] = values.get(name, ()) + value if isinstance(value, tuple) else value
    return Config(**values)


def protect(path: Path | None = None) -> None:
    """Close the file to other users if it holds a URL, and leave them a copy of its settings without the secrets.

    It does what this user and this mount allow. `load` reports a file that is bad, or still open.
    """
    source = path or DEFAULT_PATH
    with contextlib.suppress(OSError, WatchdogError):
        if not source.is_file():  # a pipe can be read only once
            return
        with source.open("rb") as file:
            read_as = os.fstat(file.fileno())
            data = file.read(MAX_BYTES + 1)
            if b"://" in data:  # in a comment or under the wrong heading, it is still a secret
                privacy.close(file.fileno())
        parse(data, str(source))
        privacy.write_public_copy(source, read_as, dict(_flatten(_table_of(data, str(source)))))


def parse(data: bytes, source: str) -> dict[str, Any]:
    return _values_of(_table_of(data, source), source)


def _table_of(data: bytes, source: str) -> dict[str, Any]:
    if len(data) > MAX_BYTES:
        raise WatchdogError(f"{source} is larger than 1 MiB", "Check that it is the config file.")
    try:
        return tomli.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise WatchdogError(f"{source} is not UTF-8 (byte {error.start})", "Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        remedy = 'Use plain spaces, and put sizes, durations and names in plain quotes, as in reserve = "2GiB". '
        remedy += "Write true and false in lower case, and put text with a backslash in single quotes."
        if "Cannot " in str(error):  # declare twice, overwrite or redefine
            remedy = "A section or key may stand only once, so move these lines into the one that is already there."
        raise WatchdogError(f"{source} is not valid TOML: {error}", remedy) from None


def _values_of(table: dict[str, Any], source: str) -> dict[str, Any]:
    version = table.pop("version", FORMAT_VERSION)
    if str(version) != str(FORMAT_VERSION):
        problem = f"{source} has version {version!r}, and this release reads version {FORMAT_VERSION}"
        raise WatchdogError(problem, f"Upgrade {NAME}, or correct the version.")
    values = {}
    for key, value in _flatten(table):
        if key in RETIRED_KEYS:
            continue
        if key not in _FIELDS:
            raise WatchdogError(f"{source}: unknown key {key!r}", _suggestion(key))
        try:
            values[_FIELDS[key]] = SETTINGS[_FIELDS[key]].read(value)
        except ValueError as error:
            # A URL under the wrong header is still a secret.
            raise WatchdogError(f"{source}: {key}: {re.sub(_AFTER_A_SCHEME, '***', str(error))}") from None
    return values


def _flatten(table: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict) and key in _FIELDS:
            yield key, [value]  # [limit] for [[limit]]
        elif isinstance(value, dict) and (value or key in _SECTIONS):
            yield from ((f"{key}.{name}", inner) for name, inner in value.items())
        else:
            yield key, value


def _suggestion(key: str) -> str:
    last = key.rpartition(".")[2].lower().replace("-", "_")
    misplaced = [known for known, name in _FIELDS.items() if last in (name, known.rpartition(".")[2])]
    close = misplaced if len(misplaced) == 1 else difflib.get_close_matches(key.lower(), _FIELDS, 1)
    if not close:
        return f"`{NAME} config` lists the keys."
    if close[0] == "limit":
        return "Did you mean [[limit]]?"
    section, _, name = close[0].rpartition(".")
    return f"Did you mean {name} {f'under [{section}]' if section else 'above the first section'}?"
