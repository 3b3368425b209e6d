"""Hand a message to a sender process. The URL goes on its input, where `ps` does not show it."""

from collections.abc import Sequence

import msgspec

from watchdogd.base.children import ChildFailed, module_command, output_of
from watchdogd.config.values import Url
from watchdogd.daemon.outbox.messages import Message

MOST_AT_ONCE = 4  # each is a Python process, on a host that may be short of memory
WITHIN_S = 60.0  # for three tries, each with a plainer text, at a slow server


class Receipt(msgspec.Struct):
    error: str = ""
    again: bool = False  # whether the message should be kept and tried again


def deliver(url: Url, message: Message) -> Receipt:
    """Send the message, and block until the sender has ended."""
    command = module_command("watchdogd.daemon.outbox.sender")
    request = msgspec.json.encode((url.secret, message))
    try:
        answer = output_of(command, WITHIN_S, request, expendable=True)
        return msgspec.json.decode(answer, type=Receipt)
    except (ChildFailed, msgspec.DecodeError) as error:
        return Receipt(str(error), again=True)


def unreadable_urls(urls: Sequence[Url]) -> list[str]:
    """Return a message for each URL that Apprise cannot read in full. No server is contacted."""
    if not urls:
        return []
    command = module_command("watchdogd.daemon.outbox.url_check")
    request = msgspec.json.encode([url.secret for url in urls])
    try:
        answer = output_of(command, WITHIN_S, request, expendable=True)
        problems = msgspec.json.decode(answer, type=list[str])
    except (ChildFailed, msgspec.DecodeError) as error:
        return [f"notify.urls could not be checked: {error}."]
    messages = []
    for number, (url, problem) in enumerate(zip(urls, problems, strict=True), 1):
        if problem:
            messages.append(f"notify.urls: alerts may not reach URL {number} ({url}). {problem}.")
    return messages
