"""Telling hosts apart, and seeded property tests for the readers of nvmap's and the NUMA nodes' files."""

import mmap
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.boards import make_nodes, make_tegra, meminfo, nvmap_table, put
from watchdogd.base.units import GIB
from watchdogd.host.attribution import breakdown
from watchdogd.host.sensors import numa, nvmap, platform
from watchdogd.host.sensors.host import Host
from watchdogd.host.sensors.nvml import Device, Instance

NAMES = st.binary(max_size=15) | st.sampled_from([b"\nu p 1 999999K\n", b"a 7 8K", b"\n", b"Web Content", b"\xe2\x82"])
ROWS = st.lists(st.tuples(NAMES, st.integers(0, 9) | st.integers(0, 1 << 22), st.integers(0, 1 << 40)), max_size=8)
SIZES = st.integers(0, 1 << 27).map(lambda kib: kib << 10)
NODES = st.fixed_dictionaries(dict.fromkeys(("MemFree", "Active(file)", "Inactive(file)", "KReclaimable"), SIZES))
MIG = [Instance("MIG-1", 1, 0)]


def gpu(name, total=None, instances=()):
    return Device(0, "GPU-0", name, total_bytes=total, instances=list(instances))


@given(ROWS)
def test_nvmap_rows_read_back_whatever_the_processes_are_called(rows):
    expected = {}
    for _, pid, kib in rows:
        if pid and kib:
            expected[pid] = expected.get(pid, 0) + kib * 1024
    assert nvmap.parse_clients(nvmap_table(rows)) == expected


@given(ROWS, st.integers(0, 500))
def test_a_cut_nvmap_table_invents_nothing(rows, length):
    whole = nvmap.parse_clients(nvmap_table(rows))
    assert all(size <= whole[pid] for pid, size in nvmap.parse_clients(nvmap_table(rows)[:length]).items())


@given(st.binary(max_size=200) | st.text("0123456789-, K:kB\n", max_size=200).map(str.encode))
def test_junk_raises_nothing(junk):
    assert all(size > 0 for size in nvmap.parse_clients(junk).values())
    assert all(0 <= node < 10000 for node in numa.parse_list(junk))
    assert all(size >= 0 for size in numa.parse_node_meminfo(junk).values())


@given(st.lists(st.tuples(st.integers(0, 1023), st.integers(0, 8)), max_size=5))
def test_node_lists_read_back(spans):
    parts = []
    nodes = set()
    for first, more in spans:
        parts.append(f"{first}-{first + more}" if more else str(first))
        nodes.update(range(first, first + more + 1))
    text = ",".join(parts) + "\n"
    assert numa.parse_list(text.encode()) == nodes


@given(NODES, st.integers(0, 35))
def test_a_nodes_meminfo_reads_back(fields, number):
    text = meminfo(fields, f"Node {number} ") + f"Node {number} HugePages_Total:     0\n"
    assert numa.parse_node_meminfo(text.encode()) == fields


@settings(max_examples=40)
@given(st.lists(NODES, min_size=1, max_size=2), NODES, SIZES)
def test_what_is_available_on_grace_does_not_depend_on_the_gpus_node(cpu_nodes, gpu_node, held_back):
    nodes = [node | {"MemTotal": 512 * GIB} for node in (*cpu_nodes, gpu_node)]
    spare = sum(sum(node.values()) for node in cpu_nodes)
    whole = {name: sum(node[name] for node in nodes) for name in nodes[0]}
    whole["MemAvailable"] = max(0, spare + sum(gpu_node.values()) - held_back)
    with tempfile.TemporaryDirectory() as folder:
        put(Path(folder), "proc/meminfo", meminfo(whole))
        make_nodes(Path(folder, "sys"), nodes[:-1])
        zone = "Node {}, zone Normal\n count: 2 high: 9 batch: 1 high_min: 1\n"
        put(Path(folder), "proc/zoneinfo", "".join(map(zone.format, range(len(nodes)))))
        host = Host(Path(folder, "proc"))
        assert host.total == len(cpu_nodes) * 512 * GIB
        assert host.per_cpu_free_bytes() == len(cpu_nodes) * mmap.PAGESIZE
        assert host.level().available == host.meminfo()["MemAvailable"] == max(0, spare - held_back)


@pytest.mark.parametrize(("soc", "total", "cache"), [("jep106:036b:0241", 480, 20), ("jep106:0a16:0001", 576, 30)])
def test_only_on_grace_is_a_node_without_cpus_left_out(tmp_path, soc, total, cache):
    whole = {"MemTotal": 576 * GIB, "MemFree": 500 * GIB, "MemAvailable": 500 * GIB, "Cached": 30 * GIB}
    put(tmp_path, "proc/meminfo", meminfo(whole))
    make_nodes(tmp_path / "sys", [{"MemTotal": 480 * GIB, "MemFree": 450 * GIB, "FilePages": 20 * GIB}], soc)
    parts = breakdown(Host(tmp_path / "proc").meminfo(), [], unified=False)
    assert (sum(parts.values()), parts["cache"]) == (total * GIB, cache * GIB)


@pytest.mark.parametrize(
    ("device", "unified", "doubted"),
    [
        (gpu("NVIDIA GB10"), True, False),
        (gpu("NVIDIA JMJWOA-Generic-GPU", 8 * GIB), True, False),
        (gpu("NVIDIA RTX Spark N1X (6144-core Blackwell RTX GPU)", 8 * GIB), True, False),
        (gpu("Orin (nvgpu)"), True, False),
        (gpu("NVIDIA Thor"), True, False),
        (gpu("NVIDIA Unheard Of", 0), True, False),
        (gpu("NVIDIA GB100", 180 * GIB), False, False),
        (gpu("NVIDIA GH200 480GB", 96 * GIB), False, False),
        (gpu("NVIDIA A100-SXM4-80GB", None, MIG), False, False),
        (gpu("NVIDIA A100-SXM4-80GB", 0, MIG), False, False),
        (gpu("NVIDIA H100 80GB HBM3"), False, True),  # no permission, or MIG with no instance yet
    ],
)
def test_a_device_is_unified_only_on_evidence(device, unified, doubted):
    board = platform.Board()
    assert board.is_unified([device]) == unified
    assert board.assumed_discrete([device]) == ([device] if doubted else [])


@pytest.mark.parametrize(
    ("vendor", "device", "unified"),
    [("0x10de", "0x2e12", True), ("0x10de", "0x2e03", True), ("0x10de", "0x2342", False), ("0x8086", "0x2e12", False)],
)
def test_the_pci_id_tells_without_nvml(tmp_path, vendor, device, unified):
    for name, text in (("vendor", vendor), ("device", device)):
        put(tmp_path, f"bus/pci/devices/000f:01:00.0/{name}", f"{text}\n")
    assert platform.read_board(tmp_path).is_unified() == unified


def test_a_tegra_board_is_unified_unless_it_drives_a_card(tmp_path):
    make_tegra(tmp_path)
    board = platform.read_board(tmp_path)
    assert board.is_unified()
    assert not board.is_unified([gpu("NVIDIA RTX A6000", 48 * GIB)])
    assert nvmap.replaces_nvml([gpu("Orin (nvgpu)")])
    assert not nvmap.replaces_nvml([gpu("NVIDIA Thor")])
