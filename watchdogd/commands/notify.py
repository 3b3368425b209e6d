"""`notify`: show how many alerts wait for each URL, or send each a test message."""

import argparse
import os
import syslog
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from watchdogd.base.errors import WatchdogError
from watchdogd.commands.options import add_json
from watchdogd.commands.render import print_json, print_table
from watchdogd.config import DEFAULT_PATH, Config
from watchdogd.config.values import Url
from watchdogd.daemon.outbox import spool
from watchdogd.daemon.outbox.delivery import MOST_AT_ONCE, deliver
from watchdogd.daemon.outbox.messages import Message


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--test", action="store_true", help="Send a message to each URL. Exits with 1 if any fails.")
    add_json(parser)


def run(arguments: argparse.Namespace, config: Config) -> int:
    urls = config.notify_urls
    if not urls:
        example = 'urls = ["ntfys://ntfy.example.org/topic"] under [notify]'
        raise WatchdogError("no URLs are set", f"Put {example} in {arguments.config or DEFAULT_PATH}.")
    if arguments.test:
        return _send_test(urls, arguments.json)
    _show_queues(urls, config.state_dir, arguments.json)
    return 0


def _send_test(urls: Sequence[Url], as_json: bool) -> int:
    """Send a message to each URL, print the results, and return the exit status."""
    message = Message(f"{os.uname().nodename}: test", "This host's alerts will arrive here.", syslog.LOG_INFO)
    with ThreadPoolExecutor(MOST_AT_ONCE) as pool:
        outcomes = list(pool.map(lambda url: deliver(url, message), urls))
    entries = []
    rows = []
    for place, (url, outcome) in enumerate(zip(urls, outcomes, strict=True), 1):
        entries.append({"place": place, "url": str(url), "sent": not outcome.error, "error": outcome.error or None})
        rows.append((place, str(url), f"failed: {outcome.error}" if outcome.error else "sent"))
    if as_json:
        print_json(entries)
    else:
        print_table(("#", "URL", "RESULT"), rows)
    return 1 if any(outcome.error for outcome in outcomes) else 0


def _show_queues(urls: Sequence[Url], state_dir: Path, as_json: bool) -> None:
    try:
        queues = spool.read(state_dir).queues
    except ValueError as error:
        raise WatchdogError(f"{spool.path_of(state_dir)} is damaged: {error}") from None
    entries = []
    rows = []
    for place, url in enumerate(urls, 1):
        queue = queues.get(spool.key_of(url), spool.Backlog())
        waiting = len(queue.alerts) + queue.dropped  # a full queue drops alerts, but still owes their count
        entries.append({"place": place, "url": str(url), "waiting": waiting})
        rows.append((place, str(url), str(waiting)))
    if as_json:
        print_json(entries)
    else:
        print_table(("#", "URL", "ALERTS WAITING"), rows)
