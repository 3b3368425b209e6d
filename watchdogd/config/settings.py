"""The table of settings, from which the config file, the flags and the reference are all made."""

import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from watchdogd import NAME
from watchdogd.base.units import Size
from watchdogd.config import values
from watchdogd.config.alert_kinds import KINDS, SEVERITIES
from watchdogd.config.values import Guarantee, Limit, Priority, Release, Selector, Url, View

FORMAT_VERSION = 1
RETIRED_KEYS = ("gate.escort",)  # a stored config may have them, and they change nothing
# The settings that are written as arrays of tables, such as [[limit]], each with an example of one entry.
TABLE_ARRAYS = {
    "limit": 'unit = "batch-*.service"\nsize = "24GiB"',
    "guarantee": 'unit = "vllm.service"\nsize = "48GiB"',
    "priority": 'unit = "vllm.service"\nlevel = "high"',
    "release": 'unit = "ollama.service"\ncommand = ["/usr/local/bin/unload-models"]\ndeadline = "10s"',
    "view": 'unit = "vllm.service"\nsees = "driver"',
}


@dataclass(frozen=True)
class Setting:
    """One key of the config file."""

    key: str  # with its section, as in memory.reserve
    read: values.Reader
    default: Any  # as it would be written in the file
    help: str


def _setting(key: str, read: values.Reader, default: object, help: str) -> Any:
    """Declare a field of Config that the file can set."""
    setting = Setting(key, read, default, help)
    return dataclasses.field(default=read(default), metadata={"setting": setting})


