"""Where an installation lives."""

from pathlib import Path

from watchdogd import NAME

HOME = Path(f"/opt/{NAME}")
# A virtual environment cannot be moved, so each is built where it stays, and a link chooses one.
RELEASES = HOME / "releases"
CURRENT = HOME / "current"
COMMAND = Path(f"/usr/local/bin/{NAME}")
SERVICE = f"{NAME}.service"
UNIT = Path("/etc/systemd/system") / SERVICE
OBSERVE = Path(f"{UNIT}.d/10-observe.conf")
FOLDERS = Path(f"{UNIT}.d/10-folders.conf")
CATALOG = Path(f"/usr/lib/systemd/catalog/{NAME}.catalog")
LOCK = Path(f"/run/{NAME}-install.lock")
PYTHON = Path("/usr/bin/python3")
ENABLED = UNIT.parent / "multi-user.target.wants" / SERVICE
# The Debian package's virtual environment, and its command.
PACKAGE = Path(f"/usr/lib/{NAME}")
PACKAGE_COMMAND = Path(f"/usr/bin/{NAME}")
