"""The paths of an installation."""

from pathlib import Path

from watchdogd import NAME

PYTHON = Path("/usr/bin/python3")
LOCK = Path(f"/run/{NAME}-install.lock")

# What `install` makes. A virtual environment cannot be moved, so each is built in RELEASES, and CURRENT links to one.
HOME = Path(f"/opt/{NAME}")
RELEASES = HOME / "releases"
CURRENT = HOME / "current"
COMMAND = Path(f"/usr/local/bin/{NAME}")

# The Debian package's virtual environment, and its command.
PACKAGE = Path(f"/usr/lib/{NAME}")
PACKAGE_COMMAND = Path(f"/usr/bin/{NAME}")

# systemd's files: the unit, its two drop-ins, the link that enables it, and the texts of `journalctl -x`.
SERVICE = f"{NAME}.service"
UNIT = Path("/etc/systemd/system") / SERVICE
OBSERVE = Path(f"{UNIT}.d/10-observe.conf")
FOLDERS = Path(f"{UNIT}.d/10-folders.conf")
ENABLED = UNIT.parent / "multi-user.target.wants" / SERVICE
CATALOG = Path(f"/usr/lib/systemd/catalog/{NAME}.catalog")

MAN_PAGE = Path(f"/usr/local/share/man/man8/{NAME}.8")
COMPLETIONS = {
    "bash": Path(f"/usr/local/share/bash-completion/completions/{NAME}"),
    "zsh": Path(f"/usr/local/share/zsh/site-functions/_{NAME}"),
    "fish": Path(f"/etc/fish/completions/{NAME}.fish"),  # fish looks in /usr/local only under a desktop's XDG_DATA_DIRS
}
MANUALS = (MAN_PAGE, *COMPLETIONS.values())
