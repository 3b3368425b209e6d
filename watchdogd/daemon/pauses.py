"""`pause` and `resume`. A paused daemon decides and reports as in a dry run."""

import logging
import math
import time
from collections.abc import Callable

from watchdogd.daemon.context import Context
from watchdogd.outputs.control import Client, Request
from watchdogd.units import format_duration

log = logging.getLogger(__name__)


class Pauses:
    def __init__(self, context: Context, changed: Callable[[], object]) -> None:
        self._context, self._changed = context, changed
        # In the runtime folder, so that a pause outlasts a restart of the daemon but not of the host.
        self._file = context.config.runtime_dir / "paused"
        if self._file.exists():
            context.paused_until = float(self._file.read_text() or math.inf)

    def handle(self, request: Request, client: Client) -> None:
        if client.uid:
            return client.refuse(f"only root may {request.command} the daemon. Run it with sudo.")
        was_paused = self._context.paused_until is not None
        if request.command == "resume":
            self._set(None)
        else:
            self._set(math.inf if request.seconds is None else time.monotonic() + request.seconds)
        return client.reply({"dry_run": self._context.config.dry_run, "was_paused": was_paused})

    def update(self, now: float) -> None:
        if self._context.paused_until is not None and now >= self._context.paused_until:
            self._set(None)

    def report(self, now: float) -> dict[str, object]:
        until = self._context.paused_until
        return {"paused": until is not None, "resumes_in_s": until - now if until and until < math.inf else None}

    def _set(self, until: float | None) -> None:
        context = self._context
        context.paused_until = until
        if until is None:
            log.info("Actions are resumed.")
            context.chores.submit(lambda: self._file.unlink(missing_ok=True))
        else:
            span = f"for {format_duration(until - time.monotonic())}" if until < math.inf else "until `resume`"
            log.info(f"Actions are paused {span}.")
            context.chores.submit(lambda: self._file.write_text(str(until)))
        self._changed()
