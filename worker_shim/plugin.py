"""The entry point that vLLM and SGLang call in each of their processes, before it touches CUDA."""

from __future__ import annotations

from . import arm


def register() -> None:
    # They call it once, and not again after a fork. The shim's own fork hook covers those children.
    arm()
