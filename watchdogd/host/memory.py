"""The memory model: how much each kind of allocation can really take, and how much a process really holds.

A process holds its GPU memory and its own anonymous, shared and swapped pages, each byte once. Hosts differ in where
they count GPU memory, so the model works that out from each process's figures:

- Device memory is in no RSS under drivers up to 610. 615 adds it to RssShmem, and one Jetson release to RssAnon.
- Pinned memory is either shared memory that NVML leaves out, or pages of the driver's own that NVML counts.
- A managed range takes no memory until it is touched. Its pages then show in RssFile.

What is assumed here of NVIDIA's drivers comes from their source and from users' reports. It has not been seen on
hardware.
"""

from watchdogd.host.model import Accounting, Duplicates, Footprint, GpuUse, Process
from watchdogd.host.sensors.host import Level
from watchdogd.host.sensors.smaps import Reading, Share
from watchdogd.kernel.layout import Account

# A counter is taken to include an amount if it has this share of it, since the figures are read at different times.
_INCLUDED_SHARE = 3 / 4


# What the host can give.


def room_for_call(level: Level) -> int:
    """Return the RAM that the driver can take at once.

    The driver cannot use the CMA area, and may give up before ZFS's cache has shrunk, so neither counts.
    """
    return max(0, level.available - level.cma_cache)


def without_unswappable(level: Level, unswappable_bytes: int) -> Level:
    """Correct a level for pages that the kernel lists as swappable, but that cannot go to swap."""
    if not unswappable_bytes:
        return level
    return level._replace(swappable=max(0, level.swappable - unswappable_bytes))


def swap_room(level: Level) -> int:
    """Return the RAM that swapping could free. That takes both space on a disk and pages that can go there."""
    return min(level.disk_swap_free, level.swappable)


def room_for_growth(level: Level, taken: int, swappable_growth: int) -> int:
    """Return what growth that the gate cannot see may still take. Swap counts if most of what was `taken` can swap."""
    mostly_swappable = 2 * swappable_growth > taken
    if mostly_swappable:
        return level.available + swap_room(level)
    return level.available


# What one process holds.


def device_bytes(account: Account) -> int:
    """Add up the device memory in a process's ledger account, whichever call allocated it."""
    return account.device + account.pool + account.vmm


def driver_held(gpu: GpuUse) -> int:
    """Return what some drivers add to a process's RSS: the pages that they allocate for it, except managed ones."""
    held = device_bytes(gpu.account) + max(gpu.other_bytes, gpu.account.pool_spare)
    if not gpu.pins_shared:
        held += gpu.account.pinned
    return held


def own_memory(process: Process) -> tuple[int, int]:
    """Return a process's anonymous and shared bytes in RAM, without what the driver has added to either counter."""
    usage = process.usage
    if not usage:
        return 0, 0
    gpu = process.gpu
    if not gpu or gpu.accounting is Accounting.NONE:
        return usage.anonymous, usage.shared
    if gpu.accounting is Accounting.SHARED:
        return usage.anonymous, max(0, usage.shared - driver_held(gpu))
    return max(0, usage.anonymous - driver_held(gpu)), usage.shared


def pinned_shared(process: Process) -> int:
    """Return how much of a process's pinned memory is its shared memory, and not pages of the driver's own."""
    gpu = process.gpu
    if not gpu or not gpu.pins_shared:
        return 0
    _, shared = own_memory(process)
    return min(gpu.account.pinned, shared)


def unpinned_shared(process: Process) -> int:
    """Return the shared memory that a process has mapped, apart from what the driver has pinned."""
    _, shared = own_memory(process)
    return shared - pinned_shared(process)


def footprint(process: Process, unified: bool) -> Footprint:
    """Return the host RAM that a process holds, each byte once. Pages that others map too count in full."""
    own = sum(own_memory(process)) - pinned_shared(process)
    if process.usage:
        own += process.usage.swapped
    gpu = process.gpu
    if not gpu:
        return Footprint(anonymous=own)
    gated = gpu.account.pinned
    driver = gpu.touched.measured
    if unified:
        # NVML shows what an async free left in its pool only later, when it would look like new growth.
        pool_spare = max(0, gpu.account.pool_spare)
        gated += device_bytes(gpu.account) + pool_spare
        driver += max(0, gpu.other_bytes - pool_spare)
    return Footprint(gated=gated, driver=driver, anonymous=own, guessed=gpu.touched.guessed)


def unnamed_part(process: Process, unified: bool) -> int:
    """Return how much of a process's footprint is under no field of /proc/meminfo."""
    held = footprint(process, unified)
    return held.total - held.anonymous - pinned_shared(process)


def unswappable(process: Process) -> int:
    """Return a process's pages that the kernel lists as swappable, but that are pinned or in a cgroup with no swap."""
    barred_by_cgroup = 0
    if process.usage and process.placement and not process.placement.may_swap:
        # Locked pages are on no list for swapping, so the kernel has already left them out.
        barred_by_cgroup = sum(own_memory(process)) - process.usage.locked
    return max(barred_by_cgroup - _duplicate_bytes(process), pinned_shared(process))


def other_bytes(process: Process, account: Account, unified: bool, listed_managed: bool = False) -> int:
    """Return what NVML counts for a process beyond its ledger `account`, such as contexts and modules.

    Pass `listed_managed` if the figure is from a Jetson's nvmap, which unlike NVML includes managed memory.
    """
    if not process.gpu:
        return 0
    in_both = device_bytes(account) + account.in_flight
    if unified:
        in_both += max(0, account.pinned - pinned_shared(process))
    if listed_managed:
        in_both += account.managed
    listed = process.gpu.nvml_bytes or 0
    return max(0, listed - in_both)


