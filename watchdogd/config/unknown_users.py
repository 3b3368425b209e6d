"""Finds the rules that name a user whose account could not be found, and looks those users up again."""

from dataclasses import replace

from watchdogd.config import values
from watchdogd.config.settings import Config
from watchdogd.config.values import Selector


def unknown_users(config: Config) -> list[tuple[str, str]]:
    """List the setting's key and the user's name for each rule whose user could not be found."""
    unknown = []
    for key, selectors in config.selectors_by_key().items():
        unknown += [(key, selector.pattern) for selector in selectors if selector.is_unknown_user]
    return unknown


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
        return values.parse_selector("user", selector.pattern)
    return selector
