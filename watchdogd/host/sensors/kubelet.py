"""A pod's name, from the kubelet's folder for its logs. That needs no credentials, and suits any runtime."""

import os
import re
from pathlib import Path

from watchdogd.base.text import printable

_LOGS = Path("/var/log/pods")
# systemd's cgroup driver writes the uid with underscores. A static pod's has no separators.
_POD = re.compile(r"kubepods.*?[/-]pod([0-9a-f_-]{32,36})(?:\.slice|/|$)")


def pod_name(cgroup: str, logs: Path = _LOGS) -> str | None:
    """As namespace/name."""
    if not (found := _POD.search(cgroup)):
        return None
    ending = "_" + found[1].replace("_", "-")
    try:
        folder = next((name for name in os.listdir(logs) if name.endswith(ending)), "")
    except OSError:
        return None
    return printable(folder.removesuffix(ending).replace("_", "/", 1)) or None
