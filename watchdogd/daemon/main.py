"""The daemon: what is built and in which order, what a pass does, and how it starts and stops.

Every decision is made on one asyncio loop, which never waits. A second loop serves the sockets, and threads do whatever
may block. Each feature is handed the features that it uses. News that goes the other way comes through a method here.
"""

import asyncio
import contextlib
import gc
import logging
import math
import select
import signal
import time
from collections.abc import Callable
from functools import partial

from watchdogd.base import tasks
from watchdogd.base.tasks import Latch
from watchdogd.base.workers import Workers, start_thread
from watchdogd.config import Config
from watchdogd.config.lint import probable_mistakes
from watchdogd.daemon import housekeeping, startup
from watchdogd.daemon.api import commands
from watchdogd.daemon.api.exporter import Exporter
from watchdogd.daemon.api.leaks import LeakRequests
from watchdogd.daemon.api.pauses import Pauses
from watchdogd.daemon.api.queue import Queue
from watchdogd.daemon.api.snapshots import Snapshots
from watchdogd.daemon.api.status import StatusSource
from watchdogd.daemon.blackbox.flight_recorder import FlightRecorder
from watchdogd.daemon.ending.rank_finder import RankFinder
from watchdogd.daemon.ending.terminator import Terminator
from watchdogd.daemon.gate.gate import EVENTS as GATE_EVENTS
from watchdogd.daemon.gate.gate import Gate
from watchdogd.daemon.giveway.giveway import GiveWay
from watchdogd.daemon.handover import Handover
from watchdogd.daemon.idle.reminders import Reminders
from watchdogd.daemon.incidents.incidents import Incidents
from watchdogd.daemon.leaks.watches import Watches
from watchdogd.daemon.libraries.libraries import Libraries
from watchdogd.daemon.libraries.library import Library
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.orphans.reaper import Reaper
from watchdogd.daemon.outbox.outbox import Outbox
from watchdogd.daemon.passes import Bell, Passes, Steps
from watchdogd.daemon.reclaim.checkpoints import Checkpoints
from watchdogd.daemon.reclaim.reclaimer import Reclaimer
from watchdogd.daemon.reload import LOOK_UP_USERS_EVERY_S, Reloader
from watchdogd.daemon.sockets import control
from watchdogd.daemon.sockets.control import Client
from watchdogd.daemon.sockets.loop import new_client_loop
from watchdogd.daemon.sockets.shims import Link, Shims
from watchdogd.daemon.stop.freezer import Freezer
from watchdogd.daemon.stop.kills import Kills
from watchdogd.daemon.stop.stopper import Stopper
from watchdogd.daemon.systemd import Notifier
from watchdogd.daemon.tracer.link import TracerLink
from watchdogd.daemon.view.non_gpu_scan import NonGpuScan
from watchdogd.daemon.view.reports import Reports
from watchdogd.daemon.view.tracker import Listeners
from watchdogd.daemon.view.view import HostView
from watchdogd.daemon.warn.warner import Warner
from watchdogd.daemon.warn.watcher import Watcher
from watchdogd.evidence import parentage
from watchdogd.host.actions.scope import Scope
from watchdogd.host.actions.signals import Signaller
from watchdogd.host.model import Process
from watchdogd.kernel.layout import Event
from watchdogd.kernel.ledger import Ledger
from watchdogd.protocol.control import Request

# How long the start waits for NVML's first answer, which tells what kind of GPU the host has.
_NVML_WAIT_S = 3.0
_TRACER_WAIT_S = 60.0
# One call can take all of a DGX Spark's memory in this time.
_LONGEST_CALL_S = 3.0
# How long a daemon that is stopping goes on filing what it has begun. A starved host needs seconds for one incident.
_FILE_WITHIN_S = 8.0
_POLL_S = 0.01
log = logging.getLogger(__name__)


class _Stopped(SystemExit):
    """Ends the loop at once, as only SystemExit and KeyboardInterrupt can.

    After a plain return the loop makes one more turn, in which a task could use what the shutdown has closed.
    """


def run(config: Config, load_config: Callable[[], Config]) -> None:
    """Run the daemon until it is told to stop."""

    async def build_and_run() -> None:
        await Daemon(config, load_config).run()
        raise _Stopped

    # Not asyncio.run(), which would cancel the tasks at the end and close the loop under the worker threads.
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(tasks.report_loop_error)
    with contextlib.suppress(_Stopped):
        loop.run_until_complete(build_and_run())


