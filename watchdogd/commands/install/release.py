"""A root-owned copy of the running code, in a virtual environment of the system's Python."""

import base64
import hashlib
import importlib.metadata
import os
import zipfile
from pathlib import Path

import watchdogd
from watchdogd import NAME
from watchdogd.base.errors import WatchdogError
from watchdogd.commands.install import system
from watchdogd.commands.install.places import PYTHON

_PACKAGES = ("watchdogd", "worker_shim")
_WHEEL = "Wheel-Version: 1.0\nGenerator: gpu-watchdogd\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def distribution() -> importlib.metadata.Distribution:
    remedy = "Install the project with pip, and run that copy."
    built = [shipped(f"{NAME}.service"), *(Path(watchdogd.ARCH_DIR, name) for name in ("ledger.bpf.o", "libbpf.so.1"))]
    if not all(path.exists() for path in built):
        raise WatchdogError(f"this copy has no unit, or no probes or libbpf for {os.uname().machine}", remedy)
    try:
        return importlib.metadata.distribution(NAME)
    except importlib.metadata.PackageNotFoundError:
        raise WatchdogError("this copy has no list of its dependencies", remedy) from None


def shipped(name: str) -> Path:
    return Path(watchdogd.BUILT_DIR, "systemd", name)


def repack(source: importlib.metadata.Distribution, folder: Path) -> Path:
    """The running code as a wheel. The one that it came from may be gone, or may only point at a checkout."""
    root = Path(watchdogd.__file__).parent.parent
    stem = f"{NAME.replace('-', '_')}-{source.version}"
    files = {
        str(path.relative_to(root)): path.read_bytes()
        for package in _PACKAGES
        for path in sorted((root / package).rglob("*"))
        if path.is_file() and "__pycache__" not in path.parts
    }
    files[f"{stem}.dist-info/WHEEL"] = _WHEEL.encode()
    for name in ("METADATA", "entry_points.txt"):
        files[f"{stem}.dist-info/{name}"] = (source.read_text(name) or "").encode()
    record = f"{stem}.dist-info/RECORD"
    rows = [f"{name},sha256={_digest(data)},{len(data)}\n" for name, data in files.items()]
    files[record] = "".join([*rows, f"{record},,\n"]).encode()
    path = folder / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for name, data in files.items():
            wheel.writestr(name, data)
    return path


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")


def build(source: importlib.metadata.Distribution, folder: Path) -> None:
    system.run("make a virtual environment", PYTHON, "-I", "-m", "venv", folder)
    wheel = repack(source, folder)
    # No cache: under sudo it may be the user's, who could then choose what root runs.
    pip = (folder / "bin/python", "-I", "-m", "pip", "install", "--quiet", "--no-cache-dir", "--no-user")
    remedy = "pip needs an index, or PIP_NO_INDEX=1 and PIP_FIND_LINKS with a folder of wheels."
    system.say("Installing the dependencies, and compiling systemd-python.")
    system.run("install the dependencies", *pip, "--disable-pip-version-check", f"{wheel}[systemd]", remedy=remedy)
    wheel.unlink()
    (folder / "README.md").write_text((source.read_text("METADATA") or "").partition("\n\n")[2])
    system.run("load the new copy", folder / "bin/python", "-Ic", "import systemd.journal, watchdogd.daemon.main")
