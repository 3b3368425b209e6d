"""Hand a message to a sender process. The URL goes on its input, where `ps` does not show it."""

from collections.abc import Sequence
from typing import TypeVar

import msgspec

from watchdogd.base.children import ChildFailed, module_command, output_of
from watchdogd.config.values import Url
from watchdogd.daemon.outbox.messages import Message

T = TypeVar("T")
MOST_AT_ONCE = 4  # each is a Python process, on a host that may be short of memory
WITHIN_S = 60.0  # for three tries, each with a plainer text, at a slow server


class Receipt(msgspec.Struct):
    error: str = ""
    again: bool = False  # whether the message should be kept and tried again


def deliver(url: Url, message: Message) -> Receipt:
    """Send the message, and block until the sender has ended."""
    try:
        return _ask_helper("watchdogd.daemon.outbox.sender", (url.secret, message), Receipt)
    except (ChildFailed, msgspec.DecodeError) as error:
        return Receipt(str(error), again=True)


def unreadable_urls(urls: Sequence[Url]) -> list[str]:
    """Return a message for each URL that Apprise cannot read in full. No server is contacted."""
    if not urls:
        return []
    try:
        problems = _ask_helper("watchdogd.daemon.outbox.url_check", [url.secret for url in urls], list[str])
    except (ChildFailed, msgspec.DecodeError) as error:
        return [f"notify.urls could not be checked: {error}."]
    messages = []
    for number, (url, problem) in enumerate(zip(urls, problems, strict=True), 1):
        if problem:
            messages.append(f"notify.urls: alerts may not reach URL {number} ({url}). {problem}.")
    return messages


def _ask_helper(module: str, request: object, answer_type: type[T]) -> T:
    """Run a module with a request on its input, and return its answer. Both are JSON."""
    answer = output_of(module_command(module), WITHIN_S, msgspec.json.encode(request), expendable=True)
    return msgspec.json.decode(answer, type=answer_type)
