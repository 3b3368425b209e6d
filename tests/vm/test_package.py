"""The Debian package's life on a host with no network: installed, upgraded, removed and purged."""

import shutil

from tests.vm.installed import INSTALL_TIMEOUT_S, download_python3_systemd, installed_image, refresh
from tests.vm.packaged import package
from tests.vm.scene import AS_WORKER, CONFIG, INCIDENTS, OURS, PLUG_IN_GPU, Stage
from watchdogd.commands.install import places

CONFIG_FILE = f"/etc/{OURS}/config.toml"
# The guest's own discard port, where nothing listens.
SECRET_CONFIG = CONFIG + "gate.process_limit = '200MiB'\nnotify.urls = ['json://user:secret@127.0.0.1:9']\n"
KEPT = f"stat -c '%a %U' {CONFIG_FILE}; cat {CONFIG_FILE}; ls {INCIDENTS}"
INSTALL = f"install /mnt/share/{OURS}_*.deb /mnt/share/python3-systemd_*.deb"


def prepare(guest):
    """Offer the guest our package, take away its compiler and its wheels, and plug in the GPU."""
    shutil.copy(package(guest.image.arch.debian), guest.share)
    download_python3_systemd(guest)
    guest.load_project()
    guest.run(PLUG_IN_GPU + 'rm -r /opt/wheelhouse "$(realpath /usr/bin/gcc)"; systemctl daemon-reload')
    return Stage(guest, refresh=False)


def install_observing(guest):
    """Leave a guest of the installed image as this tree's `install --observe` would."""
    refresh(guest, start=False)
    guest.run(f"{places.COMMAND} install --observe", INSTALL_TIMEOUT_S)


def apt(guest, words, check=True):
    command = f"NEEDRESTART_SUSPEND=1 DEBIAN_FRONTEND=noninteractive apt-get --yes {words} 2>&1"
    return guest.run(command, INSTALL_TIMEOUT_S, check=check).stdout


def serve_under_exec(guest, command):
    guest.run(f"systemd-run --unit=users-server {command} exec -- sleep infinity")
    guest.run("until pgrep -fx 'sleep infinity'; do sleep 1; done", 300)


def assert_needrestart_spares_the_server(guest):
    """Ubuntu restarts what needrestart lists. Without our setting it lists the server."""
    setting = f"/etc/needrestart/conf.d/{OURS}.conf"
    listing = "needrestart -b -l -r l"
    assert "users-server" not in guest.run(listing, 600).stdout
    assert "users-server" in guest.run(f"mv {setting} /tmp/setting; {listing}; mv /tmp/setting {setting}", 600).stdout
    guest.run("systemctl stop users-server")


def configure(guest, text):
    (guest.share / "config.toml").write_text(text)
    guest.run(f"install -m 600 /mnt/share/config.toml {CONFIG_FILE}")


def over_the_limit(scene):
    job = scene.start("server 210")
    result = job.outcome()
    job.end()
    return result


def under_exec(scene, command):
    job = scene.start("server 8", f"{AS_WORKER} {command} exec --")
    assert job.outcome() == "done"
    return job


def existing(guest, *paths):
    """List those of the paths that exist in the guest."""
    words = " ".join(str(path) for path in paths)
    return guest.run(f"ls -d {words}", check=False).stdout.split()


def test_the_package_guards_a_fresh_host_and_keeps_the_evidence_until_it_is_purged(boot):
    guest = boot()
    stage = prepare(guest)
    assert "is running" in apt(guest, INSTALL)
    assert stage.status()["missing"] == {} and not stage.status()["dry_run"]
    assert "# Refuse allocations" in guest.run(f"cat {CONFIG_FILE}").stdout
    assert guest.run(f"{AS_WORKER} cat {CONFIG_FILE}", check=False).status
    assert "memory.reserve" in guest.run(f"{AS_WORKER} {OURS} config").stdout
    assert f"apt remove {OURS}" in guest.run(f"{OURS} uninstall", check=False).stderr
    assert "has the package" in guest.run("python -m watchdogd install", check=False).stderr

    stage.use(OURS, "gate.process_limit = '200MiB'")
    with stage.scene() as scene:
        supervised = under_exec(scene, places.PACKAGE_COMMAND)
        assert over_the_limit(scene) == "error 2"
        assert scene.incident("refused", "CUDA_ERROR_OUT_OF_MEMORY")["line"]["file"].endswith("workloads.py")
        configure(guest, SECRET_CONFIG)
        assert "cannot be reached" in guest.run(f"{OURS} notify --test 2>&1", 300, check=False).stdout
        kept = guest.run(KEPT).stdout
        pid = stage.status()["pid"]
        serve_under_exec(guest, places.PACKAGE_COMMAND)

        assert "is running" in apt(guest, f"--reinstall install /mnt/share/{OURS}_*.deb")
        assert stage.status()["pid"] != pid and guest.run(KEPT).stdout == kept
        assert_needrestart_spares_the_server(guest)
        scene.assert_unharmed()

        apt(guest, f"remove {OURS}")
        assert existing(guest, places.PACKAGE, places.PACKAGE_COMMAND) == []
        assert guest.run(f"systemctl is-active {OURS}", check=False).stdout.strip() == "inactive"
        assert guest.run(KEPT).stdout == kept

        apt(guest, f"purge {OURS}")
        assert existing(guest, f"/etc/{OURS}", f"/var/lib/{OURS}", places.ENABLED, places.UNIT) == []
        assert existing(guest, f"{places.UNIT}.d/*") == [f"{places.UNIT}.d/gpu.conf"]
        assert supervised.answers() and not scene.dead_bystanders()


