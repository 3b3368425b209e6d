"""Files in the formats that a Jetson and a GH200 are reported to have. No such board has run these tests."""

import os


def put(root, name, text):
    """Whole or not at all, as the kernel's files are read."""
    path = root / name
    path.parent.mkdir(parents=True, exist_ok=True)
    (draft := path.with_name("draft")).write_bytes(os.fsencode(text))
    draft.replace(path)


def make_tegra(sys):
    put(
        sys, "firmware/devicetree/base/compatible", "nvidia,p3768-0000+p3767-0005\0nvidia,p3767-0005\0nvidia,tegra234\0"
    )


def nvmap_table(rows):
    """`rows` are (name, PID, KiB)."""

    def line(*cells):
        return b"%-18s %18s %8s %11s\n" % cells

    body = b"".join(line(b"user", name, b"%d" % pid, b"%dK" % kib) for name, pid, kib in rows)
    total = line(b"total", b"", b"", b"%dK" % sum(row[2] for row in rows))
    return line(b"CLIENT", b"PROCESS", b"PID", b"SIZE") + body + total


def meminfo(fields, prefix=""):
    return "".join(f"{prefix}{name + ':':<15} {size >> 10:>8} kB\n" for name, size in fields.items())


def make_nodes(sys, cpu_nodes, soc="jep106:036b:0241"):
    """Each Grace brings eight nodes without CPUs, of which its GPU uses one."""
    put(sys, "devices/soc0/soc_id", f"{soc}\n")
    put(sys, "devices/system/node/has_cpu", ",".join(map(str, range(len(cpu_nodes)))) + "\n")
    put(sys, "devices/system/node/possible", f"0-{9 * len(cpu_nodes) - 1}\n")
    for number, fields in enumerate(cpu_nodes):
        put(sys, f"devices/system/node/node{number}/meminfo", meminfo(fields, f"Node {number} "))
