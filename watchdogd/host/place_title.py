"""Names the Slurm job, pod or container in which a process runs."""

from collections.abc import Mapping
from typing import Any


def place_title(names: Mapping[str, Any]) -> str | None:
    """Name the innermost place in a process's status entry or Placement. Slurm may itself run in a pod."""
    if job := names.get("slurm_job"):
        return f"Slurm job {job}"
    if pod := names.get("pod"):
        return f"pod {pod}"
    return names.get("container_name")
