"""Running the host's own tools, and installing the packages that the service needs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from watchdogd.base.errors import WatchdogError
from watchdogd.base.text import decode, printable
from watchdogd.commands.install.places import PYTHON

# Not the caller's PATH, where a user's own compiler or Python may come first.
_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
_HEADER = "import os, sysconfig; os.stat(sysconfig.get_path('include') + '/Python.h')"
# Debian's name for each, and a command that succeeds where it is present. systemd-python has no wheels.
_PACKAGES: dict[str, tuple[str | Path, ...]] = {
    "python3-venv": (PYTHON, "-Ic", "import ensurepip"),
    "python3-dev": (PYTHON, "-Ic", _HEADER),
    "gcc": ("gcc", "--version"),
    "libc6-dev": ("test", "-e", "/usr/include/stdio.h"),
    "pkg-config": ("pkg-config", "--version"),
    "libsystemd-dev": ("test", "-e", "/usr/include/systemd/sd-journal.h"),
}


def say(message: str) -> None:
    print(printable(message, keep="\n"), file=sys.stderr)


def has_systemd() -> bool:
    return os.path.isdir("/run/systemd/system")


def attempt(*command: str | Path) -> tuple[bool, str]:
    """Whether it succeeded, and its output. pip's and apt's own settings, proxies included, pass through."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "LD_"))}
    # Ubuntu's needrestart would restart the very servers that we are to protect.
    env |= {"PATH": _PATH, "DEBIAN_FRONTEND": "noninteractive", "NEEDRESTART_SUSPEND": "1"}
    try:
        result = subprocess.run(
            command, env=env, cwd="/", stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
    except FileNotFoundError:
        return False, f"{command[0]} is not installed"
    return result.returncode == 0, decode(result.stdout).strip()


def run(goal: str, *command: str | Path, remedy: str = "") -> None:
    succeeded, output = attempt(*command)
    if not succeeded:
        *earlier, last = output.splitlines() or ["no output"]
        if earlier:
            say("\n".join(earlier[-20:]))
        raise WatchdogError(f"cannot {goal}: {last.strip().rstrip('.')}", remedy)


def require_root_only(path: Path) -> None:
    """Whoever can change what the service runs is root."""
    for part in {path, *path.parents, path.resolve(), *path.resolve().parents}:
        if part.exists() and ((status := part.stat()).st_uid or status.st_mode & (0o022 if status.st_gid else 0o002)):
            problem = f"{part} can be changed by users other than root, and the service would depend on it"
            raise WatchdogError(problem, f"Run `chown root {part}` and `chmod go-w {part}`.")


def provide_packages() -> None:
    if not attempt(PYTHON, "-Ic", "import sys; sys.exit(sys.version_info < (3, 10))")[0]:
        raise WatchdogError(f"the service needs Python 3.10 or later as {PYTHON}", "Install the system's python3.")
    missing = [name for name, check in _PACKAGES.items() if not attempt(*check)[0]]
    if not missing:
        return
    names = " ".join(missing)
    if not shutil.which("apt-get", path=_PATH):
        raise WatchdogError("system packages are missing", f"Install this system's equivalent of: {names}")
    attempt("apt-get", "update")  # one broken source fails this, and the others may still serve
    install = ("apt-get", "install", "--yes", "--no-install-recommends", "-o", "DPkg::Lock::Timeout=120")
    say(f"Installing {', '.join(missing)}.")
    run("install packages", *install, *missing, remedy=f"Install {names}, and try again.")
