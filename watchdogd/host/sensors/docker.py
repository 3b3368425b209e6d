"""A container's name, from Docker's files. Asking dockerd would wait on a process that may be short of memory too."""

from pathlib import Path

import msgspec

from watchdogd.base import proc
from watchdogd.base.text import printable

_SETTINGS = Path("/etc/docker/daemon.json")
_USUAL_ROOT = "/var/lib/docker"


class _Settings(msgspec.Struct, rename="kebab"):
    data_root: str = ""


class _Container(msgspec.Struct, rename="pascal"):
    name: str


def container_name(container_id: str, settings: Path = _SETTINGS) -> str | None:
    """None for another runtime's container."""
    try:
        root = msgspec.json.decode(proc.read(str(settings)).strip() or b"{}", type=_Settings).data_root or _USUAL_ROOT
        record = Path(root, "containers", container_id, "config.v2.json").read_bytes()
        return printable(msgspec.json.decode(record, type=_Container).name.lstrip("/")) or None
    except (OSError, msgspec.DecodeError):
        return None
