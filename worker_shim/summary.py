"""Reduces a torch snapshot to the call sites that hold most memory. The daemon reads this, and never the pickle."""

from __future__ import annotations

import json
import linecache
import os
from collections import defaultdict
from functools import lru_cache
from typing import Any

MAX_SUMMARY_BYTES = 256 * 1024  # The most that the daemon accepts.
_MAX_FRAMES = 32  # For each site. Halved until the summary fits.
# These four ensure that a summary with no frames fits, whatever the names in it.
_MAX_SITES = 20
_MAX_PATH_CHARACTERS = 512
_MAX_FUNCTION_CHARACTERS = 128
_MAX_SOURCE_CHARACTERS = 200

_STDLIB = os.path.dirname(os.__file__) + os.sep
_SHIM = os.path.dirname(__file__) + os.sep
# Native frames appear when the application itself records with stacks="all".
_NATIVE_SUFFIXES = ("??", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".so", ".S")

Frame = dict[str, Any]
Block = dict[str, Any]


def summarise(snapshot: dict[str, Any], torch_dir: str) -> bytes:
    """Encode summary.json. A block's site is its innermost frame outside torch and the standard library."""
    segments = snapshot["segments"]
    live_blocks = _live_blocks(segments)
    blocks_by_site: dict[tuple[str, int, str], list[Block]] = defaultdict(list)
    unattributed = []
    for block in live_blocks:
        index = _site_index(block, torch_dir)
        if index is None:
            unattributed.append(block)
        else:
            site = block["frames"][index]
            blocks_by_site[site["filename"], site["line"], site["name"]].append(block)
    largest_sites = sorted(blocks_by_site.values(), key=_total_bytes, reverse=True)[:_MAX_SITES]

    max_frames = _MAX_FRAMES
    while True:
        summary = {
            "version": 1,
            "allocated": _total_bytes(live_blocks),
            "reserved": sum(segment["total_size"] for segment in segments),
            "sites": [_describe_site(blocks, torch_dir, max_frames) for blocks in largest_sites],
            "unattributed_bytes": _total_bytes(unattributed),
        }
        encoded = json.dumps(summary).encode()
        if len(encoded) <= MAX_SUMMARY_BYTES or max_frames == 0:
            return encoded
        max_frames //= 2


def _live_blocks(segments: list[dict[str, Any]]) -> list[Block]:
    live = []
    for segment in segments:
        live += [block for block in segment["blocks"] if block["state"] == "active_allocated"]
    return live


def _total_bytes(blocks: list[Block]) -> int:
    return sum(block["size"] for block in blocks)


def _site_index(block: Block, torch_dir: str) -> int | None:
    """Find the innermost of a block's frames that is the application's own."""
    for index, frame in enumerate(block.get("frames", [])):
        if frame["line"] > 0 and _is_application(frame["filename"], torch_dir):
            return index
    return None


@lru_cache(maxsize=1024)
def _is_application(path: str, torch_dir: str) -> bool:
    if not path or path.endswith(_NATIVE_SUFFIXES):
        return False
    if path.startswith(("<frozen ", torch_dir + os.sep, _SHIM)):
        return False
    if path.startswith(_STDLIB):  # Installed packages may lie inside the standard library's folder.
        return path.removeprefix(_STDLIB).startswith(("site-packages", "dist-packages"))
    return True


def _describe_site(blocks: list[Block], torch_dir: str, max_frames: int) -> dict[str, Any]:
    """Describe the blocks of one site, with the stack of the largest from that site outwards."""
    largest = max(blocks, key=lambda block: block["size"])
    frames = largest["frames"][_site_index(largest, torch_dir) :]
    site = frames[0]
    source = linecache.getline(site["filename"], site["line"]).strip()
    return {
        "bytes": _total_bytes(blocks),
        "blocks": len(blocks),
        **_describe_frame(site),
        "source": _escape_surrogates(source)[:_MAX_SOURCE_CHARACTERS],
        "frames": [_describe_frame(frame) for frame in frames[:max_frames]],
    }


def _describe_frame(frame: Frame) -> dict[str, Any]:
    return {
        "file": _escape_surrogates(frame["filename"])[-_MAX_PATH_CHARACTERS:],
        "line": frame["line"],
        "function": _escape_surrogates(frame["name"])[:_MAX_FUNCTION_CHARACTERS],
    }


def _escape_surrogates(text: str) -> str:
    """Escape the lone surrogates that stand for a path's undecodable bytes, which strict JSON readers refuse."""
    return text.encode(errors="backslashreplace").decode()
