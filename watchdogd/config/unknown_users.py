"""Rules that name a user whose account could not be found."""

from dataclasses import replace

from watchdogd.config import values
from watchdogd.config.settings import Config
from watchdogd.config.values import Selector


def unknown_users(config: Config) -> list[tuple[str, str]]:
    """List the key and the user's name of each such rule."""
    selectors = {
        "protect.users": config.protect_users,
        "limit": tuple(rule.selector for rule in config.limits),
        "priority": tuple(rule.selector for rule in config.priorities),
    }
    return [(key, each.pattern) for key in selectors for each in selectors[key] if each.is_unknown_user]


def look_up_again(config: Config) -> Config:
    """Return the config with the ids of the users that can be found now. A directory service can block this."""
    return replace(
        config,
        protect_users=tuple(map(_resolved, config.protect_users)),
        limits=tuple(replace(rule, selector=_resolved(rule.selector)) for rule in config.limits),
        priorities=tuple(replace(rule, selector=_resolved(rule.selector)) for rule in config.priorities),
    )


def _resolved(selector: Selector) -> Selector:
    if selector.is_unknown_user:
        selector = values.selector("user")(selector.pattern)
    return selector
