"""Builds the features, starts them, and stops them."""

import asyncio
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
from watchdogd.config.doubts import doubts
from watchdogd.daemon import housekeeping, startup
from watchdogd.daemon.api import commands
from watchdogd.daemon.api.exporter import Exporter
from watchdogd.daemon.api.leaks import LeakRequests
from watchdogd.daemon.api.pauses import Pauses
from watchdogd.daemon.api.snapshots import Snapshots
from watchdogd.daemon.api.status import StatusSource
from watchdogd.daemon.blackbox.flight_recorder import FlightRecorder
from watchdogd.daemon.ending.ender import Ender
from watchdogd.daemon.gate.gate import Gate
from watchdogd.daemon.handover import Handover
from watchdogd.daemon.idle.reminders import Reminders
from watchdogd.daemon.incidents.announcer import Announcer
from watchdogd.daemon.incidents.collect.gatherer import Gatherer
from watchdogd.daemon.incidents.notices.endings import Endings
from watchdogd.daemon.incidents.notices.holders import Holders
from watchdogd.daemon.incidents.notices.notices import Notices
from watchdogd.daemon.incidents.open_incidents import Incidents
from watchdogd.daemon.leaks.watches import Watches
from watchdogd.daemon.libraries.libraries import Libraries
from watchdogd.daemon.libraries.library import Library
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.orphans.reaper import Reaper
from watchdogd.daemon.outbox.outbox import Outbox
from watchdogd.daemon.passes import Bell, Passes
from watchdogd.daemon.reclaim.reclaimer import Reclaimer
from watchdogd.daemon.reload import LOOK_UP_USERS_EVERY_S, Reloader
from watchdogd.daemon.sockets import control
from watchdogd.daemon.sockets.loop import new_client_loop
from watchdogd.daemon.sockets.shims import Link, Shims
from watchdogd.daemon.stop.deaths import Deaths
from watchdogd.daemon.stop.device_warnings import DeviceWarnings
from watchdogd.daemon.stop.freezer import Freezer
from watchdogd.daemon.stop.stopper import Stopper
from watchdogd.daemon.systemd import Notifier
from watchdogd.daemon.tracer.link import TracerLink
from watchdogd.daemon.view.non_gpu_scan import NonGpuScan
from watchdogd.daemon.view.reports import Reports
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence import parentage
from watchdogd.host.actions.scope import Scope
from watchdogd.host.actions.signals import Signaller
from watchdogd.kernel.layout import Event
from watchdogd.kernel.ledger import Ledger

_NVML_WAIT_S = 3.0
_START_WAIT_S = 60.0
_FILE_WITHIN_S = 2.0
_LONGEST_CALL_S = 3.0
log = logging.getLogger(__name__)


def run(config: Config, load_config: Callable[[], Config]) -> None:
    """Run the daemon until it is told to stop."""

    async def build_and_run() -> None:
        await Daemon(config, load_config).run()

    # Not asyncio.run(), which would cancel the tasks at the end and close the loop under the worker threads.
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(tasks.report_loop_error)
    loop.run_until_complete(build_and_run())


