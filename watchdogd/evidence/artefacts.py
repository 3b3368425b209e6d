"""Reading an incident's artefacts back. Their content is the worker's, and so untrusted."""

from pathlib import Path

import msgspec

from watchdogd.evidence.incidents import Incident, Line
from watchdogd.text import decode, printable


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
            printable(site.source[:256]),
            site.bytes,
        )
        for site in sites
        if 0 <= site.line < 1 << 31 and 0 <= (site.bytes or 0) < 1 << 63
    ]


def call_sites(folder: Path) -> list[Line]:
    path = folder / "summary.json"
    return parse_sites(path.read_bytes()) if path.exists() else []


def text_artefacts(folder: Path, incident: Incident) -> dict[str, str]:
    paths = (folder / Path(artefact.name).name for artefact in incident.artefacts if artefact.name.endswith(".txt"))
    return {path.name: printable(decode(path.read_bytes()), keep="\n\t") for path in paths if path.exists()}
