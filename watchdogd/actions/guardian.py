"""A small process that releases everything when the daemon's heartbeat stops."""

import contextlib
import os
import select
import signal
import sys
import time

from watchdogd.actions.release import release_frozen, release_held
from watchdogd.kernel import layout, libc

LEASE_S = 2.5
# After the lease, so that the tracer has had its turn and the probe holds nothing new.
SILENCE_S = LEASE_S + 0.3
_SWEEP_EVERY_S = 0.2
_SWEEPS_AFTER_DEATH = 10  # a tracer that is stuck takes 1.5 s to be killed, and leaves its callers stopped


def become_helper(name: bytes) -> None:
    """Outlive the daemon's own SIGTERM: a helper leaves when the daemon's end of its channel closes."""
    libc.prctl(libc.PR_SET_NAME, name)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    with contextlib.suppress(OSError):
        libc.lock_memory()


def main(runtime_dir: str, holds_fd: int) -> None:
    become_helper(b"gpu-wd-guardian")

    def sweep(frozen_too: bool) -> None:
        if holds_fd >= 0:
            release_held(layout.holds_map(holds_fd))
        if frozen_too:
            release_frozen(runtime_dir)

    os.write(1, b"ready")
    wait_s = SILENCE_S
    while True:
        if not select.select([0], [], [], wait_s)[0]:
            sweep(True)
            wait_s = _SWEEP_EVERY_S
        elif not (beats := os.read(0, 4096)):
            break
        elif beats.endswith(b"q"):
            return sweep(True)
        else:
            wait_s = SILENCE_S
    for index in range(_SWEEPS_AFTER_DEATH):
        sweep(not index)  # later, the list may be a new daemon's
        time.sleep(_SWEEP_EVERY_S)
    return None


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
