"""Looks once at each earlier boot, and files a post-mortem for those that ended uncleanly."""

import contextlib
import logging
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from watchdogd.base.files import read_or_empty
from watchdogd.base.workers import in_thread
from watchdogd.daemon.incidents.incidents import Incidents
from watchdogd.evidence import history

if TYPE_CHECKING:
    from watchdogd.daemon.blackbox.postmortem import DraftPostmortem

_THREAD = "postmortem"
log = logging.getLogger(__name__)


async def examine(incidents: Incidents, state_dir: Path, boot_id: str, by_watchdog: bool) -> None:
    """Examine the boots before `boot_id`. `by_watchdog` says that the hardware watchdog ended the last of them."""
    # Incidents are pruned, so they alone cannot say which boots were looked at.
    mark = history.history_dir(state_dir) / "examined"
    try:
        boots = await in_thread(_THREAD, partial(_unexamined, state_dir, boot_id, mark))
        for boot in boots:
            was_reset = by_watchdog and boot == boots[-1]
            draft = await in_thread(_THREAD, partial(_draft, state_dir, boot, was_reset))
            if draft and not await incidents.file_finished(draft.incident, draft.files):
                return  # the next start tries again
            with contextlib.suppress(OSError):
                await in_thread(_THREAD, partial(mark.write_text, f"{boot.id}\n"))
    except OSError as error:
        log.warning(f"Cannot read {mark.parent} ({error.strerror}), so there is no post-mortem.")


def _unexamined(state_dir: Path, boot_id: str, mark: Path) -> list[history.Boot]:
    """List the earlier boots that came after the one named in the file `mark`."""
    earlier = [boot for boot in history.boots(state_dir) if boot.id != boot_id]
    last_examined = read_or_empty(str(mark)).strip()
    for index, boot in enumerate(earlier):
        if boot.id.encode() == last_examined:
            return earlier[index + 1 :]
    return earlier


def _draft(state_dir: Path, boot: history.Boot, by_watchdog: bool) -> "DraftPostmortem | None":
    from watchdogd.daemon.blackbox import postmortem  # only now, since it stays in locked memory

    return postmortem.draft(state_dir, boot, by_watchdog)
