"""The kinds of value that a setting can have.

A reader takes a value as TOML or a flag gives it, and returns it checked and converted, or raises ValueError with the
cause. The functions here are readers, or make one from their arguments.
"""

import contextlib
import functools
import ipaddress
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from watchdogd.base.units import Size, parse_duration, parse_size
from watchdogd.base.users import group_members, user_id

Reader = Callable[[Any], Any]
PRIORITIES = ("low", "normal", "high")
SELECTOR_KEYS = ("name", "unit", "container", "cgroup", "user", "group")
MAX_URLS = 16
_LONGEST_RELEASE_S = 60  # a call is held meanwhile
_YEAR_S = 365 * 86400
_UNIT_ENDINGS = (".service", ".scope", ".slice", ".socket", ".mount", ".swap", "*")
_URL_START = re.compile(r"\s*[a-zA-Z0-9]{1,32}://\S")
_ANOTHER_URL = re.compile(r"[\s,;]\w+://")
_CONTAINER_GLOB = re.compile(r"[\w.*?\[\]!-]+", re.ASCII)


@dataclass(frozen=True)
class Selector:
    """Picks out the processes that a rule applies to."""

    by: str  # one of SELECTOR_KEYS
    pattern: str  # a glob, a group's name, or for a user the numeric id or *
    members: frozenset[int] | None = None  # a group's users, if it was found
    written: str = field(default="", compare=False)  # a user as the file has it

    def __str__(self) -> str:
        kind = "program" if self.by == "name" else self.by
        return f"{kind} {self.written or self.pattern}"

    @property
    def is_unknown(self) -> bool:
        """Tell whether it names a user or a group that was not found, and so matches nothing."""
        if self.by == "group":
            return self.members is None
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
class Guarantee:
    selector: Selector
    size: Size  # for all that it matches, together


@dataclass(frozen=True)
class Release:
    """A command that asks a job to let go of its GPU memory."""

    selector: Selector
    command: tuple[str, ...]
    deadline: float  # in seconds


@dataclass(frozen=True)
class View:
    """What a job is told when it asks how much GPU memory there is."""

    selector: Selector
    sees: str  # its room, or the driver's own answer


@dataclass(frozen=True)
class Url:
    """A URL that holds a secret, and so prints as its scheme alone."""

    secret: str = field(repr=False)

    def __str__(self) -> str:
        scheme, _, _ = self.secret.partition("://")
        return f"{scheme}://***"


def text(value: object) -> str:
    """Read text or a number, as text with no spaces around it."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError(f"expected text in quotes, not {value!r}")
    stripped = str(value).strip()
    if not stripped:
        raise ValueError("a value is empty")
    if "\0" in stripped:
        raise ValueError(f"{value!r} holds a NUL")
    return stripped


def switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"expected true or false, without quotes, not {value!r}")
    return value


def size(value: object) -> Size:
    return parse_size(text(value))


def positive_size(value: object) -> Size:
    parsed = size(value)
    if parsed.amount == 0:
        raise ValueError("it must be more than 0")
    return parsed


def disk_size(value: object) -> Size:
    """Read an amount of disk space. It cannot be a percentage, since those are of RAM."""
    if size(value).percent:
        raise ValueError(f"give disk space as a size such as 512MiB, not {value!r}")
    return positive_size(value)


def path(value: object) -> Path:
    """Read a path, which may be relative or begin with ~, and make it absolute."""
    expanded = os.path.expanduser(text(value))
    return Path(os.path.abspath(expanded))


def full_path(value: object) -> Path:
    """Read an absolute path. The daemon and the commands read one file from different folders, as different users."""
    if not text(value).startswith("/"):
        raise ValueError(f"give a full path, starting with /, not {value!r}")
    return path(value)


def textfile(value: object) -> Path:
    """Read the path of a file for node_exporter's textfile collector."""
    parsed = full_path(value)
    if parsed.suffix != ".prom":
        raise ValueError(f"node_exporter reads only files that end in .prom, not {value!r}")
    return parsed


def duration(most_s: float = _YEAR_S, positive: bool = False) -> Reader:
    """Make a reader of a duration of up to `most_s`, which gives seconds."""

    def read(value: object) -> float:
        seconds = parse_duration(text(value))
        if positive and seconds == 0:
            raise ValueError("it must be more than 0")
        if seconds > most_s:
            raise ValueError(f"{value!r} is longer than the limit of {most_s:g}s")
        return seconds

    return read


def count(least: int, most: int) -> Reader:
    """Make a reader of a whole number from `least` to `most`."""

    def read(value: object) -> int:
        digits = text(value)
        if not digits.isdecimal() or not least <= int(digits) <= most:
            raise ValueError(f"expected a whole number from {least} to {most}, not {value!r}")
        return int(digits)

    return read


def choice(*options: str) -> Reader:
    """Make a reader of one of these words, in any case."""

    def read(value: object) -> str:
        word = text(value).lower()
        if word not in options:
            raise ValueError(f"expected one of {', '.join(options)}, not {value!r}")
        return word

    return read


def word_or(word: str, reader: Reader) -> Reader:
    """Make a reader that gives None for a word such as "auto", and passes any other value to `reader`."""

    def read(value: object) -> Any:
        if str(value).strip().lower() == word:
            return None
        return reader(value)

    return read


def list_of(reader: Reader) -> Reader:
    """Make a reader of a list, which passes each entry to `reader` and gives a tuple."""

    def read(value: object) -> tuple[Any, ...]:
        return tuple(map(reader, _as_list(value)))

    return read


