"""Finds the rules that name a user or a group that could not be found, and looks those up again."""

from dataclasses import replace
from typing import TypeVar

from watchdogd.config import values
from watchdogd.config.settings import Config
from watchdogd.config.values import Guarantee, Limit, Priority, Release, Selector, View

Rule = TypeVar("Rule", Limit, Guarantee, Priority, Release, View)


def unknown_users(config: Config) -> list[tuple[str, Selector]]:
    """List the setting's key and the selector of each rule whose user or group could not be found."""
    unknown = []
    for key, selectors in config.selectors_by_key().items():
        unknown += [(key, selector) for selector in selectors if selector.is_unknown]
    return unknown


def look_up_again(config: Config) -> Config:
    """Return the config with the users and groups that can be found now. A directory service can block this."""
    return replace(
        config,
        protect_users=tuple(map(_resolved, config.protect_users)),
        limits=_resolved_rules(config.limits),
        guarantees=_resolved_rules(config.guarantees),
        priorities=_resolved_rules(config.priorities),
        releases=_resolved_rules(config.releases),
        views=_resolved_rules(config.views),
    )


def _resolved_rules(rules: tuple[Rule, ...]) -> tuple[Rule, ...]:
    return tuple(replace(rule, selector=_resolved(rule.selector)) for rule in rules)


def _resolved(selector: Selector) -> Selector:
    if selector.is_unknown:
        return values.parse_selector(selector.by, selector.pattern)
    return selector
