import argparse

from watchdogd.base.text import printable
from watchdogd.base.units import format_duration, format_room, format_size
from watchdogd.commands.options import add_json, add_user
from watchdogd.commands.render import (
    age,
    breakdown_rows,
    gpus_of,
    idleness,
    limit_of,
    place_of,
    print_json,
    print_table,
    rate,
    title_of,
)
from watchdogd.config import Config
from watchdogd.host.place_title import place_title
from watchdogd.protocol.control import ask_status
from watchdogd.protocol.status import DeviceStatus, ProcessStatus, Status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_user(parser)
    add_json(parser)


def run(arguments: argparse.Namespace, config: Config) -> None:
    status = only_user(ask_status(config.runtime_dir), arguments.uid)
    if arguments.json:
        return print_json(status)
    print(headline(status), *_room(status), sep="\n", end="\n\n")
    print_table(("RAM", ">SIZE", ">SHARE"), breakdown_rows(status["host"]["breakdown"]))
    print()
    if status["processes"]:
        on = bool(discrete_gpus(status))
        columns = (">PID", "NAME", "USER", ">JOB", ">GPU", *["ON"] * on, ">GROWTH", ">AGE", ">IDLE", "UNIT")
        print_table(columns, (_row(process, on) for process in status["processes"]))
    else:
        print(f"No process{' of this user' * (arguments.uid is not None)} is using a GPU.")
    if users := status.get("users"):
        print()
        rows = ((u["user"], u["jobs"], format_size(u["gpu_bytes"]), format_size(u["host_bytes"])) for u in users)
        print_table(("USER", ">JOBS", ">GPU", ">RAM"), rows)
    if notes := [note for process in status["processes"] for note in _notes(process)] + _other_notes(status):
        print("", *map(printable, notes), sep="\n")
    return None


def only_user(status: Status, uid: int | None) -> Status:
    """The host's own figures stay whole."""
    if uid is None:
        return status
    shown = status.copy()
    shown["processes"] = [process for process in status["processes"] if process["uid"] == uid]
    roots = {process["job"] for process in shown["processes"]}
    shown["jobs"] = [job for job in status["jobs"] if job["uid"] == uid or job["pid"] in roots]
    shown["users"] = [user for user in status.get("users", ()) if user["uid"] == uid]
    if (room := status.get("room")) and room["uid"] != uid:
        shown["room"] = None  # it is the asker's
    return shown


def headline(status: Status) -> str:
    host = status["host"]
    state = "gate armed" if status["gate"]["armed"] else "no gate"
    if status["dry_run"] or status["paused"]:
        state = "dry run" if status["dry_run"] else "paused"
    return (
        f"{format_size(host['available_bytes'])} of {format_size(host['total_bytes'])} available, "
        f"reserve {format_size(host['reserve_bytes'])}, {host['memory_model']} memory, {state}"
    )


def _room(status: Status) -> list[str]:
    if not (room := status.get("room")):
        return []
    source = "the host" if status["host"]["memory_model"] == "unified" else "the emptiest GPU"
    why = f"all that {source} has to give"
    if room["limit"]:
        why = f"what is left of {limit_of(room['limit'])}. T{source[1:]} has {format_room(room['free_bytes'])} to give"
    most = room["process_limit_bytes"]
    each = f" One process may have {format_room(most)}." if most and most < room["bytes"] else ""
    off = f" Nothing is refused in a {'dry run' if status['dry_run'] else 'pause'}." * bool(
        status["dry_run"] or status["paused"]
    )
    return [printable(f"You can allocate {format_room(room['bytes'])} now, {why}.{each}{off}")]


def discrete_gpus(status: Status) -> list[DeviceStatus]:
    discrete = status["host"]["memory_model"] == "discrete"
    return [gpu for gpu in status["nvml"]["devices"] if discrete and gpu["total_bytes"]]


def gpu_outlook(gpu: DeviceStatus) -> str:
    seconds = gpu.get("seconds_to_exhaustion")
    return "" if seconds is None else f"Job {gpu['growing_job']} fills it in {format_duration(seconds)}."


def _row(process: ProcessStatus, on: bool) -> tuple[object, ...]:
    size = format_size(process["gpu_bytes"]) + "+" * (not process["exact"])
    name = title_of(process).removesuffix(f" in {place_title(process)}")  # which has a column
    if process["protected"]:
        name += " (protected)"
    return (
        process["pid"],
        name,
        process["user"],
        process["job"],
        size,
        *[gpus_of(process) or None] * on,
        rate(process["growth_bytes_per_s"]),
        age(process.get("age_s")),
        idleness(process.get("idle_s")),
        place_of(process),
    )


def _notes(process: ProcessStatus) -> list[str]:
    touched = {"managed": f" ({format_size(process['managed_resident_bytes'])} touched)"}
    sizes = ((kind, size) for kind, size in process["kinds"].items() if size)
    kinds = ", ".join(f"{kind} {format_size(size)}{touched.get(kind, '')}" for kind, size in sizes)
    notes = [f"{process['pid']}: {kinds}"] if kinds else []
    if torch := process["torch"]:
        tensors, cache, outside = (format_size(torch[f"{part}_bytes"]) for part in ("tensors", "cache", "outside"))
        notes.append(f"{process['pid']}: torch's tensors {tensors}, torch's cache {cache}, outside torch {outside}")
    return notes


def _other_notes(status: Status) -> list[str]:
    notes = [
        f"Job {job['pid']} ({title_of(job)}) reaches the reserve in {format_duration(seconds)} at this rate."
        for job in status["jobs"]
        if (seconds := job["seconds_to_exhaustion"]) is not None
    ]
    if cma := status["host"].get("cma_free_bytes"):
        notes.append(f"Another {format_size(cma)} is free in the CMA area, which the GPU cannot use.")
    if arc := status["host"].get("arc_bytes"):
        notes.append(f"Another {format_size(arc)} could come from ZFS's ARC.")
    if swap := status["host"].get("swap_room_bytes"):
        notes.append(f"Another {format_size(swap)} could go to swap.")
    for gpu in discrete_gpus(status):
        used = f"{format_size(gpu['used_bytes'] or 0)} of {format_size(gpu['total_bytes'] or 0)} used"
        notes.append(f"GPU {gpu['index']} ({gpu['name']}): {used}. {gpu_outlook(gpu)}".rstrip())
    notes += [
        f"Limit on {title_of(limit)}: {format_size(limit['used_bytes'])} of {format_size(limit['limit_bytes'])} used."
        for limit in status["gate"]["limits"]
    ]
    return notes + list(status["missing"].values())
