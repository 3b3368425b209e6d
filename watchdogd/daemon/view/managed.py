"""How much of each managed range has been touched. No call tells, so it is measured, or failing that guessed.

Touched pages count in RssFile, but so does any mapped file. A change there is believed as far as the host's
unexplained memory has moved with it. smaps, which is exact but slow, corrects the estimate from time to time.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from watchdogd.host.attribution import driver_bytes, unnamed_bytes
from watchdogd.host.model import GpuUse, Process, Touched
from watchdogd.host.sensors.smaps import Reading

_RECENT_S = 60.0  # of several jobs, one that allocated a managed range this lately is taken to be filling it


class Baseline(NamedTuple):
    """The last estimate's figures, from which the next measures the change."""

    unnamed: int  # the memory that meminfo does not name, less `others`
    others: int  # the driver's memory that is not managed
    touched: int


def holders_of(processes: Collection[Process]) -> dict[Process, GpuUse]:
    """Select the processes that have managed memory, or had some at the last estimate."""
    holders = {}
    for process in processes:
        gpu = process.gpu
        if gpu and (gpu.account.managed or gpu.touched.total):
            holders[process] = gpu
    return holders


def confirm(gpu: GpuUse, file_now: int, reading: Reading) -> Touched:
    """Correct the estimate by a reading of smaps, given the process's present RssFile.

    smaps is not atomic. The old estimate is kept if it lies within the reading's range.
    """
    found = reading.resident.managed
    if_read_first = found + file_now - reading.before.file
    if_read_last = found + file_now - reading.after.file
    low, high = sorted((if_read_first, if_read_last))
    measured = _clamp(gpu.touched.measured, low, high)
    other_files = file_now - measured  # before the clamp below, since pages of a range just freed are no other file's
    return gpu.touched._replace(
        measured=_clamp(measured, 0, gpu.account.managed), confirmed=found, other_files=other_files
    )


def estimate(
    now: float,
    last: Baseline | None,
    processes: Collection[Process],
    meminfo: Mapping[str, int],
    unified: bool,
    may_guess: bool = True,
) -> tuple[Baseline | None, dict[Process, Touched]]:
    """Share out the change in unexplained memory. Return the next baseline, and each holder's touched bytes."""
    if any(process.gpu and process.gpu.account.in_flight for process in processes):
        return last, {}  # a call's pages are in meminfo, and not yet in the ledger
    holders = holders_of(processes)
    others = driver_bytes(processes, unified) - sum(gpu.touched.total for gpu in holders.values())
    unnamed = unnamed_bytes(meminfo) - others
    touched = {process: _within_range(gpu, may_guess) for process, gpu in holders.items()}
    if last:
        freed = last.touched - _total(touched)
        change = unnamed - last.unnamed + freed
        for process, gpu in holders.items():
            known = touched[process]
            step = _measured_step(process, gpu, known, change)
            touched[process] = known._replace(measured=known.measured + step)
            change -= step
        # What another kind of allocation has just freed may sit in the driver's pools.
        change -= _clamp(last.others - others, 0, max(0, change))
        if may_guess:
            touched |= _guess(now, change, holders, touched)
    return Baseline(unnamed, others, _total(touched)), touched


def _clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))


def _total(touched: Mapping[Process, Touched]) -> int:
    return sum(each.total for each in touched.values())


def _within_range(gpu: GpuUse, may_guess: bool) -> Touched:
    """Cut the last estimate down to the managed memory that the process still has."""
    measured = min(gpu.touched.measured, gpu.account.managed)
    guessed = min(gpu.touched.guessed, gpu.account.managed - measured) if may_guess else 0
    confirmed = min(gpu.touched.confirmed, measured)  # pages that have gone must not vouch for a later estimate
    return gpu.touched._replace(measured=measured, guessed=guessed, confirmed=confirmed)


def _measured_step(process: Process, gpu: GpuUse, known: Touched, change: int) -> int:
    """Return the change in the process's RssFile, as far as the host's unexplained memory has changed with it."""
    if not process.usage or known.other_files is None:
        return 0
    by_rss = _clamp(process.usage.file - known.other_files, 0, gpu.account.managed - known.guessed)
    return _clamp(by_rss - known.measured, min(0, change), max(0, change))


def _guess(
    now: float, change: int, holders: Mapping[Process, GpuUse], touched: Mapping[Process, Touched]
) -> dict[Process, Touched]:
    """Give growth to a job only where no other could have caused it, since a wrong guess could end a healthy one."""
    if change > 0:
        holders = {process: gpu for process, gpu in holders.items() if touched[process].total < gpu.account.managed}
        if _spans_jobs(holders):
            holders = {process: gpu for process, gpu in holders.items() if now - gpu.managed_at < _RECENT_S}
        if _spans_jobs(holders):
            return {}
    guesses = {}
    for process, gpu in holders.items():
        known = touched[process]
        guessed = _clamp(known.guessed + change, 0, gpu.account.managed - known.measured)
        guesses[process] = known._replace(guessed=guessed)
        change -= guessed - known.guessed
    return guesses


def _spans_jobs(processes: Collection[Process]) -> bool:
    return len({process.job for process in processes}) > 1
