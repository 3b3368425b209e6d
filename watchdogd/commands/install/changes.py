"""Changes to the host's files that can be taken back."""

import os
from pathlib import Path

# A file's bytes, a link's target, or nothing there.
Content = bytes | Path | None


class Secret(bytes):
    """A file's bytes, for root alone."""


def put(path: Path, content: Content) -> None:
    """At once, so that a reader finds the old or the new."""
    if content is None:
        path.unlink(missing_ok=True)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{path.name}.new")
    unfinished.unlink(missing_ok=True)
    if isinstance(content, Path):
        unfinished.symlink_to(content)
    else:
        mode = 0o600 if isinstance(content, Secret) else 0o666
        with open(os.open(unfinished, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
    unfinished.replace(path)


class Changes:
    def __init__(self) -> None:
        self._before: dict[Path, Content] = {}

    def put(self, path: Path, content: Content) -> None:
        before = path.readlink() if path.is_symlink() else path.read_bytes() if path.exists() else None
        self._before.setdefault(path, before)
        put(path, content)

    def undo(self) -> None:
        for path, before in reversed(self._before.items()):
            put(path, before)
