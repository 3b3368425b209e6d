"""Checks of what else decides how a shortage ends: swap, CMA, the hardware watchdog and other OOM killers."""

from watchdogd import NAME
from watchdogd.base import proc
from watchdogd.base.units import format_size
from watchdogd.commands.doctor.facts import Facts
from watchdogd.commands.doctor.findings import Finding, ok, warn
from watchdogd.host.actions.reclaim import ROOT_RECLAIM
from watchdogd.host.killers import RAY, RIVALS
from watchdogd.host.sensors import watchdog
from watchdogd.host.sensors.host import Host


def swap(facts: Facts) -> Finding:
    host = Host(facts.config.proc_root)
    total, level = host.meminfo().get("SwapTotal", 0), host.level()
    if not total:
        return ok("There is none.")
    free = f"{format_size(level.swap_free)} of {format_size(total)} is free"
    if level.swap_free < total // 10:
        return warn(f"Only {free}, so the host has been short of memory.", f"See who has it with `{NAME} status`.")
    if not level.disk_swap_free:
        return ok(f"{free}, all of it zram. That is RAM, and so does not count as room.")
    on_disk = f"{free}, {format_size(level.disk_swap_free)} of it on disk"
    if facts.unified and not host.has_pressure:
        return warn(f"{on_disk}. Without PSI, the host can thrash unseen.", "Boot with psi=1, or run `swapoff -a`.")
    if facts.config.swap and not ROOT_RECLAIM.exists():
        detail = f"{on_disk}. This kernel cannot be asked to swap, so a GPU call that swap could save is refused."
        return warn(detail, "It takes Linux 5.19 with cgroup v2.") if facts.unified else ok(detail)
    gate = "before a GPU call is refused" if facts.config.swap and facts.config.reclaim else "never for a GPU call"
    return ok(f"{on_disk}. Unused pages go there as room is needed, {gate}.")


def cma(facts: Facts) -> Finding:
    host = Host(facts.config.proc_root)
    if not (facts.unified and host.cma_area):
        return ok("No contiguous memory area (CMA) takes room from the GPU.")
    detail = (
        f"{format_size(host.cma_area)} of RAM is a contiguous memory area (CMA). MemAvailable counts it, but the GPU "
        "cannot use it, so the daemon leaves it out."
    )
    if host.cma_area - host.meminfo().get("CmaTotal", 0) > host.total // 100:
        remedy = "Boot with kho=off to give it to the GPU, unless this host uses kexec handover."
        return warn(f"{detail} CmaTotal does not show it, which points to kexec handover.", remedy)
    return ok(detail)


def hardware_watchdog(facts: Facts) -> Finding:
    found = watchdog.find(facts.sys)
    arm = "Set RuntimeWatchdogSec in /etc/systemd/system.conf, and run `sudo systemctl daemon-reexec`."
    if not found:
        remedy = f"Load the board's watchdog module (sbsa_gwdt on DGX Spark), if it has one. {arm}"
        return warn("None was found, so a host whose kernel hangs stays down.", remedy)
    if found.caused_boot:
        return warn(f"{found.name} reset this host, which ended the last boot.", f"Run `{NAME} postmortem`.")
    if not found.armed:
        return warn(f"{found.name} is not armed, so a host whose kernel hangs stays down.", arm)
    return ok(f"{found.name} is armed" + (f", with a timeout of {found.timeout_s:g} s." if found.timeout_s else "."))


def rivals(facts: Facts) -> Finding:
    stats = filter(None, map(proc.stat, proc.pids()))
    running = {stat.comm: stat.pid for stat in stats if stat.comm in RIVALS and not stat.ended}
    if RAY in running and b"RAY_memory_monitor_refresh_ms=0\0" in proc.read(f"/proc/{running[RAY]}/environ"):
        del running[RAY]
    if not running:
        return ok("No other OOM killer is running.")
    names = ", ".join(
        f"{name} (PID {pid})" + ", with Ray's memory monitor" * (name == RAY) for name, pid in running.items()
    )
    if not facts.unified:
        return ok(f"Running: {names}. That does no harm where GPU memory is not RAM.")
    return warn(
        f"Running: {names}. Such killers cannot see GPU memory, so they may act first and end a bystander.",
        " ".join(RIVALS[name] for name in running),
    )
