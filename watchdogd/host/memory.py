"""The memory model: how much each kind of allocation can really take, and how much a process really holds.

docs/memory.md has the reasons, and says which of them have been seen on hardware.
"""

from watchdogd.host.model import Accounting, Duplicates, Footprint, GpuUse, Process
from watchdogd.host.sensors.host import Level
from watchdogd.host.sensors.smaps import Reading, Share
from watchdogd.kernel.layout import Account


def room_for_call(level: Level) -> int:
    """What the driver can take at once. It cannot use the CMA area, and may give up before the ARC has shrunk."""
    return max(0, level.available - level.cma_cache)


def without_unswappable(level: Level, unswappable_bytes: int) -> Level:
    return level._replace(swappable=max(0, level.swappable - unswappable_bytes)) if unswappable_bytes else level


def swap_room(level: Level) -> int:
    """The RAM that swapping could free. It takes both a disk to write to and pages that can go there."""
    return min(level.disk_swap_free, level.swappable)


def room_for_growth(level: Level, taken: int, swappable_growth: int) -> int:
    """What growth that no gate holds can still take. Swap counts if most of what it has `taken` can go there."""
    return level.available + (swap_room(level) if 2 * swappable_growth > taken else 0)


def device_bytes(account: Account) -> int:
    return account.device + account.pool + account.vmm


def driver_held(gpu: GpuUse) -> int:
    """What a driver adds to RSS, if it adds any: the pages that it has allocated, but for managed ones."""
    return (
        device_bytes(gpu.account)
        + max(gpu.other_bytes, gpu.account.pool_spare)
        + (0 if gpu.pins_shared else gpu.account.pinned)
    )


def own_memory(process: Process) -> tuple[int, int]:
    """Its anonymous and its shared pages in RAM, without the driver's pages that are added to either."""
    usage, gpu = process.usage, process.gpu
    if not usage or not gpu or gpu.accounting is Accounting.NONE:
        return (usage.anonymous, usage.shared) if usage else (0, 0)
    if gpu.accounting is Accounting.SHARED:
        return usage.anonymous, max(0, usage.shared - driver_held(gpu))
    return max(0, usage.anonymous - driver_held(gpu)), usage.shared


def pinned_shared(process: Process) -> int:
    """Pinned memory is in one place: shared memory that the driver has locked, or else pages of the driver's own."""
    gpu = process.gpu
    return min(gpu.account.pinned, own_memory(process)[1]) if gpu and gpu.pins_shared else 0


def pins_shared(process: Process) -> bool | None:
    """Which of the two it is, if NVML's figure or the process's shared memory is too small to have it."""
    if not (gpu := process.gpu) or not process.usage or not gpu.nvml_bytes:
        return None
    listed = gpu.nvml_bytes - device_bytes(gpu.account)
    shared = process.usage.shared - gpu.nvml_bytes * (gpu.accounting is Accounting.SHARED)
    in_nvml, in_shared = (size >= gpu.account.pinned * 3 / 4 for size in (listed, shared))
    return None if in_nvml == in_shared else in_shared


def other_bytes(process: Process, account: Account, unified: bool, listed_managed: bool = False) -> int:
    """What NVML counts beyond this state of the ledger. Only nvmap, in its place, lists managed memory."""
    pinned = max(0, account.pinned - pinned_shared(process)) if unified else 0
    both = device_bytes(account) + account.in_flight + pinned + account.managed * listed_managed
    return max(0, (process.gpu.nvml_bytes or 0) - both) if process.gpu else 0


def footprint(process: Process, unified: bool) -> Footprint:
    """The host RAM that the process holds, each byte once. Pages that others map too count in full."""
    gated = driver = guessed = 0
    if gpu := process.gpu:
        # NVML shows what an async free left in its pool only later, when it would look like new growth.
        spare = max(0, gpu.account.pool_spare)
        gated = gpu.account.pinned + (device_bytes(gpu.account) + spare if unified else 0)
        driver = gpu.touched.measured + (max(0, gpu.other_bytes - spare) if unified else 0)
        guessed = gpu.touched.guessed
    swapped = process.usage.swapped if process.usage else 0
    return Footprint(gated, driver, sum(own_memory(process)) - pinned_shared(process) + swapped, guessed)


