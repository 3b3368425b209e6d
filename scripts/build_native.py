"""Build hook: compile the probes and the simulated GPU for both architectures.

zig comes from PyPI as a build requirement, so a wheel builds on a machine with no compiler.
Run this file directly to rebuild in place.
"""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

ROOT = Path(__file__).resolve().parent.parent
BUILT = ROOT / "watchdogd" / "_built"
ARCHITECTURES = ("x86_64", "aarch64")
LIBRARIES = {"libcuda.so.1": "cuda*.c", "libnvidia-ml.so.1": "nvml*.c"}
# As watchdogd/kernel/loaders.py names them.
PROBES = {
    "ledger": ["probes/ledger.c"],
    "ledger-steering": ["probes/ledger.c", "-DSTEERING"],
    "ledger-preemptible": ["probes/ledger.c", "-DPREEMPTIBLE"],
    "watch": ["probes/watch.c"],
}


def commands(arch: str) -> list[list[str]]:
    native = ROOT / "watchdogd" / "demo" / "native"
    cc = [sys.executable, "-m", "ziglang", "cc", "-O2", "-Wall", "-Werror"]
    bpf = ["-target", "bpfel-freestanding", "-mcpu=v3", f"-DARCH_{arch}"]
    bpf += ["-g", "-fdebug-compilation-dir=.", "-fno-unwind-tables", "-fno-asynchronous-unwind-tables"]
    shared = ["-target", f"{arch}-linux-gnu.2.28", "-shared", "-fPIC", "-g0"]
    ordering = ["-nostdlib", "watchdogd/kernel/ordering.c", "-o", str(BUILT / arch / "ordering.so")]
    result = [[*cc, *shared, *ordering]]
    for name, source in PROBES.items():
        output = str(BUILT / arch / f"{name}.bpf.o")
        result.append([*cc, *bpf, "-include", "probes/libbpf.h", "-c", *source, "-o", output])
    for name, pattern in LIBRARIES.items():
        sources = sorted([*native.glob(pattern), *native.glob("common*.c")])
        result.append([*cc, *shared, f"-Wl,-soname,{name}", *map(str, sources), "-o", str(BUILT / arch / name)])
    return result


def build() -> None:
    subprocess.run([sys.executable, ROOT / "scripts/fetch_libbpf.py", BUILT], check=True)
    for arch in ARCHITECTURES:
        (BUILT / arch).mkdir(parents=True, exist_ok=True)
    for folder in ("probes", "systemd"):
        shutil.copytree(ROOT / folder, BUILT / folder, dirs_exist_ok=True)
    work = [command for arch in ARCHITECTURES for command in commands(arch)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda command: subprocess.run(command, cwd=ROOT, check=True), work))


class NativeBuild(BuildHookInterface):
    def initialize(self, version: str, build_data: dict) -> None:
        build()


if __name__ == "__main__":
    build()
