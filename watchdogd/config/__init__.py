"""Settings: one table drives the config file, the flags and the reference."""

from watchdogd.config.load import DEFAULT_PATH, load
from watchdogd.config.settings import Config
from watchdogd.config.values import Guarantee, Limit, Priority, Release, Selector, View

__all__ = ["DEFAULT_PATH", "Config", "Guarantee", "Limit", "Priority", "Release", "Selector", "View", "load"]
