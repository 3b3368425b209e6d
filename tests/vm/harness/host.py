"""The harness's needs on the host: programs, locks and a cache."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import IO

ROOT = Path(__file__).resolve().parents[3]
FILES = ROOT / "tests" / "vm" / "files"
CACHE = (ROOT / ".cache" / "vm").resolve()  # recipes name its folders, and checkouts may share it through a link

PACKAGES = (
    *("mmdebstrap", "debian-archive-keyring", "e2fsprogs", "kmod", "cpio"),
    *("qemu-system-x86", "qemu-system-arm", "qemu-utils"),
    # pip configures systemd-python's source before it will download it.
    *("gcc", "pkg-config", "libsystemd-dev"),
)


def run(*command: str | Path, **options) -> str:
    """Returns the command's output. Its messages go to our stderr."""
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def install_packages() -> None:
    query = ["dpkg-query", "--show", "--showformat=${db:Status-Status}\n", *PACKAGES]
    if subprocess.run(query, capture_output=True, text=True).stdout.split() != ["installed"] * len(PACKAGES):
        apt = ("apt-get", "-o", "DPkg::Lock::Timeout=600", "--yes", "--no-install-recommends")
        run(*apt, "update")
        run(*apt, "install", *PACKAGES, env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"})


def lock(path: Path) -> IO[str]:
    """Waits for the lock, which lasts until the returned file is closed."""
    file = path.open("a")
    fcntl.flock(file, fcntl.LOCK_EX)
    return file


def cached(name: str, recipe: list[str | Path], build: Callable[[Path], None]) -> Path:
    """The folder that `build` filled for this recipe, whose paths count by content.

    A finished build replaces those of the same name from other recipes.
    """
    digest = hashlib.sha256()
    for item in recipe:
        digest.update(item.read_bytes() if isinstance(item, Path) else item.encode())
    parent = CACHE / name
    folder, unfinished = parent / digest.hexdigest()[:12], parent / "unfinished"
    parent.mkdir(parents=True, exist_ok=True)
    with lock(CACHE / f"{name}.lock"):
        if not folder.exists():
            print(f"Building {parent}", file=sys.stderr)
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir()
            build(unfinished)
            unfinished.rename(folder)
            for stale in set(parent.iterdir()) - {folder}:
                shutil.rmtree(stale)
    return folder
