"""The entry point that vLLM and SGLang call in each of their processes, before it touches CUDA."""

from __future__ import annotations

from . import arm


def register() -> None:
    """Arm the shim. The servers do not call this again after a fork, but the shim's own fork hook covers that."""
    arm()
