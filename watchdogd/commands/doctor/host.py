"""Checks of what else decides how a shortage ends: swap, CMA, the hardware watchdog and other OOM killers."""

from watchdogd import NAME
from watchdogd.base import proc
from watchdogd.base.files import read_or_empty
from watchdogd.base.units import format_size
from watchdogd.commands.doctor.facts import Facts
from watchdogd.commands.doctor.findings import Finding, ok, warn
from watchdogd.host.actions.reclaim import ROOT_RECLAIM
from watchdogd.host.killers import RAY, RIVALS
from watchdogd.host.sensors import watchdog
from watchdogd.host.sensors.host import Host

_LOW_SWAP_SHARE = 0.1  # with less free than this, swap is as good as full
_NOTABLE_CMA_SHARE = 0.01  # of RAM. A smaller area is not worth a change to the boot line.
_RAY_MONITOR_OFF = b"RAY_memory_monitor_refresh_ms=0\0"


def check_swap(facts: Facts) -> Finding:
    """Check whether swap can give room in a shortage."""
    host = Host(facts.config.proc_root)
    total_bytes = host.meminfo().get("SwapTotal", 0)
    level = host.level()
    if not total_bytes:
        return ok("There is none.")
    free = f"{format_size(level.swap_free)} of {format_size(total_bytes)} is free"
    if level.swap_free < _LOW_SWAP_SHARE * total_bytes:
        return warn(f"Only {free}, so the host has been short of memory.", f"See who has it with `{NAME} status`.")
    if not level.disk_swap_free:
        return ok(f"{free}, all of it zram. That is RAM, and so does not count as room.")

    on_disk = f"{free}, {format_size(level.disk_swap_free)} of it on disk"
    if facts.unified and not host.has_pressure:
        return warn(f"{on_disk}. Without PSI, the host can thrash unseen.", "Boot with psi=1, or run `swapoff -a`.")
    if facts.config.swap and not ROOT_RECLAIM.exists():
        detail = f"{on_disk}. This kernel cannot be asked to swap, so a GPU call that swap could save is refused."
        if facts.unified:
            return warn(detail, "It takes Linux 5.19 with cgroup v2.")
        return ok(detail)
    if facts.config.swap and facts.config.reclaim:
        return ok(f"{on_disk}. Unused pages go there as room is needed, before a GPU call is refused.")
    return ok(f"{on_disk}. Unused pages go there as room is needed, never for a GPU call.")


def check_cma(facts: Facts) -> Finding:
    """Check for a contiguous memory area, which is RAM that the GPU cannot use."""
    host = Host(facts.config.proc_root)
    if not facts.unified or not host.cma_area:
        return ok("No contiguous memory area (CMA) takes room from the GPU.")
    detail = (
        f"{format_size(host.cma_area)} of RAM is a contiguous memory area (CMA). MemAvailable counts it, but the GPU "
        "cannot use it, so the daemon leaves it out."
    )
    unlisted_bytes = host.cma_area - host.meminfo().get("CmaTotal", 0)
    if unlisted_bytes > _NOTABLE_CMA_SHARE * host.total:
        remedy = "Boot with kho=off to give it to the GPU, unless this host uses kexec handover."
        return warn(f"{detail} CmaTotal does not show it, which points to kexec handover.", remedy)
    return ok(detail)


def check_hardware_watchdog(facts: Facts) -> Finding:
    """Check that the host would reset if its kernel hung."""
    device = watchdog.find(facts.sys_root)
    how_to_arm = "Set RuntimeWatchdogSec in /etc/systemd/system.conf, and run `sudo systemctl daemon-reexec`."
    if not device:
        remedy = f"Load the board's watchdog module (sbsa_gwdt on DGX Spark), if it has one. {how_to_arm}"
        return warn("None was found, so a host whose kernel hangs stays down.", remedy)
    if device.caused_boot:
        return warn(f"{device.name} reset this host, which ended the last boot.", f"Run `{NAME} postmortem`.")
    if not device.armed:
        return warn(f"{device.name} is not armed, so a host whose kernel hangs stays down.", how_to_arm)
    if device.timeout_s:
        return ok(f"{device.name} is armed, with a timeout of {device.timeout_s:g} s.")
    return ok(f"{device.name} is armed.")


def check_other_oom_killers(facts: Facts) -> Finding:
    running = _running_oom_killers()
    if not running:
        return ok("No other OOM killer is running.")
    descriptions = []
    for name, pid in running.items():
        description = f"{name} (PID {pid})"
        if name == RAY:
            description += ", with Ray's memory monitor"
        descriptions.append(description)
    listing = ", ".join(descriptions)
    if not facts.unified:
        return ok(f"Running: {listing}. That does no harm where GPU memory is not RAM.")
    return warn(
        f"Running: {listing}. Such killers cannot see GPU memory, so they may act first and end a bystander.",
        " ".join(RIVALS[name] for name in running),
    )


def _running_oom_killers() -> dict[str, int]:
    """Return the PID of each known OOM killer that is at work, by its name."""
    running = {}
    for pid in proc.pids():
        stat = proc.stat(pid)
        if stat and stat.comm in RIVALS and not stat.ended:
            running[stat.comm] = pid
    if RAY in running and _RAY_MONITOR_OFF in read_or_empty(f"/proc/{running[RAY]}/environ"):
        del running[RAY]
    return running
