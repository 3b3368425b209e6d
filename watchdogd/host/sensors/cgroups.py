"""Reads a process's cgroup, and the unit, container, pod, Slurm job and memory limit that it implies."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from watchdogd.base import proc
from watchdogd.base.files import read_or_empty
from watchdogd.base.text import decode, printable
from watchdogd.base.units import LARGEST_SIZE

# How the name ends of the unit that all of a node's Slurm jobs share, under cgroup v2 and v1.
SLURM_UNITS = ("slurmstepd.scope", "slurmd.service")

_ROOT = Path("/sys/fs/cgroup")
_DOCKER_SETTINGS = Path("/etc/docker/daemon.json")
_DOCKER_DATA_ROOT = "/var/lib/docker"
_POD_LOGS = Path("/var/log/pods")

_V2 = ""  # in /proc/PID/cgroup, the line of cgroup v2 names no controller
_UNIT_SUFFIXES = (".service", ".scope", ".slice")
_CONTAINER_ID = re.compile(r"(?:^|[/:-])([0-9a-f]{64})(?:\.scope)?(?=/|$)")
# systemd's cgroup driver writes a pod's uid with underscores. A static pod's has no separators.
_POD_UID = re.compile(r"kubepods.*?[/-]pod([0-9a-f_-]{32,36})(?:\.slice|/|$)")
# Under cgroup v2, then v1. Either may have the node's name. Slurm 26.05 has a job's SLUID in place of its number.
_SLURM_JOB = re.compile(
    r"(?:[/_]slurmstepd\.scope|/slurm(?:_[^/]+)?/uid_\d+)/(?:job_(?P<number>\d+)|(?P<sluid>s[0-9A-Z]{13}))(?:/|$)"
)
# These fields of memory.stat are added up, since memory.current has the driver's pages under only some drivers.
_UNRECLAIMABLE_FIELDS = (
    rb"(?:in)?active_anon|unevictable|kernel_stack|(?:sec_)?pagetables|percpu|sock|slab_unreclaimable|zswap"
)
_UNRECLAIMABLE_V2 = re.compile(rb"^(?:%s) (\d+)" % _UNRECLAIMABLE_FIELDS, re.MULTILINE)
_UNRECLAIMABLE_V1 = re.compile(rb"^total_(?:%s) (\d+)" % _UNRECLAIMABLE_FIELDS, re.MULTILINE)


@dataclass(frozen=True)
class Placement:
    """Where a process runs."""

    cgroup: str = "/"
    memory_cgroup: str = "/"  # differs from `cgroup` under cgroup v1
    container_name: str | None = None
    may_swap: bool = True
    slurm_job: str | None = None
    pod: str | None = None  # namespace/name

    @property
    def units(self) -> list[str]:
        """List the systemd units and slices that hold the process, outermost first."""
        return [part for part in self.cgroup.split("/") if part.endswith(_UNIT_SUFFIXES)]

    @property
    def unit(self) -> str | None:
        """Return the innermost service or scope."""
        for unit in reversed(self.units):
            if not unit.endswith(".slice"):
                return unit
        return None

    @property
    def container(self) -> str | None:
        """Return the id of the innermost container."""
        ids = _CONTAINER_ID.findall(self.cgroup)
        return ids[-1] if ids else None


@dataclass(frozen=True)
class MemoryMax:
    """A cgroup's own memory limit and use, in bytes."""

    cgroup: str
    limit: int
    charged: int  # what the kernel counts and cannot reclaim, without any of the driver's pages


def placement(pid: int) -> Placement:
    """Read where a process runs. This reads Docker's and the kubelet's files, so it can block on a disk."""
    place = parse_placement(read_or_empty(f"/proc/{pid}/task/{proc.live_thread(pid)}/cgroup"))
    name = container_name(place.container) if place.container else None
    return replace(place, container_name=name, may_swap=_may_swap(place.cgroup), pod=pod_name(place.cgroup))


def parse_placement(data: bytes) -> Placement:
    """Parse /proc/PID/cgroup. Leave out what takes other files to find."""
    paths = _paths_by_controller(data)
    cgroup = "/"
    # A host may mount both versions, and put the process in a cgroup under only one of them.
    for controller in (_V2, "name=systemd", "memory"):
        cgroup = paths.get(controller, "/")
        if cgroup != "/":
            break
    return Placement(cgroup, memory_cgroup=paths.get("memory", cgroup), slurm_job=_slurm_job(paths.values()))


