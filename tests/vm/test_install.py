"""The service's life on a host: installed from a user's copy, upgraded, paused and removed."""

import json

import pytest

from tests.vm.harness.guest import Guest
from tests.vm.installed import INSTALL_TIMEOUT_S, SITE_PACKAGES, USER_COPY, installed_image
from tests.vm.scene import AS_WORKER, OURS, Stage
from watchdogd.commands.install import places

CONFIG = f"/etc/{OURS}/config.toml"
USER_SITE = f"{USER_COPY}/lib/python3*/site-packages"
OVER_THE_LIMIT = "server 210"


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    with Guest(installed_image(), tmp_path_factory.mktemp("guest")) as guest:
        stage = Stage(guest, config="gate.process_limit = '200MiB'")
        guest.run(f"cd {USER_SITE} && rm -r watchdogd worker_shim && cp -a {SITE_PACKAGES}/{{watchdogd,worker_shim}} .")
        # Every install below must do without a compiler, and without a systemd-python that one has built.
        guest.run('rm "$(realpath /usr/bin/gcc)" /opt/wheelhouse/systemd?python*')
        yield stage


def install(guest, flags="", env=""):
    return guest.run(f"umask 077; {env} {USER_COPY}/bin/{OURS} install {flags}", INSTALL_TIMEOUT_S, check=False)


def outcome(scene):
    job = scene.start(OVER_THE_LIMIT)
    result = job.outcome()
    job.end()
    return result


def installation(guest):
    """Describe all that a failed upgrade must leave as it was."""
    return guest.run(f"ls {places.RELEASES}; readlink {places.CURRENT}; cat {CONFIG}; systemctl cat {OURS}").stdout


def test_pause_and_resume(stage):
    guest = stage.guest
    with stage.scene() as scene:
        assert "only root" in guest.run(f"{AS_WORKER} {places.COMMAND} pause", check=False).stderr
        guest.run(f"{places.COMMAND} pause 1h && systemctl restart {OURS}")
        assert stage.status()["paused"] and outcome(scene) == "done"
        guest.run(f"{places.COMMAND} resume")
        assert outcome(scene) == "error 2" and scene.incident("refused")
        scene.assert_unharmed()


def test_an_upgrade_that_fails_leaves_the_old_service_running(stage):
    guest = stage.guest
    unit = f"{USER_SITE}/watchdogd/_built/systemd/{places.SERVICE}"
    with stage.scene() as scene:
        before = installation(guest)
        pid = stage.status()["pid"]
        assert "sudo" in guest.run(f"{AS_WORKER} {USER_COPY}/bin/{OURS} install", check=False).stderr
        offline = install(guest, env="PIP_FIND_LINKS=/nowhere")
        assert offline.status == 1 and "cannot install the dependencies" in offline.stderr, offline
        assert installation(guest) == before
        assert stage.status()["pid"] == pid

        guest.run(f"sed -i 's/ run$/ run --no-such-flag/' {unit}")
        broken = install(guest)
        guest.run(f"sed -i 's/ --no-such-flag//' {unit}")
        assert broken.status == 1 and "--no-such-flag" in broken.stderr, broken
        assert "previous version is back" in broken.stderr.splitlines()[-1]
        assert installation(guest) == before
        assert outcome(scene) == "error 2" and not scene.incident("refused")["dry_run"]
        assert not scene.dead_bystanders()


def test_an_upgrade_keeps_the_config_and_history_and_can_observe(stage):
    guest = stage.guest
    kept = f"cat {CONFIG}; ls /var/lib/{OURS}/incidents; {places.COMMAND} history --csv | sed -n 2p"
    with stage.scene() as scene:
        before = guest.run(kept).stdout
        release = guest.run(f"readlink {places.CURRENT}").stdout
        upgrade = install(guest, "--observe")
        assert upgrade.status == 0 and "only reports" in upgrade.stderr, upgrade
        assert guest.run(kept).stdout == before
        assert guest.run(f"readlink {places.CURRENT}").stdout != release
        assert stage.status()["dry_run"] and outcome(scene) == "done"
        assert scene.incident("refused")["dry_run"]
        releases = guest.run(f"ls {places.RELEASES}").stdout
        guest.run(f"PIP_FIND_LINKS=/nowhere {places.COMMAND} install --no-observe", INSTALL_TIMEOUT_S)
        assert guest.run(f"ls {places.RELEASES}").stdout == releases and outcome(scene) == "error 2"
        assert not scene.incident("refused", "was refused")["dry_run"]
        scene.assert_unharmed()


def test_uninstall_keeps_the_evidence_and_a_fresh_install_owes_nothing_to_its_user(stage):
    guest = stage.guest
    with stage.scene() as scene:
        guest.run(f"{places.COMMAND} uninstall")
        paths = (places.HOME, places.COMMAND, places.UNIT, places.OBSERVE, places.CATALOG, *places.MANUALS)
        files = " ".join(str(path) for path in paths)
        left = guest.run(f"ls -d {files} /etc/systemd/system/*.wants/{OURS}*", check=False)
        assert left.stdout == ""
        assert guest.run("pgrep -f '[w]atchdogd[ .]'", check=False).stdout == ""
        guest.run(f"{places.PYTHON} -Ic 'import systemd.journal'")  # the releases only linked to it
        evidence = json.loads(guest.run(f"{USER_COPY}/bin/{OURS} history --json").stdout)
        assert evidence[-1]["event"] == "stop"
        assert "not installed" in guest.run(f"{USER_COPY}/bin/{OURS} uninstall").stderr

        guest.run(f"rm {CONFIG}")
        fresh = install(guest, "--state-dir '/srv/gpu evidence'")
        assert fresh.status == 0, fresh
        guest.run(f"rm -r {USER_COPY} && systemctl restart {OURS}")
        assert guest.run(f"find {places.HOME} ! -user root -o ! -type l -perm /022").stdout == ""
        assert "# Refuse allocations" in guest.run(f"cat {CONFIG}").stdout
        assert all("watchdogd" in guest.run(f"{AS_WORKER} cat {path}").stdout for path in places.MANUALS)
        manual = guest.run(f"systemctl show -P Documentation {OURS}").stdout.strip().removeprefix("file://")
        assert OURS in guest.run(f"{AS_WORKER} cat {manual}").stdout
        assert scene.start("one_call").outcome() == "error 2"
        assert "daemon started" in guest.run(f"{AS_WORKER} {places.COMMAND} history").stdout
        assert guest.run("ls '/srv/gpu evidence'/history/*.v1").stdout and stage.status()["missing"] == {}
        assert not scene.dead_bystanders()
