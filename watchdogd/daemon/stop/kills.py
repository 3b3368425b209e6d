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

# A signal that came longer than this before a death is not taken for its cause.
_DIES_WITHIN_S = 60.0


class Kills:
    """Examines the death of each GPU process, with the last fatal signal that the ledger saw sent to it."""

    def __init__(self, view: HostView, ledger: Ledger, incidents: Incidents) -> None:
        self._view = view
        self._ledger = ledger
        self._incidents = incidents
        # Two readings of the kernel's count of OOM kills. The first is 30 to 60 s old.
        self._oom_kills = collections.deque([view.host.oom_kills()], maxlen=2)
        tasks.every(_DIES_WITHIN_S / 2, lambda: self._oom_kills.append(view.host.oom_kills()))

    def examine(self, process: Process) -> None:
        """File an incident if a GPU process that has just died was killed for memory."""
        account = self._ledger.account(process.pid)
        if not account or not account.killed_signal:
            return
        if process.is_ending or account.killer_pid == process.pid:
            return  # by this daemon, or by itself
        killed_at = account.killed_ns / 1e9
        if time.monotonic() - killed_at > _DIES_WITHIN_S:
            return

        killer = self._killer_name(account.killer_pid, account.killer_name)
        sent = signal.Signals(account.killed_signal)
        trend = self._view.trend
        available_at_kill = max(0, trend.level.available + trend.fall_since(killed_at))
        was_low = available_at_kill + trend.level.arc < 2 * trend.thresholds.warn_bytes
        if not killers.is_for_memory(killer, sent == signal.SIGKILL, was_low):
            return

        process.restore_last_whole()  # /proc shows a dying process with no memory
        cause = facts.Killed(
            who=process.label,
            gpu_bytes=process.gpu_bytes,
            own_bytes=process.footprint.anonymous if process.footprint else 0,
            killer=killer,
            killer_pid=account.killer_pid or None,
            signal=sent.name,
            available_bytes=available_at_kill,
        )
        draft = self._incidents.draft("killed", process, cause, reader_uid=process.uid)
        self._incidents.conclude(self._incidents.open(draft), Result.RECORDED)

    def _killer_name(self, pid: int, thread_name: bytes) -> str:
        """Name the sender of a signal. The probe has only its thread's name, which serves if the sender has gone."""
        if not pid:
            # The kernel also kills for a CPU limit, and when a container's first process ends.
            has_oom_killed = self._view.host.oom_kills() > self._oom_kills[0]
            return killers.KERNEL if has_oom_killed else "the kernel"
        sender = self._view.tracker.find(pid)
        if sender:
            return printable(sender.stat.comm)
        name, _, _ = thread_name.partition(b"\0")
        return printable(decode(name))
