"""Notices, secrets and helpers' rights under the shipped unit, on the guest's kernel. Only the GPU is simulated."""

import json

import pytest

from tests.vm.harness.guest import Guest
from tests.vm.installed import installed_image
from tests.vm.scene import AS_WORKER, GPU_ENV, OURS, Stage, wait_for

COMMAND = f"/usr/local/bin/{OURS}"
CONFIG = f"/etc/{OURS}/config.toml"
REFUSED = """
import sys, time
from watchdogd.demo.cuda import Cuda

cuda = Cuda()
cuda.init()
try:
    cuda.alloc(len("S3CRET") << 36)
except Exception:
    print("caught", flush=True)
time.sleep(5)
sys.exit(int(sys.argv[1]))
"""


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    with Guest(installed_image(), tmp_path_factory.mktemp("guest")) as guest:
        stage = Stage(guest)
        stage.use(OURS)
        yield stage


@pytest.mark.parametrize("status", [0, 3])
def test_a_users_pipe_gets_the_notice_only_if_the_job_fails(stage, status):
    guest = stage.guest
    (guest.share / "refused.py").write_text(REFUSED)
    guest.run("install -m 644 /mnt/share/refused.py /home/refused.py")
    with stage.scene() as scene:
        output = guest.run(f"{GPU_ENV} {AS_WORKER} python /home/refused.py {status} 2>&1 | cat", 300).stdout
        line = scene.incident("refused")["line"]
        assert line["file"] == "/home/refused.py" and "S3CRET" in line["source"]  # py-spy's and the source reader's
        assert 'len("***")' in wait_for(lambda: "refused.py:" in (text := scene.journal()) and text, "the alert")
        assert "S3CRET" not in output + scene.journal()
        if status:
            assert f"{OURS}: refused " in output
        else:
            assert output == "caught\n"


def test_the_daemon_closes_a_config_that_has_urls_and_users_still_get_its_settings(stage):
    guest = stage.guest
    stage.use(OURS, "protect.names = ['precious']\n")
    # The signal alone: `systemctl reload` would run a command that does the same.
    guest.run(f"""chmod 644 {CONFIG}; echo "notify.urls = ['json://127.0.0.1:9/S3CRET']" >> {CONFIG}""")
    guest.run(f"kill -HUP $(systemctl show -P MainPID {OURS})")
    wait_for(lambda: "json://***" in guest.run(f"cat {CONFIG}.public", check=False).stdout, "the public copy")
    assert guest.run(f"{AS_WORKER} grep -rsl S3CRET /etc/{OURS} /run/{OURS}", check=False).stdout == ""
    assert json.loads(guest.run(f"{AS_WORKER} {COMMAND} config --json").stdout)["protect.names"] == ["name precious"]
    assert "There are no orphans" in guest.run(f"{GPU_ENV} {AS_WORKER} {COMMAND} reap --dry-run").stdout
