"""Freed pages that MemAvailable leaves out. The aarch64 guest's kernel is new enough to hoard them."""

import json

PROGRAM = """
import json, mmap, time
from pathlib import Path
from watchdogd.daemon.reclaim.free_lists import drain
from watchdogd.host.sensors.host import Host

proc = Path("/proc")
host, figures = Host(proc), []
with mmap.mmap(-1, 400 << 20, mmap.MAP_PRIVATE) as pages:
    pages.madvise(mmap.MADV_NOHUGEPAGE)
    pages[:: mmap.PAGESIZE] = bytes(len(pages) // mmap.PAGESIZE)
for _ in range(2):
    figures.append([host.per_cpu_free_bytes(), host.level().available])
    drain(proc, lambda: host.per_cpu_free_bytes() <= 1 << 20, time.monotonic() + 20)
print("figures", json.dumps(figures))
"""


def test_draining_gives_the_surplus_back_to_mem_available(boot):
    guest = boot("aarch64")
    guest.load_project()
    found = guest.start_python(PROGRAM).expect(r"^figures (.*)$", 300)[1]
    (surplus, before), (left, after) = json.loads(found)
    print(found)
    assert surplus > 8 << 20 and left < surplus / 4 and after - before > surplus / 2
