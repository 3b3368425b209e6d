"""The kernel and initramfs that QEMU loads, unpacked here because emulated decompression takes seconds."""

import lzma
import shutil
from pathlib import Path

from tests.vm.harness import host
from tests.vm.harness.architectures import Architecture

XZ_MAGIC = b"\xfd7zXZ\0"


def boot_files(arch: Architecture, rootfs: Path) -> tuple[Path, Path]:
    def build(folder: Path) -> None:
        kernel = (rootfs / "kernel").read_bytes()
        (folder / "kernel").write_bytes(_inner_elf(kernel) if arch.name == "x86_64" else kernel)
        _pack_initramfs(rootfs / "initramfs", folder / "initramfs.cpio")

    folder = host.cached(f"boot-{arch.name}", [str(rootfs), Path(__file__), host.FILES / "init"], build)
    return folder / "kernel", folder / "initramfs.cpio"


def _inner_elf(bzimage: bytes) -> bytes:
    """QEMU starts this directly, through its PVH entry point."""
    return lzma.LZMADecompressor().decompress(bzimage[bzimage.index(XZ_MAGIC) :])


def _pack_initramfs(staged: Path, archive: Path) -> None:
    tree = Path(shutil.copytree(staged, archive.with_suffix("")))
    shutil.copy(host.FILES / "init", tree)
    for module in list(tree.glob("modules/*.xz")):
        module.with_suffix("").write_bytes(lzma.decompress(module.read_bytes()))
        module.unlink()
    names = "".join(f"{path.relative_to(tree)}\n" for path in sorted(tree.rglob("*")))
    host.run("cpio", "--create", "--quiet", "--format=newc", "--file", archive, input=names, cwd=tree)
    shutil.rmtree(tree)
