"""The cache of what a load has read is released when MemFree is low. The files are real, and MemFree is simulated."""

import ctypes
import mmap
import os

import pytest

from tests.live.rig import wait_for
from watchdogd.base.units import GIB, MIB

FILE_BYTES = 64 * MIB


def cached_file(rig, name):
    path = rig.folder / name
    with path.open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, FILE_BYTES)
    path.read_bytes()
    return path


def is_cached(path):
    pages = ctypes.create_string_buffer(FILE_BYTES // mmap.PAGESIZE)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapping:
        start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(mapping)))
        assert ctypes.CDLL(None).mincore(start, ctypes.c_size_t(FILE_BYTES), pages) == 0
    return sum(page & 1 for page in pages.raw) > len(pages) / 2


def has_seen_growth(rig, loader):
    """Grow, and wait for longer than the daemon takes to look at a process that has."""
    loader.run("cuda.alloc(GIB)")
    rig.caught_up()
    loader.run("time.sleep(1)")


@pytest.mark.parametrize("flags", [[], ["--dry-run"]], ids=["acting", "observing"])
def test_only_the_loaders_own_files_go_and_only_once_memfree_is_low(rig, flags):
    rig.simulate(host_cache=80 * GIB)
    rig.start(*flags)
    closed, opened, mapped, shared, neighbours = (cached_file(rig, f"{name}.bin") for name in "abcde")
    neighbour = rig.worker()
    neighbour.run(f"files = open('{shared}'), open('{neighbours}')")
    loader = rig.worker()
    loader.run(f"""
        import mmap
        shard = open("{closed}", "rb")
        files = open("{opened}"), open("{shared}")
        with open("{mapped}", "rb") as file:
            weights = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        sum(weights[::4096])
    """)
    has_seen_growth(rig, loader)
    assert all(map(is_cached, (closed, opened, mapped)))

    loader.run("shard.close(); cuda.alloc(15 * GIB)")
    if flags:
        has_seen_growth(rig, loader)
        assert all(map(is_cached, (closed, opened, mapped)))
    else:
        wait_for(lambda: not any(map(is_cached, (closed, opened, mapped))), "the cache to go")
    assert is_cached(shared) and is_cached(neighbours)
    assert loader.run("sum(weights[::4096])") == 0
