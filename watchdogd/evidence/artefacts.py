"""Reading an incident's artefacts back. Their content is the worker's, and so untrusted."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import msgspec

from watchdogd.base.masking import masked_source
from watchdogd.base.text import decode, printable
from watchdogd.evidence.incidents import Incident, Line


class _Summary(msgspec.Struct):
    sites: list[Line] = []


def parse_sites(summary: bytes) -> list[Line]:
    try:
        sites = msgspec.json.decode(summary, type=_Summary).sites
    except (ValueError, RecursionError):
        return []
    return [
        Line(
            printable(site.file[:512]),
            site.line,
            printable(site.function[:256]),
            printable(masked_source(site.source[:256])),
            site.bytes,
            printable(site.notebook[:512]),
            site.cell,
            site.execution_count,
        )
        for site in sites
        if 0 <= site.line < 1 << 31 and 0 <= (site.bytes or 0) < 1 << 63
    ]


def with_cells(summary: bytes, sites: Sequence[Line]) -> bytes:
    """Notes in the summary which cells its sites are in. Their files mean nothing once the kernel has gone."""
    if not (cells := {site.file: site for site in sites if site.notebook or site.execution_count}):
        return summary
    whole = msgspec.json.decode(summary)
    for site in whole["sites"]:
        if found := cells.get(site["file"]):
            site |= {"notebook": found.notebook, "cell": found.cell, "execution_count": found.execution_count}
    return msgspec.json.encode(whole)


def call_sites(folder: Path) -> list[Line]:
    return parse_sites(read_artefact(folder / "summary.json") or b"")


def text_artefacts(folder: Path, incident: Incident) -> dict[str, str]:
    texts = {}
    for artefact in incident.artefacts:
        name = Path(artefact.name).name
        if name.endswith(".txt") and (content := read_artefact(folder / name)) is not None:
            texts[name] = printable(decode(content), keep="\n\t")
    return texts


def read_artefact(path: Path) -> bytes | None:
    """Read a plain file. One that is missing or unreadable must not hide the rest of its incident."""
    with contextlib.suppress(OSError):
        if path.is_file():
            return path.read_bytes()
    return None
