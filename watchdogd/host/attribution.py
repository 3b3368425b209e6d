"""Explains all of RAM, with a breakdown that sums to MemTotal, and finds the parts of it that no job holds."""

from collections.abc import Collection, Iterable, Mapping

from watchdogd.host.memory import device_bytes, duplicate_shared, pinned_shared, unnamed_part, unpinned_shared
from watchdogd.host.model import Process
from watchdogd.host.sensors.nvml import Device

POOL_FIELDS = ("GPUReclaim", "NvMapMemFree")  # freed pages that a driver keeps
_CACHE_FIELDS = ("Buffers", "KReclaimable", "ArcReclaimable")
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
# A healthy host has some of these parts, and a healthy GPU some memory with no process. Less than this share of the
# total is not to blame.
_ON_EVERY_HOST = ("kernel", "unexplained")
_USUAL_SHARE = 0.1
_LARGE_PART_DIVISOR = 20  # a twentieth of the host is large, whatever the job's size


def unnamed_bytes(meminfo: Mapping[str, int]) -> int:
    """Return the RAM that no field of /proc/meminfo accounts for. The driver's pages are in it."""
    return meminfo["MemTotal"] - sum(_named_parts(meminfo).values())


def driver_bytes(processes: Iterable[Process], unified: bool) -> int:
    """Return how much of the RAM that /proc/meminfo leaves unnamed belongs to these processes."""
    return sum(unnamed_part(process, unified) for process in processes)


def breakdown(
    meminfo: Mapping[str, int], processes: Iterable[Process], unified: bool, idle_unnamed: int | None = None
) -> dict[str, int]:
    """Split MemTotal into parts that add up to it: GPU memory, the driver's pool, the kernel's parts and the rest.

    Pass `idle_unnamed` if the driver keeps pools. Unexplained memory beyond that amount then counts as the pool.
    """
    # The kernel's counters are not read at one instant, so each part gets no more than is left.
    unnamed = meminfo["MemTotal"]
    named = {}
    for name, size in _named_parts(meminfo).items():
        named[name] = min(size, unnamed)
        unnamed -= named[name]

    # GPU memory comes out of the unnamed RAM, and then out of shared memory, where some drivers count it.
    claims, pinned_in_shared = _gpu_claims(meminfo, processes, unified)
    pinned_in_shared = min(pinned_in_shared, named["shared"])
    parts = {}
    for name, claim in claims.items():
        known_shared = pinned_in_shared if name == "gpu_pinned" else 0
        from_unnamed = min(claim - known_shared, unnamed)
        from_shared = min(claim - from_unnamed, named["shared"])
        parts[name] = from_unnamed + from_shared
        unnamed -= from_unnamed
        named["shared"] -= from_shared

    pool = min(unnamed, _sum_of(meminfo, POOL_FIELDS))
    if idle_unnamed is not None:
        pool = max(pool, unnamed - idle_unnamed)
    free = named.pop("free")  # it is shown last
    return {**parts, "driver_pool": pool, **named, "unexplained": unnamed - pool, "free": free}


def _named_parts(meminfo: Mapping[str, int]) -> dict[str, int]:
    """Group the fields of /proc/meminfo into parts that do not overlap."""
    shared = meminfo.get("Shmem", 0)
    mapped_anonymous = meminfo.get("AnonPages", 0)
    # A page on its way to or from swap is on these lists, but mapped by nobody and so not in AnonPages.
    listed_anonymous = _sum_of(meminfo, ("Active(anon)", "Inactive(anon)")) - shared
    with_swap_cache = min(listed_anonymous, mapped_anonymous + meminfo.get("SwapCached", 0))
    page_cache = max(0, meminfo.get("Cached", 0) - shared)
    unreclaimable_arc = meminfo.get("Arc", 0) - meminfo.get("ArcReclaimable", 0)
    return {
        "free": meminfo.get("MemFree", 0),
        "anonymous": max(mapped_anonymous, with_swap_cache),
        "shared": shared,
        "cache": page_cache + _sum_of(meminfo, _CACHE_FIELDS),
        "kernel": _sum_of(meminfo, _KERNEL_FIELDS) + unreclaimable_arc,
    }


def _gpu_claims(meminfo: Mapping[str, int], processes: Iterable[Process], unified: bool) -> tuple[dict[str, int], int]:
    """Add up the GPU memory that is in RAM, by kind. Also return how much of the pinned kind is shared memory."""
    claims = {"gpu_device": 0, "gpu_other": 0, "gpu_pinned": 0, "gpu_managed": 0}
    pinned_in_shared = 0
    for process in processes:
        gpu = process.gpu
        if not gpu:
            continue
        pinned_in_shared += pinned_shared(process)
        claims["gpu_pinned"] += gpu.account.pinned
        claims["gpu_managed"] += gpu.touched.total
        if unified:
            claims["gpu_device"] += device_bytes(gpu.account)
            claims["gpu_other"] += gpu.other_bytes
    # A Jetson also counts the buffers of its display and cameras, which are no process's.
    in_driver_pages = sum(claims.values()) - pinned_in_shared
    claims["gpu_other"] += max(0, meminfo.get("NvMapMemUsed", 0) - in_driver_pages)
    return claims, pinned_in_shared


def _sum_of(meminfo: Mapping[str, int], names: Iterable[str]) -> int:
    return sum(meminfo.get(name, 0) for name in names)


def unheld(meminfo: Mapping[str, int], parts: Mapping[str, int], processes: Iterable[Process]) -> dict[str, int]:
    """Return, by kind, the RAM that would stay taken if all these processes ended. `parts` is the breakdown."""
    mapped_shared = sum(unpinned_shared(process) - duplicate_shared(process) for process in processes)
    huge_pages = meminfo.get("Hugetlb", 0)
    return {
        "tmpfs": max(0, parts["shared"] - mapped_shared),
        "huge_pages": huge_pages,
        "driver_pool": parts["driver_pool"],
        "kernel": max(0, parts["kernel"] - huge_pages),
        "unexplained": parts["unexplained"],
    }


def to_blame(unheld: Mapping[str, int], short: int, held: int, total: int, reserve: int) -> dict[str, int]:
    """Pick the kinds of unheld memory that explain a shortage, largest first. Return none if they do not.

    The host, which has `total` bytes, is `short` bytes short for a job that has `held` bytes.
    """
    large = {}
    for name in sorted(unheld, key=unheld.__getitem__, reverse=True):
        usual = total * _USUAL_SHARE if name in _ON_EVERY_HOST else 0
        if unheld[name] >= max(reserve, usual):
            large[name] = unheld[name]
    # Any part is more than a leak's last small call lacks, so it must also be large beside the job or the host.
    significant = min(held, total // _LARGE_PART_DIVISOR)
    if sum(large.values()) < max(short, significant):
        return {}
    return large


def unheld_on_gpu(device: Device, gone: Collection[int], short: int) -> int:
    """Return a discrete GPU's memory that no living process holds, if that is why the GPU is `short`, or else 0.

    `gone` are the PIDs that the driver lists although there is no such process.
    """
    if not device.total_bytes or device.used_bytes is None:
        return 0
    rest = device.used_bytes
    for pid, size in device.processes.items():
        if pid in gone:
            continue
        if size is None:  # this process may hold all of the rest
            return 0
        rest -= size
    if rest < max(short, device.total_bytes * _USUAL_SHARE):
        return 0
    return rest
