"""The files that only a post-mortem has."""

from pathlib import Path

from watchdogd.evidence import samples
from watchdogd.evidence.artefacts import read_artefact
from watchdogd.evidence.samples import Sample

LAST_MINUTES = f"last-minutes.v{samples.FORMAT_VERSION}"
KERNEL_LOG = "kernel-log.txt"


def last_minutes(folder: Path) -> list[Sample]:
    """Read a post-mortem's own copy of the last samples, which outlasts the recorder's."""
    return list(samples.decode(read_artefact(folder / LAST_MINUTES) or b""))
