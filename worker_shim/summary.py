"""Reduces a torch snapshot to the call sites that hold most memory. The daemon never reads the pickle."""

from __future__ import annotations

import json
import linecache
import os
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

MAX_SUMMARY_BYTES = 256 * 1024
_MAX_SITES = 20
_MAX_FRAMES = 32
_STDLIB = os.path.dirname(os.__file__) + os.sep
_SHIM = os.path.dirname(__file__) + os.sep
# Native frames appear when the application itself records with stacks="all".
_NATIVE_SUFFIXES = ("??", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".so", ".S")

Frame = dict[str, Any]


@dataclass
class _Site:
    size_bytes: int = 0
    blocks: int = 0
    largest_bytes: int = -1
    frames: list[Frame] = field(default_factory=list)  # The largest block's, from the site outwards.


def summarise(snapshot: dict[str, Any], torch_dir: str) -> bytes:
    sites: dict[tuple[str, int, str], _Site] = {}
    allocated = reserved = 0
    for segment in snapshot["segments"]:
        reserved += segment["total_size"]
        for block in segment["blocks"]:
            if block["state"] == "active_allocated":
                allocated += block["size"]
                _attribute(block, sites, torch_dir)

    top = sorted(sites.values(), key=lambda site: -site.size_bytes)[:_MAX_SITES]
    unattributed = allocated - sum(site.size_bytes for site in sites.values())
    depth = _MAX_FRAMES
    while True:
        summary = {
            "version": 1,
            "allocated": allocated,
            "reserved": reserved,
            "sites": [_describe_site(site, depth) for site in top],
            "unattributed_bytes": unattributed,
        }
        encoded = json.dumps(summary).encode()
        if len(encoded) <= MAX_SUMMARY_BYTES or depth == 0:  # With no frames, the text limits ensure a fit.
            return encoded
        depth //= 2


def _attribute(block: dict[str, Any], sites: dict[tuple[str, int, str], _Site], torch_dir: str) -> None:
    frames = block.get("frames", [])  # Innermost first.
    for index, frame in enumerate(frames):
        if frame["line"] > 0 and _is_application(frame["filename"], torch_dir):
            site = sites.setdefault((frame["filename"], frame["line"], frame["name"]), _Site())
            site.size_bytes += block["size"]
            site.blocks += 1
            if block["size"] > site.largest_bytes:
                site.largest_bytes = block["size"]
                site.frames = frames[index : index + _MAX_FRAMES]
            return


@lru_cache(maxsize=1024)
def _is_application(path: str, torch_dir: str) -> bool:
    if not path or path.endswith(_NATIVE_SUFFIXES) or path.startswith(("<frozen ", torch_dir + os.sep, _SHIM)):
        return False
    if path.startswith(_STDLIB):
        return path[len(_STDLIB) :].startswith(("site-packages", "dist-packages"))
    return True


def _describe_site(site: _Site, depth: int) -> dict[str, Any]:
    origin = site.frames[0]
    return {
        "bytes": site.size_bytes,
        "blocks": site.blocks,
        **_describe_frame(origin),
        "source": _text(linecache.getline(origin["filename"], origin["line"]).strip())[:200],
        "frames": [_describe_frame(frame) for frame in site.frames[:depth]],
    }


def _describe_frame(frame: Frame) -> dict[str, Any]:
    return {
        "file": _text(frame["filename"])[-512:],
        "line": frame["line"],
        "function": _text(frame["name"])[:128],
    }


def _text(value: str) -> str:
    """Strict JSON readers refuse the lone surrogates that stand for a path's undecodable bytes."""
    return value.encode(errors="backslashreplace").decode()
