"""Looks once at each earlier boot, and files a post-mortem for those that ended uncleanly."""

import contextlib
import importlib
import logging
from functools import partial
from pathlib import Path

from watchdogd.base.files import read_or_empty
from watchdogd.base.workers import in_thread
from watchdogd.daemon.incidents.incidents import Incidents
from watchdogd.evidence import history

log = logging.getLogger(__name__)


async def examine(incidents: Incidents, state_dir: Path, boot_id: str, by_watchdog: bool) -> None:
    # Incidents are pruned, so they alone cannot say which boots were looked at.
    mark = history.history_dir(state_dir) / "examined"
    off_loop = partial(in_thread, "postmortem")
    try:
        boots = await off_loop(partial(_unexamined, state_dir, boot_id, mark))
        for boot in boots:
            from watchdogd.daemon.blackbox import postmortem  # already loaded, off the loop

            draft = await off_loop(partial(postmortem.draft, state_dir, boot, by_watchdog and boot == boots[-1]))
            if draft and not await incidents.file_finished(draft.incident, draft.files):
                return  # the next start tries again
            with contextlib.suppress(OSError):
                await off_loop(partial(mark.write_text, f"{boot.id}\n"))
    except OSError as error:
        log.warning(f"Cannot read {mark.parent} ({error.strerror}), so there is no post-mortem.")


def _unexamined(state_dir: Path, boot_id: str, mark: Path) -> list[history.Boot]:
    earlier = [boot for boot in history.boots(state_dir) if boot.id != boot_id]
    done = read_or_empty(str(mark)).strip()
    if found := earlier[next((index + 1 for index, boot in enumerate(earlier) if boot.id.encode() == done), 0) :]:
        importlib.import_module("watchdogd.daemon.blackbox.postmortem")  # only now, since it stays in locked memory
    return found
