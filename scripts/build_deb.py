"""Build the Debian packages into dist/, for the architectures named or for both. Nothing is compiled here."""

import email.utils
import os
import shutil
import subprocess
import sys
import tempfile
import time
from datetime import datetime, timezone
from pathlib import Path

import bundle
from bundle import ROOT

from watchdogd import NAME, __version__
from watchdogd.commands import completion, manual
from watchdogd.commands.install import places, release

DOCS = Path(f"/usr/share/doc/{NAME}")
COMPLETIONS = {
    "bash": Path(f"/usr/share/bash-completion/completions/{NAME}"),
    "zsh": Path(f"/usr/share/zsh/vendor-completions/_{NAME}"),
    "fish": Path(f"/usr/share/fish/vendor_completions.d/{NAME}.fish"),
}


def read(name: str) -> str:
    return (ROOT / name).read_text()


def last_commit_time() -> int:
    """Return the time of the last commit, or the present if this is no git checkout."""
    if shutil.which("git"):
        log = subprocess.run(["git", "-C", ROOT, "log", "-1", "--format=%ct"], capture_output=True, text=True)
        if log.stdout:
            return int(log.stdout)
    return int(time.time())


def changelog() -> str:
    """Return debian/changelog. Its version has the last commit's time, so apt takes a later build as an upgrade."""
    made = datetime.fromtimestamp(last_commit_time(), timezone.utc)
    version = f"{__version__}+{made:%Y%m%d.%H%M%S}"
    maintainer = email.message_from_string(read("debian/control"))["Maintainer"]
    signature = f" -- {maintainer}  {email.utils.format_datetime(made)}"
    return f"{NAME} ({version}) unstable; urgency=medium\n\n  * Built from the project's source.\n\n{signature}\n"


def unit() -> str:
    """Return the unit, with the package's command and man page in place of the paths that `install` uses."""
    text = read(f"systemd/{places.SERVICE}")
    text = text.replace(f"file://{places.CURRENT}/README.md", f"man:{NAME}({manual.SECTION})")
    return text.replace(str(places.COMMAND), str(places.PACKAGE_COMMAND))


def host_files() -> dict[Path, str]:
    """Return the text files that the package installs outside its virtual environment, by their path on the host."""
    files = {
        places.PACKAGE_COMMAND: release.launcher(f"{places.PACKAGE}/bin/python -I"),
        places.CATALOG: read(f"systemd/{places.CATALOG.name}"),
        Path(f"/etc/needrestart/conf.d/{NAME}.conf"): read("debian/needrestart.conf"),
        Path(f"/usr/share/man/man8/{NAME}.8"): manual.man_page(),
        DOCS / "README.md": read("README.md"),
        DOCS / "CHANGELOG.md": read("CHANGELOG.md"),
    }
    for shell, path in COMPLETIONS.items():
        files[path] = completion.script(shell)
    return files


def lay_out(arch: str, wheels: list[Path], source: Path) -> None:
    """Fill `source` for dpkg-buildpackage: debian/, and in tree/ the files as they will lie on the host."""

    def in_tree(path: Path) -> Path:
        return source / "tree" / path.relative_to("/")

    environment = in_tree(places.PACKAGE)
    bundle.assemble(arch, wheels, environment)
    shutil.copytree(ROOT / "docs", in_tree(DOCS / "docs"))
    for path, text in host_files().items():
        target = in_tree(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(text)

    debian = source / "debian"
    shutil.copytree(ROOT / "debian", debian)
    notices = (read("LICENSE"), read("debian/copyright"), bundle.list_licences(environment))
    (debian / "copyright").write_text("\n".join(notices))
    (debian / "changelog").write_text(changelog())
    (debian / places.SERVICE).write_text(unit())


def build(arch: str, output: Path) -> None:
    """Build one package into `output`, in place of any earlier one for this architecture."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        source = folder / NAME
        wheels = bundle.download(arch, folder / "wheels")
        lay_out(arch, wheels, source)

        # The check of build dependencies would ask for a compiler.
        options = ("--build=binary", "--no-sign", "--no-pre-clean", "--no-check-builddeps", f"--host-arch={arch}")
        env = os.environ | {"BUNDLE_DEPENDS": bundle.DEPENDS, "DEB_BUILD_OPTIONS": "nocheck"}
        subprocess.run(["dpkg-buildpackage", *options], cwd=source, env=env, check=True)

        output.mkdir(exist_ok=True)
        for earlier in output.glob(f"{NAME}_*_{arch}.deb"):
            earlier.unlink()
        (package,) = folder.glob("*.deb")
        print(shutil.move(package, output))


def main() -> None:
    architectures = sys.argv[1:] or list(bundle.MACHINES)
    unknown = [arch for arch in architectures if arch not in bundle.MACHINES]
    if unknown:
        sys.exit(f"There is no package for {', '.join(unknown)}. Choose from {', '.join(bundle.MACHINES)}.")
    for arch in architectures:
        build(arch, ROOT / "dist")


if __name__ == "__main__":
    main()
