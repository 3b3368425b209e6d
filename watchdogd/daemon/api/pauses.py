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
from watchdogd.protocol.control import Request

log = logging.getLogger(__name__)


class Pauses:
    def __init__(self, mode: Mode, chores: Workers, changed: Callback) -> None:
        self._mode, self._chores, self._changed = mode, chores, changed
        # In the runtime folder, so that a pause outlasts a restart of the daemon but not of the host.
        self._file = mode.config.runtime_dir / "paused"
        if self._file.exists():
            text = self._file.read_bytes()  # if it is damaged, someone still wanted a pause
            self._pause(float(text) if re.fullmatch(rb"\d+\.\d+", text) else math.inf)

    def handle(self, request: Request, client: Client) -> None:
        if client.uid:
            return client.refuse(f"only root may {request.command} the daemon. Run it with sudo.")
        was_paused = self._mode.paused_until is not None
        if request.command == "resume":
            self._resume(self._mode.paused_until)
        else:
            self._pause(math.inf if request.seconds is None else time.monotonic() + request.seconds)
            span = "until `resume`" if request.seconds is None else f"for {format_duration(request.seconds)}"
            log.info(f"Actions are paused {span}.")
            self._chores.submit(partial(self._file.write_text, str(self._mode.paused_until)))
            self._changed()
        return client.reply({"dry_run": self._mode.config.dry_run, "was_paused": was_paused})

    def _pause(self, until: float) -> None:
        self._mode.pause(until)
        if until < math.inf:
            tasks.later(until - time.monotonic(), partial(self._resume, until))

    def _resume(self, until: float | None) -> None:
        """Ends that pause, unless another has replaced it."""
        if until is not None and self._mode.paused_until == until:
            self._mode.resume()
            log.info("Actions are resumed.")
            self._chores.submit(partial(self._file.unlink, missing_ok=True))
            self._changed()
