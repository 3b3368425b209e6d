"""When a watch's probes are in the job, and when the watch has seen enough.

A trap takes about a microsecond even if its block is not sampled, which slows a host-bound loop by 7 % or more. So
the busy probes are taken out whenever they have used their share of the time.
"""

import enum
from collections.abc import Collection
from typing import NamedTuple

from watchdogd.daemon.leaks.balance_rules import Books
from watchdogd.daemon.leaks.layer_rules import ON_DEMAND, Layer
from watchdogd.evidence.leaks import ENOUGH_ROUNDS

# Of the time, for which the probes may run in a process. The whole delay is twice that, by benchmarks/leaks.py.
_SHARE = 0.02
_FIRST_CREDIT_S = 0.06
_LEAST_CREDIT_S = 0.06  # to put probes back in. With less they would hardly see a round.
_MOST_LOAN_S = 2.5
_LEAST_SEARCH_S = 0.7  # even in a short watch, which would otherwise find nothing
_LEAST_CPU_SHARE = 0.3  # a job that mostly sleeps waits longer to be woken than to be given more time

# How long a watch goes on at least, by what it has to say. Each allows for an outer loop that is slower than the last.
FOR_A_LEAK_S = 6.0
_FOR_NO_LEAK_S = 10.0
_FOR_NO_LOOP_S = 30.0


class Need(enum.Enum):
    """What a layer's probes are wanted for."""

    NOTHING = enum.auto()
    LOOKOUT = enum.auto()
    SEARCH = enum.auto()  # for the line behind measured growth


class Spent(NamedTuple):
    """What a watch has so far cost one process."""

    cost_s: float  # of CPU time, in all probes
    elapsed_s: float
    longest_s: float  # that the watch may take
    cpu_share: float = 1  # below 1 on a host that is short of CPUs, where the same work delays it for longer


def need_of(layer: Layer, books: Books) -> Need:
    """Tell what a layer can add to one process's books."""
    is_growing = books.measured.trend.is_rising
    is_sure = books.is_explained and all(leak.is_sure for leak in books.leaks)
    if is_growing and not books.explained_at[layer]:
        return Need.LOOKOUT if is_sure else Need.SEARCH
    return Need.NOTHING if layer in ON_DEMAND else Need.LOOKOUT


def should_probe(need: Need, is_probing: bool, spent: Spent) -> bool:
    """Tell whether a layer's probes should be in a process.

    A search must see several rounds in a row, so it may borrow the share of the time that the watch has left.
    """
    if need is Need.NOTHING:
        return False
    allowed_s = _FIRST_CREDIT_S + _SHARE * spent.elapsed_s
    if need is Need.SEARCH:
        loan_s = min(_SHARE * (spent.longest_s - spent.elapsed_s), _MOST_LOAN_S)
        allowed_s = max(allowed_s + loan_s, _LEAST_SEARCH_S)
    credit_s = allowed_s * max(spent.cpu_share, _LEAST_CPU_SHARE) - spent.cost_s
    if is_probing:
        return credit_s > 0
    return credit_s >= _LEAST_CREDIT_S


def has_seen_enough(all_books: Collection[Books], rounds: int, is_all_judged: bool, elapsed_s: float) -> bool:
    """Tell whether watching for longer is unlikely to change the result.

    `is_all_judged` once each process has been watched for a while.
    """
    growing = [books for books in all_books if not books.measured.is_settled]
    if not growing:
        if 0 < rounds < ENOUGH_ROUNDS:
            return False  # its loop is slow
        return elapsed_s >= (_FOR_NO_LEAK_S if rounds and is_all_judged else _FOR_NO_LOOP_S)
    # The largest growth decides. Any job's RSS creeps a little beside it.
    largest = max(growing, key=lambda books: books.measured.grown_bytes)
    # Growth with no line gets all the time that there is, since a heap that fragments may take a minute to settle.
    return largest.is_explained and any(leak.is_sure for leak in largest.leaks) and elapsed_s >= FOR_A_LEAK_S
