"""What the journal kept of an earlier boot."""

import re
from typing import Annotated, NamedTuple

import msgspec

from watchdogd.base.children import ChildFailed, output_of
from watchdogd.base.text import decode, printable

_DEADLINE_S = 30.0
_SEARCHED_LINES = 5000
_KEPT_PER_KIND = 40
_JOURNAL_STOPPED = "d93fb3c9c24d451a97cea615ce59c00b"
_LINE = re.compile(r"^\[ *\d+\.\d+\] .*", re.MULTILINE)
# The first that matches counts.
KINDS = {
    "xid": re.compile(r"NVRM: Xid"),
    "no_memory": re.compile(r"NV_ERR_NO_MEMORY"),
    "driver": re.compile(r"NVRM|nvidia.uvm|nvgpu"),
    "oom": re.compile(r"[Oo]ut of memory|oom.kill|oom_reaper|page allocation failure"),
    "hang": re.compile(r"blocked for more than|(?:soft|hard) lockup|detected stall|Kernel panic|did not stop", re.I),
    "heat": re.compile(r"critical temperature|temperature above threshold", re.I),
}


class KernelLog(NamedTuple):
    lines: list[str] = []  # noqa: RUF012
    counts: dict[str, int] = {}  # noqa: RUF012
    ended_s: float | None = None  # the uptime at the journal's last entry
    shut_down: bool = False
    problem: str = ""


class _Entry(msgspec.Struct):
    uptime_us: Annotated[str, msgspec.Meta(pattern=r"^[0-9]{1,19}\Z")] = msgspec.field(name="__MONOTONIC_TIMESTAMP")
    message_id: object = msgspec.field(name="MESSAGE_ID", default=None)
    transport: object = msgspec.field(name="_TRANSPORT", default=None)


def parse_lines(data: bytes) -> tuple[list[str], dict[str, int]]:
    """The latest of each kind, so that a flood of one hides no other, and how many there were."""
    found: dict[str, list[tuple[int, str]]] = {}
    for position, line in enumerate(_LINE.findall(decode(data))):
        if kind := next((kind for kind, pattern in KINDS.items() if pattern.search(line)), None):
            found.setdefault(kind, []).append((position, line))
    kept = sorted(pair for pairs in found.values() for pair in pairs[-_KEPT_PER_KIND:])
    return [printable(line[:1000]) for _, line in kept], {kind: len(pairs) for kind, pairs in found.items()}


def parse_ending(data: bytes) -> tuple[float | None, bool]:
    """When the journal ends, and whether journald was told to stop then."""
    times, stops = [], []
    for line in data.splitlines():
        try:
            entry = msgspec.json.decode(line, type=_Entry)
        except (ValueError, RecursionError):
            continue
        times.append(int(entry.uptime_us) / 1e6)
        if (entry.message_id, entry.transport) == (_JOURNAL_STOPPED, "driver"):
            stops.append(times[-1])
    # A restart of journald logs the same message, and then goes on.
    return max(times, default=None), bool(stops) and max(stops) == max(times)


def read(boot_id: str) -> KernelLog:
    query = ["journalctl", "--quiet", "--no-pager", f"_BOOT_ID={boot_id}"]
    last = ["--lines=20", "--output=json", "--output-fields=MESSAGE_ID,_TRANSPORT"]
    kernel = ["_TRANSPORT=kernel", f"--lines={_SEARCHED_LINES}", "--output=short-monotonic", "--no-hostname"]
    try:
        ended_s, shut_down = parse_ending(output_of([*query, *last], _DEADLINE_S))
        if ended_s is None:
            return KernelLog(problem="the journal has nothing of that boot. It needs Storage=persistent")
        return KernelLog(*parse_lines(output_of([*query, *kernel], _DEADLINE_S)), ended_s, shut_down)
    except ChildFailed as error:
        return KernelLog(problem=printable(str(error)))
