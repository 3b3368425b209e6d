"""Whether a line's growth has an end in sight. Such a line still explains the growth, but is not called a leak."""

from typing import NamedTuple

from watchdogd.base.units import MIB
from watchdogd.daemon.leaks.floor_rules import FloorTrend
from watchdogd.daemon.leaks.layer_rules import Layer
from watchdogd.evidence.leaks import Bound

_ALIKE_FACTOR = 3 / 2  # by which what a load keeps may differ from what it reads
_LEAST_BUFFER_BYTES = 2 * MIB  # Python takes arenas of half of this, and then fills them
_MOST_NEW_SHARE = 0.1  # of what is filled. The rest of the job may map a little meanwhile.


class Signs(NamedTuple):
    """What a process has done besides growing."""

    read: FloorTrend = FloorTrend()  # its input, by system calls and through mapped files
    mapped: FloorTrend | None = None  # its private address space. None in a fork, which grows by copying its parent's.


def bound_of(layer: Layer, bytes_per_s: float, signs: Signs) -> Bound:
    """Tell what will end the growth of a line that keeps `bytes_per_s`, if anything is known to."""
    if layer is Layer.PAGES and signs.mapped:
        filled_bytes = bytes_per_s * (signs.mapped.end - signs.mapped.start)
        if filled_bytes >= _LEAST_BUFFER_BYTES and signs.mapped.gain < filled_bytes * _MOST_NEW_SHARE:
            return "buffer"
    slower, faster = sorted([bytes_per_s, signs.read.bytes_per_s])
    if signs.read.is_steady and faster <= slower * _ALIKE_FACTOR:
        return "input"
    return ""
