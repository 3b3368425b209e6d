"""Bundle the product and its libraries as one virtual environment, which serves each Python that the packages support.

Extension modules have their Python's version in their names, so those of all versions can share a folder.
"""

import email
import email.message
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import tomli

from watchdogd.commands.install import places

ROOT = Path(__file__).resolve().parent.parent
MACHINES = {"arm64": "aarch64", "amd64": "x86_64"}  # Debian's name, and the kernel's
PYTHON_MINORS = (10, 11, 12, 13, 14)  # from Ubuntu 22.04 to 26.04
GLIBC_MINOR = 34  # what the carried libbpf needs
DEPENDS = f"libc6 (>= 2.{GLIBC_MINOR}), python3 (>= 3.{PYTHON_MINORS[0]}), python3 (<< 3.{PYTHON_MINORS[-1] + 1})"
_OLDEST_MANYLINUX_GLIBC_MINOR = 5
_SOURCE_ONLY = "argparse-manpage"  # PyPI has no wheel of it, but it is pure Python
_LICENCE_FILE = re.compile(r"licen[cs]e|copying|notice", re.IGNORECASE)
_LICENCE_IN_HEADER = {"nvidia-ml-py": "pynvml.py"}


def _pip(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments], check=True)


def _platforms(arch: str) -> list[str]:
    """List the tags of the wheels that run on the oldest glibc that the package supports."""
    standards = ["manylinux1", "manylinux2010", "manylinux2014"]
    for minor in range(_OLDEST_MANYLINUX_GLIBC_MINOR, GLIBC_MINOR + 1):
        standards.append(f"manylinux_2_{minor}")
    return [f"{standard}_{MACHINES[arch]}" for standard in standards]


def download(arch: str, folder: Path) -> list[Path]:
    """Fetch the dependencies' wheels for every Python. The oldest chooses the versions, and the others get the same."""
    command = ["download", "--only-binary=:all:", f"--dest={folder}", f"--find-links={folder}"]
    command += [f"--platform={platform}" for platform in _platforms(arch)]
    project = tomli.loads((ROOT / "pyproject.toml").read_text())["project"]

    _pip("wheel", "--no-deps", f"--wheel-dir={folder}", _SOURCE_ONLY)
    _pip(*command, f"--python-version=3.{PYTHON_MINORS[0]}", *project["dependencies"])

    for_one_python = []
    for wheel in folder.glob("*-cp3*-cp3*.whl"):
        name, version, *_ = wheel.name.split("-")
        for_one_python.append(f"{name}=={version}")
    for minor in PYTHON_MINORS[1:]:
        _pip(*command, f"--python-version=3.{minor}", "--no-deps", *for_one_python)
    return sorted(folder.glob("*.whl"))


def assemble(arch: str, wheels: list[Path], home: Path) -> None:
    """Make the virtual environment in `home`, from the wheels and this checkout's code."""
    site = home / "site"
    for path in wheels:
        with zipfile.ZipFile(path) as wheel:
            wheel.extractall(site)

    programs = home / "bin"
    programs.mkdir()
    (programs / "python").symlink_to(places.PYTHON)
    (py_spy,) = site.glob("py_spy-*.data/scripts/py-spy")
    py_spy.chmod(0o755)
    py_spy.rename(programs / "py-spy")
    _remove_unused(site)

    other_machines = set(MACHINES.values()) - {MACHINES[arch]}
    left_out = shutil.ignore_patterns("__pycache__", "*.egg-info", *other_machines)
    for package in ("watchdogd", "worker_shim"):
        shutil.copytree(ROOT / package, site / package, ignore=left_out)

    # Of the host's libraries it sees only systemd's, so that nobody's `sudo pip install` can break the daemon.
    (home / "pyvenv.cfg").write_text(f"home = {places.PYTHON.parent}\ninclude-system-site-packages = false\n")
    (site / "systemd").symlink_to("../../python3/dist-packages/systemd")
    for minor in PYTHON_MINORS:
        library = home / f"lib/python3.{minor}"
        library.mkdir(parents=True)
        (library / "site-packages").symlink_to("../../site")


def _remove_unused(site: Path) -> None:
    for folder in site.glob("*.data"):
        shutil.rmtree(folder)
    for record in site.glob("*.dist-info/RECORD"):  # each lists the files of one Python only
        record.unlink()
    for accelerator in site.glob("yaml/_yaml.*.so"):  # it embeds libyaml, and we parse no YAML
        accelerator.unlink()


def list_licences(home: Path) -> str:
    """List each bundled library's version and licence, and the files that have the licence's text."""
    site = home / "site"
    lines = []
    for dist_info in sorted(site.glob("*.dist-info"), key=lambda path: path.name.lower()):
        metadata = email.message_from_string((dist_info / "METADATA").read_text())
        name = metadata["Name"]
        files = [path for path in sorted(dist_info.rglob("*")) if path.is_file() and _LICENCE_FILE.search(path.name)]
        if name in _LICENCE_IN_HEADER:
            files.append(site / _LICENCE_IN_HEADER[name])
        if not files:
            sys.exit(f"{name} comes with no licence file, so it cannot be bundled.")
        lines.append(f"{name} {metadata['Version']}: {_licence_name(metadata)}")
        for path in files:
            lines.append(f"  {path.relative_to(site)}")
    return "\n".join(lines) + "\n"


def _licence_name(metadata: email.message.Message) -> str:
    classifiers = metadata.get_all("Classifier", [])
    classified = [text.split(" :: ")[-1] for text in classifiers if "License ::" in text]
    return metadata["License-Expression"] or ", ".join(classified) or metadata["License"] or "see its file"
