"""Answers an `exec` that asks what befell its job."""

import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from watchdogd.base import proc, tasks
from watchdogd.daemon.incidents.store import Store
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.sockets.control import Client
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence.incidents import Incident
from watchdogd.evidence.wording import layout
from watchdogd.host.model import Process
from watchdogd.host.roles import KEEPER

_ENDS = ("stopped", "killed")
_KINDS = ("refused", "failed", *_ENDS)
_KEPT = 8  # some will turn out to be nothing: a refusal that a retry made good, or a stop that was called off
_RELEVANT_S = 600.0
_SETTLE_S, _LOOK_EVERY_S = 2.5, 0.02


class _Event(NamedTuple):
    record: Incident
    process: Process
    command: Process  # what `exec` ran: that process, or an ancestor

    @property
    def ended_the_job(self) -> bool:
        """A job that outlives a worker of its own has not been ended."""
        return self.record.kind in _ENDS and (self.command is self.process or self.command.is_ending)


class ExitCauses:
    def __init__(self, mode: Mode, view: HostView, store: Store) -> None:
        self._mode = mode
        self._view = view
        self._store = store
        self._events: dict[proc.Identity, deque[_Event]] = {}  # by supervisor

    def remember(self, process: Process, record: Incident) -> None:
        """While the process's ancestry is known, which is before the record is filed."""
        lineage = [process, *process.ancestors()]
        for command, keeper, supervisor in zip(lineage, lineage[1:], lineage[2:], strict=False):
            if keeper.stat.comm == KEEPER and record.kind in _KINDS:
                if supervisor.stat.identity not in self._events:
                    self._events = {who: kept for who, kept in self._events.items() if proc.is_running(*who)}
                events = self._events.setdefault(supervisor.stat.identity, deque(maxlen=_KEPT))
                events.append(_Event(record, process, command))

    async def answer(self, client: Client, is_unfiled: Callable[[], bool]) -> None:
        """`is_unfiled` says whether a process has ended on a refusal that is not filed yet."""
        self._view.refresh()  # which notices a death
        stat = proc.stat(client.pid)
        events = self._events.get(stat.identity, ()) if stat else ()
        deadline = time.monotonic() + _SETTLE_S
        await tasks.until(lambda: not (events and is_unfiled()), deadline, _LOOK_EVERY_S)
        if not (event := next((event for event in reversed(events) if _is_news(event.record, client)), None)):
            client.reply({})
            return
        record = event.record
        age_s = _age_s(record)
        if age_s < _SETTLE_S:
            await tasks.until(lambda: self._store.has(record.id), deadline, _LOOK_EVERY_S)
        cause = layout.for_exec(record, age_s, self._store.has(record.id), self._mode.unusual_state_dir)
        client.reply({"cause": cause, "ended": event.ended_the_job})


def _age_s(record: Incident) -> float:
    return max(0, time.time() - (record.last_time or record.time))


def _is_news(record: Incident, client: Client) -> bool:
    happened = bool(record.id) and record.kind in _KINDS and not record.dry_run
    return happened and _age_s(record) < _RELEVANT_S and client.uid in (0, record.uid)
