"""Files in the formats that a Jetson and a GH200 are reported to have. No such board has run these tests."""

import os

from watchdogd.base.files import write_atomically

ORIN_NANO = "nvidia,p3768-0000+p3767-0005\0nvidia,p3767-0005\0nvidia,tegra234\0"
NODES_PER_GRACE = 9  # its own, and eight without CPUs, of which its GPU uses one


def put(root, name, text):
    """Write a file so that a reader never sees a part of it, as with the kernel's files."""
    path = root / name
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, os.fsencode(text), sync=False)


def make_tegra(sys):
    put(sys, "firmware/devicetree/base/compatible", ORIN_NANO)


def nvmap_table(rows):
    """Format nvmap's table of clients from rows of a name, a PID and a size in KiB."""
    lines = [(b"CLIENT", b"PROCESS", b"PID", b"SIZE")]
    total_kib = 0
    for name, pid, kib in rows:
        lines.append((b"user", name, b"%d" % pid, b"%dK" % kib))
        total_kib += kib
    lines.append((b"total", b"", b"", b"%dK" % total_kib))
    return b"".join(b"%-18s %18s %8s %11s\n" % cells for cells in lines)


def meminfo(fields, prefix=""):
    """Format sizes in bytes as /proc/meminfo does, or with a prefix as a node's meminfo does."""
    return "".join(f"{prefix}{name + ':':<15} {size >> 10:>8} kB\n" for name, size in fields.items())


def make_nodes(sys, cpu_nodes, soc="jep106:036b:0241"):
    """Write the NUMA nodes of a host with one Grace for each set of meminfo fields in `cpu_nodes`."""
    with_cpus = ",".join(str(number) for number in range(len(cpu_nodes)))
    last_node = NODES_PER_GRACE * len(cpu_nodes) - 1
    put(sys, "devices/soc0/soc_id", f"{soc}\n")
    put(sys, "devices/system/node/has_cpu", f"{with_cpus}\n")
    put(sys, "devices/system/node/possible", f"0-{last_node}\n")
    for number, fields in enumerate(cpu_nodes):
        put(sys, f"devices/system/node/node{number}/meminfo", meminfo(fields, f"Node {number} "))
