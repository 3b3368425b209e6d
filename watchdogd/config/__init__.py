"""Settings: one table drives the config file, the flags and the reference."""

from watchdogd.config.load import DEFAULT_PATH, load
from watchdogd.config.settings import Config
from watchdogd.config.values import Limit, Priority, Selector

__all__ = ["DEFAULT_PATH", "Config", "Limit", "Priority", "Selector", "load"]
