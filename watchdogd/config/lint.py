"""Finds settings that load but are probably mistakes: rules that never apply, exposed secrets, a missing hook.

They are reported and not rejected, since a process may give itself any name, and an account may appear later.
"""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase

from watchdogd.base.proc import cgroup_and_parents
from watchdogd.config.settings import Config
from watchdogd.config.unknown_users import unknown_users
from watchdogd.config.values import Selector

# What belongs to a list, a command line or a regular expression. A space after a colon is in a process's title.
_NOT_IN_A_GLOB = re.compile(r"""[,;|^$(){}"']|(?<!:)\s|\.\*""")
_PRIVATE_TO_THE_SERVICE = ("/tmp/", "/var/tmp/")


def probable_mistakes(config: Config, for_service: bool = True) -> list[str]:
    """Return a message for each probable mistake. `for_service` adds those that matter only under the systemd unit."""
    messages = []
    hook = config.hook_command[0] if config.hook_command else ""
    if for_service and hook.startswith(_PRIVATE_TO_THE_SERVICE):
        messages.append("hook.command: the service has a /tmp and a /var/tmp of its own. Move it to /usr/local/bin.")
    if config.open_file:
        messages.append(
            f"Other users can read {config.open_file}. Run `chmod 600` on it, since notify.urls are secrets."
        )
    if os.geteuid() == 0:  # another user may not see root's programs
        messages += _missing_programs(config)
    messages += _unreachable_guarantees(config)
    for key, selector in unknown_users(config):
        messages.append(
            f"{key}: there is no {selector.by} {selector.pattern!r}, so that rule is not in force. The daemon applies "
            "it once the account is there. If none is to come, correct the name or remove the rule."
        )
    selectors = config.selectors_by_key()
    messages += _shadowed_rules("limit", selectors["limit"], _shadows_limit)
    for key in ("guarantee", "priority", "release", "view"):
        messages += _shadowed_rules(key, selectors[key], _matches_all_of)
    for key in selectors:
        messages += _suspect_patterns(key, selectors[key])
    return messages


def _suspect_patterns(key: str, selectors: Sequence[Selector]) -> Iterator[str]:
    """Yield a message for each glob that looks like a list, a command line or a regular expression."""
    for selector in selectors:
        suspect = _suspect_text(selector)
        if suspect == ".*":
            yield (
                f"{key}: {selector.pattern!r} is a glob, in which the dot must be there, so it probably "
                "matches nothing. Write * alone for any text. If the dot is meant, write [.] in its place."
            )
        elif suspect:
            yield (
                f"{key}: {selector.pattern!r} is read as one {selector.by} that holds {suspect!r}, so it "
                f"probably matches nothing. Give each {selector.by} alone, in an entry of its own, with * for any "
                "text. If the character is meant, write ? in its place."
            )


def _suspect_text(selector: Selector) -> str | None:
    """Return the first part of a selector's pattern that does not belong in it, if there is one."""
    if selector.by == "group":
        return None  # it is looked up, and may be called "domain users"
    if found := _NOT_IN_A_GLOB.search(selector.pattern):
        return found[0]
    if selector.by != "cgroup" and "/" in selector.pattern:
        return "/"
    return None


def _shadowed_rules(
    key: str, selectors: Sequence[Selector], shadows: Callable[[Selector, Selector], bool]
) -> Iterator[str]:
    """Yield a message for each rule that never applies, because an earlier one takes all that it matches."""
    for later_index, later in enumerate(selectors):
        for earlier_index, earlier in enumerate(selectors[:later_index]):
            if shadows(earlier, later):
                yield (
                    f"{key}: rule {later_index + 1} ({later}) is shadowed by rule "
                    f"{earlier_index + 1} ({earlier}), since the first match wins. "
                    "Move it up, or remove it."
                )
                break


def _unreachable_guarantees(config: Config) -> Iterator[str]:
    """Yield a message for each guarantee that is larger than the limit on the same thing."""
    for guarantee in config.guarantees:
        selector = guarantee.selector
        alike = (limit for limit in config.limits if limit.selector.by == selector.by)
        limit = next((limit for limit in alike if _covers(limit.selector.pattern, selector.pattern)), None)
        size = limit.size if limit else None
        if size and size.percent == guarantee.size.percent and size.amount < guarantee.size.amount:
            yield f"guarantee: {selector} has a smaller limit, so it cannot use all that is kept. Raise that limit."


def _missing_programs(config: Config) -> Iterator[str]:
    """Yield a message for each command whose program is not there. None is quoted, since it may hold a token."""
    commands = {f"release: rule {number}": rule.command for number, rule in enumerate(config.releases, 1)}
    for key, command in ({"hook.command": config.hook_command} | commands).items():
        if command and not _is_a_program(command[0]):
            yield f"{key}: its program is missing or not executable. Give its full path, and `chmod +x` it."


def _shadows_limit(earlier: Selector, later: Selector) -> bool:
    """Tell whether two rules limit the same thing. Limits on different things, such as a user and a unit, all apply."""
    if earlier == later:
        return True
    if earlier.by != later.by or not _covers(earlier.pattern, later.pattern):
        return False
    name = os.path.basename(later.pattern)
    holds_other_units = name.endswith(".slice") or name.startswith("user@")
    if not holds_other_units:
        return True
    # A pattern picks the innermost unit or cgroup that it fits, so `*` leaves a slice to a later rule.
    inner = "inner.service"
    if later.by == "cgroup":
        inner = f"{later.pattern}/{inner}"
    return not fnmatchcase(inner, earlier.pattern)


def _matches_all_of(earlier: Selector, later: Selector) -> bool:
    """Tell whether the earlier rule matches every process that the later one does."""
    if earlier.by in ("user", "name") and earlier.pattern == "*":
        return True
    if earlier.by != later.by:
        return False
    if later.by == "cgroup":
        return any(_covers(earlier.pattern, cgroup) for cgroup in cgroup_and_parents(later.pattern))
    return _covers(earlier.pattern, later.pattern)


def _covers(wide: str, narrow: str) -> bool:
    """Tell whether the glob `wide` is sure to match everything that the glob `narrow` does."""
    if wide in ("*", narrow):
        return True
    # The narrow glob is matched as plain text. That is sound as long as only a * can stand for its wildcards.
    if "[" in narrow:
        return False
    narrow_has_wildcards = "*" in narrow or "?" in narrow
    wide_matches_single_characters = "?" in wide or "[" in wide
    if narrow_has_wildcards and wide_matches_single_characters:
        return False
    return fnmatchcase(narrow, wide)


def _is_a_program(name: str) -> bool:
    import shutil  # only now, since the daemon would keep it in locked memory

    return shutil.which(name) is not None
