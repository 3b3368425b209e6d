"""`status`: show where the memory is."""

import argparse
import sys
from collections.abc import Iterator

from watchdogd import NAME
from watchdogd.base.text import printable
from watchdogd.base.units import format_duration, format_room, format_size
from watchdogd.base.users import user_name
from watchdogd.commands.options import add_json, add_user
from watchdogd.commands.render import breakdown_rows, describe_limit, gpus_of, place_of, print_json, print_table, rate
from watchdogd.config import Config
from watchdogd.host.sensors.cgroups import without_place
from watchdogd.protocol.control import NoDaemon, ask_status
from watchdogd.protocol.status import DeviceStatus, GuaranteeStatus, ProcessStatus, RoomStatus, Status

# The exit status of `status --json` that tells a missing daemon from other failures. systemctl uses the same.
EXIT_NO_DAEMON = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_user(parser)
    add_json(parser)
    parser.epilog = f"With --json, the exit status is {EXIT_NO_DAEMON} if no daemon is running."


def run(arguments: argparse.Namespace, config: Config) -> int:
    try:
        status = only_user(ask_status(config.runtime_dir), arguments.uid)
    except NoDaemon as error:
        if not arguments.json:
            raise
        print(f"{NAME}: {printable(str(error))}", file=sys.stderr)
        return EXIT_NO_DAEMON
    if arguments.json:
        print_json(status)
    else:
        _print_status(status, is_one_user=arguments.uid is not None)
    return 0


def _print_status(status: Status, is_one_user: bool) -> None:
    print(headline(status))
    if room := status["room"]:
        print(printable(_describe_room(status, room)))
    print()
    print_table(("RAM", ">SIZE", ">SHARE"), breakdown_rows(status["host"]["breakdown"]))
    print()
    if status["processes"]:
        _print_processes(status)
    elif is_one_user:
        print("No process of this user is using a GPU.")
    else:
        print("No process is using a GPU.")
    if status["users"]:
        print()
        _print_users(status)
    if status["waiting"]:
        print()
        _print_waiting(status)
    if notes := list(_notes(status)):
        print()
        for note in notes:
            print(printable(note))


def only_user(status: Status, uid: int | None) -> Status:
    """Keep only one user's processes and jobs, or with None everyone's. The host's own figures stay whole."""
    if uid is None:
        return status
    shown = status.copy()
    shown["processes"] = [process for process in status["processes"] if process["uid"] == uid]
    roots = {process["job"] for process in shown["processes"]}
    shown["jobs"] = [job for job in status["jobs"] if job["uid"] == uid or job["pid"] in roots]
    shown["users"] = [user for user in status["users"] if user["uid"] == uid]
    shown["waiting"] = [waiter for waiter in status["waiting"] if waiter["uid"] == uid]
    room = status["room"]
    if room and room["uid"] != uid:
        shown["room"] = None  # the daemon worked it out for whoever asked
    return shown


def headline(status: Status) -> str:
    """Sum up the host's memory and the daemon's state in one line."""
    host = status["host"]
    if status["dry_run"]:
        state = "dry run"
    elif status["paused"]:
        state = "paused"
    elif status["gate"]["armed"]:
        state = "gate armed"
    else:
        state = "no gate"
    return (
        f"{format_size(host['available_bytes'])} of {format_size(host['total_bytes'])} available, "
        f"reserve {format_size(host['reserve_bytes'])}, {host['memory_model']} memory, {state}"
    )


def discrete_gpus(status: Status) -> list[DeviceStatus]:
    """List the GPUs that have memory of their own, and whose size is known."""
    if status["host"]["memory_model"] != "discrete":
        return []
    return [gpu for gpu in status["nvml"]["devices"] if gpu["total_bytes"]]


def gpu_outlook(gpu: DeviceStatus) -> str:
    """Say which job is filling a GPU and how soon, or return an empty string."""
    seconds = gpu["seconds_to_exhaustion"]
    if seconds is None:
        return ""
    return f"Job {gpu['growing_job']} fills it in {format_duration(seconds)}."


def _describe_room(status: Status, room: RoomStatus) -> str:
    source = "host" if status["host"]["memory_model"] == "unified" else "emptiest GPU"
    text = f"You can allocate {format_room(room['bytes'])} now, "
    if room["limit"]:
        text += f"what is left of {describe_limit(room['limit'])}."
        text += f" The {source} has {format_room(room['free_bytes'])} to give."
    else:
        beside = " beside what is guaranteed" if room["others_guarantees_bytes"] else ""
        text += f"all that the {source} has to give{beside}."
    process_limit = room["process_limit_bytes"]
    if process_limit and process_limit < room["bytes"]:
        text += f" One process may have {format_room(process_limit)}."
    if status["dry_run"]:
        text += " Nothing is refused in a dry run."
    elif status["paused"]:
        text += " Nothing is refused in a pause."
    return text


