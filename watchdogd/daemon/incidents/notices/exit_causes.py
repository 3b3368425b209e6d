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
_RELEVANT_S = 600.0  # a job that ends later than this has ended of something else
_SETTLE_S = 2.5  # the longest that `exec` is kept while a fresh incident is opened and stored
_POLL_EVERY_S = 0.02


class _Event(NamedTuple):
    record: Incident
    process: Process
    command: Process  # what `exec` ran: that process, or an ancestor

    @property
    def ended_the_job(self) -> bool:
        """Tell whether it ended the whole job, and not only a worker that the job has outlived."""
        was_killed = self.record.kind == "killed" and self.command is self.process
        return was_killed or (self.record.kind in _ENDS and self.command.is_ending)  # a stop may be called off


class ExitCauses:
    """Keeps the latest incidents of each job that runs under `exec`."""

    def __init__(self, mode: Mode, view: HostView, store: Store) -> None:
        self._mode = mode
        self._view = view
        self._store = store
        self._events: dict[proc.Identity, deque[_Event]] = {}  # by supervisor

    def remember(self, process: Process, record: Incident) -> None:
        """Note a draft for each `exec` above its process. Later the process's ancestors may no longer be known."""
        if record.kind not in _KINDS:
            return
        lineage = [process, *process.ancestors()]
        if record.kind == "killed" and process.gpu:
            # The keeper ends just after its command, and may have been taken out of the tree first.
            lineage = [process, *process.gpu.ancestors]
        # `exec` is two processes: a supervisor, and below it a keeper, which is the command's parent.
        for command, keeper, supervisor in zip(lineage, lineage[1:], lineage[2:], strict=False):
            if keeper.stat.comm != KEEPER:
                continue
            identity = supervisor.stat.identity
            if identity not in self._events:
                self._forget_ended_supervisors()
                self._events[identity] = deque(maxlen=_KEPT)
            self._events[identity].append(_Event(record, process, command))

    def _forget_ended_supervisors(self) -> None:
        self._events = {identity: events for identity, events in self._events.items() if proc.is_running(*identity)}

    async def answer(self, client: Client, is_unfiled: Callable[[], bool]) -> None:
        """Reply with the latest incident of the client's job, if any.

        `is_unfiled` says whether a process has ended on a refusal that is not filed yet.
        """
        self._view.refresh()  # which notices a death
        stat = proc.stat(client.pid)
        events = self._events.get(stat.identity, ()) if stat else ()
        deadline = time.monotonic() + _SETTLE_S
        await tasks.until(lambda: not (events and is_unfiled()), deadline, _POLL_EVERY_S)
        relevant = [event for event in events if _is_relevant(event.record, client)]
        if not relevant:
            client.reply({})
            return
        event = relevant[-1]
        record = event.record
        age_s = _age_s(record)
        if age_s < _SETTLE_S:
            await tasks.until(lambda: self._store.has(record.id), deadline, _POLL_EVERY_S)
        cause = layout.for_exec(record, age_s, self._store.has(record.id), self._mode.unusual_state_dir)
        client.reply({"cause": cause, "ended": event.ended_the_job})


def _age_s(record: Incident) -> float:
    return max(0, time.time() - (record.last_time or record.time))


def _is_relevant(record: Incident, client: Client) -> bool:
    """Tell whether a draft became an incident, is recent, and may be read by the client."""
    happened = bool(record.id) and record.kind in _KINDS and not record.dry_run
    return happened and _age_s(record) < _RELEVANT_S and client.uid in (0, record.uid)
