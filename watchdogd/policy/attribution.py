"""Explaining all of RAM: each process's footprint, and a breakdown that sums to MemTotal."""

from collections.abc import Iterable, Mapping

from watchdogd.kernel.layout import Account
from watchdogd.model import Footprint, Process

_KERNEL_FIELDS = (
    "SUnreclaim",
    "KernelStack",
    "ShadowCallStack",
    "PageTables",
    "SecPageTables",
    "Percpu",
    "Zswap",
)


def device_bytes(account: Account) -> int:
    return account.device + account.pool + account.vmm


def seen_by_nvml(account: Account, unified: bool) -> int:
    """NVML leaves out managed memory, and on unified memory may count pinned."""
    return device_bytes(account) + account.in_flight + (account.pinned if unified else 0)


def footprint(process: Process, unified: bool) -> Footprint:
    gated = driver = pinned = 0
    if gpu := process.gpu:
        pinned = gpu.account.pinned
        # NVML shows what an async free left in its pool only later, when it would look like new growth.
        spare = max(0, gpu.account.pool_spare)
        gated = pinned + (device_bytes(gpu.account) + spare if unified else 0)
        driver = gpu.managed_resident + (max(0, gpu.other_bytes - spare) if unified else 0)
    usage = process.usage
    # Pinned pages also show as the process's shared memory.
    own = usage.anonymous + usage.swapped + max(0, usage.shared - pinned) if usage else 0
    return Footprint(gated, driver, own)


def _named(meminfo: Mapping[str, int]) -> dict[str, int]:
    def field(name: str) -> int:
        return meminfo.get(name, 0)

    # A page on its way to or from swap is on these lists, but mapped by nobody and so not in AnonPages.
    listed = field("Active(anon)") + field("Inactive(anon)") - field("Shmem")
    return {
        "free": field("MemFree"),
        "anonymous": max(field("AnonPages"), min(listed, field("AnonPages") + field("SwapCached"))),
        "shared": field("Shmem"),
        "cache": max(0, field("Cached") - field("Shmem")) + field("Buffers") + field("KReclaimable"),
        "kernel": sum(map(field, _KERNEL_FIELDS)) + field("Hugetlb"),
    }


def unnamed_bytes(meminfo: Mapping[str, int]) -> int:
    """What no field of /proc/meminfo names, which is where the driver's pages are."""
    return meminfo["MemTotal"] - sum(_named(meminfo).values())


def driver_bytes(processes: Iterable[Process], unified: bool) -> int:
    """How much of what meminfo leaves unnamed these processes account for."""
    return sum(part.gated + part.driver for part in (footprint(process, unified) for process in processes))


def breakdown(
    meminfo: Mapping[str, int], processes: Iterable[Process], unified: bool, idle_unnamed: int | None = None
) -> dict[str, int]:
    """`idle_unnamed` is given when the driver keeps pools: what is unexplained beyond it is theirs."""
    claims = dict.fromkeys(("gpu_device", "gpu_other", "gpu_pinned", "gpu_managed"), 0)
    for gpu in (process.gpu for process in processes if process.gpu):
        claims["gpu_pinned"] += gpu.account.pinned
        claims["gpu_managed"] += gpu.managed_resident
        if unified:
            claims["gpu_device"] += device_bytes(gpu.account)
            claims["gpu_other"] += gpu.other_bytes
    left = meminfo["MemTotal"]
    parts = {}
    for name, size in _named(meminfo).items():
        parts[name] = min(size, left)  # the kernel's counters are not read at one instant
        left -= parts[name]
    for name, claim in claims.items():
        unnamed = min(claim, left)
        shared = min(claim - unnamed, parts["shared"])
        claims[name] = unnamed + shared
        left -= unnamed
        parts["shared"] -= shared
    pool = max(min(left, meminfo.get("GPUReclaim", 0)), 0 if idle_unnamed is None else left - idle_unnamed)
    free = parts.pop("free")
    return claims | {"driver_pool": pool} | parts | {"unexplained": left - pool, "free": free}
