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
    "ledger-registers": ["probes/ledger.c", "-DWRITE_REGISTERS"],
    "ledger-preemptible": ["probes/ledger.c", "-DPREEMPTIBLE"],
    "watch": ["probes/watch.c"],
}
COMPILER = [sys.executable, "-m", "ziglang", "cc", "-O2", "-Wall", "-Werror"]
OLDEST_GLIBC = "2.28"


def probe_commands(arch: str) -> list[list[str]]:
    """List the commands that compile the probes for one architecture."""
    compiler = [*COMPILER, "-target", "bpfel-freestanding", "-mcpu=v3", f"-DARCH_{arch}", "-include", "probes/libbpf.h"]
    # libbpf needs the BTF that -g adds. The folder's path is left out, so that every build is the same.
    compiler += ["-g", "-fdebug-compilation-dir=.", "-fno-unwind-tables", "-fno-asynchronous-unwind-tables"]
    commands = []
    for name, arguments in PROBES.items():
        output = BUILT / arch / f"{name}.bpf.o"
        commands.append([*compiler, "-c", *arguments, "-o", str(output)])
    return commands


def library_commands(arch: str) -> list[list[str]]:
    """List the commands that compile the product's and the simulated GPU's libraries for one architecture."""
    compiler = [*COMPILER, "-target", f"{arch}-linux-gnu.{OLDEST_GLIBC}", "-shared", "-fPIC", "-g0"]
    commands = [[*compiler, "-nostdlib", "watchdogd/kernel/ordering.c", "-o", str(BUILT / arch / "ordering.so")]]
    commands.append([*compiler, "watchdogd/protocol/meminfo.c", "-ldl", "-o", str(BUILT / arch / "libmeminfo.so")])
    folder = ROOT / "watchdogd" / "demo" / "native"
    for name, pattern in LIBRARIES.items():
        paths = sorted([*folder.glob(pattern), *folder.glob("common*.c")])
        sources = [str(path) for path in paths]
        commands.append([*compiler, f"-Wl,-soname,{name}", *sources, "-o", str(BUILT / arch / name)])
    return commands


def build() -> None:
    subprocess.run([sys.executable, ROOT / "scripts/fetch_libbpf.py", BUILT], check=True)
    # BCC compiles the probes' source on the host, and `install` copies the units.
    for folder in ("probes", "systemd"):
        shutil.copytree(ROOT / folder, BUILT / folder, dirs_exist_ok=True)
    commands = []
    for arch in ARCHITECTURES:
        (BUILT / arch).mkdir(parents=True, exist_ok=True)
        commands += probe_commands(arch)
        commands += library_commands(arch)
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(subprocess.run, command, cwd=ROOT, check=True) for command in commands]
    for run in runs:
        run.result()  # raises if the compiler failed


class NativeBuild(BuildHookInterface):
    def initialize(self, version: str, build_data: dict) -> None:
        build()


if __name__ == "__main__":
    build()