def unpinned_shared(process: Process) -> int:
    """Return the shared memory that it has mapped, apart from what the driver has pinned."""
    return own_memory(process)[1] - pinned_shared(process)


def duplicate_shared(process: Process) -> int:
    """Return how much of that is counted for other processes."""
    return min(process.duplicates.shared, unpinned_shared(process))


def without_duplicates(held: Footprint, process: Process) -> Footprint:
    """Take off the pages that are counted for other processes, so that footprints can be added up."""
    duplicates = process.duplicates.anonymous + duplicate_shared(process)
    return held._replace(anonymous=max(0, held.anonymous - duplicates))


def inherited_by(fork: Process, parent: Process) -> Duplicates:
    """Estimate the duplicates of a fork that has not been measured: all that it can have from its parent.

    fork() copies no page table of a shared mapping, so those pages join its counters only as it touches them.
    """
    if not fork.usage or not parent.usage:
        return Duplicates()
    anonymous = min(own_memory(fork)[0] + fork.usage.swapped, own_memory(parent)[0] + parent.usage.swapped)
    return Duplicates(anonymous, unpinned_shared(parent))


def duplicates_of(process: Process, share: Share) -> Duplicates:
    """Return what its counters have beyond its proportional share, apart from the driver's pages."""
    anonymous = share.usage.anonymous + share.usage.swapped - share.anonymous
    shared = share.usage.shared - share.shared
    if process.gpu and process.gpu.accounting is Accounting.ANONYMOUS:
        anonymous -= driver_held(process.gpu)
    if process.gpu and process.gpu.accounting is Accounting.SHARED:
        shared -= driver_held(process.gpu)
    return Duplicates(max(0, anonymous), max(0, shared))


def charge_to_eldest(duplicates: list[int]) -> list[int]:
    """Move shared pages from the workers' accounts to their parent's, which is listed before them. The sum stays.

    A worker then counts for what its end would free, so the job's size stays right as workers come and go.
    """
    if not any(duplicates):
        return duplicates
    largest = max(duplicates)
    eldest = next(index for index, size in enumerate(duplicates) if 2 * size >= largest)
    others = sum(duplicates) - duplicates[eldest]
    # A process's share of a page is at most half, and so no more than its duplicates.
    moved = min(duplicates[eldest], others)
    if not moved:
        return duplicates
    charged = [size + moved * size // others for size in duplicates]
    charged[eldest] = duplicates[eldest] - moved
    return charged


def unnamed_part(process: Process, unified: bool) -> int:
    """How much of its footprint is under no field of /proc/meminfo."""
    held = footprint(process, unified)
    return held.total - held.anonymous - pinned_shared(process)


def unswappable(process: Process) -> int:
    """Its pages that are on the kernel's lists for swapping, and yet cannot go."""
    barred = process.placement and not process.placement.may_swap
    own = sum(own_memory(process)) - process.usage.locked if barred and process.usage else 0
    return max(own - process.duplicates.anonymous - duplicate_shared(process), pinned_shared(process))


def uncharged_by_probes(process: Process) -> int:
    """What limits count beside the probed calls. A pool's spare is left out: the next call may be served from it."""
    gpu = process.gpu
    return max(0, gpu.other_bytes - max(0, gpu.account.pool_spare)) + gpu.touched.measured if gpu else 0


def accounting_of(reading: Reading, held: int) -> Accounting:
    """Which counter has `held` bytes that none of the process's own mappings explains."""
    own, sides = reading.resident, (reading.before, reading.after)
    extra = {
        Accounting.ANONYMOUS: min(usage.anonymous for usage in sides) - own.own_anonymous,
        Accounting.SHARED: min(min(u.shared, u.shared + u.file - own.own_mapped - own.managed) for u in sides),
    }
    most = max(extra, key=extra.__getitem__)
    return most if extra[most] >= held * 3 / 4 else Accounting.NONE
