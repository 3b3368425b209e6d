"""Why a process or its memory is still there after `reap`, and what to do about it."""

from typing import NamedTuple

from watchdogd.base import proc
from watchdogd.base.files import read_or_empty


class Cause(NamedTuple):
    code: str  # for --json
    text: str
    remedy: str


ANCESTOR = Cause("ancestor", "this command runs under it", "Run reap before it starts, or from outside it.")
PROTECTED = Cause("protected", "it is protected", "Stop it yourself, or raise --clean-below.")
OUT_OF_SCOPE = Cause("out_of_scope", "it is outside --only-under", "Stop it yourself, or widen --only-under.")
NAMESPACE = Cause("namespace", "it is in another namespace or container", "Run reap there, or stop that container.")
PERMISSION = Cause("permission", "there is no permission to signal it", "Run reap as its owner or as root.")
UNINTERRUPTIBLE = Cause(
    "uninterruptible",
    "it is in uninterruptible sleep, so SIGKILL is pending",
    "See dmesg and its /proc/PID/stack. If the driver never returns, reboot.",
)
EXITING = Cause("exiting", "it has not finished exiting", "Raise --timeout.")
RESTARTED = Cause("restarted", "it started after the last round", "Name whatever starts it with --orchestrator.")
DEAD = Cause(
    "dead",
    "it is dead, or not of this PID namespace, but NVML still lists it",
    "Find who has its descriptors with `fuser -v /dev/nvidia*` on the host. If nobody does, reset the GPU.",
)
UNLISTED = Cause(
    "unlisted",
    "no process that is visible here holds it",
    "Look for another container's job with nvidia-smi on the host. If there is none, reset the GPU.",
)
DRIVER = Cause(
    "driver",
    "the driver holds it, in its page pools or for a process in another namespace",
    "Run reap as root on the host, which empties the pools, and look there for another container's job.",
)


def mps(problem: str) -> Cause:
    text = f"it shares an MPS server, and a signal could break the other clients ({problem})"
    return Cause("mps", text, "Stop the other clients, or restart MPS.")


def unmeasured(problem: str) -> Cause:
    return Cause("unmeasured", f"NVML gives no figure for it ({problem})", "Check that nvidia-smi works.")


def after_kill(stat: proc.Stat) -> Cause:
    """Find out why a process that was signalled is still there."""
    for tid in proc.threads(stat.pid):
        thread = proc.parse_stat(read_or_empty(f"/proc/{stat.pid}/task/{tid}/stat"))
        if thread and thread.state == "D":
            return UNINTERRUPTIBLE
    return EXITING
