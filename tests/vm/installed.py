"""A guest on which `install` has run, and a quick way to bring its copy up to date."""

import shutil
import sys
import tempfile
from pathlib import Path

from tests.vm.harness import debian, host
from tests.vm.harness.guest import Guest
from tests.vm.harness.images import derive, image
from tests.vm.harness.qemu import Image
from watchdogd.commands.install import places, release

INSTALL_TIMEOUT_S = 1800
SITE_PACKAGES = f"{places.CURRENT}/lib/python3*/site-packages"
# An ordinary user's copy, from which root installs. Its own packages are the guest's, to save a minute.
USER_COPY = "/home/worker/venv"
_SOURCES = ("watchdogd", "worker_shim", "probes", "systemd", "scripts", "pyproject.toml", "README.md")


def build_wheel(folder: Path) -> Path:
    """Build from a copy of the tree, since a build rewrites the libraries that other tests have loaded."""
    with tempfile.TemporaryDirectory() as copy:
        host.run("cp", "-r", *_SOURCES, copy, cwd=host.ROOT)
        shutil.copy(host.ROOT / ".gitignore", copy)
        host.run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, copy)
    (wheel,) = folder.glob("gpu_watchdogd-*.whl")
    return wheel


def download_python3_systemd(guest: Guest) -> Path:
    """Put the package that apt would fetch into the guest's shared folder, since a guest has no network."""
    (package,) = debian.download(guest.share, f"python3-systemd_*_{guest.image.arch.debian}.deb")
    return package


def _install(guest: Guest) -> None:
    # The aarch64 guest's packages were only unpacked, so dpkg knows none of this one's dependencies.
    package = download_python3_systemd(guest)
    guest.run(f"dpkg --install --force-depends /mnt/share/{package.name}", INSTALL_TIMEOUT_S)
    wheel = build_wheel(guest.share)
    guest.run(
        f"""set -e
        python3 -m venv --without-pip {USER_COPY}
        site=$(echo {USER_COPY}/lib/python3*/site-packages)
        echo /opt/venv/lib/python3*/site-packages > $site/dependencies.pth
        python3 -m pip --python {USER_COPY}/bin/python install --no-deps /mnt/share/{wheel.name}
        chown -R worker: {USER_COPY}""",
        INSTALL_TIMEOUT_S,
    )
    guest.run(f"{USER_COPY}/bin/gpu-watchdogd install", INSTALL_TIMEOUT_S)


def installed_image(arch: str = "x86_64") -> Image:
    """Return an image on which `install` has run. Call `refresh` after booting it, since its code may be old.

    It is rebuilt only when the dependencies or the installation's layout change.
    """
    layout = [Path(places.__file__), Path(release.__file__)]
    return derive(image(arch), "installed", layout, _install)


def refresh(guest: Guest, config: str | None = None, *, start: bool = True) -> None:
    """Put the working tree into the installed copy and /opt/project, and restart the service with no history.

    `config` replaces config.toml. Everything is synced, so it outlasts a power cut.
    """
    stopping = guest.start(f"systemctl stop {places.SERVICE}")
    guest.load_project()
    assert stopping.wait(300) == 0, stopping
    if config is not None:
        (guest.share / "config.toml").write_text(config)
        guest.run("cp /mnt/share/config.toml /etc/gpu-watchdogd/")
    guest.run(
        f"""set -e
        cd {SITE_PACKAGES}
        rm -rf watchdogd worker_shim /var/lib/gpu-watchdogd/*
        cp -al /opt/project/watchdogd /opt/project/worker_shim .
        cp /opt/project/systemd/* watchdogd/_built/systemd/
        cd watchdogd/_built/systemd
        cmp -s {places.SERVICE} {places.UNIT} || {{ cp {places.SERVICE} {places.UNIT}; systemctl daemon-reload; }}
        cmp -s *.catalog {places.CATALOG} || {{ cp *.catalog {places.CATALOG}; journalctl --update-catalog; }}
        sync"""
    )
    if start:
        guest.run(f"systemctl start {places.SERVICE} || {{ journalctl -n 40 -u {places.SERVICE}; false; }}", 300)
