"""A leak watch that the daemon has started, and keeps told of what it counts for the job."""

from functools import partial

from watchdogd.base import tasks
from watchdogd.base.children import ChildFailed
from watchdogd.base.errors import WatchdogError
from watchdogd.base.units import MIB
from watchdogd.base.workers import in_thread
from watchdogd.daemon.leaks.launch import MAX_MEMBERS, UPDATE_EVERY_S, Launch
from watchdogd.daemon.leaks.messages import GpuFigures, Means
from watchdogd.daemon.view.tracker import BRIEF_WATCH_S
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence.incidents import Incident
from watchdogd.evidence.leaks import Watch
from watchdogd.host.memory import driver_held
from watchdogd.host.model import Accounting, Process

_LEAST_ROOM_BYTES = 48 * MIB  # with less to spare, a watch could be why a job that only just fits is refused or stopped


class RunningWatch:
    """Watches the whole job of an incident's process for at most `seconds`, on behalf of the incident's reader."""

    def __init__(self, view: HostView, record: Incident, seconds: float, until_enough: bool, means: Means) -> None:
        self._view = view
        self._pid = record.pid or 0
        self._root_pid = self._pid  # of its job, which outlasts a worker
        self._owner = record.uid
        self._kind = record.kind
        self._notebook = record.process.get("notebook") or ""
        self._launch = Launch(self._pid, seconds, until_enough, means, self._owner)

    @property
    def so_far(self) -> Watch | None:
        """The latest result, a fraction of a second old. It has only the first site, with no stacks or source text."""
        return self._launch.so_far

    def finish(self) -> None:
        """End the watch now. `result` then gives what has been seen."""
        self._launch.finish()

    async def result(self) -> Watch:
        """Run the watch. Call it once. Raise ChildFailed if that cannot be done."""
        try:
            members = sorted(self._members(), key=lambda member: -member.gpu_bytes)
            outcome = in_thread("watch", partial(self._launch.run, [member.pid for member in members], self._notebook))
            while not await tasks.within(UPDATE_EVERY_S, outcome):
                if not self._view.can_spare(_LEAST_ROOM_BYTES, self._kind):
                    self.finish()
                self._view.read_ledger()
                self._launch.update({member.pid: _figures(member) for member in self._members()})
            return outcome.result()
        except WatchdogError as error:
            raise ChildFailed(str(error)) from None
        finally:
            self._launch.close()

    def _members(self) -> list[Process]:
        process = self._view.tracker.watch(self._root_pid, BRIEF_WATCH_S)
        if not process:
            return []
        members = [process]
        if process.job:
            self._root_pid = process.job.root.pid
            members = process.job.members
        owned = [member for member in members if self._owner in (0, member.uid)]
        return owned[:MAX_MEMBERS]


def _figures(process: Process) -> GpuFigures:
    gpu = process.gpu
    if not gpu:
        return GpuFigures()
    figures = GpuFigures(gpu.bytes)
    if gpu.pins_shared:
        figures.in_shared = gpu.account.pinned
    if gpu.accounting is Accounting.SHARED:
        figures.in_shared += driver_held(gpu)
    elif gpu.accounting is Accounting.ANONYMOUS:
        figures.in_anonymous = driver_held(gpu)
    return figures
