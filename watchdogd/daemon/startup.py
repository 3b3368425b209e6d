"""Claiming the folders, loading the probes, and making the process safe from a starved host."""

import contextlib
import fcntl
import logging
import os
import resource
import sys
import threading
from collections.abc import Mapping
from pathlib import Path

from watchdogd import NAME
from watchdogd.base import libc, proc
from watchdogd.base.errors import WatchdogError
from watchdogd.base.files import read_or_empty
from watchdogd.base.units import format_size
from watchdogd.config import Config
from watchdogd.daemon.alerts import Alerts
from watchdogd.daemon.incidents.collect.stacks import GET_PY_SPY, py_spy_problem
from watchdogd.host.sensors.host import Host
from watchdogd.host.thresholds import Thresholds
from watchdogd.kernel.canary import return_probes_are_safe
from watchdogd.kernel.layout import Flag
from watchdogd.kernel.ledger import Ledger


def settle_in(config: Config) -> tuple[Host, Alerts]:
    """Claims the folders, starts the log, and hardens the process."""
    try:
        host = Host(config.proc_root)
        claim(config.runtime_dir, "--runtime-dir")
    except OSError as error:
        remedy = "Run as root, or give a --runtime-dir and a --state-dir of your own."
        raise WatchdogError(f"cannot use {error.filename}: {error.strerror}", remedy) from None
    check_fits(config, host.total)
    prepare_process()
    alerts = Alerts(config.journal)
    logging.basicConfig(level=logging.INFO, handlers=[alerts], force=True)
    try:
        claim(config.state_dir, "--state-dir")
    except OSError as error:
        problem = f"Cannot write to {config.state_dir} ({error.strerror}), so no evidence is kept."
        alerts.degraded("evidence", f"{problem} Check the disk, or give another --state-dir.")
    harden(alerts)
    if lack := py_spy_problem():
        alerts.degraded("stacks", f"Only jobs with the shim give Python stacks, since {lack}. {GET_PY_SPY}")
    return host, alerts


def claim(folder: Path, flag: str) -> None:
    """Makes the folder and locks it for as long as this process lives."""
    try:
        folder.mkdir(0o755, parents=True, exist_ok=True)
        # Not the folder itself, which any user could open and lock first.
        lock = os.open(folder / f".{flag[2:]}.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise WatchdogError(f"another {NAME} is using {folder}", f"Stop it, or give another {flag}.") from None
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(folder)) from None


def check_fits(config: Config, total_bytes: int) -> Config:
    if config.reserve and (reserve := config.reserve.of(total_bytes)) >= total_bytes:
        problem = f"a reserve of {format_size(reserve)} is all of this host's {format_size(total_bytes)}"
        raise WatchdogError(problem, "It is the RAM to keep free, so give less, such as 2.5%.")
    return config


def prepare_process() -> None:
    os.umask(0o022)
    libc.limit_malloc_arenas()
    threading.stack_size(1 << 20)
    sys.setswitchinterval(0.001)  # how long a worker thread can keep the decision loop waiting
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def harden(alerts: Alerts) -> None:
    """Helpers inherit the OOM score and the priority."""
    try:
        Path("/proc/self/oom_score_adj").write_text("-1000")
    except OSError:
        if read_or_empty("/proc/self/oom_score_adj").strip() != b"-1000":
            alerts.degraded("oom", "The OOM killer could end the daemon. Run it as the service, with CAP_SYS_RESOURCE.")
    with contextlib.suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, -10)
    capabilities = int(b"".join(proc.status_field("/proc/self/status", b"CapEff")) or b"0", 16)
    try:
        # Under a small RLIMIT_MEMLOCK, locking future pages would make later allocations fail.
        if not capabilities >> 14 & 1:
            raise PermissionError
        libc.lock_memory()
    except OSError:
        alerts.degraded("mlock", "The daemon is not locked in memory, so a starved host will slow it. Run as root.")


def load_probes(config: Config, alerts: Alerts, kept: Mapping[str, int]) -> Ledger | None:
    if config.loader == "none":
        return None
    try:
        ledger = Ledger(config.loader, config.max_allocations, config.registers, kept)
    except WatchdogError as error:
        alerts.degraded("probes", f"No probes, so no gate, and only NVML's figures: {error}")
        return None
    if not return_probes_are_safe(ledger.programs):
        ledger.set_flag(Flag.NO_RETURNS, True)
        alerts.degraded(
            "returns",
            "Return probes crash seccomp-filtered processes on this kernel, so there is no ledger. Sizes come from "
            "NVML, and the gate guards the host but enforces limits only roughly. "
            "Upgrade to Linux 6.12.14, 6.13.3 or later.",
        )
    return ledger


def describe(config: Config, thresholds: Thresholds, ledger: Ledger | None) -> str:
    switches = {"warn": config.warn, "dump": config.dump, "gate": config.gate and bool(ledger)}
    switches |= {"stop": thresholds.may_stop, "reap": config.reap}
    return (
        f"{thresholds.describe()}. "
        + ", ".join(f"{name} {'on' if on else 'off'}" for name, on in switches.items())
        + f"; orphan grace {config.orphan_grace_s:g} s; probes: {ledger.loader if ledger else 'none'}."
        + " Dry run: nothing is touched." * config.dry_run
        + f" Acting only under PID {config.only_under}." * (config.only_under is not None)
    )
