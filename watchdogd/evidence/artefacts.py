"""Reading an incident's artefacts back. Their content is the worker's, and so untrusted."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import msgspec

from watchdogd.base.masking import masked_source
from watchdogd.base.text import decode, printable
from watchdogd.evidence.incidents import Incident, Line

# Caps on what a worker may have put in its summary.
_PATH_CHARS = 512
_TEXT_CHARS = 256
_LINE_LIMIT = 1 << 31
_BYTES_LIMIT = 1 << 63


class _Summary(msgspec.Struct):
    sites: list[Line] = []


def parse_sites(summary: bytes) -> list[Line]:
    """Return the call sites in a shim's summary, made safe to print. A damaged summary has none."""
    try:
        sites = msgspec.json.decode(summary, type=_Summary).sites
    except (ValueError, RecursionError):
        return []
    return [_cleaned(site) for site in sites if _is_in_range(site)]


def _is_in_range(site: Line) -> bool:
    return 0 <= site.line < _LINE_LIMIT and 0 <= (site.bytes or 0) < _BYTES_LIMIT


def _cleaned(site: Line) -> Line:
    return Line(
        file=printable(site.file[:_PATH_CHARS]),
        line=site.line,
        function=printable(site.function[:_TEXT_CHARS]),
        source=printable(masked_source(site.source[:_TEXT_CHARS])),
        bytes=site.bytes,
        notebook=printable(site.notebook[:_PATH_CHARS]),
        cell=site.cell,
        execution_count=site.execution_count,
    )


def with_cells(summary: bytes, sites: Sequence[Line]) -> bytes:
    """Note in the summary which cells its sites are in. Their files mean nothing once the kernel has gone."""
    cells = {site.file: site for site in sites if site.notebook or site.execution_count}
    if not cells:
        return summary
    whole = msgspec.json.decode(summary)
    for site in whole["sites"]:
        if found := cells.get(site["file"]):
            site |= {"notebook": found.notebook, "cell": found.cell, "execution_count": found.execution_count}
    return msgspec.json.encode(whole)


def call_sites(folder: Path) -> list[Line]:
    return parse_sites(read_artefact(folder / "summary.json") or b"")


def text_artefacts(folder: Path, incident: Incident) -> dict[str, str]:
    """Read an incident's text files, made safe to print, by name."""
    texts = {}
    for artefact in incident.artefacts:
        name = Path(artefact.name).name
        if not name.endswith(".txt"):
            continue
        content = read_artefact(folder / name)
        if content is not None:
            texts[name] = printable(decode(content), keep="\n\t")
    return texts


def read_artefact(path: Path) -> bytes | None:
    """Read a plain file. One that is missing or unreadable must not hide the rest of its incident."""
    with contextlib.suppress(OSError):
        if path.is_file():
            return path.read_bytes()
    return None