def _as_list(value: object) -> list[Any]:
    if not isinstance(value, list):
        raise ValueError(f'expected a list such as ["a", "b"], not {value!r}')
    return value


def command(value: object) -> tuple[str, ...]:
    """Read a program and its arguments. The errors quote nothing, since a hook's words often hold a token."""
    if not isinstance(value, list) or not all(map(_is_argument, value)):
        raise ValueError('no shell runs it, so give a list of quoted words, such as ["/usr/bin/logger", "-t", "gpu"]')
    if value and not value[0].startswith("/"):
        raise ValueError("the first word must be the program's full path")
    return tuple(value)


def _is_argument(word: object) -> bool:
    return isinstance(word, str) and "\0" not in word


def urls(value: object) -> tuple[Url, ...]:
    """Read one URL or a list of them, and drop repeats. The errors quote nothing, since a URL is a secret."""
    entries: list[Any] = value if isinstance(value, list) else [value]
    if len(entries) > MAX_URLS:
        raise ValueError(f"there are {len(entries)} URLs, and the limit is {MAX_URLS}")
    unique = []
    for number, entry in enumerate(entries, 1):
        if not isinstance(entry, str) or not _URL_START.match(entry):
            raise ValueError(f"entry {number} is not a quoted URL that starts with a scheme, such as ntfys")
        url = Url(entry.strip())
        if _ANOTHER_URL.search(url.secret):
            raise ValueError(f"entry {number} holds several URLs, so give each its own quotes")
        if url not in unique:
            unique.append(url)
    return tuple(unique)


def address(value: object) -> str:
    """Read an IP address, or the word localhost."""
    numeric = text(value).replace("localhost", "127.0.0.1")
    return str(ipaddress.ip_address(numeric))


def expression(value: object) -> re.Pattern[str]:
    try:
        return re.compile(text(value))
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{value!r} is not a regular expression: {error}") from None


def selectors(by: str) -> Reader:
    """Make a reader of a list of names, users, units or cgroups, as `by` says."""
    return list_of(functools.partial(parse_selector, by))


def parse_selector(by: str, value: object) -> Selector:
    """Read a selector of the kind that `by` names, into the form that processes are matched against."""
    if isinstance(value, list):
        raise ValueError(f"give one {by}, with an entry of its own for each of {value!r}")
    pattern = text(value)
    if by == "group" and "*" in pattern:
        raise ValueError(f"a group is looked up by its whole name, so {pattern!r} cannot be a glob")
    if by == "group":
        return Selector(by, pattern, group_members(pattern))
    if by == "user" and pattern != "*":
        # The account may be gone, or its directory service down. Neither may keep the daemon from starting.
        with contextlib.suppress(ValueError):
            return Selector(by, str(user_id(pattern)), written=pattern)
    elif by == "cgroup":
        pattern = "/" + pattern.removeprefix("/sys/fs/cgroup").strip("/")
    elif by == "unit" and not pattern.endswith(_UNIT_ENDINGS):
        pattern += ".service"
    elif by == "name" and pattern.startswith("/"):
        raise ValueError(f"a program is matched by its name, so give {os.path.basename(pattern)!r}, not its path")
    elif by == "container" and not _CONTAINER_GLOB.fullmatch(pattern):
        raise ValueError(f"give a container's name or id as `docker ps` shows it, not {pattern!r}")
    return Selector(by, pattern)


def rules(reader: Reader) -> Reader:
    """Make a reader of an array of tables, such as [[limit]], whose errors say which table is wrong."""

    def read(value: object) -> tuple[Any, ...]:
        parsed = []
        for number, table in enumerate(_as_list(value), 1):
            try:
                parsed.append(reader(table))
            except ValueError as error:
                raise ValueError(f"rule {number}: {error}") from None
        return tuple(parsed)

    return read


def limit(value: object) -> Limit:
    selector, fields = _split_rule(value, "size")
    read_size = word_or("none", positive_size)
    return Limit(selector, read_size(fields["size"]))


def guarantee(value: object) -> Guarantee:
    selector, fields = _split_rule(value, "size")
    if selector.pattern == "*":
        raise ValueError(f"all that a guarantee matches share it, so name one {selector.by} in place of *")
    return Guarantee(selector, positive_size(fields["size"]))


def priority(value: object) -> Priority:
    selector, fields = _split_rule(value, "level")
    read_level = choice(*PRIORITIES)
    return Priority(selector, read_level(fields["level"]))


def release(value: object) -> Release:
    selector, fields = _split_rule(value, "command", optional_key="deadline")
    words = command(fields["command"])
    if not words:
        raise ValueError("its command is empty")
    read_deadline = duration(_LONGEST_RELEASE_S, positive=True)
    return Release(selector, words, read_deadline(fields.get("deadline", "10s")))


def view(value: object) -> View:
    selector, fields = _split_rule(value, "sees")
    read_sees = choice("room", "driver")
    return View(selector, read_sees(fields["sees"]))


def _split_rule(rule: object, value_key: str, optional_key: str = "") -> tuple[Selector, dict[str, Any]]:
    """Check a table's keys, and return its one selector and the table. The error quotes no command."""
    needs = f"each entry needs {value_key} and exactly one of {', '.join(SELECTOR_KEYS)}"
    if not isinstance(rule, dict):
        raise ValueError(f"{needs}, not {rule!r}")
    for by in SELECTOR_KEYS:
        if rule.keys() - {optional_key} == {by, value_key}:
            return parse_selector(by, rule[by]), rule
    raise ValueError(f"{needs}, and this one has {', '.join(map(repr, rule)) or 'nothing'}")
