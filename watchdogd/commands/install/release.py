"""Build a release: a root-owned copy of the running code, in a virtual environment of the system's Python.

The code is copied as it is, since the wheel that it came from may be gone or may only point at a checkout.
pip installs the dependencies. The `systemd` module is a link to the distribution's, so nothing is compiled.
"""

import importlib.metadata
import os
from pathlib import Path

import watchdogd
from watchdogd import NAME
from watchdogd.base.errors import WatchdogError
from watchdogd.commands.install import places, system

_OUR_PACKAGES = ("watchdogd", "worker_shim")
_LAUNCHER = """\
#!{interpreter}
import sys

from watchdogd.commands import main

sys.exit(main())
"""


def launcher(interpreter: str) -> str:
    """Return the text of the `gpu-watchdogd` command."""
    return _LAUNCHER.format(interpreter=interpreter)


def shipped(name: str) -> Path:
    """Return the path of the unit or the catalog that comes with this copy."""
    return Path(watchdogd.BUILT_DIR, "systemd", name)


def running_distribution() -> importlib.metadata.Distribution:
    """Return the metadata of the running copy. Raise if that copy lacks something that the service needs."""
    remedy = "Install the project with pip, and run that copy."
    built = Path(watchdogd.ARCH_DIR)
    needed = (shipped(places.SERVICE), built / "ledger.bpf.o", built / "libbpf.so.1")
    if not all(path.exists() for path in needed):
        raise WatchdogError(f"this copy has no unit, or no probes or libbpf for {os.uname().machine}", remedy)
    try:
        return importlib.metadata.distribution(NAME)
    except importlib.metadata.PackageNotFoundError:
        raise WatchdogError("this copy has no list of its dependencies", remedy) from None


def build(source: importlib.metadata.Distribution, folder: Path, systemd_module: Path) -> None:
    """Fill an empty folder with a release, and check that the daemon can be imported from it."""
    system.run("make a virtual environment", places.PYTHON, "-I", "-m", "venv", folder)
    python = folder / "bin/python"
    (site,) = folder.glob("lib/python3*/site-packages")

    _install_dependencies(source, python)
    # A link to this one module keeps the host's other libraries out, so no `sudo pip install` can break the daemon.
    (site / "systemd").symlink_to(systemd_module)
    _copy_code(site)
    # The service sees a read-only file system, so it cannot write bytecode for itself.
    copies = [site / package for package in _OUR_PACKAGES]
    system.run("compile the new copy", python, "-I", "-m", "compileall", "-q", *copies)
    _write_metadata(source, folder, site)

    command = folder / "bin" / NAME
    command.write_text(launcher(str(python)))
    command.chmod(0o755)
    system.run("load the new copy", python, "-Ic", "import systemd.journal, watchdogd.daemon.main")


def _install_dependencies(source: importlib.metadata.Distribution, python: Path) -> None:
    declared = source.requires or []
    requirements = [requirement for requirement in declared if "extra ==" not in requirement]
    options = (
        "--quiet",
        "--no-user",
        "--disable-pip-version-check",
        "--no-cache-dir",  # under sudo the cache may be the user's, who could then choose what root runs
        "--prefer-binary",  # an older wheel, rather than newer source that needs a compiler
    )
    pip_install = (python, "-I", "-m", "pip", "install", *options)
    remedy = "pip needs an index, or PIP_NO_INDEX=1 and PIP_FIND_LINKS with a folder of wheels."
    system.say("Installing the dependencies.")
    system.run("install the dependencies", *pip_install, *requirements, remedy=remedy)


def _copy_code(site: Path) -> None:
    """Copy the running code's bytes. copytree() would also copy the modes that its owner chose."""
    root = Path(watchdogd.__file__).parent.parent
    for package in _OUR_PACKAGES:
        for original in (root / package).rglob("*"):
            relative = original.relative_to(root)
            if original.is_file() and "__pycache__" not in relative.parts:
                copy = site / relative
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(original.read_bytes())


def _write_metadata(source: importlib.metadata.Distribution, folder: Path, site: Path) -> None:
    """Keep the list of dependencies, for an `install` from this release, and the README, which the unit names."""
    metadata = source.read_text("METADATA") or ""
    dist_info = site / f"{NAME.replace('-', '_')}-{source.version}.dist-info"
    dist_info.mkdir()
    (dist_info / "METADATA").write_text(metadata, encoding="utf-8")
    _headers, _, readme = metadata.partition("\n\n")
    (folder / "README.md").write_text(readme, encoding="utf-8")
