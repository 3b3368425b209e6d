"""Limits and priorities that never apply, because an earlier rule takes everything that they match."""

from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase

from watchdogd.base.proc import lineage
from watchdogd.config.settings import Config
from watchdogd.config.values import Selector

_Shadows = Callable[[Selector, Selector], bool]


def shadowed_rules(config: Config) -> Iterator[str]:
    """Yield a sentence for each."""
    yield from _shadowed("limit", [rule.selector for rule in config.limits], _shadows_limit)
    yield from _shadowed("priority", [rule.selector for rule in config.priorities], _shadows_priority)


def _shadowed(key: str, selectors: Sequence[Selector], shadows: _Shadows) -> Iterator[str]:
    for place, later in enumerate(selectors):
        for earlier_place, earlier in enumerate(selectors[:place]):
            if shadows(earlier, later):
                yield (
                    f"{key}: rule {place + 1} ({later.by} {later.pattern}) is shadowed by rule {earlier_place + 1} "
                    f"({earlier.by} {earlier.pattern}), since the first match wins. Move it up, or remove it."
                )
                break


def _shadows_limit(earlier: Selector, later: Selector) -> bool:
    """Tell whether both limit the same thing. Limits on different things, such as a user and a unit, all apply."""
    if earlier == later:
        return True
    if earlier.by != later.by or not _covers(earlier.pattern, later.pattern):
        return False
    # A pattern picks the innermost unit or cgroup that it fits, so `*` leaves a slice to a later rule.
    name = later.pattern.rpartition("/")[2]
    if name.endswith(".slice") or name.startswith("user@"):
        inner = "inner.service"
        if later.by == "cgroup":
            inner = f"{later.pattern}/{inner}"
        return not fnmatchcase(inner, earlier.pattern)
    return True


def _shadows_priority(earlier: Selector, later: Selector) -> bool:
    if earlier.by in ("user", "name") and earlier.pattern == "*":
        return True
    if earlier.by != later.by:
        return False
    if later.by == "cgroup":
        return any(_covers(earlier.pattern, cgroup) for cgroup in lineage(later.pattern))
    return _covers(earlier.pattern, later.pattern)


def _covers(wide: str, narrow: str) -> bool:
    """Tell whether one glob is sure to match everything that another does."""
    if wide in ("*", narrow):
        return True
    # The narrow glob is matched as plain text. That is sound as long as only a * can stand for its wildcards.
    if "[" in narrow:
        return False
    if set(narrow) & set("*?") and set(wide) & set("?["):
        return False
    return fnmatchcase(narrow, wide)