def _paths_by_controller(data: bytes) -> dict[str, str]:
    paths = {}
    for line in decode(data).split("\n"):
        if line.count(":") >= 2:
            _, controller, path = line.split(":", 2)
            paths[controller] = path
    return paths


def _slurm_job(paths: Iterable[str]) -> str | None:
    """Find a Slurm job's id in any of a process's cgroups. Under v1, Slurm's plugins decide which ones have it."""
    for path in paths:
        if path.startswith("/user.slice/"):  # a user can give their own cgroups any name
            continue
        if job := _SLURM_JOB.search(path):
            return job["number"] or job["sluid"]
    return None


def _may_swap(cgroup: str) -> bool:
    limits = [read_or_empty(f"{_ROOT}{path}/memory.swap.max") for path in proc.cgroup_and_parents(cgroup)]
    return b"0\n" not in limits


def id_of(pid: int) -> int | None:
    """Return the id by which eBPF knows a process's cgroup, or None if that cgroup is not to be seen from here."""
    path = _paths_by_controller(read_or_empty(f"/proc/{pid}/cgroup")).get(_V2)
    if not path or "/.." in path:  # the dots lead out of our cgroup namespace
        return None
    root = _ROOT
    if (_ROOT / "unified").exists():  # where a host with both versions mounts v2
        root = _ROOT / "unified"
    if not (root / "cgroup.procs").exists():
        return None
    try:
        return os.stat(f"{root}{path}").st_ino
    except OSError:
        return None


def memory_max(cgroup: str, root: Path = _ROOT) -> MemoryMax | None:
    """Read a cgroup's memory limit and use, under cgroup v2 or v1. Return None if it has no limit."""
    layouts = [
        (f"{root}{cgroup}", "memory.max", _UNRECLAIMABLE_V2),
        (f"{root}/memory{cgroup}", "memory.limit_in_bytes", _UNRECLAIMABLE_V1),
    ]
    for folder, limit_file, unreclaimable in layouts:
        limit = read_or_empty(f"{folder}/{limit_file}").strip()
        # With no limit, v2 says "max" and v1 gives a huge number.
        if limit.isdigit() and int(limit) < LARGEST_SIZE:
            sizes = unreclaimable.findall(read_or_empty(f"{folder}/memory.stat"))
            return MemoryMax(cgroup, int(limit), charged=sum(map(int, sizes)))
    return None


class _DockerSettings(msgspec.Struct, rename="kebab"):
    data_root: str = ""


class _DockerContainer(msgspec.Struct, rename="pascal"):
    name: str


def container_name(container_id: str, settings: Path = _DOCKER_SETTINGS) -> str | None:
    """Read a container's name from Docker's files. Return None for a container of another runtime.

    Asking dockerd would wait on a process that may be short of memory too.
    """
    settings_json = read_or_empty(settings).strip() or b"{}"
    try:
        data_root = msgspec.json.decode(settings_json, type=_DockerSettings).data_root or _DOCKER_DATA_ROOT
        record = read_or_empty(Path(data_root, "containers", container_id, "config.v2.json"))
        container = msgspec.json.decode(record, type=_DockerContainer)
    except msgspec.DecodeError:
        return None
    return printable(container.name.lstrip("/")) or None


def pod_name(cgroup: str, logs: Path = _POD_LOGS) -> str | None:
    """Name a cgroup's pod as namespace/name, or return None if it is in no pod.

    The kubelet keeps each pod's logs in a folder NAMESPACE_NAME_UID. That needs no credentials, and suits any runtime.
    """
    found = _POD_UID.search(cgroup)
    if not found:
        return None
    suffix = "_" + found[1].replace("_", "-")
    try:
        folders = os.listdir(logs)
    except OSError:
        return None
    for folder in folders:
        if folder.endswith(suffix):
            name = folder.removesuffix(suffix).replace("_", "/", 1)
            return printable(name) or None
    return None


def place_title(names: Mapping[str, Any]) -> str | None:
    """Name the innermost place in a process's status entry or Placement. Slurm may itself run in a pod."""
    if job := names.get("slurm_job"):
        return f"Slurm job {job}"
    if pod := names.get("pod"):
        return f"pod {pod}"
    return names.get("container_name")


def with_place(title: str, names: Mapping[str, Any]) -> str:
    """Add a process's innermost place to its title, if it has one."""
    return title + _place_suffix(names)


def without_place(title: str, names: Mapping[str, Any]) -> str:
    """Undo `with_place`, for a table in which the place has a column of its own."""
    return title.removesuffix(_place_suffix(names))


def _place_suffix(names: Mapping[str, Any]) -> str:
    place = place_title(names)
    return f" in {place}" if place else ""
