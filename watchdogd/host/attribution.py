"""Explaining all of RAM: a breakdown that sums to MemTotal, and the parts of it that no job holds."""

from collections.abc import Collection, Iterable, Mapping

from watchdogd.host.memory import device_bytes, duplicate_shared, pinned_shared, unnamed_part, unpinned_shared
from watchdogd.host.model import Process
from watchdogd.host.sensors.nvml import Device

POOL_FIELDS = ("GPUReclaim", "NvMapMemFree")  # freed pages that a driver keeps
# A healthy host has some of these, and a healthy GPU some memory with no process. Up to this share is not to blame.
_ON_EVERY_HOST = ("kernel", "unexplained")
_USUAL_SHARE = 0.1
_KERNEL_FIELDS = (
    "SUnreclaim",
    "KernelStack",
    "ShadowCallStack",
    "PageTables",
    "SecPageTables",
    "Percpu",
    "Zswap",
    "Zram",
    "Hugetlb",
)


def _named(meminfo: Mapping[str, int]) -> dict[str, int]:
    def field(name: str) -> int:
        return meminfo.get(name, 0)

    # A page on its way to or from swap is on these lists, but mapped by nobody and so not in AnonPages.
    listed = field("Active(anon)") + field("Inactive(anon)") - field("Shmem")
    return {
        "free": field("MemFree"),
        "anonymous": max(field("AnonPages"), min(listed, field("AnonPages") + field("SwapCached"))),
        "shared": field("Shmem"),
        "cache": max(0, field("Cached") - field("Shmem"))
        + field("Buffers")
        + field("KReclaimable")
        + field("ArcReclaimable"),
        "kernel": sum(map(field, _KERNEL_FIELDS)) + field("Arc") - field("ArcReclaimable"),
    }


def unnamed_bytes(meminfo: Mapping[str, int]) -> int:
    """What no field of /proc/meminfo names, which is where the driver's pages are."""
    return meminfo["MemTotal"] - sum(_named(meminfo).values())


def driver_bytes(processes: Iterable[Process], unified: bool) -> int:
    """How much of what meminfo leaves unnamed these processes account for."""
    return sum(unnamed_part(process, unified) for process in processes)


def breakdown(
    meminfo: Mapping[str, int], processes: Iterable[Process], unified: bool, idle_unnamed: int | None = None
) -> dict[str, int]:
    """`idle_unnamed` is given when the driver keeps pools: what is unexplained beyond it is theirs."""
    claims = dict.fromkeys(("gpu_device", "gpu_other", "gpu_pinned", "gpu_managed"), 0)
    locked = 0
    for process in processes:
        if gpu := process.gpu:
            locked += pinned_shared(process)
            claims["gpu_pinned"] += gpu.account.pinned
            claims["gpu_managed"] += gpu.touched.total
            if unified:
                claims["gpu_device"] += device_bytes(gpu.account)
                claims["gpu_other"] += gpu.other_bytes
    # A Jetson also counts the buffers of its display and cameras, which are no process's.
    claims["gpu_other"] += max(0, meminfo.get("NvMapMemUsed", 0) - sum(claims.values()) + locked)
    left = meminfo["MemTotal"]
    parts = {}
    for name, size in _named(meminfo).items():
        parts[name] = min(size, left)  # the kernel's counters are not read at one instant
        left -= parts[name]
    locked = min(locked, parts["shared"])
    for name, claim in claims.items():
        unnamed = min(claim - locked * (name == "gpu_pinned"), left)
        shared = min(claim - unnamed, parts["shared"])
        claims[name] = unnamed + shared
        left -= unnamed
        parts["shared"] -= shared
    pool = max(
        min(left, sum(meminfo.get(name, 0) for name in POOL_FIELDS)), 0 if idle_unnamed is None else left - idle_unnamed
    )
    free = parts.pop("free")
    return claims | {"driver_pool": pool} | parts | {"unexplained": left - pool, "free": free}


def unheld(meminfo: Mapping[str, int], parts: Mapping[str, int], processes: Iterable[Process]) -> dict[str, int]:
    """RAM that would stay taken if all these processes ended."""
    mapped = sum(unpinned_shared(process) - duplicate_shared(process) for process in processes)
    return {
        "tmpfs": max(0, parts["shared"] - mapped),
        "huge_pages": meminfo.get("Hugetlb", 0),
        "driver_pool": parts["driver_pool"],
        "kernel": max(0, parts["kernel"] - meminfo.get("Hugetlb", 0)),
        "unexplained": parts["unexplained"],
    }


def to_blame(unheld: Mapping[str, int], short: int, held: int, total: int, reserve: int) -> dict[str, int]:
    """The parts that are why the host is `short` for a job that has `held` bytes, largest first."""
    large = {}
    for name, size in sorted(unheld.items(), key=lambda item: -item[1]):
        usual = total * _USUAL_SHARE if name in _ON_EVERY_HOST else 0
        if size >= max(reserve, usual):
            large[name] = size
    # Any part is more than a leak's last small call lacks, so it must also be large beside the job or the host.
    return large if sum(large.values()) >= max(short, min(held, total // 20)) else {}


def unheld_on_gpu(device: Device, gone: Collection[int], short: int) -> int:
    """Return a discrete GPU's memory that no living process holds, if that is why the GPU is `short`, or else 0.

    `gone` are the PIDs that the driver lists although there is no such process.
    """
    sizes = [size for pid, size in device.processes.items() if pid not in gone]
    if not device.total_bytes or device.used_bytes is None or None in sizes:
        return 0
    rest = device.used_bytes - sum(filter(None, sizes))
    return rest if rest >= max(short, device.total_bytes * _USUAL_SHARE) else 0
