"""The process that has Apprise read URLs, and contacts no server. As in sender.py, none of Apprise's words leave it."""

import logging
import os
import sys

import apprise
import msgspec

from watchdogd.base import sandbox
from watchdogd.daemon.outbox.delivery import WITHIN_S
from watchdogd.daemon.outbox.sender import UNREADABLE, service_for

_PARTLY_READ = "Apprise objects to a part of it (an ntfy topic has at most 64 letters, digits, - and _)"


def problem_of(url: str) -> str:
    """Say why alerts would not arrive at a URL, or return nothing if it reads well."""
    with apprise.LogCapture(level=logging.WARNING) as warnings:  # type: ignore[no-untyped-call]
        if service_for(url) is None:
            return UNREADABLE
        return _PARTLY_READ if warnings.getvalue() else ""  # it drops a bad recipient, and only logs that


if __name__ == "__main__":
    sandbox.cap(WITHIN_S)
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    urls = msgspec.json.decode(sys.stdin.buffer.read(), type=list[str])
    sys.stdout.buffer.write(msgspec.json.encode([problem_of(url) for url in urls]))
