"""The kinds of value that a setting can have. Each reader raises ValueError with the cause."""

import contextlib
import ipaddress
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from watchdogd.base.units import Size, parse_duration, parse_size
from watchdogd.base.users import user_id

Reader = Callable[[Any], Any]
PRIORITIES = ("low", "normal", "high")
MAX_URLS = 16
_UNIT_ENDINGS = (".service", ".scope", ".slice", ".socket", ".mount", ".swap", "*")


@dataclass(frozen=True)
class Selector:
    by: str  # name, user, unit, container or cgroup
    pattern: str  # a glob, or for a user the numeric id or *

    @property
    def is_unknown_user(self) -> bool:
        """Tell whether it still holds a user's name in place of the id, and so matches nothing."""
        return self.by == "user" and self.pattern != "*" and not self.pattern.isdecimal()


@dataclass(frozen=True)
class Limit:
    selector: Selector
    size: Size | None  # None exempts what it matches from later rules


@dataclass(frozen=True)
class Priority:
    selector: Selector
    level: str


@dataclass(frozen=True)
class Url:
    secret: str = field(repr=False)

    def __str__(self) -> str:
        return f"{self.secret.partition('://')[0]}://***"


def text(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError(f"expected text in quotes, not {value!r}")
    if not str(value).strip():
        raise ValueError("a value is empty")
    if "\0" in str(value):
        raise ValueError(f"{value!r} holds a NUL")
    return str(value).strip()


def switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"expected true or false, without quotes, not {value!r}")
    return value


def size(value: object) -> Size:
    return parse_size(text(value))


def positive_size(value: object) -> Size:
    if not size(value).amount:
        raise ValueError("it must be more than 0")
    return size(value)


def disk_size(value: object) -> Size:
    if size(value).percent:
        raise ValueError(f"give disk space as a size such as 512MiB, not {value!r}")
    return positive_size(value)


def path(value: object) -> Path:
    return Path(os.path.abspath(os.path.expanduser(text(value))))


def full_path(value: object) -> Path:
    """The daemon and its clients read the file from different folders, and as different users."""
    if not text(value).startswith("/"):
        raise ValueError(f"give a full path, starting with /, not {value!r}")
    return path(value)


def textfile(value: object) -> Path:
    if full_path(value).suffix != ".prom":
        raise ValueError(f"node_exporter reads only files that end in .prom, not {value!r}")
    return path(value)


def duration(most_s: float = 86400 * 365, positive: bool = False) -> Reader:
    def read(value: object) -> float:
        seconds = parse_duration(text(value))
        if positive and not seconds:
            raise ValueError("it must be more than 0")
        if seconds > most_s:
            raise ValueError(f"{value!r} is longer than the limit of {most_s:g}s")
        return seconds

    return read


def count(least: int, most: int) -> Reader:
    def read(value: object) -> int:
        if not text(value).isdecimal() or not least <= int(text(value)) <= most:
            raise ValueError(f"expected a whole number from {least} to {most}, not {value!r}")
        return int(text(value))

    return read


def choice(*options: str) -> Reader:
    def read(value: object) -> str:
        if text(value).lower() not in options:
            raise ValueError(f"expected one of {', '.join(options)}, not {value!r}")
        return text(value).lower()

    return read


def unless(word: str, reader: Reader) -> Reader:
    """`word` stands for None."""
    return lambda value: None if str(value).strip().lower() == word else reader(value)


def several(reader: Reader) -> Reader:
    def read(value: object) -> tuple[Any, ...]:
        if not isinstance(value, list):
            raise ValueError(f'expected a list such as ["a", "b"], not {value!r}')
        return tuple(map(reader, value))

    return read


def command(value: object) -> tuple[str, ...]:
    """Its errors quote nothing, since a hook's words often hold a token."""
    if not isinstance(value, list) or not all(isinstance(word, str) and "\0" not in word for word in value):
        raise ValueError('no shell runs it, so give a list of quoted words, such as ["/usr/bin/logger", "-t", "gpu"]')
    if value and not value[0].startswith("/"):
        raise ValueError("the first word must be the program's full path")
    return tuple(value)


def urls(value: object) -> tuple[Url, ...]:
    """Its errors quote nothing, since a URL is a secret."""
    entries: list[Any] = value if isinstance(value, list) else [value]
    if len(entries) > MAX_URLS:
        raise ValueError(f"there are {len(entries)} URLs, and the limit is {MAX_URLS}")
    for place, entry in enumerate(entries, 1):
        if not isinstance(entry, str) or not re.match(r"\s*[a-zA-Z0-9]{1,32}://\S", entry):
            raise ValueError(f"entry {place} is not a quoted URL that starts with a scheme, such as ntfys")
        if re.search(r"[\s,;]\w+://", entry.strip()):
            raise ValueError(f"entry {place} holds several URLs, so give each its own quotes")
    return tuple(dict.fromkeys(Url(entry.strip()) for entry in entries))


def address(value: object) -> str:
    return str(ipaddress.ip_address(text(value).replace("localhost", "127.0.0.1")))


def expression(value: object) -> re.Pattern[str]:
    try:
        return re.compile(text(value))
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{value!r} is not a regular expression: {error}") from None


def selector(by: str) -> Reader:
    def read(value: object) -> Selector:
        pattern = text(value)
        if by == "user" and pattern != "*":
            # The account may be gone, or its directory service down. Neither may keep the daemon from starting.
            with contextlib.suppress(ValueError):
                pattern = str(user_id(pattern))
        elif by == "cgroup":
            pattern = "/" + pattern.removeprefix("/sys/fs/cgroup").strip("/")
        elif by == "unit" and not pattern.endswith(_UNIT_ENDINGS):
            pattern += ".service"
        elif by == "name" and pattern.startswith("/"):
            raise ValueError(f"a program is matched by its name, so give {os.path.basename(pattern)!r}, not its path")
        elif by == "container" and not re.fullmatch(r"[\w.*?\[\]!-]+", pattern, re.ASCII):
            raise ValueError(f"give a container's name or id as `docker ps` shows it, not {pattern!r}")
        return Selector(by, pattern)

    return read


def _rule(value: object, selectors: tuple[str, ...], other: str) -> tuple[Selector, Any]:
    keys = set(value) - {other} if isinstance(value, dict) else set()
    if not isinstance(value, dict) or other not in value or len(keys) != 1 or not keys <= set(selectors):
        raise ValueError(f"each entry needs {other} and exactly one of {', '.join(selectors)}, not {value!r}")
    (by,) = keys
    return selector(by)(value[by]), value[other]


def limit(value: object) -> Limit:
    chosen, amount = _rule(value, ("unit", "container", "cgroup", "user"), "size")
    return Limit(chosen, unless("none", positive_size)(amount))


def priority(value: object) -> Priority:
    chosen, level = _rule(value, ("name", "unit", "container", "cgroup", "user"), "level")
    return Priority(chosen, choice(*PRIORITIES)(level))
