"""Checks of the GPU, its driver and its libraries."""

import os

from watchdogd.base.units import format_size
from watchdogd.commands.doctor.facts import Facts
from watchdogd.commands.doctor.findings import Finding, fail, ok, skip, warn
from watchdogd.commands.doctor.kernel import AS_ROOT
from watchdogd.daemon.libraries.libraries import host_libraries
from watchdogd.daemon.libraries.patchers import REMEDY, describe_exposed
from watchdogd.host.sensors import nvmap
from watchdogd.host.sensors.host import Host
from watchdogd.kernel.placement.points import find_points


def memory(facts: Facts) -> Finding:
    host, devices = Host(facts.config.proc_root), facts.nvml.devices
    ram = f"{format_size(host.total)} of RAM" + ", not counting the GPUs' NUMA nodes" * host.has_gpu_nodes
    if doubts := facts.board.doubts(devices):
        if facts.config.memory_model == "auto" and not facts.unified:
            detail = f"{ram}. NVML gives no memory total for {doubts[0].name}, which is taken for a discrete GPU."
            return warn(detail, 'Set memory.model to "unified" if its memory is the RAM, or else to "discrete".')
    elif (devices or facts.looks_unified) and facts.unified != facts.looks_unified:
        used, seen = ("unified", "discrete") if facts.unified else ("discrete", "unified")
        detail = f"{ram}. GPU memory is treated as {used}, but the hardware looks {seen}."
        return warn(detail, 'Set memory.model to "auto", unless this is meant.')
    return ok(f"{ram}. GPU memory is {'unified: it comes out of RAM' if facts.unified else 'treated as discrete'}.")


def nvml(facts: Facts) -> Finding:
    reading = facts.nvml
    if facts.by_nvmap:
        return _nvmap(facts)
    lost = "Contexts, and what was allocated before the daemon started, go uncounted."
    if reading.absent:
        return warn(f"No NVIDIA driver: {reading.error}.", "Install the driver, and check that nvidia-smi works.")
    if reading.error:
        remedy = "Check nvidia-smi. It blocks while the driver allocates, and after an upgrade it needs a reboot."
        return warn(f"NVML gave no answer: {reading.error}. {lost}", remedy)
    if not reading.devices:
        return warn(f"Driver {reading.driver} shows no GPU.", "Check nvidia-smi, and the kernel's log (dmesg).")
    found = f"Driver {reading.driver}: {', '.join(device.name for device in reading.devices)}."
    if problem := facts.missing.get("nvml"):
        return warn(f"{found} It answers this command, but not the daemon.", problem)
    return ok(found)


def _nvmap(facts: Facts) -> Finding:
    lead = "NVML has no memory figures on this board"
    table = nvmap.read(facts.sys)
    if not table.error:
        if problem := facts.missing.get("nvmap"):
            return warn(f"{lead}. This command can read nvmap's, but the daemon cannot.", problem)
        return ok(f"{lead}, so they come from nvmap, which counts {format_size(sum(table.sizes.values()))}.")
    if os.geteuid():
        return skip(f"{lead}, and only root can read nvmap's.", AS_ROOT)
    return warn(f"{lead}, and nvmap's cannot be read: {table.error}.", "Run `mount -t debugfs none /sys/kernel/debug`.")


def libraries(facts: Facts) -> Finding:
    named = [str(path) for path in facts.config.libcuda]
    found = []
    problems = []
    remedies = []
    ungated = facts.missing.get("functions", "")
    for path in {os.path.realpath(path): path for path in host_libraries() + named}.values():
        try:
            with open(path, "rb") as file:
                points = find_points(file.fileno(), facts.config.spare_ucx)
        except (OSError, ValueError) as error:
            problem = f"Cannot probe {path}: {getattr(error, 'strerror', error)}."
            if path in named:
                return fail(f"{problem} The daemon would not start.", "Correct probes.libcuda in the config.")
            problems.append(problem)
            remedies.append("Reinstall the driver's libraries, or remove the stray file.")
            continue
        found.append(f"{path} ({points.size} functions)")
        if points.exposed and not ungated:
            problems.append(describe_exposed(path, points.exposed))
            remedies.append(REMEDY)
    if ungated:
        problems.append("The daemon leaves some processes partly ungated.")
        remedies.append(ungated)
    if problems:
        return warn(" ".join(problems), " ".join(dict.fromkeys(remedies)))
    probed = facts.daemon["probes"]["libraries"] if facts.daemon else []
    if not found and not probed:
        remedy = "Install the driver. A libcuda elsewhere, as in a container, is probed once a process loads it."
        return warn("There is no libcuda.so.1 in the usual folders.", remedy)
    in_all = f" The daemon probes {len(probed)} in all." * bool(facts.daemon)
    return ok(f"Found {', '.join(found) or 'none on the host itself'}.{in_all}")


def pools(facts: Facts) -> Finding:
    if not Host(facts.config.proc_root).driver_has_pools():
        return ok("No driver reports pools of freed pages.")
    kept = "The driver keeps freed pages, so memory may not come back when a job ends."
    if facts.daemon and facts.config.reclaim:
        pooled = format_size(facts.daemon["host"]["breakdown"]["driver_pool"])
        return ok(f"{kept} It holds about {pooled}, which the daemon reclaims before it refuses or stops anyone.")
    return warn(
        kept,
        "Run the daemon with memory.reclaim on, or load the nvidia module with NVreg_EnableSystemMemoryPools=0. "
        "To empty the pools once, write 2 to /proc/sys/vm/drop_caches.",
    )
