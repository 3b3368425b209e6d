"""How much of each managed range has been touched. No call tells, so it is measured, or failing that guessed.

Touched pages count in RssFile, but so does any mapped file. A change there is believed as far as the host's
unexplained memory has moved with it, and smaps, which is exact but slow, sets it right from time to time.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from watchdogd.host.attribution import driver_bytes, unnamed_bytes
from watchdogd.host.model import GpuUse, Process, Touched
from watchdogd.host.sensors.smaps import Reading

_RECENT_S = 60.0


class Baseline(NamedTuple):
    """The last estimate's figures, from which the next measures the change."""

    unnamed: int  # without `others`
    others: int  # the driver's memory that is not managed
    touched: int


def holders_of(processes: Collection[Process]) -> dict[Process, GpuUse]:
    return {p: gpu for p in processes if (gpu := p.gpu) and (gpu.account.managed or gpu.touched.total)}


def _between(low: int, value: int, high: int) -> int:
    return max(low, min(value, high))


def confirm(gpu: GpuUse, file_now: int, reading: Reading) -> Touched:
    """The figures after a reading of smaps. Pages touched while it was taken leave a doubt, and keep the benefit."""
    found = reading.resident.managed
    low, high = sorted(found + file_now - usage.file for usage in (reading.before, reading.after))
    measured = _between(low, gpu.touched.measured, high)
    return gpu.touched._replace(
        measured=_between(0, measured, gpu.account.managed), confirmed=found, other_files=file_now - measured
    )


def estimate(
    now: float,
    last: Baseline | None,
    processes: Collection[Process],
    meminfo: Mapping[str, int],
    unified: bool,
    may_guess: bool = True,
) -> tuple[Baseline | None, dict[Process, Touched]]:
    """The next baseline, and the figures of each process that it can tell."""
    if any(process.gpu and process.gpu.account.in_flight for process in processes):
        return last, {}  # its pages are in meminfo and not yet in the ledger
    holders = holders_of(processes)
    others = driver_bytes(processes, unified) - sum(gpu.touched.total for gpu in holders.values())
    unnamed = unnamed_bytes(meminfo) - others
    touched = {process: _within_range(gpu, may_guess) for process, gpu in holders.items()}
    if last:
        change = unnamed - last.unnamed - (sum(each.total for each in touched.values()) - last.touched)
        for process, gpu in holders.items():
            known = touched[process]
            if process.usage and known.other_files is not None:
                claim = _between(0, process.usage.file - known.other_files, gpu.account.managed - known.guessed)
                step = sorted((0, claim - known.measured, change))[1]
                touched[process], change = known._replace(measured=known.measured + step), change - step
        # What another kind has just freed may sit in the driver's pools.
        change -= _between(0, last.others - others, max(0, change))
        touched |= _guess(now, change, holders, touched) if may_guess else {}
    return Baseline(unnamed, others, sum(each.total for each in touched.values())), touched


def _within_range(gpu: GpuUse, may_guess: bool) -> Touched:
    measured = min(gpu.touched.measured, gpu.account.managed)
    return gpu.touched._replace(
        measured=measured, guessed=min(gpu.touched.guessed * may_guess, gpu.account.managed - measured)
    )


def _guess(
    now: float, change: int, holders: Mapping[Process, GpuUse], touched: Mapping[Process, Touched]
) -> dict[Process, Touched]:
    """Gives growth to a job only where no other could have caused it: a wrong guess could end a healthy one."""
    if change > 0:
        holders = {process: gpu for process, gpu in holders.items() if touched[process].total < gpu.account.managed}
        if len({process.job for process in holders}) > 1:
            holders = {process: gpu for process, gpu in holders.items() if now - gpu.managed_at < _RECENT_S}
        if len({process.job for process in holders}) > 1:
            return {}
    guesses = {}
    for process, gpu in holders.items():
        known = touched[process]
        guessed = _between(0, known.guessed + change, gpu.account.managed - known.measured)
        guesses[process], change = known._replace(guessed=guessed), change - (guessed - known.guessed)
    return guesses
