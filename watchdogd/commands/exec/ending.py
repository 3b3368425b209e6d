"""Says how the job ended, unless all went well."""

import contextlib
import os
import select
import signal
from pathlib import Path

from watchdogd.base.errors import WatchdogError
from watchdogd.commands.exec.messages import NOT_FOUND, NOT_RUNNABLE, say
from watchdogd.protocol.control import Request, ask

_ANSWER_S = 3.0
_ROOM_S = 1.0


def explain(runtime_dir: Path, status: int) -> None:
    code, cause = os.waitstatus_to_exitcode(status), ""
    with contextlib.suppress(WatchdogError, OSError):  # there may be no daemon, or an older one
        answer = ask(runtime_dir, Request("ending"), _ANSWER_S)
        # A job that succeeds has got over its refusal. But a server answers SIGTERM with status 0.
        cause = answer.get("cause", "") if code or answer.get("ended") else ""
    if not cause and code in (0, NOT_RUNNABLE, NOT_FOUND):  # whoever could not start a command has said so
        return
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    how = f"was ended by {name}" if code < 0 else f"exited with status {code}"
    if select.select([], [2], [], _ROOM_S)[1]:  # signals are blocked here, so a full pipe must not keep us
        say(f"the job {how}. {cause}".strip())
