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
from watchdogd.daemon.outbox.delivery import Outcome
from watchdogd.daemon.outbox.messages import Message

_LONGEST_S = 60
_ANSWER_WITHIN_S = 20.0  # Apprise's 4 s would have a slow server, which did take the message, sent it again
_NOT_NOW = (408, 429)
_BAD_LOGIN = 401
_TOO_LARGE = 413
_UNREACHED = "the server cannot be reached, did not answer, or refused the login"


def _service(url: str) -> apprise.NotifyBase | None:
    asset = apprise.AppriseAsset(app_id=NAME, app_desc=NAME)
    service = apprise.Apprise.instantiate(url, asset=asset)
    if service is not None and service.service_name == "Discord" and "format=" not in url:
        # Discord renders even plain text as Markdown, and Apprise escapes only what it sends as Markdown.
        return apprise.Apprise.instantiate(f"{url}{'&' if '?' in url else '?'}format=markdown", asset=asset)
    return service


def _mood(message: Message) -> str:
    if message.good_news:
        return "success"
    if message.priority <= syslog.LOG_ERR:
        return "failure"
    return "warning" if message.priority == syslog.LOG_WARNING else "info"


def _plainer_and_plainer(message: Message) -> list[tuple[str, str]]:
    """List the title and body to send, and those to fall back on. The last has nothing that a job chose."""
    pointer = f"This service rejected an alert's text. See `sudo {NAME} incidents`."
    return [(message.title, message.body), (message.title, pointer), (os.uname().nodename, pointer)]


def send(url: str, message: Message) -> Outcome:
    """Send the message, or as much of it as the service takes.

    If even the plainest text is rejected, the fault is the URL's, and the message is kept for when that is mended.
    """
    if (service := _service(url)) is None:
        return Outcome("Apprise cannot read this URL (a plain webhook starts with jsons://)", again=True)
    service.socket_read_timeout = max(service.socket_read_timeout, _ANSWER_WITHIN_S)
    if "overflow=" not in url:
        service.overflow_mode = apprise.OverflowMode.TRUNCATE
    for title, body in _plainer_and_plainer(message):
        if result := apprise.Apprise(service).notify(body, title, _mood(message), body_format="text"):
            return Outcome()
        said = " ".join(entry.message for entry in result.logs())
        if found := re.search(r"error=(\d{3})\b", said):
            status = int(found[1])
            error = f"the server answered with HTTP status {status}"
            if not 400 <= status < 500 or status in _NOT_NOW:
                break
            # Apprise does not say which of several recipients is barred, and the others must not get it over and over.
            if len(service) > 1 and status != _TOO_LARGE:
                return Outcome(error)
            if status == _BAD_LOGIN:
                break
        elif "connection" in said.lower():
            error = _UNREACHED
            break
        else:
            error = "it was not accepted"
            if len(service) > 1:
                break
    return Outcome(error, again=True)


if __name__ == "__main__":
    sandbox.cap(_LONGEST_S)
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    outcome = send(*msgspec.json.decode(sys.stdin.buffer.read(), type=tuple[str, Message]))
    sys.stdout.buffer.write(msgspec.json.encode(outcome))
