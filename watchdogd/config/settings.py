"""The table of settings."""

import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from watchdogd import NAME
from watchdogd.base.units import Size
from watchdogd.config import values as v
from watchdogd.config.alert_kinds import KINDS, SEVERITIES
from watchdogd.config.values import Limit, Priority, Selector, Url

FORMAT_VERSION = 1
RETIRED_KEYS = ("gate.escort",)  # a stored config may have them, and they change nothing


@dataclass(frozen=True)
class Setting:
    key: str
    read: v.Reader
    default: Any  # as it would be written in the file
    help: str


def _setting(key: str, read: v.Reader, default: object, help: str) -> Any:
    return dataclasses.field(default=read(default), metadata={"setting": Setting(key, read, default, help)})


@dataclass(frozen=True)
class Config:
    dry_run: bool = _setting("dry_run", v.switch, False, "Decide and report, but touch nothing.")
    state_dir: Path = _setting("state_dir", v.full_path, f"/var/lib/{NAME}", "Where the evidence is kept.")
    runtime_dir: Path = _setting("runtime_dir", v.full_path, f"/run/{NAME}", "Where the sockets are.")
    memory_model: str = _setting(
        "memory.model",
        v.choice("auto", "unified", "discrete"),
        "auto",
        "Whether GPU memory is host RAM (unified) or the device's own (discrete).",
    )
    reserve: Size | None = _setting(
        "memory.reserve",
        v.unless("auto", v.size),
        "auto",
        "RAM that GPU allocations must leave available. auto is the smaller of 1 GiB and 2.5%.",
    )
    reclaim: bool = _setting(
        "memory.reclaim", v.switch, True, "Empty the driver's pools and the caches before harming a job."
    )
    swap: bool = _setting("memory.swap", v.switch, True, "Send unused pages to swap before refusing a call.")
    warn: bool = _setting("warn.enabled", v.switch, True, "Alert when a job's growth will exhaust the host.")
    warn_margin: Size = _setting(
        "warn.margin",
        v.size,
        "5%",
        "Warn only within this much of the reserve. Above it, growth logs at info.",
    )
    warn_horizon_s: float = _setting(
        "warn.horizon", v.duration(), "10m", "Warn only when the reserve is less than this far away."
    )
    warn_watch_s: float = _setting(
        "warn.watch", v.duration(120), "5s", "How long a warning watches the job for its leaking line. 0 is never."
    )
    notices: bool = _setting(
        "notices.enabled", v.switch, True, "Tell a job's owner of a warning, a refusal or a stop, on the job's stderr."
    )
    dump: bool = _setting("dump.enabled", v.switch, True, "Take stacks and snapshots with each incident.")
    dump_max_size: Size = _setting("dump.max_size", v.disk_size, "512MiB", "The largest torch snapshot accepted.")
    gate: bool = _setting("gate.enabled", v.switch, True, "Refuse allocations that cannot fit.")
    registers: bool = _setting(
        "gate.registers", v.switch, True, "Let the probe itself refuse repeats and debugged calls, where it may."
    )
    process_limit: Size | None = _setting(
        "gate.process_limit",
        v.unless("none", v.positive_size),
        "none",
        "The most GPU memory that one process may have.",
    )
    cgroup_memory_max: bool = _setting(
        "gate.cgroup_memory_max", v.switch, False, "Count GPU memory against each cgroup's own memory.max."
    )
    reclaim_deadline_s: float = _setting(
        "gate.reclaim_deadline", v.duration(60), "2s", "How long a job may wait while memory is reclaimed."
    )
    evict_deadline_s: float = _setting(
        "gate.evict_deadline", v.duration(60), "60s", "How long a job may wait while swap or ZFS's ARC makes room."
    )
    stack_deadline_s: float = _setting(
        "gate.stack_deadline", v.duration(60), "2s", "How long a job may wait while its stack is read."
    )
    stop: bool | None = _setting(
        "stop.enabled",
        v.unless("auto", v.switch),
        "auto",
        "Terminate the job that takes the host to the floor. auto means on unified memory only.",
    )
    stop_grace_s: float = _setting("stop.grace", v.duration(600), "5s", "The time from SIGTERM to SIGKILL.")
    stop_any_job: bool = _setting("stop.any_job", v.switch, False, "Also stop culprits that hold no GPU.")
    reap: bool = _setting("reap.enabled", v.switch, True, "Terminate orphaned GPU workers.")
    orphan_grace_s: float = _setting(
        "reap.orphan_grace", v.duration(), "60s", "How long an orphan has to leave by itself."
    )
    launchers: tuple[re.Pattern[str], ...] = _setting(
        "reap.launchers",
        v.several(v.expression),
        [],
        "More launchers, as regular expressions on command lines.",
    )
    workers: tuple[re.Pattern[str], ...] = _setting(
        "reap.workers", v.several(v.expression), [], "More workers, as regular expressions on command lines."
    )
    idle_after_s: float | None = _setting(
        "idle.after",
        v.unless("never", v.duration(positive=True)),
        "4h",
        "Remind of a job that has held GPU memory this long and done nothing, or never.",
    )
    idle_min_size: Size = _setting("idle.min_size", v.positive_size, "1GiB", "The least GPU memory to remind of.")
    protect_names: tuple[Selector, ...] = _setting(
        "protect.names",
        v.several(v.selector("name")),
        [],
        "Never stop or reap programs with these names (globs), or their workers.",
    )
    protect_users: tuple[Selector, ...] = _setting(
        "protect.users", v.several(v.selector("user")), [], "Never stop or reap these users' processes."
    )
    protect_units: tuple[Selector, ...] = _setting(
        "protect.units",
        v.several(v.selector("unit")),
        [],
        "Never stop or reap in these systemd units (globs).",
    )
    protect_cgroups: tuple[Selector, ...] = _setting(
        "protect.cgroups",
        v.several(v.selector("cgroup")),
        [],
        "Never stop or reap in or below these cgroups.",
    )
    loader: str = _setting(
        "probes.loader",
        v.choice("auto", "libbpf", "bcc", "none"),
        "auto",
        "How to load the probes. auto tries libbpf, then BCC. none polls NVML only.",
    )
    libcuda: tuple[Path, ...] = _setting(
        "probes.libcuda", v.several(v.full_path), [], "Libraries to probe, besides those that the daemon finds."
    )
    skip_libcuda: tuple[Path, ...] = _setting(
        "probes.skip_libcuda",
        v.several(v.full_path),
        [],
        "Copies of libcuda never to probe, for jobs that CRIU must checkpoint. Their calls pass the gate.",
    )
    spare_ucx: bool = _setting(
        "probes.spare_ucx",
        v.switch,
        True,
        "Probe a function that UCX or comfy-aimdo would overwrite only in processes that have loaded neither.",
    )
    max_allocations: int = _setting(
        "probes.max_allocations",
        v.count(16, 1 << 24),
        262144,
        "Entries in the ledger, at about 120 bytes of kernel memory each. A mapped cuMemCreate takes three.",
    )
    max_incidents: int = _setting("incidents.max_count", v.count(1, 100000), 200, "Incidents kept.")
    max_incident_size: Size = _setting("incidents.max_size", v.disk_size, "2GiB", "Disk space for all incidents.")
    recorder: bool = _setting("recorder.enabled", v.switch, True, "Keep the history that post-mortems need.")
    recorder_max_size: Size = _setting("recorder.max_size", v.disk_size, "100MiB", "Disk space for the history.")
    journal: bool | None = _setting(
        "alerts.journal",
        v.unless("auto", v.switch),
        "auto",
        "Send alerts to journald, not to stderr. auto means when run by systemd.",
    )
    notify_urls: tuple[Url, ...] = _setting(
        "notify.urls", v.urls, [], "Apprise URLs that alerts are sent to. Other users cannot read them."
    )
    notify_severity: str = _setting(
        "notify.severity",
        v.choice(*SEVERITIES),
        "warning",
        "The least severe alert that is sent: critical, error, warning, notice or info.",
    )
    notify_kinds: tuple[str, ...] = _setting(
        "notify.kinds", v.several(v.choice(*KINDS)), [], "Send just these kinds of alert, whatever their severity."
    )
    notify_interval_s: float = _setting(
        "notify.interval",
        v.duration(86400, positive=True),
        "1m",
        "Alerts within this time of a message are folded into the next, unless they are more severe.",
    )
    hook_command: tuple[str, ...] = _setting(
        "hook.command", v.command, [], "A program and its arguments, run for each incident with JSON on its input."
    )
    hook_deadline_s: float = _setting(
        "hook.deadline", v.duration(600, positive=True), "10s", "How long the hook may run."
    )
    metrics: bool = _setting("metrics.enabled", v.switch, False, "Serve Prometheus metrics over HTTP.")
    metrics_address: str = _setting("metrics.address", v.address, "127.0.0.1", "The IP address to serve them on.")
    metrics_port: int = _setting("metrics.port", v.count(1, 65535), 9467, "The port to serve them on.")
    metrics_textfile: Path | None = _setting(
        "metrics.textfile", v.unless("none", v.textfile), "none", "A .prom file to keep current, for node_exporter."
    )
    limits: tuple[Limit, ...] = _setting(
        "limit",
        v.several(v.limit),
        [],
        "A GPU memory limit for each unit, container, cgroup or user that matches. A size of none exempts it.",
    )
    priorities: tuple[Priority, ...] = _setting(
        "priority", v.several(v.priority), [], "A job's priority at the gate: low, normal or high."
    )
    open_file: Path | None = None  # the config file, if other users can read URLs in it
    # Flags only.
    only_under: int | None = None
    proc_root: Path = Path("/proc")

    @property
    def protected(self) -> tuple[Selector, ...]:
        return self.protect_names + self.protect_users + self.protect_units + self.protect_cgroups


SETTINGS: dict[str, Setting] = {
    field.name: field.metadata["setting"] for field in dataclasses.fields(Config) if field.metadata
}