class Daemon:
    def __init__(self, config: Config, load_config: Callable[[], Config]) -> None:
        self._loop = asyncio.get_running_loop()
        self._client_loop = new_client_loop()
        self._load_config = load_config
        self._mode = Mode(config)
        self._bell = Bell()
        self._is_ready = False
        self._build_senses(config)
        self._build_guards(config)
        self._build_services(config)
        self._passes = Passes(self._view, self._bell, self._gate, self._recorder, self._steps_of_a_pass())

    def _build_senses(self, config: Config) -> None:
        """Claim the folders, load the probes, and build the view of the host."""
        scope = Scope(config.only_under)
        self._notifier = Notifier()
        self._handover = Handover(self._notifier, config)
        host, self._alerts = startup.settle_in(config)
        self._ledger = startup.load_probes(config, self._alerts, self._handover.maps)
        if self._ledger:
            scope.enforce_in(self._ledger)
        listeners = Listeners(wake=self._bell.ring, gpu_process_died=self._gpu_process_died)
        self._view = HostView(config, host, self._ledger, scope, self._alerts, listeners)
        self._shims = Shims(
            self._client_loop,
            config.runtime_dir,
            self._view.quota_owner,
            self._on_decision_loop(self._shim_registered),
            self._on_decision_loop(self._shim_signalled),
        )

    def _build_guards(self, config: Config) -> None:
        """Build the features that decide and act. Those that need the probes are None without them."""
        mode = self._mode
        view = self._view
        ledger = self._ledger
        signaller = Signaller(view.scope)
        self._chores = Workers("chores")
        self._outbox = Outbox(mode, view, self._alerts)
        incidents = Incidents(mode, view, self._alerts, self._shims, signaller)
        self._incidents = incidents
        self._pauses = Pauses(mode, self._chores, self._apply_config_again)  # before the gate, which reads the mode
        self._tracer = TracerLink(ledger)
        self._ranks = RankFinder(mode, view)
        terminator = Terminator(mode, view, ledger, signaller, incidents, self._ranks)

        self._reaper = Reaper(mode, view, incidents, terminator)
        self._reclaimer = Reclaimer(mode, view, self._alerts, self._reaper)
        self._checkpoints = Checkpoints(mode, view)
        self._watches = Watches(mode, view, incidents, ledger)
        self._stopper = Stopper(mode, view, incidents, self._reclaimer, Freezer(self._tracer), terminator)
        self._non_gpu_scan = NonGpuScan(view)
        self._reminders = Reminders(mode, view, incidents)
        self._watcher = Watcher(mode, view, incidents, self._watches)
        self._warner = Warner(mode, view, incidents, self._watcher, self._reminders, self._stopper)
        self._recorder = FlightRecorder(mode, view, ledger, self._alerts, incidents)

        self._kills: Kills | None = None
        self._gate: Gate | None = None
        self._libraries: Libraries | None = None
        if ledger:
            self._kills = Kills(view, ledger, incidents)
            give_way = GiveWay(mode, view, incidents, terminator, self._ranks, self._reminders)
            self._gate = Gate(mode, view, ledger, incidents, self._reclaimer, terminator, give_way, self._tracer)
            self._libraries = Libraries(ledger, config, view.scope, view.quota_owner)

    def _build_services(self, config: Config) -> None:
        """Build what answers commands and scrapes, and what keeps the daemon itself in order."""
        mode = self._mode
        view = self._view
        self._snapshots = Snapshots(mode, view, self._incidents)
        queue = Queue(view, self._incidents, self._gate)
        status = StatusSource(
            mode=mode,
            view=view,
            reports=Reports(mode, view, self._shims),
            alerts=self._alerts,
            incidents=self._incidents,
            reaper=self._reaper,
            stopper=self._stopper,
            recorder=self._recorder,
            tracer=self._tracer,
            queue=queue,
            ledger=self._ledger,
            gate=self._gate,
            libraries=self._libraries,
        )
        self._exporter = Exporter(self._client_loop, mode, self._alerts, view.quota_owner, status.recent)
        leaks = LeakRequests(view, self._incidents, self._watches)
        self._handlers: commands.Handlers = {
            "status": status.handle,
            "snapshot": self._snapshots.handle,
            "leaks": leaks.handle,
            "leaks_progress": leaks.handle_progress,
            "leaks_finish": leaks.handle_finish,
            "ending": self._explain_exit,
            "wait": queue.handle_wait,
            "start": queue.handle_start,
            "give_up": queue.handle_give_up,
            "pause": self._pauses.handle_pause,
            "resume": partial(self._pauses.handle_resume, self._stopper),
        }
        if self._gate:
            self._handlers["limit"] = self._gate.handle_limit
            self._handlers["room"] = self._gate.handle_room
        dispatch = self._on_decision_loop(self._dispatch)
        self._listeners = control.serve(self._client_loop, config.runtime_dir, view.quota_owner, dispatch)
        self._reloader = Reloader(mode, self._alerts, self._read_config, self._apply_config)
        self._housekeeping = housekeeping.Housekeeping(view, self._alerts, self._chores, self._ledger, self._libraries)

    def _steps_of_a_pass(self) -> Steps:
        """List what a pass decides, between sampling the host and updating the gate and the flight recorder."""
        deciders = (
            self._follow_memory_model,
            self._reclaimer.update,  # takes what is free to take
            self._checkpoints.update,  # releases the page cache of a model that is loading
            self._incidents.leaks.update,  # forgets a leak that no longer holds
            self._pause_or_stop,  # pauses the jobs that take the host to its floor, and stops one
            self._warn,  # warns of a job that will soon run out of memory
            self._non_gpu_scan.update,  # looks for a culprit that holds no GPU
            self._ranks.update,  # learns which ranks would go with a victim
            self._reaper.update,  # ends orphans
        )
        return Steps(deciders, self._heartbeat, self._needs_watching)

    async def run(self) -> None:
        try:
            await self._serve()
        finally:
            self._shut_down()

    async def _serve(self) -> None:
        stop = Latch()
        actions: dict[int, tasks.Callback] = {
            signal.SIGTERM: stop.set,
            signal.SIGINT: stop.set,
            signal.SIGHUP: lambda: tasks.spawn(self._reloader.reload()),
            signal.SIGUSR1: self._snapshots.take_all,
        }
        tasks.handle_signals(actions)
        self._start_sensing()
        starting = tasks.spawn(self._become_ready())
        await tasks.within(math.inf, starting, stop)  # a failure to start is raised here
        await stop
        await tasks.until(self._file_what_is_pending, time.monotonic() + _FILE_WITHIN_S, 2 * _POLL_S)

    def _start_sensing(self) -> None:
        host = self._view.host
        if self._ledger:
            self._loop.add_reader(self._ledger.events.fd, self._read_events)
        if not host.has_pressure:
            self._alerts.degraded("psi", "This kernel has no PSI, so stalls go unseen. Boot with psi=1.")
        elif (trigger := host.pressure_trigger()) is not None:
            # Watched from a thread: polling a trigger consumes its event, and epoll polls twice.
            start_thread("pressure", partial(self._follow_pressure, trigger))
        start_thread("clients", self._client_loop.run_forever)
        parentage.restore(self._mode.config, self._view.tracker.processes)
        tasks.spawn(self._view.tracker.watch_holders())
        tasks.every(housekeeping.EVERY_S, self._housekeeping.tidy)
        tasks.spawn(self._passes.run())
        tasks.spawn(self._reminders.run())
        tasks.spawn(self._outbox.run())

    async def _become_ready(self) -> None:
        view = self._view
        started_at = time.monotonic()
        await tasks.until(lambda: view.nvml.answered_at > -math.inf, started_at + _NVML_WAIT_S, _POLL_S)
        await tasks.until(lambda: self._tracer.ready, started_at + _TRACER_WAIT_S, _POLL_S)
        self._check_fits(self._mode.config)
        self._apply_config_again()
        if self._handover.maps:  # only the probes that saw a call begin see it return
            await tasks.until(lambda: not view.in_flight_bytes, time.monotonic() + _LONGEST_CALL_S, _POLL_S)
        self._handover.take_over(self._ledger)
        self._hand_over_links()
        self._recorder.start()
        self._passes.start_deciding()
        self._is_ready = True
        log.info(f"Ready. {startup.describe(self._mode.config, view.thresholds, self._ledger)}")
        self._exporter.configure()
        tasks.every(LOOK_UP_USERS_EVERY_S, lambda: tasks.spawn(self._reloader.look_up_users()))
        if self._gate:
            tasks.every(housekeeping.EVERY_S, self._gate.calibrate_pools)
        gc.freeze()
        self._notifier.send("READY=1")

    def _file_what_is_pending(self) -> bool:
        """Hurry every incident that waits for something. Return True once all are written."""
        self._watcher.give_up_all()
        if self._gate and not self._gate.file_pending_refusals():
            return False
        return not self._tracer.unanswered and not self._incidents.unwritten

    def _shut_down(self) -> None:
        self._hand_over_links()
        self._notifier.send("STOPPING=1")
        if self._gate:
            self._gate.end_lease()
        for listener in filter(None, (*self._listeners, self._shims.listener)):
            listener.unlink()
        self._tracer.close()
        self._view.nvml.close()
        self._recorder.close()
        if self._libraries:
            self._libraries.close()
        log.info("Stopped.")
        self._notifier.flush()
        self._outbox.flush()
        self._alerts.flush()

    def _read_config(self) -> Config:
        config = self._load_config()
        self._check_fits(config)
        return config

    def _check_fits(self, config: Config) -> None:
        startup.check_fits(config, self._view.host.total, self._view.devices.discrete, self._view.devices.unified)

    def _apply_config(self, config: Config) -> None:
        self._mode.configure(config)
        self._alerts.degraded("config_patterns", " ".join(probable_mistakes(config, for_service=False)) or None)
        self._view.configure(config)
        self._outbox.configure()
        self._reaper.reconsider()
        self._incidents.configure()
        if self._gate:
            self._gate.configure()
        if self._is_ready:
            self._exporter.configure()
            log.info(f"{self._view.thresholds.describe()}.")
        self._bell.ring()

    def _apply_config_again(self) -> None:
        """Bring every feature up to date after a pause, or a change in what the driver says of the GPU."""
        self._apply_config(self._mode.config)

    def _follow_memory_model(self, _now: float) -> None:
        if self._view.devices.unified != self._view.thresholds.unified:
            self._apply_config_again()

    def _pause_or_stop(self, now: float) -> None:
        if self._gate:
            self._stopper.update(now, self._gate.armed, self._gate.unrefused_bytes())
        else:
            self._stopper.update(now, False, {})

    def _warn(self, now: float) -> None:
        if self._gate:
            self._warner.update(now, self._gate.allowances(), self._gate.unrefused_bytes())
        else:
            self._warner.update(now, [], {})

    def _needs_watching(self) -> bool:
        return self._reaper.is_watching or self._mode.config.cgroup_memory_max

    def _heartbeat(self, now: float) -> None:
        if self._notifier.watchdog_s:
            self._notifier.send("WATCHDOG=1")
        self._read_events()
        self._housekeeping.on_heartbeat(now)
        self._hand_over_links()

    def _hand_over_links(self) -> None:
        """Give systemd the probes' links to keep, so that the ledger outlives a restart."""
        if self._notifier.supervised and self._ledger and self._libraries:
            owners: list[Ledger | Library] = [self._ledger, *self._libraries.attached]
            self._handover.follow({(owner, link): link for owner in owners for link in owner.links})

    def _read_events(self) -> None:
        """Pass each of the probes' events to the feature that it is for."""
        if not self._ledger or not self._gate:
            return
        for event in self._ledger.drain_events():
            if event.type in GATE_EVENTS:
                self._gate.handle_event(event)
            elif event.type == Event.MEMBERS:
                self._housekeeping.sweep_members()
            elif event.type == Event.LARGE:
                self._recorder.large_call(event)
            else:  # Event.PROCESS or Event.WAKE, which the probes call EV_PROCESS and EV_WAKE
                self._bell.ring()  # for a pass now, which reads the host and the ledger, and runs `_steps_of_a_pass`

    def _follow_pressure(self, trigger: int) -> None:
        """Ask for a pass at each event of the kernel's PSI trigger. This blocks, so it has a thread."""
        poll = select.poll()
        poll.register(trigger, select.POLLPRI)
        while True:
            [(_, events)] = poll.poll()
            if events & select.POLLERR:
                return
            self._loop.call_soon_threadsafe(self._bell.ring)

    def _on_decision_loop(self, method: Callable[..., object]) -> Callable[..., object]:
        """Wrap a method for the clients' thread, so that it runs on the decision loop."""
        return partial(self._loop.call_soon_threadsafe, method)

    def _dispatch(self, request: Request, client: Client) -> None:
        commands.dispatch(self._handlers, self._is_ready, request, client)

    async def _explain_exit(self, _request: Request, client: Client) -> None:
        def is_unfiled() -> bool:
            return self._gate is not None and self._gate.has_unfiled_refusal_of_ended_process()

        await self._incidents.explain_exit(client, is_unfiled)

    def _gpu_process_died(self, process: Process) -> None:
        if self._kills:
            self._kills.examine(process)

    def _shim_registered(self, link: Link) -> None:
        self._view.tracker.expect_gpu_use(link.stat.pid)

    def _shim_signalled(self, link: Link) -> None:
        self._snapshots.signalled(link)
