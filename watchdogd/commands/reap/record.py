"""The system log's record of what `reap` ends. Any user can write there, with or without a daemon."""

import os
import syslog

from watchdogd import NAME
from watchdogd.base.text import printable
from watchdogd.base.units import format_size
from watchdogd.base.users import user_name
from watchdogd.commands.reap.report import Fate


def record_ending(fate: Fate) -> None:
    """Log it before the first signal, since whatever runs `reap` may not outlive its victims."""
    message = (
        f"reap, run by user {user_name(os.getuid())}, is ending {fate.title} (PID {fate.pid}, user {fate.user}). "
        f"Role: {fate.role}. GPU memory: {format_size(fate.gpu_bytes)}."
    )
    _write(syslog.LOG_WARNING, message)


def record_survival(fate: Fate) -> None:
    _write(syslog.LOG_ERR, f"reap could not end {fate.title} (PID {fate.pid}): {fate.explanation}.")


def _write(priority: int, message: str) -> None:
    syslog.openlog(NAME, syslog.LOG_PID, syslog.LOG_DAEMON)
    syslog.syslog(priority, printable(message))