@dataclass(frozen=True)
class Config:
    """The settings in force. A word such as "auto", "none" or "never" in place of a value is read as None."""

    dry_run: bool = _setting(
        "dry_run", values.switch, False, "Report what would be done, but refuse no call and end no process."
    )
    state_dir: Path = _setting(
        "state_dir", values.full_path, f"/var/lib/{NAME}", "Keep incidents and the history in this folder."
    )
    runtime_dir: Path = _setting(
        "runtime_dir", values.full_path, f"/run/{NAME}", "Put the daemon's sockets in this folder."
    )
    memory_model: str = _setting(
        "memory.model",
        values.choice("auto", "unified", "discrete"),
        "auto",
        "Treat GPU memory as host RAM (unified) or as the device's own (discrete). With auto, the hardware decides.",
    )
    reserve: Size | None = _setting(
        "memory.reserve",
        values.word_or("auto", values.size),
        "auto",
        "Make GPU allocations leave this much RAM available. With auto, it is the smaller of 1 GiB and 2.5%.",
    )
    reclaim: bool = _setting(
        "memory.reclaim",
        values.switch,
        True,
        "Empty the driver's pools and the caches before refusing a call or stopping a job.",
    )
    swap: bool = _setting("memory.swap", values.switch, True, "Send unused pages to swap before refusing a call.")
    warn: bool = _setting(
        "warn.enabled", values.switch, True, "Warn when a job's growth will exhaust the host, its GPU or a limit."
    )
    warn_margin: Size = _setting(
        "warn.margin",
        values.size,
        "5%",
        "Warn only within this much of the reserve. For a GPU or a limit, the margin is at most 5% of its size.",
    )
    warn_horizon_s: float = _setting(
        "warn.horizon",
        values.duration(),
        "10m",
        "Warn only when a job's growth would get there within this time.",
    )
    warn_watch_s: float = _setting(
        "warn.watch",
        values.duration(120),
        "5s",
        "A warning waits this long for a watch to find the line that leaks. Use 0 never to watch unasked.",
    )
    notices: bool = _setting(
        "notices.enabled",
        values.switch,
        True,
        "Write a notice to a job's stderr when it is warned about, refused or stopped.",
    )
    dump: bool = _setting(
        "dump.enabled", values.switch, True, "Save stacks and torch's memory snapshot with each incident."
    )
    dump_max_size: Size = _setting(
        "dump.max_size", values.disk_size, "512MiB", "Accept no torch snapshot that is larger than this."
    )
    gate: bool = _setting("gate.enabled", values.switch, True, "Refuse allocations that cannot fit.")
    registers: bool = _setting(
        "gate.registers",
        values.switch,
        True,
        "Let the probe itself refuse repeated calls and calls under a debugger, where the kernel allows that.",
    )
    process_limit: Size | None = _setting(
        "gate.process_limit",
        values.word_or("none", values.positive_size),
        "none",
        "Let no process have more GPU memory than this. With none, there is no limit.",
    )
    cgroup_memory_max: bool = _setting(
        "gate.cgroup_memory_max", values.switch, False, "Count GPU memory against each cgroup's own memory.max."
    )
    reclaim_deadline_s: float = _setting(
        "gate.reclaim_deadline",
        values.duration(60),
        "2s",
        "Hold a call for at most this long while memory is reclaimed.",
    )
    evict_deadline_s: float = _setting(
        "gate.evict_deadline",
        values.duration(60),
        "60s",
        "Hold a call for at most this long while swap, ZFS's cache or other jobs make room.",
    )
    stack_deadline_s: float = _setting(
        "gate.stack_deadline", values.duration(60), "2s", "Hold a job for at most this long while its stack is read."
    )
    stop: bool | None = _setting(
        "stop.enabled",
        values.word_or("auto", values.switch),
        "auto",
        "Stop the job that is about to exhaust the host's memory. With auto, do so on unified memory only.",
    )
    stop_grace_s: float = _setting(
        "stop.grace", values.duration(600), "5s", "Wait this long after SIGTERM before sending SIGKILL."
    )
    stop_pause_s: float = _setting(
        "stop.pause",
        values.duration(3600),
        "5m",  # half of the time after which torch gives up on a collective
        "Keep jobs paused for at most this long while it is unclear which one to stop.",
    )
    stop_any_job: bool = _setting(
        "stop.any_job", values.switch, False, "Stop the job that is to blame even if it uses no GPU."
    )
    reap: bool = _setting("reap.enabled", values.switch, True, "End GPU workers whose parent has died.")
    orphan_grace_s: float = _setting(
        "reap.orphan_grace", values.duration(), "60s", "Give an orphan this long to exit by itself."
    )
    launchers: tuple[re.Pattern[str], ...] = _setting(
        "reap.launchers",
        values.list_of(values.expression),
        [],
        "Also treat a process as a launcher if its command line matches one of these regular expressions.",
    )
    workers: tuple[re.Pattern[str], ...] = _setting(
        "reap.workers",
        values.list_of(values.expression),
        [],
        "Also treat a process as a worker if its command line matches one of these regular expressions.",
    )
    idle_after_s: float | None = _setting(
        "idle.after",
        values.word_or("never", values.duration(positive=True)),
        "4h",
        "Send a reminder when a job has held GPU memory for this long and done nothing. With never, send none.",
    )
    idle_min_size: Size = _setting(
        "idle.min_size",
        values.positive_size,
        "1GiB",
        "Send a reminder only for a job that holds at least this much GPU memory.",
    )
    protect_names: tuple[Selector, ...] = _setting(
        "protect.names",
        values.selectors("name"),
        [],
        "Never stop or reap programs with these names (globs), or their workers.",
    )
    protect_users: tuple[Selector, ...] = _setting(
        "protect.users", values.selectors("user"), [], "Never stop or reap these users' processes."
    )
    protect_units: tuple[Selector, ...] = _setting(
        "protect.units",
        values.selectors("unit"),
        [],
        "Never stop or reap processes in these systemd units (globs).",
    )
    protect_containers: tuple[Selector, ...] = _setting(
        "protect.containers",
        values.selectors("container"),
        [],
        "Never stop or reap the processes in these containers.",
    )
    protect_cgroups: tuple[Selector, ...] = _setting(
        "protect.cgroups",
        values.selectors("cgroup"),
        [],
        "Never stop or reap processes in or below these cgroups.",
    )
    loader: str = _setting(
        "probes.loader",
        values.choice("auto", "libbpf", "bcc", "none"),
        "auto",
        "Load the probes with libbpf or bcc. With auto, try them in that order. With none, only poll NVML.",
    )
    libcuda: tuple[Path, ...] = _setting(
        "probes.libcuda",
        values.list_of(values.full_path),
        [],
        "Probe these copies of libcuda, besides those that the daemon finds.",
    )
    skip_libcuda: tuple[Path, ...] = _setting(
        "probes.skip_libcuda",
        values.list_of(values.full_path),
        [],
        "Never probe these copies of libcuda, so that CRIU can checkpoint their jobs. Their calls cannot be refused.",
    )
    spare_ucx: bool = _setting(
        "probes.spare_ucx",
        values.switch,
        True,
        "Probe a function that UCX or comfy-aimdo would overwrite only in processes that have loaded neither.",
    )
    max_allocations: int = _setting(
        "probes.max_allocations",
        values.count(16, 1 << 24),
        262144,
        "Track this many allocations, at about 120 bytes of kernel memory each. A mapped cuMemCreate takes three.",
    )
    max_incidents: int = _setting(
        "incidents.max_count", values.count(1, 100000), 200, "Keep at most this many incidents."
    )
    max_incident_size: Size = _setting(
        "incidents.max_size", values.disk_size, "2GiB", "Use at most this much disk space for all incidents."
    )
    recorder: bool = _setting("recorder.enabled", values.switch, True, "Record the history that post-mortems need.")
    recorder_max_size: Size = _setting(
        "recorder.max_size", values.disk_size, "100MiB", "Use at most this much disk space for the history."
    )
    journal: bool | None = _setting(
        "alerts.journal",
        values.word_or("auto", values.switch),
        "auto",
        "Send alerts to journald, not to stderr. With auto, do so when systemd runs the daemon.",
    )
    notify_urls: tuple[Url, ...] = _setting(
        "notify.urls", values.urls, [], "Send alerts to these Apprise URLs. They are kept secret from other users."
    )
    notify_severity: str = _setting(
        "notify.severity",
        values.choice(*SEVERITIES),
        "warning",
        "Send only alerts that are at least this severe: critical, error, warning, notice or info.",
    )
    notify_kinds: tuple[str, ...] = _setting(
        "notify.kinds",
        values.list_of(values.choice(*KINDS)),
        [],
        "If any kinds of alert are listed, send just those, whatever their severity.",
    )
    notify_interval_s: float = _setting(
        "notify.interval",
        values.duration(86400, positive=True),
        "1m",
        "After a message, collect alerts for this long and send them together, unless one is more severe.",
    )
    hook_command: tuple[str, ...] = _setting(
        "hook.command",
        values.command,
        [],
        "Run this program and its arguments for each incident, with the incident as JSON on its stdin.",
    )
    hook_deadline_s: float = _setting(
        "hook.deadline", values.duration(600, positive=True), "10s", "Kill the hook if it runs for longer than this."
    )
    metrics: bool = _setting("metrics.enabled", values.switch, False, "Serve Prometheus metrics over HTTP.")
    metrics_address: str = _setting(
        "metrics.address", values.address, "127.0.0.1", "Serve the metrics on this IP address."
    )
    metrics_port: int = _setting("metrics.port", values.count(1, 65535), 9467, "Serve the metrics on this port.")
    metrics_textfile: Path | None = _setting(
        "metrics.textfile",
        values.word_or("none", values.textfile),
        "none",
        "Write the metrics to this .prom file for node_exporter. With none, write no file.",
    )
    limits: tuple[Limit, ...] = _setting(
        "limit",
        values.rules(values.limit),
        [],
        "Limit the GPU memory of each program, unit, container, cgroup, user or group that matches. None exempts it.",
    )
    guarantees: tuple[Guarantee, ...] = _setting(
        "guarantee",
        values.rules(values.guarantee),
        [],
        "Keep this much GPU memory for the jobs that match, even while none of them runs.",
    )
    priorities: tuple[Priority, ...] = _setting(
        "priority",
        values.rules(values.priority),
        [],
        "Give the jobs that match a priority: low, normal or high. A lower job gives way to a higher one's call.",
    )
    releases: tuple[Release, ...] = _setting(
        "release",
        values.rules(values.release),
        [],
        "Run this command to ask a job that matches to let go of its GPU memory, before another's call is refused.",
    )
    views: tuple[View, ...] = _setting(
        "view",
        values.rules(values.view),
        [],
        "Tell the jobs that match their room when they ask how much memory there is, or let them see the driver's.",
    )

    # The file cannot set the rest.
    open_file: Path | None = None  # the config file, if other users can read URLs in it
    only_under: int | None = None  # hold and signal only the descendants of this PID
    proc_root: Path = Path("/proc")  # where the host's memory is read from

    @property
    def protected(self) -> tuple[Selector, ...]:
        return (
            self.protect_names
            + self.protect_users
            + self.protect_units
            + self.protect_containers
            + self.protect_cgroups
        )

    def selectors_by_key(self) -> dict[str, tuple[Selector, ...]]:
        """Return the selectors of all rules, by the key of the setting that holds them."""
        return {
            "protect.names": self.protect_names,
            "protect.users": self.protect_users,
            "protect.units": self.protect_units,
            "protect.containers": self.protect_containers,
            "protect.cgroups": self.protect_cgroups,
            "limit": tuple(rule.selector for rule in self.limits),
            "guarantee": tuple(rule.selector for rule in self.guarantees),
            "priority": tuple(rule.selector for rule in self.priorities),
            "release": tuple(rule.selector for rule in self.releases),
            "view": tuple(rule.selector for rule in self.views),
        }


# Each setting, by the name of its field in Config.
SETTINGS: dict[str, Setting] = {
    field.name: field.metadata["setting"] for field in dataclasses.fields(Config) if field.metadata
}
