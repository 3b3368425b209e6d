"""The Debian package, and what a guest with no network needs beside it."""

import functools
import sys
from pathlib import Path

from tests.vm.harness import debian, host

NEEDS = ("python3", "python3-systemd", "zlib1g", "ca-certificates")


@functools.cache
def package(arch: str = "amd64") -> Path:
    """Build the package from the working tree, once in a run."""
    host.run("scripts/system-packages", "debhelper", "dpkg-dev", cwd=host.ROOT)
    host.run(sys.executable, "scripts/build_deb.py", arch, cwd=host.ROOT)
    (path,) = host.ROOT.glob(f"dist/*_{arch}.deb")
    return path


def container_base() -> Path:
    """Return Debian 13 as an archive for `docker import`, with the packages that apt would fetch for ours."""

    def build(folder: Path) -> None:
        options = ("--mode=unshare", "--variant=apt", "--architectures=amd64", f"--include={','.join(NEEDS)}")
        source = f"deb {debian.mirror()} trixie main"
        no_sources = '--customize-hook=rm -f "$1"/etc/apt/sources.list "$1"/etc/apt/apt.conf.d/99mmdebstrap'
        host.run("mmdebstrap", *options, no_sources, *debian.download_options(), "trixie", folder / "base.tar", source)

    return host.cached("container-base", ["trixie", *NEEDS], build) / "base.tar"
