"""Claiming the folders, loading the probes, and making the process safe from a starved host."""

import contextlib
import fcntl
import logging
import os
import resource
import sys
import threading
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from watchdogd import MEMINFO_LIBRARY, NAME
from watchdogd.base import libc, proc
from watchdogd.base.errors import WatchdogError
from watchdogd.base.files import read_or_empty, write_atomically
from watchdogd.base.units import MIB, format_size
from watchdogd.base.workers import start_thread
from watchdogd.config import Config
from watchdogd.daemon.alerts import Alerts
from watchdogd.daemon.incidents.collect.stacks import GET_PY_SPY, py_spy_problem
from watchdogd.host.sensors import nvml, platform
from watchdogd.host.sensors.host import Host
from watchdogd.host.sensors.nvml import Device
from watchdogd.host.thresholds import Thresholds
from watchdogd.kernel.canary import return_probes_are_safe
from watchdogd.kernel.layout import Flag
from watchdogd.kernel.ledger import Ledger

_THREAD_STACK_BYTES = MIB  # the default is 8 MiB, for each of many threads
_SWITCH_INTERVAL_S = 0.001  # how long a worker thread can keep the decision loop waiting
_OOM_SCORE_FILE = "/proc/self/oom_score_adj"
_NEVER_OOM_KILLED = b"-1000"
_NICENESS = -10
_NVML_DEADLINE_S = 10.0
_CAP_IPC_LOCK = 1 << 14


def settle_in(config: Config) -> tuple[Host, Alerts]:
    """Claim the folders, start the log, and harden the process."""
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
        _publish_meminfo_library(config.state_dir)
    except OSError as error:
        problem = f"Cannot write to {config.state_dir} ({error.strerror}), so no evidence is kept."
        alerts.degraded("evidence", f"{problem} Check the disk, or give another --state-dir.")
    harden(alerts)
    if reason := py_spy_problem():
        alerts.degraded("stacks", f"Only jobs with the shim give Python stacks, since {reason}. {GET_PY_SPY}")
    return host, alerts


def claim(folder: Path, flag: str) -> None:
    """Make a folder, and lock it for as long as this process lives. `flag` is the option that names it."""
    try:
        folder.mkdir(0o755, parents=True, exist_ok=True)
        # Not the folder itself, which any user could open and lock first.
        lock_file = folder / f".{flag.removeprefix('--')}.lock"
        lock = os.open(lock_file, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise WatchdogError(f"another {NAME} is using {folder}", f"Stop it, or give another {flag}.") from None
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(folder)) from None


def _publish_meminfo_library(state_dir: Path) -> None:
    """Keep a copy of protocol/meminfo.c's library at a path that never changes, for containers to mount."""
    library = Path(MEMINFO_LIBRARY)
    content = library.read_bytes()
    if read_or_empty(state_dir / library.name) != content:
        write_atomically(state_dir / library.name, content)


def check_fits(config: Config, total_bytes: int, gpus: Sequence[Device] = (), unified: bool = False) -> None:
    """Raise WatchdogError if the reserve is all of the host's RAM, or the guarantees cannot all be kept.

    The guarantees are checked only if GPU memory is known to be `unified`, or the discrete `gpus` are known.
    """
    reserve = Thresholds.of(config, total_bytes, unified).reserve_bytes
    if reserve >= total_bytes:
        problem = f"a reserve of {format_size(reserve)} is all of this host's {format_size(total_bytes)}"
        raise WatchdogError(problem, "It is the RAM to keep free, so give less, such as 2.5%.")
    guaranteed = sum(rule.size.of(total_bytes) for rule in config.guarantees)
    if unified:
        most = total_bytes - reserve
        has = f"this host has {format_size(most)} above its reserve"
    else:
        most = sum(gpu.total_bytes or 0 for gpu in gpus)
        has = f"this host's GPUs have {format_size(most)}"
    if 0 < most < guaranteed:
        raise WatchdogError(f"the guarantees add up to {format_size(guaranteed)}, and {has}", "Make them smaller.")


def check_fits_host(config: Config) -> None:
    """Run `check_fits` for a command, which must first ask the hardware about its GPUs."""
    gpus = nvml.read_once(_NVML_DEADLINE_S).devices if config.guarantees else ()
    board = platform.read_board(platform.sys_root(config.proc_root))
    check_fits(config, Host(config.proc_root).total, gpus, board.is_unified(gpus, config.memory_model))


def prepare_process() -> None:
    """Set what must be in place before the first thread starts or the first file is made."""
    os.umask(0o022)
    libc.keep_heap_small()
    threading.stack_size(_THREAD_STACK_BYTES)
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))


def harden(alerts: Alerts) -> None:
    """Keep the daemon alive and quick on a starved host. Its helpers inherit the OOM score and the priority."""
    try:
        Path(_OOM_SCORE_FILE).write_bytes(_NEVER_OOM_KILLED)
    except OSError:
        if read_or_empty(_OOM_SCORE_FILE).strip() != _NEVER_OOM_KILLED:
            alerts.degraded("oom", "The OOM killer could end the daemon. Run it as the service, with CAP_SYS_RESOURCE.")
    with contextlib.suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, _NICENESS)
    if not _lock_memory():
        alerts.degraded("mlock", "The daemon is not locked in memory, so a starved host will slow it. Run as root.")


def _lock_memory() -> bool:
    """Lock the daemon's pages in RAM, and tell whether that worked."""
    field = proc.status_field("/proc/self/status", b"CapEff")
    capabilities = int(field[0], 16) if field else 0
    # Without this capability RLIMIT_MEMLOCK applies, and locking future pages would make later allocations fail.
    if not capabilities & _CAP_IPC_LOCK:
        return False
    try:
        libc.lock_memory()
    except OSError:
        return False
    return True


def load_probes(config: Config, alerts: Alerts, kept: Mapping[str, int]) -> Ledger | None:
    """Load the probes, reusing the maps that were `kept` over a restart. Return None if there are to be none."""
    if config.loader == "none":
        return None
    try:
        ledger = Ledger(config.loader, config.max_allocations, config.registers, kept)
    except WatchdogError as error:
        alerts.degraded("probes", f"No probes, so no gate, and only NVML's figures: {error}")
        return None
    if not return_probes_are_safe(ledger.programs, detach=_detach_in_background):
        ledger.set_flag(Flag.NO_RETURNS, True)
        alerts.degraded(
            "returns",
            "Return probes crash seccomp-filtered processes on this kernel, so there is no ledger. Sizes come from "
            "NVML, and the gate guards the host but enforces limits only roughly. "
            "Upgrade to Linux 6.12.14, 6.13.3 or later.",
        )
    return ledger


def _detach_in_background(link: int) -> None:
    """Close a probe's link in a thread, since the kernel first waits out a grace period, about a tenth of a second."""
    start_thread("detach", partial(os.close, link))


def describe(config: Config, thresholds: Thresholds, ledger: Ledger | None) -> str:
    """Sum up the thresholds and features in force, for the log."""
    features = {
        "warn": config.warn,
        "dump": config.dump,
        "gate": config.gate and ledger is not None,
        "stop": thresholds.may_stop,
        "reap": config.reap,
    }
    switches = ", ".join(f"{name} {'on' if is_on else 'off'}" for name, is_on in features.items())
    loader = ledger.loader if ledger else "none"
    text = f"{thresholds.describe()}. {switches}; orphan grace {config.orphan_grace_s:g} s; probes: {loader}."
    if config.dry_run:
        text += " Dry run: nothing is touched."
    if config.only_under is not None:
        text += f" Acting only under PID {config.only_under}."
    return text
