"""The probes and the gate on NVIDIA's own libcuda. With no cuInit its calls return 3, so no GPU is needed or used."""

import shutil
from pathlib import Path

import pytest

from watchdogd.base.units import MIB
from watchdogd.daemon.libraries.libraries import host_libraries
from watchdogd.kernel import elf
from watchdogd.kernel.placement.points import find_points
from watchdogd.kernel.placement.symbols import SYMBOLS

FETCHED = Path(__file__).parents[2] / ".cache/cuda/libcuda.so.1"
LIBRARY = next((path for path in (FETCHED, *map(Path, host_libraries())) if path.exists()), None)
OUT_OF_MEMORY, NOT_INITIALISED = 2, 3
NEW_IN_CUDA_13 = {"cuMemGetDefaultMemPool", "cuMemGetMemPool"}  # Debian's aarch64 driver is older
ALLOCATORS = """
    def every_allocator(size):
        calls = [cuda.alloc, cuda.pinned, cuda.create, lambda size: cuda.pitched(size // 1024, 1024)]
        calls += [cuda.alloc_async, lambda size: cuda.get("cuMemAllocHost_v2", size)]
        return [code_of(call, size) for call in calls]
"""

pytestmark = [
    pytest.mark.optional,
    pytest.mark.skipif(not LIBRARY, reason="no libcuda here: run `python scripts/fetch_libcuda.py .cache/cuda`"),
]


@pytest.fixture
def worker(rig):
    # Uprobes belong to an inode, so a copy keeps them away from the host's real jobs.
    path = str(shutil.copyfile(LIBRARY, rig.folder / "libcuda.so.1"))
    status = rig.start(f"--libcuda={path}")
    assert path in status["probes"]["libraries"]
    worker = rig.worker(gpu=False)
    worker.run(f"cuda = Cuda({path!r})")
    worker.run(ALLOCATORS)
    return worker


def test_every_function_is_probed_behind_its_export_at_an_address_of_its_own():
    with open(LIBRARY, "rb") as library:
        exports = {function.name: function.offset for function in elf.functions(library.fileno(), True, 16 * MIB)}
        points = find_points(library.fileno())
    assert SYMBOLS.keys() - exports.keys() in (set(), NEW_IN_CUDA_13)
    assert sorted(points.ops.values()) == sorted(op for name, op in SYMBOLS.items() if name in exports)
    assert not set(exports.values()) & points.ops.keys() and not points.exposed


def test_entry_and_return_probes_fire(rig, worker):
    assert worker.run("every_allocator(2 * MIB)") == [NOT_INITIALISED] * 6
    entry = rig.process(worker.pid)
    assert (entry["calls"]["calls"], entry["calls"]["failed"], entry["calls"]["held"]) == (6, 6, 0)
    assert (entry["gpu_bytes"], entry["in_flight_bytes"]) == (0, 0)


def test_a_refused_call_returns_out_of_memory_and_the_next_reaches_the_library(rig, worker):
    snippet = worker.start("every_allocator(400 * GIB)")
    assert worker.result() == [OUT_OF_MEMORY] * 6
    assert worker.run("every_allocator(2 * MIB)") == [NOT_INITIALISED] * 6
    incident = rig.incident("refused", worker.pid)
    assert incident.details["size_bytes"] == 400 << 30
    assert str(snippet) in rig.artefact(incident, "stacks.txt").read_text()
