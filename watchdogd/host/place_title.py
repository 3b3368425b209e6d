"""What people call the place where a process runs."""

from collections.abc import Mapping
from typing import Any


def place_title(names: Mapping[str, Any]) -> str | None:
    """From a process's entry or its placement. The innermost wins: Slurm may itself run in a pod."""
    if job := names.get("slurm_job"):
        return f"Slurm job {job}"
    if pod := names.get("pod"):
        return f"pod {pod}"
    return names.get("container_name")
