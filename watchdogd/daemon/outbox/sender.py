"""The process that runs Apprise, which is too large for the daemon's locked memory.

Apprise's own words may quote a URL, so none of them leave this process.
"""

import os
import re
import sys
import syslog

import apprise
import msgspec

from watchdogd import NAME
from watchdogd.base import sandbox
from watchdogd.daemon.outbox.delivery import WITHIN_S, Receipt
from watchdogd.daemon.outbox.messages import Message

_ANSWER_WITHIN_S = 20.0  # with Apprise's 4 s, a slow server would get the same message twice
_NOT_NOW = (408, 429)  # a timeout and a rate limit, which say nothing against the text
_BAD_LOGIN = 401
_TOO_LARGE = 413
UNREADABLE = (
    "Apprise cannot read this URL, or lacks a library for it (ntfy's starts with ntfys://, a webhook's with jsons://)"
)
_UNREACHED = "the server cannot be reached, did not answer, or refused the login"


def service_for(url: str) -> apprise.NotifyBase | None:
    asset = apprise.AppriseAsset(app_id=NAME, app_desc=NAME)
    service = apprise.Apprise.instantiate(url, asset=asset)
    if service is not None and service.service_name == "Discord" and "format=" not in url:
        # Discord renders even plain text as Markdown, and Apprise escapes only what it sends as Markdown.
        separator = "&" if "?" in url else "?"
        return apprise.Apprise.instantiate(f"{url}{separator}format=markdown", asset=asset)
    return service


def _notify_type(message: Message) -> str:
    if message.good_news:
        return "success"
    if message.priority <= syslog.LOG_ERR:
        return "failure"
    return "warning" if message.priority == syslog.LOG_WARNING else "info"


def _texts_to_try(message: Message) -> list[tuple[str, str]]:
    """List the title and body to send, and those to fall back on. The last has nothing that a job chose."""
    pointer = f"This service rejected an alert's text. See `sudo {NAME} incidents`."
    return [(message.title, message.body), (message.title, pointer), (os.uname().nodename, pointer)]


def send(url: str, message: Message) -> Receipt:
    """Send the message, or as much of it as the service takes.

    If even the plainest text is rejected, the fault is the URL's, and the message is kept for when that is mended.
    """
    service = service_for(url)
    if service is None:
        return Receipt(UNREADABLE, again=True)
    service.socket_read_timeout = max(service.socket_read_timeout, _ANSWER_WITHIN_S)
    if "overflow=" not in url:
        service.overflow_mode = apprise.OverflowMode.TRUNCATE
    has_several_recipients = len(service) > 1
    for title, body in _texts_to_try(message):
        result = apprise.Apprise(service).notify(body, title, _notify_type(message), body_format="text")
        if result:
            return Receipt()
        logged = " ".join(entry.message for entry in result.logs())
        outcome, may_be_the_text = _interpret_failure(logged, has_several_recipients)
        if not may_be_the_text:
            break
    return outcome


def _interpret_failure(logged: str, has_several_recipients: bool) -> tuple[Receipt, bool]:
    """Turn Apprise's log of a failure into an outcome, and tell whether a plainer text is worth a try."""
    found = re.search(r"error=(\d{3})\b", logged)
    if not found:
        if "connection" in logged.lower():
            return Receipt(_UNREACHED, again=True), False
        return Receipt("it was not accepted", again=True), not has_several_recipients

    status = int(found[1])
    error = f"the server answered with HTTP status {status}"
    is_rejection = 400 <= status < 500 and status not in _NOT_NOW
    if is_rejection and has_several_recipients and status != _TOO_LARGE:
        # Apprise does not say which recipient is barred, and the others must not get the message over and over.
        return Receipt(error), False
    return Receipt(error, again=True), is_rejection and status != _BAD_LOGIN


if __name__ == "__main__":
    sandbox.cap(WITHIN_S)
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    request = msgspec.json.decode(sys.stdin.buffer.read(), type=tuple[str, Message])
    sys.stdout.buffer.write(msgspec.json.encode(send(*request)))
