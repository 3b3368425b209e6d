"""`pause` and `resume`. A paused daemon decides and reports as in a dry run."""

import logging
import math
import re
import time
from functools import partial

from watchdogd.base import tasks
from watchdogd.base.tasks import Callback
from watchdogd.base.units import format_duration
from watchdogd.base.workers import Workers
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.sockets.control import Client
from watchdogd.daemon.stop.stopper import Stopper
from watchdogd.protocol.control import Request

log = logging.getLogger(__name__)


class Pauses:
    """Answers `pause` and `resume`, keeps a pause on disk, and ends it when its time is up."""

    def __init__(self, mode: Mode, chores: Workers, changed: Callback) -> None:
        self._mode = mode
        self._chores = chores
        self._changed = changed
        # In the runtime folder, so that a pause outlasts a restart of the daemon but not of the host.
        self._file = mode.config.runtime_dir / "paused"
        if self._file.exists():
            self._pause_until(self._saved_end())

    def handle_pause(self, request: Request, client: Client) -> None:
        if _is_root(request, client):
            was_paused = self._mode.paused_until is not None
            self._pause(request.seconds)
            client.reply({"dry_run": self._mode.config.dry_run, "was_paused": was_paused})

    def handle_resume(self, stopper: Stopper, request: Request, client: Client) -> None:
        """End a pause of the daemon, and let go of the jobs that it has paused."""
        if _is_root(request, client):
            was_paused = self._mode.paused_until is not None
            if was_paused:
                self._resume()
            jobs = [job.label for job in stopper.resume()]
            client.reply({"dry_run": self._mode.config.dry_run, "was_paused": was_paused, "jobs": jobs})

    def _saved_end(self) -> float:
        text = self._file.read_bytes()
        if re.fullmatch(rb"\d+\.\d+", text):
            return float(text)
        return math.inf  # even if the file is damaged, someone wanted a pause

    def _pause(self, seconds: float | None) -> None:
        if seconds is None:
            self._pause_until(math.inf)
            log.info("Actions are paused until `resume`.")
        else:
            self._pause_until(time.monotonic() + seconds)
            log.info(f"Actions are paused for {format_duration(seconds)}.")
        self._chores.submit(partial(self._file.write_text, str(self._mode.paused_until)))
        self._changed()

    def _pause_until(self, end: float) -> None:
        self._mode.pause(end)
        if end < math.inf:
            tasks.later(end - time.monotonic(), partial(self._expire, end))

    def _expire(self, end: float) -> None:
        if self._mode.paused_until == end:  # otherwise this pause has been ended or replaced
            self._resume()

    def _resume(self) -> None:
        self._mode.resume()
        log.info("Actions are resumed.")
        self._chores.submit(partial(self._file.unlink, missing_ok=True))
        self._changed()


def _is_root(request: Request, client: Client) -> bool:
    """Tell whether the client is root, and refuse it if not."""
    if client.uid:
        client.refuse(f"only root may {request.command} the daemon. Run it with sudo.")
    return not client.uid
