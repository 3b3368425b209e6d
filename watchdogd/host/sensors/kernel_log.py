"""Reads what the journal kept of an earlier boot: the kernel's lines about memory, the GPU and hangs, and its end."""

import re
from typing import Annotated, NamedTuple

import msgspec

from watchdogd.base.children import ChildFailed, output_of
from watchdogd.base.text import decode, printable

_DEADLINE_S = 30.0
_SEARCHED_LINES = 5000  # the kernel's last, since the cause of a crash is near the end
_ENDING_ENTRIES = 20
_KEPT_PER_KIND = 40
_MAX_LINE_CHARS = 1000
_JOURNAL_STOPPED = "d93fb3c9c24d451a97cea615ce59c00b"  # the id of journald's message "Journal stopped"
_LINE = re.compile(r"^\[ *\d+\.\d+\] .*", re.MULTILINE)
# A line is of the first kind that matches it.
KINDS = {
    "xid": re.compile(r"NVRM: Xid"),
    "no_memory": re.compile(r"NV_ERR_NO_MEMORY"),
    "driver": re.compile(r"NVRM|nvidia.uvm|nvgpu"),
    "oom": re.compile(r"[Oo]ut of memory|oom.kill|oom_reaper|page allocation failure"),
    "hang": re.compile(r"blocked for more than|(?:soft|hard) lockup|detected stall|Kernel panic|did not stop", re.I),
    "heat": re.compile(r"critical temperature|temperature above threshold", re.I),
}


class KernelLog(NamedTuple):
    """What the journal has of one boot, or the `problem` that kept it from being read."""

    lines: list[str] = []  # noqa: RUF012
    counts: dict[str, int] = {}  # by kind, with the lines that were not kept  # noqa: RUF012
    ended_s: float | None = None  # the uptime at the journal's last entry
    shut_down: bool = False
    problem: str = ""


class _Entry(msgspec.Struct):
    uptime_us: Annotated[str, msgspec.Meta(pattern=r"^[0-9]{1,19}\Z")] = msgspec.field(name="__MONOTONIC_TIMESTAMP")
    message_id: object = msgspec.field(name="MESSAGE_ID", default=None)
    transport: object = msgspec.field(name="_TRANSPORT", default=None)


def read(boot_id: str) -> KernelLog:
    """Ask journalctl about a boot. This can take many seconds."""
    query = ["journalctl", "--quiet", "--no-pager", f"_BOOT_ID={boot_id}"]
    ending_query = [*query, f"--lines={_ENDING_ENTRIES}", "--output=json", "--output-fields=MESSAGE_ID,_TRANSPORT"]
    kernel_query = [
        *query,
        "_TRANSPORT=kernel",
        f"--lines={_SEARCHED_LINES}",
        "--output=short-monotonic",
        "--no-hostname",
    ]
    try:
        ended_s, shut_down = parse_ending(output_of(ending_query, _DEADLINE_S))
        if ended_s is None:
            return KernelLog(problem="the journal has nothing of that boot. It needs Storage=persistent")
        lines, counts = parse_lines(output_of(kernel_query, _DEADLINE_S))
    except ChildFailed as error:
        return KernelLog(problem=printable(str(error)))
    return KernelLog(lines, counts, ended_s, shut_down)


def parse_lines(data: bytes) -> tuple[list[str], dict[str, int]]:
    """Return the latest lines of each kind, so that a flood of one hides no other, and the count of each kind."""
    lines = _LINE.findall(decode(data))
    positions_by_kind: dict[str, list[int]] = {}
    for position, line in enumerate(lines):
        if kind := _kind_of(line):
            positions_by_kind.setdefault(kind, []).append(position)

    kept_positions = []
    counts = {}
    for kind, positions in positions_by_kind.items():
        kept_positions += positions[-_KEPT_PER_KIND:]
        counts[kind] = len(positions)
    kept = [printable(lines[position][:_MAX_LINE_CHARS]) for position in sorted(kept_positions)]
    return kept, counts


def _kind_of(line: str) -> str | None:
    for kind, pattern in KINDS.items():
        if pattern.search(line):
            return kind
    return None


def parse_ending(data: bytes) -> tuple[float | None, bool]:
    """Return the uptime at the last of these JSON entries, and whether journald was told to stop then."""
    times_s = []
    stops_s = []
    for line in data.splitlines():
        try:
            entry = msgspec.json.decode(line, type=_Entry)
        except (ValueError, RecursionError):
            continue
        uptime_s = int(entry.uptime_us) / 1e6
        times_s.append(uptime_s)
        # Any program can log that id, but only journald's own messages have this transport.
        if entry.message_id == _JOURNAL_STOPPED and entry.transport == "driver":
            stops_s.append(uptime_s)
    ended_s = max(times_s, default=None)
    # A restart of journald logs the same message, but then the journal goes on.
    return ended_s, ended_s in stops_s
