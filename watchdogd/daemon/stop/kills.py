"""Records a GPU process that the kernel or another program has killed for memory."""

import collections
import signal
import time

from watchdogd.base import tasks
from watchdogd.base.text import decode, printable
from watchdogd.daemon.incidents.incidents import Incidents
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence import facts
from watchdogd.evidence.facts import Result
from watchdogd.host import killers
from watchdogd.host.model import Process
from watchdogd.kernel.ledger import Ledger

_DIES_WITHIN_S = 60.0


class Kills:
    def __init__(self, view: HostView, ledger: Ledger, incidents: Incidents) -> None:
        self._view, self._ledger, self._incidents = view, ledger, incidents
        self._oom_kills = collections.deque([view.host.oom_kills()], 2)  # the first is 30 to 60 s old
        tasks.every(_DIES_WITHIN_S / 2, lambda: self._oom_kills.append(view.host.oom_kills()))

    def examine(self, process: Process) -> None:
        """File an incident if a GPU process that has just died was killed for memory."""
        account = self._ledger.account(process.pid)
        if not account or not account.killed_signal or process.is_ending or account.killer_pid == process.pid:
            return
        if time.monotonic() - account.killed_ns / 1e9 > _DIES_WITHIN_S:
            return
        name = printable(decode(account.killer_name.partition(b"\0")[0]))
        if sender := self._view.tracker.find(account.killer_pid):
            name = printable(sender.stat.comm)  # the probe has only its thread's name
        if not account.killer_pid:  # the kernel also kills for a CPU limit, and when a container's first process ends
            name = killers.KERNEL if self._view.host.oom_kills() > self._oom_kills[0] else "the kernel"
        trend, sent = self._view.trend, signal.Signals(account.killed_signal)
        available = max(0, trend.level.available + trend.fall_since(account.killed_ns / 1e9))  # at the kill
        low = available + trend.level.arc < 2 * trend.thresholds.warn_bytes
        if killers.is_for_memory(name, sent == signal.SIGKILL, low):
            process.restore_last_whole()
            cause = facts.Killed(
                who=process.label,
                gpu_bytes=process.gpu_bytes,
                own_bytes=process.footprint.anonymous if process.footprint else 0,
                killer=name,
                killer_pid=account.killer_pid or None,
                signal=sent.name,
                available_bytes=available,
            )
            draft = self._incidents.draft("killed", process, cause, reader_uid=process.uid)
            self._incidents.conclude(self._incidents.open(draft), Result.RECORDED)
