"""Judges the proof's figures against what the daemon assumes of a driver."""

from watchdogd import NAME
from watchdogd.base.units import format_size
from watchdogd.commands.doctor.figures import Figures, Sample
from watchdogd.commands.doctor.findings import Finding, fail, ok, warn

REPORT_IT = f"Report it as a bug, with the output of `sudo {NAME} doctor --json`."
# Other programs move the host's counters too, and the driver adds page tables.
_TOLERANCE = 0.25


def verdict(figures: Figures, unified: bool, by_nvmap: bool) -> Finding:
    samples = figures.samples
    seen = " ".join(_describe(kind, sample, by_nvmap) for kind, sample in samples.items())
    if not figures.counted:
        remedy = f"See the libraries check, and probes.skip_libcuda. If neither explains it: {REPORT_IT}"
        return fail(f"The gate is blind: this driver's allocations miss the probes. {seen}", remedy)
    if figures.worked_after_refusal is False:
        return fail("After the gate had refused a call, the driver failed one that fits.", REPORT_IT)
    for kind, sample in samples.items():
        if sample.written.ledger_bytes != sample.size_bytes or sample.freed.ledger_bytes:
            return fail(f"The ledger does not follow {kind} memory in and out. {seen}", REPORT_IT)
    if not figures.refused:
        return fail(f"The gate let a call past its limit. {seen}", f"See the ptrace check. If it is ok: {REPORT_IT}")

    proven = f"Proven on this host's driver: the gate ({figures.gate_method}) refused a call, and the next one worked."
    device = samples["device"]
    if not unified and _shows_in_available(device):
        remedy = f'Set memory.model to "unified", or nothing guards the host. {REPORT_IT}'
        return warn(f"{proven} But GPU memory is treated as discrete, and it came out of RAM. {seen}", remedy)
    if device.written.nvml_bytes is not None and not _is_whole(device.written.nvml_bytes, device):
        return warn(f"{proven} But the driver's own figure differs from the ledger's. {seen}", REPORT_IT)
    managed = samples.get("managed")
    if managed and unified and not by_nvmap and not _is_whole(managed.written.rss_file_bytes, managed):
        doubt = "But managed pages are not mapped where the daemon looks, so it can only estimate whose they are."
        return warn(f"{proven} {doubt} {seen}", REPORT_IT)
    return ok(f"{proven} {seen}")


def _is_whole(change_bytes: int | None, sample: Sample) -> bool:
    return change_bytes is not None and abs(change_bytes - sample.size_bytes) <= _TOLERANCE * sample.size_bytes


def _shows_in_available(sample: Sample) -> bool:
    """Require both the fall and the return, which another program's growth would hardly mimic."""
    taken = sample.written.mem_available_bytes
    return _is_whole(taken, sample) and _is_whole(taken - sample.freed.mem_available_bytes, sample)


def _describe(kind: str, sample: Sample, by_nvmap: bool) -> str:
    change = sample.written
    counters = {
        "the ledger": change.ledger_bytes,
        "nvmap" if by_nvmap else "NVML": change.nvml_bytes,
        "MemAvailable": change.mem_available_bytes,
        "RssAnon": change.rss_anon_bytes,
        "RssShmem": change.rss_shmem_bytes,
        "RssFile": change.rss_file_bytes,
    }
    places = [name for name, size in counters.items() if _is_whole(size, sample)]
    return f"{format_size(sample.size_bytes)} of {kind} memory shows in: {', '.join(places) or 'no counter'}."
