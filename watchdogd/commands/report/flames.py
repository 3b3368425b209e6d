"""A leak watch as a flame graph that hangs from its root: each frame is as wide as the bytes kept below it."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple
from xml.etree.ElementTree import Element

from watchdogd.base.units import format_size
from watchdogd.commands.report.markup import tag
from watchdogd.evidence.leaks import Watch

_NARROWEST_SHARE = 0.005  # of the whole width. A narrower frame could not be read.
_ROUNDING_PERCENT = 0.005  # taken off each width, so that rounding cannot make a row overflow


class _Stack(NamedTuple):
    """A call stack. Its frames are indexes into the watch's `frames`."""

    size_bytes: int
    undrawn: list[int]  # outermost first
    site: int  # the frame that the allocation is charged to


def flame_graph(watch: Watch) -> Element:
    stacks = []
    leaking = set()
    for site in watch.sites:
        for stack in site.stacks:
            site_frame = stack.frames[stack.own]
            stacks.append(_Stack(stack.bytes, stack.frames[::-1], site_frame))
            if site.growth_bytes_per_s:
                leaking.add(site_frame)
    total_bytes = sum(stack.size_bytes for stack in stacks)

    def row(stacks: list[_Stack], parent_bytes: int) -> Iterator[Element]:
        """Draw the next frame of each stack, and below each frame its callees."""
        for number, below in _by_next_frame(stacks).items():
            size = sum(stack.size_bytes for stack in below)
            if size < total_bytes * _NARROWEST_SHARE:
                continue
            style = ""
            if any(stack.site == number for stack in below):
                style = "leaking" if number in leaking else "site"
            frame = watch.frames[number]
            short_place = str(frame).rpartition("/")[2]
            text = f"{frame.source or frame.function} ({short_place})"
            label = tag("span", style, text, title=f"{format_size(size)}: {frame}")
            percent = size / parent_bytes * 100 - _ROUNDING_PERCENT
            yield tag("div", "", label, *row(below, size), style=f"width:{percent:.2f}%")

    return tag("div", "flames", *row(stacks, total_bytes))


def _by_next_frame(stacks: list[_Stack]) -> dict[int, list[_Stack]]:
    """Group stacks by their outermost undrawn frame, and take that frame off."""
    groups = defaultdict(list)
    for stack in stacks:
        if stack.undrawn:
            outermost, *inner = stack.undrawn
            groups[outermost].append(stack._replace(undrawn=inner))
    return groups
