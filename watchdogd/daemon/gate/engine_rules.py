"""Finds the flag, and the value of it, with which an inference server that was refused would have fitted."""

import math
import re

from watchdogd.base.units import GIB, MIB

_ENGINE = re.compile(r"\b(vllm|sglang|llama[-_])", re.IGNORECASE)
# Of the room. The rest is for what each engine takes beyond its own figure.
_VLLM_SHARE = 0.95
_SGLANG_SHARE = 0.85  # its activations and graphs come on top
_LLAMA_CPP_MARGIN_BYTES = GIB  # its default
_LEAST_ROOM_BYTES = GIB  # with less, no setting would do


def is_vllm(names: str) -> bool:
    engine = _ENGINE.search(names)
    return engine is not None and engine[1].lower() == "vllm"


def flag_that_fits(names: str, room_bytes: int, seen_free_bytes: int, seen_total_bytes: int) -> str:
    """Word the flag for the engine that `names` shows, or return "" for any other program.

    `room_bytes` is all that it can have. The other two are what it takes to be free and to be there, as it starts.
    """
    engine = _ENGINE.search(names)
    if not engine or room_bytes < _LEAST_ROOM_BYTES:
        return ""
    name = engine[1].lower()
    if name == "vllm":
        return f"--gpu-memory-utilization {_fraction(_VLLM_SHARE * room_bytes, seen_total_bytes)}"
    if name == "sglang":
        return f"--mem-fraction-static {_fraction(_SGLANG_SHARE * room_bytes, seen_free_bytes)}"
    unusable_bytes = max(0, seen_free_bytes - room_bytes)
    return f"--fit-target {math.ceil((unusable_bytes + _LLAMA_CPP_MARGIN_BYTES) / MIB)}"


def _fraction(part: float, whole: int) -> str:
    """Write a fraction to three places, rounded down."""
    thousandths = math.floor(1000 * part / max(whole, part))
    return f"{thousandths / 1000:g}"
