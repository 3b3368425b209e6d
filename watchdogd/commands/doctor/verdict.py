"""Judge the proof's figures against what the daemon assumes of a driver."""

from watchdogd import NAME
from watchdogd.base.units import format_size
from watchdogd.commands.doctor.findings import Figures, Finding, Sample, fail, ok, warn

REPORT_IT = f"Report it as a bug, with the output of `sudo {NAME} doctor --json`."
# As a share of the sample. Other programs move the host's counters too, and the driver adds page tables.
_TOLERANCE = 0.25


def verdict(figures: Figures, unified: bool, uses_nvmap: bool) -> Finding:
    """Fail if the ledger or the gate did not work. Warn if they did, but the driver is not as the daemon assumes."""
    samples = figures.samples
    seen = " ".join(_describe(kind, sample, uses_nvmap) for kind, sample in samples.items())
    if not figures.counted:
        remedy = f"See the libraries check, and probes.skip_libcuda. If neither explains it: {REPORT_IT}"
        return fail(f"The gate is blind: this driver's allocations miss the probes. {seen}", remedy)
    if figures.worked_after_refusal is False:  # None if no call was refused
        return fail("After the gate had refused a call, the driver failed one that fits.", REPORT_IT)
    for kind, sample in samples.items():
        if sample.written.ledger_bytes != sample.size_bytes or sample.freed.ledger_bytes != 0:
            return fail(f"The ledger does not follow {kind} memory in and out. {seen}", REPORT_IT)
    if not figures.refused:
        problem = f"A call past its limit returned {figures.result_past_limit}, and not CUDA_ERROR_OUT_OF_MEMORY."
        return fail(f"{problem} {seen}", f"See the ptrace check. If it is ok: {REPORT_IT}")

    proven = f"Proven on this host's driver: the gate ({figures.gate_method}) refused a call, and the next one worked."
    device = samples["device"]
    if not unified and _came_out_of_ram(device):
        remedy = f'Set memory.model to "unified", or nothing guards the host. {REPORT_IT}'
        return warn(f"{proven} But GPU memory is treated as discrete, and it came out of RAM. {seen}", remedy)
    if device.written.nvml_bytes is not None and not _matches_size(device.written.nvml_bytes, device):
        return warn(f"{proven} But the driver's own figure differs from the ledger's. {seen}", REPORT_IT)

    managed = samples.get("managed")
    expects_mapped_pages = unified and not uses_nvmap
    if managed and expects_mapped_pages and not _matches_size(managed.written.rss_file_bytes, managed):
        problem = "But managed pages are not mapped where the daemon looks, so it can only estimate whose they are."
        return warn(f"{proven} {problem} {seen}", REPORT_IT)
    return ok(f"{proven} {seen}")


def _matches_size(change_bytes: int | None, sample: Sample) -> bool:
    """Say whether a counter changed by about the sample's size."""
    if change_bytes is None:
        return False
    return abs(change_bytes - sample.size_bytes) <= _TOLERANCE * sample.size_bytes


def _came_out_of_ram(sample: Sample) -> bool:
    """Say whether MemAvailable fell by the sample and then rose again, which another program would hardly mimic."""
    taken_bytes = sample.written.mem_available_bytes
    returned_bytes = taken_bytes - sample.freed.mem_available_bytes
    return _matches_size(taken_bytes, sample) and _matches_size(returned_bytes, sample)


def _describe(kind: str, sample: Sample, uses_nvmap: bool) -> str:
    """Name the counters in which the sample showed."""
    change = sample.written
    driver_counter = "nvmap" if uses_nvmap else "NVML"
    counters = {
        "the ledger": change.ledger_bytes,
        driver_counter: change.nvml_bytes,
        "MemAvailable": change.mem_available_bytes,
        "RssAnon": change.rss_anon_bytes,
        "RssShmem": change.rss_shmem_bytes,
        "RssFile": change.rss_file_bytes,
    }
    names = [name for name, change_bytes in counters.items() if _matches_size(change_bytes, sample)]
    listing = ", ".join(names) or "no counter"
    return f"{format_size(sample.size_bytes)} of {kind} memory shows in: {listing}."
