import argparse
import os
import syslog
from concurrent.futures import ThreadPoolExecutor

from watchdogd.base.errors import WatchdogError
from watchdogd.commands.options import add_json
from watchdogd.commands.render import print_json, print_table
from watchdogd.config import DEFAULT_PATH, Config
from watchdogd.daemon.outbox import spool
from watchdogd.daemon.outbox.delivery import MOST_AT_ONCE, deliver
from watchdogd.daemon.outbox.messages import Message


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--test", action="store_true", help="Send a message to each URL. Exits with 1 if any fails.")
    add_json(parser)


def run(arguments: argparse.Namespace, config: Config) -> int:
    if not (urls := config.notify_urls):
        example = 'urls = ["ntfys://ntfy.example.org/topic"] under [notify]'
        raise WatchdogError("no URLs are set", f"Put {example} in {arguments.config or DEFAULT_PATH}.")
    rows: list[dict[str, object]] = [{"place": place, "url": str(url)} for place, url in enumerate(urls, 1)]
    if arguments.test:
        message = Message(f"{os.uname().nodename}: test", "This host's alerts will arrive here.", syslog.LOG_INFO)
        with ThreadPoolExecutor(MOST_AT_ONCE) as pool:
            for row, outcome in zip(rows, pool.map(lambda url: deliver(url, message), urls), strict=True):
                row |= {"sent": not outcome.error, "error": outcome.error or None}
        column, cells = "RESULT", [f"failed: {row['error']}" if row["error"] else "sent" for row in rows]
    else:
        try:
            queues = spool.read(config.state_dir).queues
        except ValueError as error:
            raise WatchdogError(f"{spool.path_of(config.state_dir)} is damaged: {error}") from None
        for row, url in zip(rows, urls, strict=True):
            queue = queues.get(spool.key_of(url), spool.Queue())
            row["waiting"] = len(queue.alerts) + queue.dropped
        column, cells = "ALERTS WAITING", [str(row["waiting"]) for row in rows]
    if arguments.json:
        print_json(rows)
    else:
        print_table(
            ("#", "URL", column), ((row["place"], row["url"], cell) for row, cell in zip(rows, cells, strict=True))
        )
    return int(any(row.get("error") for row in rows))
