"""Read and write whole files."""

import os
from pathlib import Path


def read_or_empty(path: str | Path) -> bytes:
    """Read a file that may be missing or unreadable, as those in /proc and /sys often are."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""


def write_atomically(path: Path, data: bytes, mode: int = 0o644, sync: bool = True) -> None:
    """Replace a file, so that a reader finds all of the old content or all of the new.

    The file gets exactly `mode`, whatever the umask. With `sync`, a power cut also leaves one or the other.
    """
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(fd, "wb") as file:
            os.fchmod(fd, mode)
            file.write(data)
            file.flush()
            if sync:
                os.fsync(fd)
        draft.replace(path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise


def sync_folder(folder: Path) -> None:
    """Make the names that were added to a folder outlast a power cut."""
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
