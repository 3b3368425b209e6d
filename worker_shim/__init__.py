"""Lets gpu-watchdogd, or a plain SIGUSR1, take stacks and a torch memory snapshot from this process."""

from __future__ import annotations

from .log import guarded

__all__ = ["arm"]
__version__ = "0.2.0"


def arm(device: object = None) -> None:
    """Arm the shim in this process and in those it forks. Safe from any thread, any number of times.

    `device` is the worker's GPU: an index, "cuda:1" or a torch.device. Left out, it is the one in use.
    This never raises, imports torch or initialises CUDA.
    """
    with guarded("arming"):
        from . import arming  # Not at the top: the daemon imports this package for `visible` alone.

        arming.arm(device)
