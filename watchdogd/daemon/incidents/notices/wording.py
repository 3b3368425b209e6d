"""An incident in a few lines, for whoever ran the job."""

import shlex
from pathlib import Path

from watchdogd import NAME
from watchdogd.base.text import printable
from watchdogd.config import Config
from watchdogd.evidence.incidents import Incident

_LINE_BYTES = 900  # so that its lines are one atomic write to a pipe


def where_to_look(record: Incident, state_dir: Path, is_stored: bool) -> str:
    """Name the incident only if it is stored. A full disk may never take it, and its id may then go to another."""
    flags = []
    if state_dir != Config.state_dir:
        flags.append(f"--state-dir={state_dir}")
    if is_stored:
        return f"For the stacks and who held the memory, run `{shlex.join([NAME, 'show', record.id, *flags])}`."
    return f"The stacks and who held the memory are not stored so far. See `{shlex.join([NAME, 'incidents', *flags])}`."


def notice(record: Incident, state_dir: Path, is_stored: bool) -> str:
    """Its source text is blanked, since logs are shared and a server may send torch's error to its clients."""
    lines = (
        f"{record.kind}: {record.summary}",
        record.for_others().story().removeprefix(record.summary).strip(),
        where_to_look(record, state_dir, is_stored),
    )
    clipped = (printable(line).encode()[:_LINE_BYTES].decode(errors="ignore") for line in lines if line)
    return "\n".join(f"{NAME}: {line}" for line in clipped)
