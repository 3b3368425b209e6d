"""Made-up recorder samples of a 121.7 GiB host."""

from watchdogd.base.units import GIB
from watchdogd.evidence.samples import PARTS, JobSample, ProcessSample, Sample

TOTAL = 127600524 * 1024
EPOCH = 1_790_000_000.0
BOOTS = [f"{number:032x}" for number in range(1, 4)]


def sample(uptime_s, available=60 * GIB, jobs=(), **fields):
    """`jobs` are (pid, name, bytes, grown bytes), of one process each."""
    gpu = sum(size for _, _, size, _ in jobs)
    parts = dict.fromkeys(PARTS, 0) | {"gpu_device": gpu, "free": available, "unexplained": TOTAL - gpu - available}
    defaults = {
        "time": EPOCH + uptime_s,
        "jobs": [JobSample(pid, name, 1000, size, size, grown) for pid, name, size, grown in jobs],
        "processes": [ProcessSample(pid, name, pid, size, size) for pid, name, size, _ in jobs],
    }
    return Sample(
        uptime_s=float(uptime_s),
        available_bytes=available,
        swap_free_bytes=0,
        reserve_bytes=GIB,
        warn_bytes=7 * GIB,
        parts=tuple(parts.values()),
        **defaults | fields,
    )