def _print_processes(status: Status) -> None:
    columns = [">PID", "NAME", "USER", ">JOB", ">GPU", "ON", ">GROWTH", ">AGE", ">IDLE", "UNIT"]
    if not discrete_gpus(status):
        columns.remove("ON")
    rows = []
    for process in status["processes"]:
        cells = _process_cells(process)
        rows.append([cells[column.lstrip(">")] for column in columns])
    print_table(columns, rows)


def _process_cells(process: ProcessStatus) -> dict[str, object]:
    name = without_place(process["title"], process)
    if process["protected"]:
        name += " (protected)"
    size = format_size(process["gpu_bytes"])
    if not process["exact"]:
        size += "+"
    return {
        "PID": process["pid"],
        "NAME": name,
        "USER": process["user"],
        "JOB": process["job"],
        "GPU": size,
        "ON": gpus_of(process) or None,
        "GROWTH": rate(process["growth_bytes_per_s"]),
        "AGE": format_duration(process["age_s"]),
        "IDLE": _idleness(process["idle_s"]),
        "UNIT": place_of(process),
    }


def _idleness(idle_s: int | None) -> str | None:
    if idle_s is None:
        return None
    return format_duration(idle_s) if idle_s else "busy"


def _print_users(status: Status) -> None:
    rows = [
        (user["user"], user["jobs"], format_size(user["gpu_bytes"]), format_size(user["host_bytes"]))
        for user in status["users"]
    ]
    print_table(("USER", ">JOBS", ">GPU", ">RAM"), rows)


def _print_waiting(status: Status) -> None:
    rows = []
    for waiter in status["waiting"]:
        who = (waiter["program"], waiter["pid"], user_name(waiter["uid"]))
        short = format_size(waiter["short_bytes"]) if waiter["short_bytes"] else None
        rows.append((*who, format_size(waiter["size_bytes"]), short, format_duration(waiter["waited_s"])))
    print_table(("WAITING", ">PID", "USER", ">NEEDS", ">SHORT", ">FOR"), rows)


def describe_guarantee(guarantee: GuaranteeStatus) -> str:
    used = f"{format_size(guarantee['used_bytes'])} of {format_size(guarantee['size_bytes'])} used"
    return f"Guarantee for {guarantee['name']}: {used}."


def _notes(status: Status) -> Iterator[str]:
    """Yield the lines that follow the tables."""
    for process in status["processes"]:
        yield from _process_notes(process)
    for job in status["jobs"]:
        if job["pid"] in status["paused_jobs"]:
            yield f"Job {job['pid']} ({job['title']}) is paused while the host is short. See `{NAME} show`."
            continue
        seconds = job["seconds_to_exhaustion"]
        if seconds is not None:
            yield f"Job {job['pid']} ({job['title']}) reaches the reserve in {format_duration(seconds)} at this rate."
    host = status["host"]
    if host["cma_free_bytes"]:
        yield f"Another {format_size(host['cma_free_bytes'])} is free in the CMA area, which the GPU cannot use."
    if host["arc_bytes"]:
        yield f"Another {format_size(host['arc_bytes'])} could come from ZFS's ARC."
    if host["swap_room_bytes"]:
        yield f"Another {format_size(host['swap_room_bytes'])} could go to swap."
    for gpu in discrete_gpus(status):
        used = f"{format_size(gpu['used_bytes'] or 0)} of {format_size(gpu['total_bytes'] or 0)} used"
        yield f"GPU {gpu['index']} ({gpu['name']}): {used}. {gpu_outlook(gpu)}".rstrip()
    for limit in status["gate"]["limits"]:
        used = f"{format_size(limit['used_bytes'])} of {format_size(limit['limit_bytes'])} used"
        yield f"Limit on {limit['title']}: {used}."
    yield from map(describe_guarantee, status["gate"]["guarantees"])
    yield from status["missing"].values()


def _process_notes(process: ProcessStatus) -> Iterator[str]:
    """Split a process's GPU memory by kind, and by what torch knows of it."""
    kinds = []
    for kind, size in process["kinds"].items():
        if not size:
            continue
        text = f"{kind} {format_size(size)}"
        if kind == "managed":
            text += f" ({format_size(process['managed_resident_bytes'])} touched)"
        kinds.append(text)
    if kinds:
        yield f"{process['pid']}: {', '.join(kinds)}"
    if torch := process["torch"]:
        yield (
            f"{process['pid']}: torch's tensors {format_size(torch['tensors_bytes'])}, "
            f"torch's cache {format_size(torch['cache_bytes'])}, outside torch {format_size(torch['outside_bytes'])}"
        )
