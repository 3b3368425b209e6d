"""Builds the Debian packages into dist/, for the architectures named or for both. Nothing is compiled here."""

import email.utils
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import bundle
from bundle import ROOT

from watchdogd import NAME, __version__
from watchdogd.commands import completion, manual
from watchdogd.commands.install import places

COMMAND = f"""#!{places.PACKAGE}/bin/python -I
import sys

from watchdogd.commands import main

sys.exit(main())
"""
COMPLETIONS = {
    "bash": f"bash-completion/completions/{NAME}",
    "zsh": f"zsh/vendor-completions/_{NAME}",
    "fish": f"fish/vendor_completions.d/{NAME}.fish",
}


def changelog() -> str:
    """The last commit's time is in the version, so that apt takes a later build as an upgrade."""
    git = ["git", "-C", ROOT, "log", "-1", "--format=%ct"]
    commit = subprocess.run(git, capture_output=True, text=True).stdout if shutil.which("git") else ""
    made = int(commit or time.time())
    version = f"{__version__}+{time.strftime('%Y%m%d.%H%M%S', time.gmtime(made))}"
    maintainer = email.message_from_string((ROOT / "debian/control").read_text())["Maintainer"]
    signature = f" -- {maintainer}  {email.utils.formatdate(made).replace('-0000', '+0000')}"
    return f"{NAME} ({version}) unstable; urgency=medium\n\n  * Built from the project's source.\n\n{signature}\n"


def unit() -> str:
    text = (ROOT / "systemd" / places.SERVICE).read_text()
    text = text.replace(f"file://{places.CURRENT}/README.md", f"man:{NAME}({manual.SECTION})")
    return text.replace(str(places.COMMAND), str(places.PACKAGE_COMMAND))


def stage(arch: str, wheels: list[Path], source: Path) -> None:
    home = source / f"tree{places.PACKAGE}"
    bundle.assemble(arch, wheels, home)
    shutil.copytree(ROOT / "debian", source / "debian")
    shutil.copytree(ROOT / "docs", source / f"tree/usr/share/doc/{NAME}/docs")
    notices = ((ROOT / "LICENSE").read_text(), (ROOT / "debian/copyright").read_text(), bundle.licences(home))
    files = {
        "debian/changelog": changelog(),
        "debian/copyright": "\n".join(notices),
        f"debian/{places.SERVICE}": unit(),
        f"tree{places.PACKAGE_COMMAND}": COMMAND,
        f"tree/etc/needrestart/conf.d/{NAME}.conf": (ROOT / "debian/needrestart.conf").read_text(),
        f"tree{places.CATALOG}": (ROOT / "systemd" / places.CATALOG.name).read_text(),
        f"tree/usr/share/doc/{NAME}/README.md": (ROOT / "README.md").read_text(),
        f"tree/usr/share/doc/{NAME}/CHANGELOG.md": (ROOT / "CHANGELOG.md").read_text(),
        f"tree/usr/share/man/man8/{NAME}.8": manual.man_page(),
        **{f"tree/usr/share/{path}": completion.script(shell) for shell, path in COMPLETIONS.items()},
    }
    for name, text in files.items():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_text(text)


def build(arch: str, output: Path) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        stage(arch, bundle.download(arch, folder / "wheels"), folder / NAME)
        # The check of build dependencies would ask for a compiler.
        options = ("--build=binary", "--no-sign", "--no-pre-clean", "--no-check-builddeps", f"--host-arch={arch}")
        env = os.environ | {"BUNDLE_DEPENDS": bundle.DEPENDS, "DEB_BUILD_OPTIONS": "nocheck"}
        subprocess.run(["dpkg-buildpackage", *options], cwd=folder / NAME, env=env, check=True)
        output.mkdir(exist_ok=True)
        for older in output.glob(f"{NAME}_*_{arch}.deb"):
            older.unlink()
        print(shutil.move(next(folder.glob("*.deb")), output))


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(bundle.MACHINES):
        sys.exit(f"There is no package for {', '.join(unknown)}. Choose from {', '.join(bundle.MACHINES)}.")
    for architecture in sys.argv[1:] or bundle.MACHINES:
        build(architecture, ROOT / "dist")
