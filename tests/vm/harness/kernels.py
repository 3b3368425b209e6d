"""The kernels that Sparks run, from Debian's backports. Any image's disk boots on them."""

import dataclasses
import shutil
from pathlib import Path

from tests.vm.harness import debian, host
from tests.vm.harness.architectures import ARCHITECTURES, Architecture
from tests.vm.harness.boot_files import boot_files
from tests.vm.harness.qemu import Image
from tests.vm.harness.rootfs import BOOT_MODULES, rootfs, stage_initramfs

RELEASES = {"6.17": "6.17.13+deb13", "7.0": "7.0.13+deb13"}
# For aarch64 alone: the first on which a probe may not write pstate.
ARM_RELEASES = {"7.3": "7.3.8+deb13"}
# The suite that built them. The guests' own compiler and libc are too old to build a module for them.
BUILD_SUITE = "trixie"
MODULE_SOURCES = (host.FILES / "gpusim.c", host.ROOT / "watchdogd/demo/native/module.h")
# The disk has no modules of these kernels, so what Docker needs is loaded at boot. They have CRC32c built in.
MODULES = (*(name for name in BOOT_MODULES if name != "crc32c"), "overlay")


def on_kernel(image: Image, series: str) -> Image:
    arch, name = image.arch, f"linux-{series}-{image.arch.name}"
    recipe = [Path(__file__), debian.PINNED, *MODULE_SOURCES, *MODULES]
    folder = host.cached(name, recipe, lambda folder: _build(arch, (RELEASES | ARM_RELEASES)[series], folder))
    kernel, initramfs = boot_files(name, folder, rootfs(arch))
    return dataclasses.replace(image, kernel=kernel, initramfs=initramfs)


def _toolchain() -> Path:
    """A root of its own, which compiles for both architectures."""
    native = host.run("dpkg", "--print-architecture").strip()
    compilers = [f"gcc-14-{name.replace('_', '-')}-linux-gnu" for name in ARCHITECTURES]
    packages = ",".join(("make", "binutils", "libelf1t64", *compilers))

    def build(folder: Path) -> None:
        options = ("--mode=unshare", "--variant=apt", f"--architectures={native}", f"--include={packages}")
        host.run("mmdebstrap", *options, *debian.download_options(), BUILD_SUITE, folder / "tree", debian.mirror())

    return host.cached("toolchain", [BUILD_SUITE, packages], build) / "tree"


def _build(arch: Architecture, release: str, folder: Path) -> None:
    tree, version = folder / "tree", f"{release}-{arch.debian}"
    debian.unpack(tree, *(f"linux-{part}-{version}_*" for part in ("image", "base", "binary", "modules")))
    (tree / "lib").symlink_to("usr/lib")
    kernel = next(
        path for path in tree.rglob("vmlinuz*") if path.is_file()
    )  # in /boot, and from 7.3 beside the modules
    shutil.copy(kernel, folder / "kernel")
    host.run("depmod", "--basedir", tree, version)
    stage_initramfs(tree, version, folder / "initramfs", MODULES)
    shutil.copy(_compile_module(arch, release), folder / "initramfs")
    shutil.rmtree(tree)


def _compile_module(arch: Architecture, release: str) -> Path:
    tree, version = _toolchain(), f"{release}-{arch.debian}"
    native = host.run("dpkg", "--print-architecture").strip()
    headers = (f"linux-headers-{version}_*", f"linux-headers-{release}-common_*")
    debian.unpack(tree, *headers, f"linux-kbuild-{release}_*_{native}.deb")
    work = tree / "tmp" / version
    work.mkdir(exist_ok=True)
    for source in MODULE_SOURCES:
        shutil.copy(source, work)
    (work / "Kbuild").write_text("obj-m := gpusim.o\n")
    make = ("make", "-C", f"/usr/src/linux-headers-{version}", f"M=/tmp/{version}", "CONFIG_DEBUG_INFO_BTF_MODULES=")
    host.run("unshare", "--mount-proc", f"--root={tree}", *make, "modules")
    return work / "gpusim.ko"
