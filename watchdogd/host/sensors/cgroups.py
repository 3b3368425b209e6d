"""A process's cgroup, and the unit, container, pod, Slurm job and memory limits that it implies."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from watchdogd.base import proc
from watchdogd.base.proc import lineage
from watchdogd.base.text import decode
from watchdogd.base.units import LARGEST_SIZE
from watchdogd.host.sensors import docker, kubelet

_ROOT = Path("/sys/fs/cgroup")
_CONTAINER = re.compile(r"(?:^|[/:-])([0-9a-f]{64})(?:\.scope)?(?=/|$)")
# Under cgroup v2, then v1. Either may have the node's name. Slurm 26.05 has a job's SLUID in place of its number.
_SLURM_JOB = re.compile(r"(?:[/_]slurmstepd\.scope|/slurm(?:_[^/]+)?/uid_\d+)/(?:job_(\d+)|(s[0-9A-Z]{13}))(?:/|$)")
SLURM_UNITS = ("slurmstepd.scope", "slurmd.service")  # how the unit ends that all of a node's jobs share, in v2 and v1
_UNIT_SUFFIXES = (".service", ".scope", ".slice")
# By name, since memory.current has the driver's pages under some drivers and not under others.
_UNRECLAIMABLE = (
    rb"(?:in)?active_anon|unevictable|kernel_stack|(?:sec_)?pagetables|percpu|sock|slab_unreclaimable|zswap"
)


@dataclass(frozen=True)
class Placement:
    cgroup: str = "/"
    memory_cgroup: str = "/"  # differs from `cgroup` under cgroup v1
    container_name: str | None = None
    may_swap: bool = True
    slurm_job: str | None = None
    pod: str | None = None  # namespace/name

    @property
    def units(self) -> list[str]:
        """Outermost first."""
        return [part for part in self.cgroup.split("/") if part.endswith(_UNIT_SUFFIXES)]

    @property
    def unit(self) -> str | None:
        return next((unit for unit in reversed(self.units) if not unit.endswith(".slice")), None)

    @property
    def container(self) -> str | None:
        found = _CONTAINER.findall(self.cgroup)
        return found[-1] if found else None


@dataclass(frozen=True)
class MemoryMax:
    cgroup: str
    limit: int
    charged: int  # what the kernel counts and cannot reclaim, without any of the driver's pages


def parse_placement(data: bytes) -> Placement:
    rows = (line.split(":", 2) for line in decode(data).split("\n"))
    paths = {row[1]: row[2] for row in rows if len(row) == 3}
    candidates = (paths.get(controller, "/") for controller in ("", "name=systemd", "memory"))
    cgroup = next((path for path in candidates if path != "/"), "/")
    return Placement(cgroup, paths.get("memory", cgroup), slurm_job=_slurm_job(paths.values()))


def _slurm_job(paths: Iterable[str]) -> str | None:
    """Under v1, Slurm's plugins decide which controllers have it. A user can give their own cgroups any name."""
    jobs = (_SLURM_JOB.search(path) for path in paths if not path.startswith("/user.slice/"))
    return next((job[1] or job[2] for job in jobs if job), None)


def placement(pid: int) -> Placement:
    place = parse_placement(proc.read(f"/proc/{pid}/task/{proc.live_thread(pid)}/cgroup"))
    name = docker.container_name(place.container) if place.container else None
    may_swap = all(proc.read(f"{_ROOT}{cgroup}/memory.swap.max") != b"0\n" for cgroup in lineage(place.cgroup))
    return replace(place, container_name=name, may_swap=may_swap, pod=kubelet.pod_name(place.cgroup))


def id_of(pid: int) -> int | None:
    """Return the id by which eBPF knows the process's cgroup, or None if that cgroup is not to be seen from here."""
    path = decode(b"\n" + proc.read(f"/proc/{pid}/cgroup")).partition("\n0::")[2].partition("\n")[0]
    root = _ROOT / "unified" if (_ROOT / "unified").exists() else _ROOT
    if not path or "/.." in path or not (root / "cgroup.procs").exists():
        return None
    try:
        return os.stat(f"{root}{path}").st_ino
    except OSError:
        return None


def memory_max(cgroup: str, root: Path = _ROOT) -> MemoryMax | None:
    for folder, limit_file, prefix in (
        (f"{root}{cgroup}", "memory.max", b""),
        (f"{root}/memory{cgroup}", "memory.limit_in_bytes", b"total_"),
    ):
        limit = proc.read(f"{folder}/{limit_file}").strip()
        if limit.isdigit() and int(limit) < LARGEST_SIZE:
            parts = re.findall(rb"(?m)^%s(?:%s) (\d+)" % (prefix, _UNRECLAIMABLE), proc.read(f"{folder}/memory.stat"))
            return MemoryMax(cgroup, int(limit), sum(map(int, parts)))
    return None
