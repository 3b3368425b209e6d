"""The product and its libraries as one virtual environment, which serves each Python that the packages support.

Extension modules have their Python's version in their names, so all versions' can share a folder.
"""

import email
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import tomli

from watchdogd.commands.install import places

ROOT = Path(__file__).resolve().parent.parent
MACHINES = {"arm64": "aarch64", "amd64": "x86_64"}
PYTHON_MINORS = (10, 11, 12, 13, 14)  # from Ubuntu 22.04 to 26.04
GLIBC_MINOR = 34  # what the carried libbpf needs
DEPENDS = f"libc6 (>= 2.{GLIBC_MINOR}), python3 (>= 3.{PYTHON_MINORS[0]}), python3 (<< 3.{PYTHON_MINORS[-1] + 1})"
_SOURCE_ONLY = "argparse-manpage"  # but pure Python
_LICENCE_FILE = re.compile(r"licen[cs]e|copying|notice", re.IGNORECASE)
_LICENCE_IN_HEADER = {"nvidia-ml-py": "pynvml.py"}


def _pip(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments], check=True)


def download(arch: str, folder: Path) -> list[Path]:
    """The oldest Python chooses the versions, and the others get the same."""
    tags = ("1", "2010", "2014", *(f"_2_{minor}" for minor in range(5, GLIBC_MINOR + 1)))
    command = ["download", "--only-binary=:all:", f"--dest={folder}", f"--find-links={folder}"]
    command += [f"--platform=manylinux{tag}_{MACHINES[arch]}" for tag in tags]
    oldest, *others = (f"--python-version=3.{minor}" for minor in PYTHON_MINORS)
    _pip("wheel", "--no-deps", f"--wheel-dir={folder}", _SOURCE_ONLY)
    _pip(*command, oldest, *tomli.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    compiled = ["==".join(wheel.name.split("-")[:2]) for wheel in folder.glob("*-cp3*-cp3*.whl")]
    for version in others:
        _pip(*command, version, "--no-deps", *compiled)
    return sorted(folder.glob("*.whl"))


def assemble(arch: str, wheels: list[Path], home: Path) -> None:
    site = home / "site"
    for path in wheels:
        with zipfile.ZipFile(path) as wheel:
            wheel.extractall(site)
    (home / "bin").mkdir()
    (home / "bin/python").symlink_to(places.PYTHON)
    Path(shutil.move(next(site.glob("py_spy-*.data/scripts/py-spy")), home / "bin")).chmod(0o755)
    for unused in site.glob("*.data"):
        shutil.rmtree(unused)
    # A RECORD lists one Python's files. PyYAML's accelerator embeds libyaml, and we parse no YAML.
    for unused in (*site.glob("*.dist-info/RECORD"), *site.glob("yaml/_yaml.*.so")):
        unused.unlink()
    foreign = set(MACHINES.values()) - {MACHINES[arch]}
    for name in ("watchdogd", "worker_shim"):
        shutil.copytree(ROOT / name, site / name, ignore=shutil.ignore_patterns("__pycache__", "*.egg-info", *foreign))

    # Of the host's libraries it sees only systemd's, so that nobody's `sudo pip install` can break the daemon.
    (home / "pyvenv.cfg").write_text(f"home = {places.PYTHON.parent}\ninclude-system-site-packages = false\n")
    (site / "systemd").symlink_to("../../python3/dist-packages/systemd")
    for minor in PYTHON_MINORS:
        (library := home / f"lib/python3.{minor}").mkdir(parents=True)
        (library / "site-packages").symlink_to("../../site")


def licences(home: Path) -> str:
    """Each library's version and licence, and the files that have the text."""
    site, lines = home / "site", []
    for info in sorted(site.glob("*.dist-info"), key=lambda path: path.name.lower()):
        metadata = email.message_from_string((info / "METADATA").read_text())
        name = metadata["Name"]
        texts = [path for path in sorted(info.rglob("*")) if path.is_file() and _LICENCE_FILE.search(path.name)]
        texts += [site / _LICENCE_IN_HEADER[name]] if name in _LICENCE_IN_HEADER else []
        if not texts:
            sys.exit(f"{name} comes with no licence file, so it cannot be bundled.")
        classified = [text.split(" :: ")[-1] for text in metadata.get_all("Classifier", []) if "License ::" in text]
        licence = metadata["License-Expression"] or ", ".join(classified) or metadata["License"] or "see its file"
        lines += [f"{name} {metadata['Version']}: {licence}", *(f"  {path.relative_to(site)}" for path in texts)]
    return "\n".join(lines) + "\n"
