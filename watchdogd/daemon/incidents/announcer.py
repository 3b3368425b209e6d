"""Announces a concluded incident: in an alert, which daemon/alerts.py writes, and to the operator's hook."""

import logging
import os
from collections import deque
from collections.abc import Hashable
from functools import partial

import msgspec

from watchdogd.base import tasks
from watchdogd.base.children import ChildFailed, output_of
from watchdogd.base.tasks import Callback, log_errors
from watchdogd.base.workers import Workers
from watchdogd.daemon.alerts import Alerts
from watchdogd.daemon.mode import Mode
from watchdogd.evidence.incidents import Incident, incidents_dir
from watchdogd.evidence.wording import layout
from watchdogd.host.sensors.subuids import QuotaOwner

MAX_WAITING = 32  # runs of the hook, for one user and one kind of incident
_IDENTITY_FIELDS = ("name", "title", "user", "job", "unit", "container", "container_name", "slurm_job", "pod")
log = logging.getLogger(__name__)


class Announcer:
    """Sends alerts and runs the hook. `failure` always says why the evidence was not stored, if it was not."""

    def __init__(self, mode: Mode, alerts: Alerts, quota_owner: QuotaOwner) -> None:
        self._mode = mode
        self._alerts = alerts
        self._quota_owner = quota_owner
        # Apart, so that snapshots, which any user can ask for, cannot hold up the news of a refusal or a stop.
        self._snapshot_hooks = _RoundRobin()
        self._urgent_hooks = _RoundRobin()

    def alert(
        self, record: Incident, failure: str, kind: str = "", key: object = None, gpu_bytes: int | None = None
    ) -> None:
        """Word an incident and list its fields, for `Alerts.send` to write to the journal.

        `kind` and `gpu_bytes` are the record's by default. Alerts with the same `key` are rate-limited.
        """
        kind = kind or record.kind
        path = self._path(record, failure)
        if gpu_bytes is None:
            gpu_bytes = record.process.get("gpu_bytes")
        fields = {name: record.process.get(name) for name in _IDENTITY_FIELDS}
        fields |= {name: value for name, value in record.details.items() if isinstance(value, int | float)}
        fields |= {
            "incident": record.id if path else None,
            "pid": record.pid,
            "bytes": gpu_bytes,
            "available_bytes": record.host.get("available_bytes"),
            "line": record.for_others().line,
            "action": record.action or None,
            "evidence": path,
            "dry_run": record.dry_run or None,
        }
        message = layout.for_journal(record, kind, path, failure)
        phone_text = layout.for_phone(record, kind, failure)
        self._alerts.send(kind, message, fields, key, phone_text)

    def run_hook(self, record: Incident, failure: str) -> None:
        """Queue a run of the operator's hook, which gets the record as one line of JSON on its stdin."""
        config = self._mode.config
        if not config.hook_command:
            return
        record = record.for_others()
        extras = {"path": self._path(record, failure), "message": record.story(), "hostname": os.uname().nodename}
        line = msgspec.json.encode(msgspec.to_builtins(record) | extras) + b"\n"

        def run() -> None:
            try:
                output_of(config.hook_command, config.hook_deadline_s, feed=line, expendable=True)
            except ChildFailed as error:
                log.warning(f"The hook failed: {error}.")

        user = self._quota_owner(record.uid)
        hooks = self._snapshot_hooks if record.kind == "snapshot" else self._urgent_hooks
        if not hooks.add((user, record.kind), run):
            log.warning(f"The hook was skipped: {MAX_WAITING} {record.kind} incidents of user {user} wait for it.")

    def _path(self, record: Incident, failure: str) -> str | None:
        """Return the incident's folder, or None if it has none."""
        if failure or not record.id:
            return None
        return f"{incidents_dir(self._mode.config.state_dir)}/{record.id}"


class _RoundRobin:
    """Runs one hook at a time, from each queue in turn, so that a long queue delays only itself."""

    def __init__(self) -> None:
        self._worker = Workers("hook")
        self._queues: dict[Hashable, deque[Callback]] = {}
        self._running = False

    def add(self, key: Hashable, run: Callback) -> bool:
        """Put a run in the queue with that key. Return False if the queue is full."""
        queue = self._queues.setdefault(key, deque())
        if len(queue) >= MAX_WAITING:
            return False
        queue.append(run)
        if not self._running:
            tasks.spawn(self._serve())
        return True

    async def _serve(self) -> None:
        self._running = True
        while self._queues:
            key = next(iter(self._queues))
            queue = self._queues.pop(key)
            run = queue.popleft()
            if queue:
                self._queues[key] = queue  # now the last in line
            await self._worker.run(partial(log_errors, run))
        self._running = False
