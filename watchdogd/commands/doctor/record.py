"""The outcome of the last proof, kept in the state folder. It holds for one kernel, driver and release."""

import contextlib
import os

import msgspec

from watchdogd import __version__
from watchdogd.commands.doctor.facts import Facts
from watchdogd.commands.install.changes import put

_FILE = "proof.json"


class Setup(msgspec.Struct, frozen=True):
    kernel: str
    driver: str
    version: str


class _Record(msgspec.Struct, frozen=True):
    setup: Setup
    proven: bool


def _setup(facts: Facts) -> Setup:
    return Setup(os.uname().release, facts.nvml.driver, __version__)


def store(facts: Facts, proven: bool) -> None:
    """Keep the outcome if a daemon has made the state folder. One that cannot be kept only means another proof."""
    if facts.config.state_dir.is_dir():
        with contextlib.suppress(OSError):
            put(facts.config.state_dir / _FILE, msgspec.json.encode(_Record(_setup(facts), proven)))


def is_proven(facts: Facts) -> bool:
    """Say whether the last proof passed, and on the kernel, driver and release that run now."""
    try:
        stored = msgspec.json.decode((facts.config.state_dir / _FILE).read_bytes(), type=_Record)
    except (OSError, ValueError):
        return False
    return stored == _Record(_setup(facts), proven=True)