def uncharged_by_probes(process: Process) -> int:
    """Return the GPU memory that counts against a process's limits although no probed call allocated it."""
    gpu = process.gpu
    if not gpu:
        return 0
    # What is spare in a pool is left out, since the next call may be served from it.
    pool_spare = max(0, gpu.account.pool_spare)
    return max(0, gpu.other_bytes - pool_spare) + gpu.touched.measured


# Where this host's driver counts its pages.


def pins_shared(process: Process) -> bool | None:
    """Tell whether a process's pinned memory is shared memory (True) or pages of the driver's own (False).

    Return None unless exactly one of its shared memory and NVML's figure is large enough to include it.
    """
    gpu = process.gpu
    if not gpu or not process.usage or not gpu.nvml_bytes:
        return None
    listed_beyond_device = gpu.nvml_bytes - device_bytes(gpu.account)
    shared = process.usage.shared
    if gpu.accounting is Accounting.SHARED:
        shared -= gpu.nvml_bytes
    enough = gpu.account.pinned * _INCLUDED_SHARE
    fits_in_nvml = listed_beyond_device >= enough
    fits_in_shared = shared >= enough
    if fits_in_nvml == fits_in_shared:
        return None
    return fits_in_shared


def accounting_of(reading: Reading, held: int) -> Accounting:
    """Find the RSS counter that has the driver's `held` bytes on top of what the process's own mappings explain."""
    mapped = reading.resident
    # The process runs on while smaps is read, so take each counter at its lowest.
    readings = (reading.before, reading.after)
    anonymous = min(usage.anonymous for usage in readings)
    shared = min(usage.shared for usage in readings)
    shared_and_file = min(usage.shared + usage.file for usage in readings)

    extra_anonymous = anonymous - mapped.own_anonymous
    # smaps does not tell shared memory from files, so they are compared together.
    extra_shared = min(shared, shared_and_file - mapped.own_mapped - mapped.managed)
    if max(extra_anonymous, extra_shared) < held * _INCLUDED_SHARE:
        return Accounting.NONE
    if extra_anonymous >= extra_shared:
        return Accounting.ANONYMOUS
    return Accounting.SHARED


# Pages that several processes map. They must count once, so for all but one of the processes they are duplicates.


def duplicate_shared(process: Process) -> int:
    """Return how much of a process's unpinned shared memory is counted for other processes."""
    beyond_own = max(0, unpinned_shared(process) - process.duplicates.own_shared)
    return min(process.duplicates.shared, beyond_own)


def _duplicate_bytes(process: Process) -> int:
    return process.duplicates.anonymous + duplicate_shared(process)


def without_duplicates(held: Footprint, process: Process) -> Footprint:
    """Take off the pages that are counted for other processes, so that footprints can be added up."""
    return held._replace(anonymous=max(0, held.anonymous - _duplicate_bytes(process)))


def inherited_by(fork: Process, parent: Process) -> Duplicates:
    """Estimate the duplicates of a fork that has not been measured, as all that it can have from its parent.

    fork() copies no page table of a shared mapping, so those pages join its counters only as it touches them.
    """
    if not fork.usage or not parent.usage:
        return Duplicates()
    fork_anonymous, _ = own_memory(fork)
    parent_anonymous, _ = own_memory(parent)
    anonymous = min(fork_anonymous + fork.usage.swapped, parent_anonymous + parent.usage.swapped)
    return Duplicates(anonymous, unpinned_shared(parent))


def duplicates_of(process: Process, share: Share) -> Duplicates:
    """Return what a process's counters have beyond its proportional share, apart from the driver's pages."""
    anonymous = share.usage.anonymous + share.usage.swapped - share.anonymous
    shared = share.usage.shared - share.shared
    gpu = process.gpu
    if gpu and gpu.accounting is Accounting.ANONYMOUS:
        anonymous -= driver_held(gpu)
    if gpu and gpu.accounting is Accounting.SHARED:
        shared -= driver_held(gpu)
    return Duplicates(max(0, anonymous), max(0, shared))


def with_untouched_pages(measured: Duplicates, share: Share, parent: Process) -> Duplicates:
    """Add to a fork's measured duplicates the parent's shared pages that it may touch before the next reading."""
    inherited = unpinned_shared(parent)
    if inherited <= measured.shared:
        return measured
    return measured._replace(shared=inherited, own_shared=max(0, share.usage.shared - measured.shared))


def charge_to_eldest(duplicates: list[int]) -> list[int]:
    """Charge shared pages to the parent and not to its workers. Take and return their duplicates, parents first.

    The sum stays the same. A worker then counts for what its end would free, so the job's size stays right as workers
    come and go.
    """
    if not any(duplicates):
        return duplicates
    # The parent is the first process that shares much. Those before it are wrappers.
    largest = max(duplicates)
    parent = next(index for index, size in enumerate(duplicates) if 2 * size >= largest)
    workers_total = sum(duplicates) - duplicates[parent]
    # A process's share of a page is at most half, and so no more than its duplicates.
    moved = min(duplicates[parent], workers_total)
    if not moved:
        return duplicates
    charged = [size + moved * size // workers_total for size in duplicates]
    charged[parent] = duplicates[parent] - moved
    return charged
