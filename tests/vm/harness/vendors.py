"""NVIDIA's real libcuda and real UCX for a guest's architecture, put where the live tests look for them."""

import shutil
import sys
from pathlib import Path

from tests.vm.harness import debian, host
from tests.vm.harness.guest import Guest

UCX = host.ROOT / "tests/live/ucx.txt"
FETCH_X86 = host.ROOT / "scripts/fetch_libcuda.py"


def _fetch(arch: str, folder: Path) -> None:
    platforms = (f"--platform=manylinux_2_28_{arch}", f"--platform=manylinux2014_{arch}")
    target = ("--target", folder / "ucx", *platforms, "--only-binary=:all:")
    host.run(sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", *target, "--requirement", UCX)
    if arch == "x86_64":
        host.run(sys.executable, FETCH_X86, folder / "cuda")
    else:
        debian.unpack(tree := folder / "tree", "libcuda1_*")
        (folder / "cuda").mkdir()
        shutil.copy(next(tree.rglob("libcuda.so.*.*")), folder / "cuda/libcuda.so.1")
        shutil.rmtree(tree)


def load_vendors(guest: Guest) -> None:
    """After `load_project`."""
    folder = host.cached(f"vendors-{guest.arch}", [UCX, FETCH_X86, debian.PINNED], lambda to: _fetch(guest.arch, to))
    host.run("tar", "-cf", guest.share / "vendors.tar", "-C", folder, ".")
    guest.run("mkdir -p /opt/project/.cache && tar -xf /mnt/share/vendors.tar -C /opt/project/.cache", 300)
