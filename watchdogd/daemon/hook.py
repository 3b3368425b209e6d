"""Runs the operator's command for each incident."""

import logging

import msgspec

from watchdogd.children import ChildFailed, output_of
from watchdogd.daemon.cases import Case, Cases
from watchdogd.daemon.context import Context
from watchdogd.loop import Workers

_BACKLOG = 64
log = logging.getLogger(__name__)


class Hook:
    def __init__(self, context: Context, cases: Cases) -> None:
        self._context, self._folder = context, cases.store.folder
        # Apart, so that snapshots, which any user can ask for, cannot hold up the news of a refusal or a stop.
        self._routine, self._urgent = (Workers(context.loop, "hook", backlog=_BACKLOG) for _ in range(2))
        cases.listeners.append(self._filed)

    def _filed(self, case: Case) -> None:
        config, incident = self._context.config, case.incident
        if not config.hook_command:
            return
        path = str(self._folder / incident.id) if case.stored else None
        record = msgspec.json.encode(msgspec.to_builtins(incident) | {"path": path, "message": incident.story()})

        def run() -> None:
            try:
                output_of(config.hook_command, config.hook_deadline_s, feed=record + b"\n", expendable=True)
            except ChildFailed as error:
                log.warning(f"The hook failed: {error}.")

        if not (self._routine if incident.kind == "snapshot" else self._urgent).submit(run):
            log.warning(f"The hook was skipped, with {_BACKLOG} incidents already waiting for it.")
