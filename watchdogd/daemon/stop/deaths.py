"""Records a GPU process that the kernel or another program has killed for memory."""

import collections
import signal
import time

from watchdogd.base import tasks
from watchdogd.base.text import decode, printable
from watchdogd.base.units import format_size
from watchdogd.daemon.incidents.open_incidents import Incidents
from watchdogd.daemon.view.view import HostView
from watchdogd.host import killers
from watchdogd.host.model import Process
from watchdogd.kernel.ledger import Ledger

_DIES_WITHIN_S = 60.0


class Deaths:
    def __init__(self, view: HostView, ledger: Ledger, incidents: Incidents) -> None:
        self._view, self._ledger, self._incidents = view, ledger, incidents
        self._oom_kills = collections.deque([view.host.oom_kills()], 2)  # the first is 30 to 60 s old
        tasks.every(_DIES_WITHIN_S / 2, lambda: self._oom_kills.append(view.host.oom_kills()))

    def died(self, process: Process) -> None:
        """Called while the tracker still has its figures."""
        account = self._ledger.account(process.pid)
        if not account or not account.killed_signal or process.ending or account.killer_pid == process.pid:
            return
        if time.monotonic() - account.killed_ns / 1e9 > _DIES_WITHIN_S:
            return
        name = killer = printable(decode(account.killer_name.partition(b"\0")[0]))
        if sender := self._view.tracker.table.find(account.killer_pid):
            name = killer = printable(sender.stat.comm)  # the probe has only its thread's name
        if account.killer_pid:
            killer += f" (PID {account.killer_pid})"
        else:  # the kernel also kills for a CPU limit, and when a container's first process ends
            name = killer = killers.KERNEL if self._view.host.oom_kills() > self._oom_kills[0] else "the kernel"
        trend, sent = self._view.trend, signal.Signals(account.killed_signal)
        available = max(0, trend.level.available + trend.fall_since(account.killed_ns / 1e9))  # at the kill
        low = available + trend.level.arc < 2 * trend.thresholds.warn_bytes
        if killers.is_for_memory(name, sent == signal.SIGKILL, low):
            process.usage, process.footprint = process.last_whole or (process.usage, process.footprint)
            own = process.footprint.anonymous if process.footprint else 0
            summary = (
                f"{process.label}, holding {format_size(process.gpu_bytes)} of GPU memory and {format_size(own)} of "
                f"its own, was killed by {killer} with {sent.name}. {format_size(available)} was available."
            )
            details = {"killer": name, "killer_pid": account.killer_pid or None, "signal": sent.name}
            record = self._incidents.draft("killed", process, summary, details)
            record.uid = process.uid
            self._incidents.conclude(self._incidents.open(record, None, []), "")
