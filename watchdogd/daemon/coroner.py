"""Looks once at each earlier boot, and files a post-mortem for those that ended uncleanly."""

from __future__ import annotations

import contextlib
import logging
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING

from watchdogd.daemon.cases import Case, Cases
from watchdogd.daemon.context import Context
from watchdogd.evidence import history
from watchdogd.loop import start_thread
from watchdogd.sensors import proc

if TYPE_CHECKING:
    from watchdogd.evidence.postmortem import Draft

log = logging.getLogger(__name__)


class Coroner:
    def __init__(self, context: Context, cases: Cases, boot_id: str) -> None:
        self._context, self._cases, self._boot_id = context, cases, boot_id
        self._state_dir = context.config.state_dir
        # Incidents are pruned, so they alone cannot say which boots were looked at.
        self._mark = history.history_dir(self._state_dir) / "examined"

    def examine(self, by_watchdog: bool) -> None:
        start_thread("postmortem", partial(self._examine, by_watchdog))

    def _examine(self, by_watchdog: bool) -> None:
        try:
            earlier = [boot for boot in history.boots(self._state_dir) if boot.id != self._boot_id]
            done = proc.read(str(self._mark)).strip()
            first = next((index + 1 for index, boot in enumerate(earlier) if boot.id.encode() == done), 0)
            for boot in earlier[first:]:
                from watchdogd.evidence import postmortem

                draft = postmortem.draft(self._state_dir, boot, by_watchdog and boot == earlier[-1])
                if draft and not self._file(draft):
                    return  # the next start tries again
                with contextlib.suppress(OSError):
                    self._mark.write_text(f"{boot.id}\n")
        except OSError as error:
            log.warning(f"Cannot read {self._mark.parent} ({error.strerror}), so there is no post-mortem.")

    def _file(self, draft: Draft) -> bool:
        from watchdogd.evidence import postmortem

        loop, store = self._context.loop, self._cases.store
        case = Case(draft.incident, saving=False)
        ids: SimpleQueue[str] = SimpleQueue()
        loop.post(lambda: ids.put(store.new_id()))
        case.incident.id = ids.get()
        try:
            postmortem.save(store, draft)
            case.stored = True
        except OSError as error:
            case.failure = f"cannot write to {store.folder}: {error.strerror}"
        loop.post(partial(self._announce, case))
        return case.stored

    def _announce(self, case: Case) -> None:
        case.filed.fire()
        self._cases.announce(case)
        self._cases.publish(case)
