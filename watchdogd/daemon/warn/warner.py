"""Opens a warning for each job that rules.py finds due."""

import logging
from collections.abc import Mapping

from watchdogd.daemon.incidents.incidents import Incidents
from watchdogd.daemon.leaks.watches import Watches
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.stop.stopper import Stopper
from watchdogd.daemon.view.view import HostView
from watchdogd.daemon.warn import causes
from watchdogd.daemon.warn.device_warnings import DeviceWarnings
from watchdogd.daemon.warn.rules import Due, Episodes
from watchdogd.evidence.wording import sentences
from watchdogd.host.model import Process

log = logging.getLogger(__name__)


class Warner:
    """Looks at each job's growth on each pass of the decision loop."""

    def __init__(self, mode: Mode, view: HostView, incidents: Incidents, watches: Watches, stopper: Stopper) -> None:
        self._mode = mode
        self._view = view
        self._incidents = incidents
        self._watches = watches
        self._stopper = stopper
        self._episodes = Episodes()
        self._device_warnings = DeviceWarnings(mode, view, incidents, watches)

    def update(self, now: float, phantoms: Mapping[Process, int]) -> None:
        """Send what is due. `phantoms` is memory that only a dry run has let processes take."""
        phantoms = {**phantoms, **self._stopper.phantom_bytes()}
        for due in self._episodes.decide(now, self._view.trend, self._view.jobs, phantoms):
            if self._mode.config.warn and not self._stopper.is_stopping(due.job):
                self._warn(now, due)
        self._device_warnings.update(now)

    def _warn(self, now: float, due: Due) -> None:
        """Open a warning with the job's stacks, or only log the growth while the host still has much room."""
        job, forecast, is_warning = due
        available = self._view.trend.level.available
        grower = job.growers(now - forecast.window_s)[0]
        if not is_warning:
            if job.holds_gpu:
                log.info(sentences.summary(causes.of_growth(job, grower, forecast, available)))
            return
        stacks_of = []
        if job.holds_gpu:
            # The shim may be in the server whose compilers are growing.
            other_gpu_users = [member for member in job.members if member.gpu and member is not grower]
            stacks_of = [grower, *other_gpu_users[:1]]
        unheld = self._view.unheld.explain(0, job.host_bytes, self._view.thresholds)
        cause = causes.of_growth(job, grower, forecast, available, unheld)
        incident = self._incidents.open(self._incidents.draft("warning", grower, cause), stacks_of=stacks_of)
        self._watches.conclude_warning(incident, grower, forecast.seconds_left)
