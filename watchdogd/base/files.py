"""Read and write whole files."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the tracer uses this module, and pathlib would add nearly 1 MiB to its locked memory
    from pathlib import Path

_CHUNK_BYTES = 16384  # most files of /proc come in one read


def read_or_empty(path: str | Path) -> bytes:
    """Read a file that may be missing or unreadable, as those in /proc and /sys often are."""
    # The daemon's loop calls this for many processes, and open() would add a file object and more system calls.
    try:
        fd = os.open(path, os.O_RDONLY)
    except OSError:
        return b""
    try:
        chunks = []
        while chunk := os.read(fd, _CHUNK_BYTES):
            chunks.append(chunk)
        return b"".join(chunks)
    except OSError:
        return b""
    finally:
        os.close(fd)


def read_whole(fd: int) -> bytes:
    """Read an open file from its start to its end, wherever its offset is.

    No one size is enough: /proc/PID/status lists up to 65,536 groups before the memory figures. A short read is no
    sign of the end either, since a table such as /proc/vmstat comes a page at a time.
    """
    data = bytearray()
    while chunk := os.pread(fd, _CHUNK_BYTES, len(data)):
        data += chunk
    return bytes(data)


def write_atomically(
    path: Path, data: bytes, mode: int = 0o644, sync: bool = True, owner: tuple[int, int] | None = None
) -> None:
    """Replace a file, so that a reader finds all of the old content or all of the new.

    The file gets exactly `mode`, whatever the umask. With `sync`, a power cut also leaves one or the other.
    `owner` is a uid and a gid. It is set on the open file, since in a shared folder a name can be diverted.
    """
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(fd, "wb") as file:
            os.fchmod(fd, mode)
            if owner:
                os.fchown(fd, *owner)
            file.write(data)
            file.flush()
            if sync:
                os.fsync(fd)
        draft.replace(path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise


def sync_folder(folder: str | Path) -> None:
    """Make the names that were added to a folder outlast a power cut."""
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
