"""Changes to the host's files that can be rolled back."""

from pathlib import Path

from watchdogd.base.files import write_atomically

# What a path holds: a file's bytes, a symbolic link's target, or nothing.
Content = bytes | Path | None


class Secret(bytes):
    """The bytes of a file that only root may read."""


def put(path: Path, content: Content) -> None:
    """Replace or remove a file or link atomically."""
    if content is None:
        path.unlink(missing_ok=True)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, Path):
        _link_atomically(path, content)
    elif isinstance(content, Secret):
        write_atomically(path, content, mode=0o600)
    else:
        write_atomically(path, content)


def _link_atomically(path: Path, target: Path) -> None:
    draft = path.with_name(f".{path.name}.new")
    draft.unlink(missing_ok=True)
    draft.symlink_to(target)
    draft.replace(path)


def _content_of(path: Path) -> Content:
    if path.is_symlink():
        return path.readlink()
    if path.exists():
        return path.read_bytes()
    return None


class Changes:
    """Writes files, and remembers what each held first."""

    def __init__(self) -> None:
        self._originals: dict[Path, Content] = {}

    def put(self, path: Path, content: Content) -> None:
        if path not in self._originals:
            self._originals[path] = _content_of(path)
        put(path, content)

    def undo(self) -> None:
        for path, original in reversed(self._originals.items()):
            put(path, original)
