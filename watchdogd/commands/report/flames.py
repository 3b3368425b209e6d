"""A leak watch as a flame graph that hangs from its root: each frame is as wide as the bytes kept below it."""

from collections import defaultdict
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from watchdogd.base.units import format_size
from watchdogd.commands.report.markup import tag
from watchdogd.evidence.leaks import Watch

_NARROWEST = 0.005
Path = tuple[int, list[int], int]  # the bytes, the frames that are still to draw, and the site's own among them


def flame_graph(watch: Watch) -> Element:
    paths = [(s.bytes, s.frames[::-1], s.frames[s.own]) for site in watch.sites for s in site.stacks]
    leaking = {s.frames[s.own] for site in watch.sites for s in site.stacks if site.growth_bytes_per_s}
    total = sum(size for size, _, _ in paths)

    def row(paths: list[Path], width: int) -> Iterator[Element]:
        by_frame = defaultdict(list)
        for size, frames, own in (path for path in paths if path[1]):
            by_frame[frames[0]].append((size, frames[1:], own))
        for number, below in by_frame.items():
            if (size := sum(path[0] for path in below)) >= total * _NARROWEST:
                frame, is_site = watch.frames[number], any(own == number for _, _, own in below)
                text = f"{frame.source or frame.function} ({str(frame).rpartition('/')[2]})"
                style = "leaking" if is_site and number in leaking else "site" * is_site
                label = tag("span", style, text, title=f"{format_size(size)}: {frame}")
                yield tag("div", "", label, *row(below, size), style=f"width:{size / width * 100 - 0.005:.2f}%")

    return tag("div", "flames", *row(paths, total))
