"""Reads a process's place in a distributed run from the variables that its launcher set."""

import os
from collections.abc import Mapping
from typing import NamedTuple


class RankPlace(NamedTuple):
    """A run and a rank in it. Both are hashes, since a process chooses how long its variables are."""

    run: int
    rank: int


class _Convention(NamedTuple):
    run: tuple[str, ...]  # these name the run, and must all be set
    rank: tuple[str, ...]  # one of these is enough
    size: str


_CONVENTIONS = (
    # torch.distributed's env://, which torchrun, accelerate, DeepSpeed and Lightning follow.
    _Convention(run=("MASTER_ADDR", "MASTER_PORT"), rank=("RANK", "LOCAL_RANK"), size="WORLD_SIZE"),
    # Open MPI's mpirun. PMIX_RANK would not do: srun also gives that to tasks that are independent.
    _Convention(run=("PMIX_NAMESPACE",), rank=("OMPI_COMM_WORLD_RANK",), size="OMPI_COMM_WORLD_SIZE"),
)


def place_of(task: int, environment: Mapping[str, str]) -> RankPlace | None:
    """Return the place that these variables give a process, or None if they do not name a run of several ranks."""
    for convention in _CONVENTIONS:
        run = tuple(map(environment.get, convention.run))
        rank = tuple(map(environment.get, convention.rank))
        size = environment.get(convention.size, "1")
        if not all(run) or not any(rank) or size == "1":
            continue
        try:
            # An address means something else in each container.
            network = os.readlink(f"/proc/{task}/ns/net")
        except OSError:
            return None
        return RankPlace(hash((network, run, size)), hash(rank))
    return None
