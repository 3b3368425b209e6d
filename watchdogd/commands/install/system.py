"""Run the host's own tools, and install the system packages that the service needs."""

import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from watchdogd.base.errors import WatchdogError
from watchdogd.base.text import decode, printable
from watchdogd.commands.install.places import PYTHON

# Not the caller's PATH, where a user's own Python may come first.
_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
# Debian's name for each package, and a module that it gives the system's Python.
# PyPI has systemd-python only as source, which would need a compiler.
_PACKAGES = {"python3-venv": "ensurepip", "python3-systemd": "systemd.journal"}
_APT_LOCK_WAIT_S = 120  # an automatic upgrade may be running
_SHOWN_LINES = 20  # of a failed tool's output, before its last line


class Result(NamedTuple):
    succeeded: bool
    output: str  # stdout and stderr together


def say(message: str) -> None:
    print(printable(message, keep="\n"), file=sys.stderr)


def has_systemd() -> bool:
    return os.path.isdir("/run/systemd/system")


def attempt(*command: str | Path) -> Result:
    """Run a tool that may fail. The caller's settings for pip and apt, proxies included, pass through."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "LD_"))}
    env["PATH"] = _PATH
    env["DEBIAN_FRONTEND"] = "noninteractive"
    # Ubuntu's needrestart would restart the very servers that we are to protect.
    env["NEEDRESTART_SUSPEND"] = "1"
    try:
        finished = subprocess.run(
            command, env=env, cwd="/", stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
    except FileNotFoundError:
        return Result(False, f"{command[0]} is not installed")
    return Result(finished.returncode == 0, decode(finished.stdout).strip())


def run(goal: str, *command: str | Path, remedy: str = "") -> str:
    """Run a tool and return its output. If it fails, show the end of the output and raise "cannot GOAL"."""
    result = attempt(*command)
    if result.succeeded:
        return result.output
    lines = result.output.splitlines() or ["no output"]
    cause = lines.pop().strip().rstrip(".")
    if lines:
        say("\n".join(lines[-_SHOWN_LINES:]))
    raise WatchdogError(f"cannot {goal}: {cause}", remedy)


def require_root_only(path: Path) -> None:
    """Raise if another user could change this path or a folder above it, since they could then run code as root."""
    resolved = path.resolve()
    for part in {path, *path.parents, resolved, *resolved.parents}:
        if part.exists() and _others_can_change(part.stat()):
            problem = f"{part} can be changed by users other than root, and the service would depend on it"
            raise WatchdogError(problem, f"Run `chown root {part}` and `chmod go-w {part}`.")


def _others_can_change(info: os.stat_result) -> bool:
    if info.st_uid != 0 or info.st_mode & stat.S_IWOTH:
        return True
    return info.st_gid != 0 and bool(info.st_mode & stat.S_IWGRP)


def provide_packages() -> None:
    """Install the system packages that are missing, or name them where there is no apt."""
    if not _python_runs("import sys; sys.exit(sys.version_info < (3, 10))"):
        raise WatchdogError(f"the service needs Python 3.10 or later as {PYTHON}", "Install the system's python3.")
    missing = [package for package, module in _PACKAGES.items() if not _python_runs(f"import {module}")]
    if not missing:
        return
    names = " ".join(missing)
    if not shutil.which("apt-get", path=_PATH):
        raise WatchdogError("system packages are missing", f"Install this system's equivalent of: {names}")
    attempt("apt-get", "update")  # one broken source fails this, and the others may still serve
    say(f"Installing {', '.join(missing)}.")
    options = ("--yes", "--no-install-recommends", "-o", f"DPkg::Lock::Timeout={_APT_LOCK_WAIT_S}")
    run("install packages", "apt-get", "install", *options, *missing, remedy=f"Install {names}, and try again.")


def _python_runs(source: str) -> bool:
    return attempt(PYTHON, "-Ic", source).succeeded


def find_systemd_module() -> Path:
    """Return the folder of the `systemd` module that the system's Python imports."""
    output = run("find python3-systemd", PYTHON, "-Ic", "import systemd; print(systemd.__path__[0])")
    return Path(output.splitlines()[-1])  # Python may print warnings as it starts