def test_the_arm64_package_guards_a_host_on_the_sparks_kernel(boot):
    guest = boot("aarch64", "7.0")
    stage = prepare(guest)
    # This guest's packages were unpacked, not installed, so it has no apt and dpkg knows none of them.
    assert "is running" in guest.run("dpkg --install --force-depends /mnt/share/*.deb 2>&1", INSTALL_TIMEOUT_S).stdout
    assert stage.status()["missing"] == {}
    stage.use(OURS, "gate.process_limit = '200MiB'")
    with stage.scene() as scene:
        supervised = under_exec(scene, places.PACKAGE_COMMAND)
        assert over_the_limit(scene) == "error 2"
        assert scene.incident("refused", "CUDA_ERROR_OUT_OF_MEMORY")["line"]["file"].endswith("workloads.py")
        scene.assert_unharmed()

        guest.run(f"dpkg --purge {OURS}", INSTALL_TIMEOUT_S)
        assert existing(guest, places.PACKAGE, f"/var/lib/{OURS}") == []
        assert supervised.answers() and not scene.dead_bystanders()


def test_the_package_takes_over_from_an_installed_copy_and_goes_on_observing(boot):
    guest = boot(installed_image())
    stage = prepare(guest)
    install_observing(guest)
    stage.use(OURS, "gate.process_limit = '200MiB'")
    with stage.scene() as scene:
        supervised = under_exec(scene, places.COMMAND)
        assert over_the_limit(scene) == "done" and scene.incident("refused")["dry_run"]
        guest.run(f"chmod 640 {CONFIG_FILE}")
        kept = guest.run(KEPT).stdout

        assert "It only reports" in apt(guest, INSTALL)
        status = stage.status()
        assert status["dry_run"] and status["missing"] == {} and guest.run(KEPT).stdout == kept
        assert str(places.PACKAGE_COMMAND) in guest.run(f"cat /proc/{status['pid']}/cmdline").stdout
        unit = guest.run(f"realpath $(systemctl show -P FragmentPath {OURS}) {places.ENABLED}").stdout.split()
        assert unit == [f"/usr/lib/systemd/system/{places.SERVICE}"] * 2
        assert guest.run(f"realpath {places.COMMAND}").stdout.strip() == str(places.PACKAGE_COMMAND)
        assert "refused" in guest.run(f"{OURS} incidents").stdout

        guest.run(f"{OURS} install --no-observe", 300)
        assert over_the_limit(scene) == "error 2" and existing(guest, places.UNIT, places.OBSERVE) == []
        assert supervised.answers()
        scene.assert_unharmed()

        apt(guest, f"purge {OURS}")
        assert existing(guest, places.HOME, places.COMMAND, places.ENABLED, places.CATALOG, f"/etc/{OURS}") == []
        assert supervised.answers() and not scene.dead_bystanders()


def test_a_takeover_that_fails_leaves_the_installed_copy_on_guard_even_through_a_purge(boot):
    guest = boot(installed_image())
    stage = prepare(guest)
    install_observing(guest)
    only_the_old_copy = f"[Service]\nExecStartPre=test -f {places.UNIT}"
    guest.run(f"echo '{only_the_old_copy}' > {places.UNIT}.d/old.conf; systemctl daemon-reload")
    installation = f"systemctl cat {OURS}; realpath {places.COMMAND} {places.ENABLED}; cat {CONFIG_FILE}"
    before = guest.run(installation).stdout

    assert "The previous version is back" in apt(guest, INSTALL, check=False)
    pid = stage.status()["pid"]
    apt(guest, f"purge {OURS}")
    assert guest.run(installation).stdout == before
    assert stage.status()["pid"] == pid
