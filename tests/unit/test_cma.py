"""How much of MemAvailable the driver can take, where some of RAM is CMA."""

import mmap

import pytest

from tests.boards import put
from watchdogd.base.units import GIB, MIB
from watchdogd.host.memory import room_for_call
from watchdogd.host.sensors.host import Host, parse_cma_area

PAGETYPEINFO = """Page block order: 9
Pages per block:  {pages}

Free pages count per migrate type at order       0      1
Node    0, zone      DMA, type          CMA      7      7

Number of blocks type     Unmovable      Movable  Reclaimable   HighAtomic          CMA      Isolate
Node 0, zone      DMA            1            7            0            0          512            0
Node 0, zone   Normal          300        50000           40            1         4096            0
"""
NINE_GIB = PAGETYPEINFO.format(pages=2 * MIB // mmap.PAGESIZE)


def host(folder, *, available, cma_free, cache=0, cma_total=0, unified=True, pagetypeinfo=NINE_GIB):
    """Make a host with these figures, in GiB."""
    sizes = {"MemTotal": 120, "MemAvailable": available, "Active(file)": cache / 2, "Inactive(file)": cache / 2}
    sizes |= {"CmaTotal": cma_total, "CmaFree": cma_free}
    put(folder, "meminfo", "".join(f"{name}: {int(size * GIB) >> 10} kB\n" for name, size in sizes.items()))
    if pagetypeinfo:
        put(folder, "pagetypeinfo", pagetypeinfo)
    found = Host(folder)
    found.unified = unified
    return found


def test_the_area_is_the_cma_blocks_of_every_zone():
    mixed = "\nNumber of mixed blocks    Unmovable      Movable  CMA  Isolate\nNode 0, zone DMA 1 2 3 4\n"
    assert parse_cma_area(NINE_GIB) == parse_cma_area(NINE_GIB + mixed) == 9 * GIB
    assert parse_cma_area("") == parse_cma_area(NINE_GIB.replace("CMA", "")) == 0


@pytest.mark.parametrize(
    ("state", "available", "certain"),
    [
        pytest.param({"available": 9.5, "cma_free": 9}, 0.5, 0.5, id="the area is free"),
        pytest.param({"available": 8, "cma_free": 0}, 8, 8, id="anonymous pages fill it, and are not counted twice"),
        pytest.param({"available": 20, "cma_free": 1, "cache": 15}, 19, 11, id="page cache may fill it"),
        pytest.param({"available": 20, "cma_free": 1, "cache": 2}, 19, 17, id="there is too little cache to fill it"),
        pytest.param({"available": 5, "cma_free": 9}, 0, 0, id="the kernel holds back more than is free outside"),
        pytest.param({"available": 20, "cma_free": 9, "cache": 5, "unified": False}, 20, 20, id="a discrete GPU"),
        pytest.param({"available": 20, "cma_free": 9, "pagetypeinfo": ""}, 11, 11, id="an ordinary user"),
        pytest.param(
            {"available": 4, "cma_free": 0.25, "cma_total": 1, "cache": 3, "pagetypeinfo": ""}, 3.75, 3, id="a Jetson"
        ),
    ],
)
def test_only_what_lies_outside_the_area_is_room(tmp_path, state, available, certain):
    level = host(tmp_path, **state).level()
    assert level.available == available * GIB
    assert room_for_call(level) == certain * GIB
    assert level.available + level.cma_free == state["available"] * GIB