class Daemon:
    def __init__(self, config: Config, load_config: Callable[[], Config]) -> None:
        scope, loop, mode, bell = Scope(config.only_under), asyncio.get_running_loop(), Mode(config), Bell()
        self._loop, self._clients, self._mode, self._bell = loop, new_client_loop(), mode, bell
        self._notifier = Notifier()
        self._handover = Handover(self._notifier, config)
        host, alerts = startup.settle_in(config)
        ledger = startup.load_probes(config, alerts, self._handover.maps)
        if ledger:
            scope.enforce_in(ledger)
        self._alerts, self._ledger = alerts, ledger

        view = self._view = HostView(config, host, ledger, scope, alerts, bell.ring)
        self._outbox = Outbox(mode, view, alerts)
        signaller, quota_owner, chores = Signaller(scope), view.subuids.quota_owner, Workers("chores")
        self._shims = Shims(
            self._clients,
            config.runtime_dir,
            quota_owner,
            self._on_main(self._registered),
            self._on_main(self._signalled),
        )
        reports, gatherer = Reports(mode, view, self._shims), Gatherer(mode, view, self._shims, signaller)
        announcer, notices = (
            Announcer(mode, alerts, quota_owner),
            Notices(mode, view, scope, self._shims, gatherer.store, quota_owner),
        )
        self._endings = Endings(mode, view, gatherer.store)
        incidents = self._incidents = Incidents(
            mode, reports, gatherer, announcer, notices, Holders(view), self._endings
        )
        self._reminders = Reminders(mode, view, reports, announcer)
        self._pauses = Pauses(mode, chores, lambda: self._reconfigure(mode.config))
        tracer = self._tracer = TracerLink(ledger)
        self._freezer = Freezer(tracer)

        ender = Ender(mode, view, ledger, signaller, incidents)
        reaper = self._reaper = Reaper(mode, view, alerts, incidents, ender, Workers("parentage"))
        reclaimer = self._reclaimer = Reclaimer(mode, view, alerts, reaper)
        watches = self._watches = Watches(mode, view, scope, incidents, ledger.loader if ledger else "libbpf")
        self._stopper = Stopper(mode, view, incidents, reclaimer, self._freezer, ender, watches)
        if ledger:
            view.tracker.on_death = Deaths(view, ledger, incidents).died
        self._scan, self._device_warnings = NonGpuScan(view), DeviceWarnings(mode, view, incidents, watches)
        gate = self._gate = Gate(mode, view, ledger, incidents, reclaimer, ender, tracer) if ledger else None
        recorder = self._recorder = FlightRecorder(mode, view, ledger, alerts, incidents)
        libraries = self._libraries = Libraries(ledger, config, scope, quota_owner) if ledger else None

        self._snapshots = Snapshots(mode, view, scope, incidents)
        self._leaks = LeakRequests(view, scope, incidents, watches)
        self._status = StatusSource(
            mode, view, reports, alerts, incidents, reaper, recorder, tracer, ledger, gate, libraries
        )
        self._exporter = Exporter(self._clients, mode, alerts, quota_owner, self._status.recent)
        self._handlers: commands.Handlers = {}  # none until the daemon is ready
        dispatch = self._on_main(lambda *asked: commands.dispatch(self._handlers, *asked))
        self._listeners = control.serve(self._clients, config.runtime_dir, quota_owner, dispatch)
        self._reloader = Reloader(
            mode, alerts, lambda: startup.check_fits(load_config(), host.total), self._reconfigure
        )
        self._housekeeping = housekeeping.Housekeeping(view, alerts, chores, ledger, libraries)
        self._passes = Passes(
            view, bell, gate, recorder, self._heartbeat, lambda: reaper.watches or mode.config.cgroup_memory_max
        )

    async def run(self) -> None:
        try:
            await self._serve()
        finally:
            self._shut_down()

    async def _serve(self) -> None:
        loop, gate = self._loop, self._gate
        stop = Latch()
        loop.add_signal_handler(signal.SIGTERM, stop.set)
        loop.add_signal_handler(signal.SIGINT, stop.set)
        loop.add_signal_handler(signal.SIGHUP, lambda: tasks.spawn(self._reloader.reload()))
        loop.add_signal_handler(signal.SIGUSR1, self._snapshots.take_all)
        self._start_sensing()
        starting = tasks.spawn(self._become_ready())
        if await tasks.within(math.inf, starting, stop):  # a failure to start is raised here
            await stop

        def all_filed() -> bool:
            self._watches.give_up_all()
            settled = not gate or gate.refusals.give_up_all()
            return settled and not self._tracer.unanswered and not self._incidents.unwritten

        await tasks.until(all_filed, time.monotonic() + _FILE_WITHIN_S, 0.02)

    def _start_sensing(self) -> None:
        loop, host, ledger = self._loop, self._view.host, self._ledger
        if ledger and self._gate:
            loop.add_reader(ledger.events.fd, partial(self._read_events, ledger, self._gate))
        if not host.has_pressure:
            self._alerts.degraded("psi", "This kernel has no PSI, so stalls go unseen. Boot with psi=1.")
        elif (trigger := host.pressure_trigger()) is not None:
            # Watched from a thread: polling a trigger consumes its event, and epoll polls twice.
            start_thread("pressure", partial(self._follow_pressure, trigger))
        start_thread("clients", self._clients.run_forever)
        parentage.restore(self._mode.config, self._view.tracker.table.processes)
        tasks.spawn(self._view.tracker.watch_holders())
        tasks.every(housekeeping.EVERY_S, self._housekeeping.every_30_s)
        tasks.spawn(self._passes.run())
        tasks.spawn(self._reminders.run())
        tasks.spawn(self._outbox.run())

    async def _become_ready(self) -> None:
        gate, nvml, now = self._gate, self._view.devices.nvml, time.monotonic()
        await tasks.until(lambda: nvml.answered_at > -math.inf, now + _NVML_WAIT_S, 0.01)
        await tasks.until(lambda: self._tracer.ready, now + _START_WAIT_S, 0.01)
        self._reconfigure(self._mode.config)
        if self._handover.maps:  # only the probes that saw a call begin see it return
            await tasks.until(lambda: not self._view.in_flight_bytes, time.monotonic() + _LONGEST_CALL_S, 0.01)
        self._handover.take_over(self._ledger)
        self._hand_over_links()
        self._recorder.start()
        self._passes.deciders = (
            self._follow_model,
            self._reclaimer.update,
            self._judge,
            self._device_warnings.update,
            self._scan.update,
            self._reaper.update,
        )
        self._passes.one(time.monotonic())
        self._handlers = {
            "status": lambda *asked: tasks.spawn(self._status.handle(*asked)),
            "snapshot": lambda *asked: tasks.spawn(self._snapshots.handle(*asked)),
            "leaks": lambda *asked: tasks.spawn(self._leaks.handle(*asked)),
            "ending": lambda _, client: tasks.spawn(
                self._endings.answer(client, gate.refusals.outlive_a_process if gate else bool)
            ),
            "pause": self._pauses.handle,
            "resume": self._pauses.handle,
            **({"limit": gate.limit} if gate else {}),
        }
        log.info(f"Ready. {startup.describe(self._mode.config, self._view.thresholds, self._ledger)}")
        self._exporter.configure()
        tasks.every(LOOK_UP_USERS_EVERY_S, lambda: tasks.spawn(self._reloader.look_up_users()))
        if gate:
            tasks.every(housekeeping.EVERY_S, gate.second_look.pools.calibrate)
        gc.freeze()
        self._notifier.send("READY=1")

    def _shut_down(self) -> None:
        self._hand_over_links()
        self._notifier.send("STOPPING=1")
        if self._ledger:
            self._ledger.shared.lease_until_ns = 0
        for listener in filter(None, (*self._listeners, self._shims.listener)):
            listener.close()
        self._tracer.close()
        self._view.devices.nvml.close()
        self._recorder.close()
        if self._libraries:
            self._libraries.close()
        log.info("Stopped.")
        self._notifier.flush()
        self._outbox.flush()
        self._alerts.flush()

    def _reconfigure(self, config: Config) -> None:
        """After a reload, a pause, or a change in what the driver says of the GPU."""
        self._mode.config = config
        self._alerts.degraded("config_patterns", " ".join(doubts(config, for_service=False)) or None)
        self._view.configure(config)
        self._outbox.configure()
        self._reaper.reconsider()
        self._incidents.gatherer.configure()
        if self._gate:
            self._gate.limits.configure()
        if self._handlers:
            self._exporter.configure()
            log.info(f"{self._view.thresholds.describe()}.")
        self._bell.ring()

    def _follow_model(self, _: float) -> None:
        if self._view.devices.unified != self._view.thresholds.unified:
            self._reconfigure(self._mode.config)

    def _judge(self, now: float) -> None:
        gate = self._gate
        self._stopper.update(now, bool(gate and gate.armed), gate.dry_run.phantoms() if gate else {})

    def _heartbeat(self, now: float) -> None:
        self._freezer.renew()
        if self._notifier.watchdog_s:
            self._notifier.send("WATCHDOG=1")
        if self._ledger and self._gate:
            self._read_events(self._ledger, self._gate)
        self._housekeeping.on_heartbeat(now)
        self._hand_over_links()

    def _hand_over_links(self) -> None:
        if self._notifier.supervised and self._ledger and self._libraries:
            owners: list[Ledger | Library] = [self._ledger, *self._libraries.attached]
            self._handover.follow({(owner, link): link for owner in owners for link in owner.links})

    def _read_events(self, ledger: Ledger, gate: Gate) -> None:
        for event in ledger.drain_events():
            if event.type == Event.MEMBERS:
                self._housekeeping.sweep_members()
            elif event.type == Event.PLACE:
                tasks.spawn(gate.limits.learn_place(event))
            elif event.type == Event.GRANTED:
                gate.refusals.granted(event)
            elif event.type == Event.FAILED:
                gate.driver_failed(event)
            elif event.type == Event.LARGE:
                self._recorder.large_call(event)
            else:
                self._bell.ring()

    def _follow_pressure(self, trigger: int) -> None:
        poll = select.poll()
        poll.register(trigger, select.POLLPRI)
        while not poll.poll()[0][1] & select.POLLERR:
            self._loop.call_soon_threadsafe(self._bell.ring)

    def _on_main(self, method: Callable[..., object]) -> Callable[..., object]:
        """Wraps a method for the clients' thread, so that it runs on the decision loop."""
        return lambda *arguments: self._loop.call_soon_threadsafe(partial(method, *arguments))

    def _registered(self, link: Link) -> None:
        if process := self._view.tracker.watch(link.stat.pid):
            process.used_gpu = True
            self._bell.ring()

    def _signalled(self, link: Link) -> None:
        self._snapshots.signalled(link)
