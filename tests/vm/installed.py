"""A guest on which `install` has run, and a quick way to bring its copy up to date."""

import shutil
import sys
import tempfile
from pathlib import Path

from tests.released.tree import RELEASE, built_release
from tests.vm.harness import host
from tests.vm.harness.guest import Guest
from tests.vm.harness.images import derive, image
from tests.vm.harness.qemu import Image
from watchdogd.commands.install import places

INSTALL_TIMEOUT_S = 1800
SITE_PACKAGES = f"{places.CURRENT}/lib/python3*/site-packages"
# An ordinary user's copy, from which root installs. Its own packages are the guest's, to save a minute.
USER_COPY = "/home/worker/venv"
_SOURCES = ("watchdogd", "worker_shim", "probes", "systemd", "scripts", "pyproject.toml", "README.md")


def build_wheel(folder: Path, tree: Path = host.ROOT) -> Path:
    """From a copy of the tree, since a build rewrites the libraries that other tests have loaded."""
    with tempfile.TemporaryDirectory() as copy:
        host.run("cp", "-r", *_SOURCES, copy, cwd=tree)
        shutil.copy(tree / ".gitignore", copy)
        host.run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, copy)
    (wheel,) = folder.glob("gpu_watchdogd-*.whl")
    return wheel


def _install(guest: Guest, tree: Path = host.ROOT, flags: str = "") -> None:
    wheel = build_wheel(guest.share, tree)
    guest.run(
        f"python3 -m venv --without-pip {USER_COPY} && site=$(echo {USER_COPY}/lib/python3*/site-packages)"
        " && echo /opt/venv/lib/python3*/site-packages > $site/dependencies.pth"
        f" && python3 -m pip --python {USER_COPY}/bin/python install --no-deps /mnt/share/{wheel.name}"
        f" && chown -R worker: {USER_COPY}",
        INSTALL_TIMEOUT_S,
    )
    guest.run(f"{USER_COPY}/bin/gpu-watchdogd install {flags}", INSTALL_TIMEOUT_S)


def installed_image(arch: str = "x86_64") -> Image:
    """Rebuilt when the dependencies or the installation's layout change. Call `refresh` after booting it."""
    return derive(image(arch), "installed", [Path(places.__file__)], _install)


def released_image() -> Image:
    """As the last release's `install --observe` leaves a host."""
    return derive(image("x86_64"), "released", [RELEASE], lambda guest: _install(guest, built_release(), "--observe"))


def refresh(guest: Guest, config: str | None = None, *, start: bool = True) -> None:
    """Puts the working tree into the installed copy and /opt/project, and restarts the service with no history.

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
