"""Checks of the GPU, its driver and its libraries."""

import os

from watchdogd.base.units import format_size
from watchdogd.commands.doctor.facts import Facts
from watchdogd.commands.doctor.findings import AS_ROOT, Finding, fail, ok, skip, warn
from watchdogd.daemon.libraries.libraries import host_libraries
from watchdogd.daemon.libraries.patchers import REMEDY, describe_exposed
from watchdogd.host.sensors import nvmap
from watchdogd.host.sensors.host import Host
from watchdogd.kernel.placement.points import find_points


def check_memory_model(facts: Facts) -> Finding:
    """Check that GPU memory is treated as unified or as discrete, as the hardware has it."""
    host = Host(facts.config.proc_root)
    ram = f"{format_size(host.total)} of RAM"
    if host.has_gpu_nodes:
        ram += ", not counting the GPUs' NUMA nodes"

    unclear_devices = facts.board.assumed_discrete(facts.nvml.devices)
    has_gpu = bool(facts.nvml.devices) or facts.looks_unified
    if unclear_devices:
        if facts.config.memory_model == "auto" and not facts.unified:
            name = unclear_devices[0].name
            detail = f"{ram}. NVML gives no memory total for {name}, which is taken for a discrete GPU."
            return warn(detail, 'Set memory.model to "unified" if its memory is the RAM, or else to "discrete".')
    elif has_gpu and facts.unified != facts.looks_unified:
        treated_as = _model_name(facts.unified)
        looks = _model_name(facts.looks_unified)
        detail = f"{ram}. GPU memory is treated as {treated_as}, but the hardware looks {looks}."
        return warn(detail, 'Set memory.model to "auto", unless this is meant.')

    if facts.unified:
        return ok(f"{ram}. GPU memory is unified: it comes out of RAM.")
    return ok(f"{ram}. GPU memory is treated as discrete.")


def _model_name(unified: bool) -> str:
    return "unified" if unified else "discrete"


def check_nvml(facts: Facts) -> Finding:
    """Check that the driver gives its memory figures, to this command and to the daemon."""
    if facts.uses_nvmap:
        return _check_nvmap(facts)
    reading = facts.nvml
    if reading.absent:
        return warn(f"No NVIDIA driver: {reading.error}.", "Install the driver, and check that nvidia-smi works.")
    if reading.error:
        cost = "Contexts, and what was allocated before the daemon started, go uncounted."
        remedy = "Check nvidia-smi. It blocks while the driver allocates, and after an upgrade it needs a reboot."
        return warn(f"NVML gave no answer: {reading.error}. {cost}", remedy)
    if not reading.devices:
        return warn(f"Driver {reading.driver} shows no GPU.", "Check nvidia-smi, and the kernel's log (dmesg).")
    names = ", ".join(device.name for device in reading.devices)
    found = f"Driver {reading.driver}: {names}."
    if "nvml" in facts.missing:
        return warn(f"{found} It answers this command, but not the daemon.", facts.missing["nvml"])
    return ok(found)


def _check_nvmap(facts: Facts) -> Finding:
    no_nvml = "NVML has no memory figures on this board"
    table = nvmap.read(facts.sys_root)
    if table.error and os.geteuid() != 0:
        return skip(f"{no_nvml}, and only root can read nvmap's.", AS_ROOT)
    if table.error:
        remedy = "Run `mount -t debugfs none /sys/kernel/debug`."
        return warn(f"{no_nvml}, and nvmap's cannot be read: {table.error}.", remedy)
    if "nvmap" in facts.missing:
        return warn(f"{no_nvml}. This command can read nvmap's, but the daemon cannot.", facts.missing["nvmap"])
    total_bytes = sum(table.sizes.values())
    return ok(f"{no_nvml}, so they come from nvmap, which counts {format_size(total_bytes)}.")


def check_libraries(facts: Facts) -> Finding:
    """Check that probes can be placed in each libcuda of the host's, and in each that the config names."""
    configured = [str(path) for path in facts.config.libcuda]
    by_real_path = {os.path.realpath(path): path for path in host_libraries() + configured}
    daemon_problem = facts.missing.get("functions")
    found = []
    problems = []
    remedies = []
    for path in by_real_path.values():
        try:
            with open(path, "rb") as file:
                points = find_points(file.fileno(), facts.config.spare_ucx)
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            problem = f"Cannot probe {path}: {cause}."
            if path in configured:
                return fail(f"{problem} The daemon would not start.", "Correct probes.libcuda in the config.")
            problems.append(problem)
            remedies.append("Reinstall the driver's libraries, or remove the stray file.")
            continue
        found.append(f"{path} ({points.size} functions)")
        if points.exposed and not daemon_problem:
            problems.append(describe_exposed(path, points.exposed))
            remedies.append(REMEDY)

    if daemon_problem:
        problems.append("The daemon leaves some processes partly ungated.")
        remedies.append(daemon_problem)
    if problems:
        distinct_remedies = dict.fromkeys(remedies)
        return warn(" ".join(problems), " ".join(distinct_remedies))
    return _summarise_libraries(facts, found)


def _summarise_libraries(facts: Facts, found: list[str]) -> Finding:
    probed = []
    if facts.daemon:
        probed = facts.daemon["probes"]["libraries"]
    if not found and not probed:
        remedy = "Install the driver. A libcuda elsewhere, as in a container, is probed once a process loads it."
        return warn("There is no libcuda.so.1 in the usual folders.", remedy)
    listing = ", ".join(found) or "none on the host itself"
    detail = f"Found {listing}."
    if facts.daemon:
        detail += f" The daemon probes {len(probed)} in all."
    return ok(detail)


def check_pools(facts: Facts) -> Finding:
    """Check that freed pages which the driver keeps in its pools can be reclaimed."""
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
