"""What is private stays with its owner and root. The GPU is simulated, and all else is real."""

import json
import os
import signal
import stat
import sys
from subprocess import PIPE

import pytest

from tests.live.inboxes import Webhook
from tests.live.notices.scenes import patient
from tests.live.rig import DEADLINE_S, wait_for
from tests.live.trees import caught_up, stopped

USER = 12345
SECRET_LINE = """
    from tests.cuda import Cuda
    cuda = Cuda()
    cuda.init()
    def connect(*arguments, **options):
        return 400 << 30
    size = connect('''host=db
    user=S3CRET1'''); cuda.alloc(connect("host=db pw=S3CRET2", auth=("ana", "S3CRET3")))  # S3CRET4
"""
# Once the command is imported, since this Python may be in root's home.
AS_PLAIN_USER = f"""
import encodings.unicode_escape, encodings.utf_8_sig, os, sys, watchdogd.commands
watchdogd.commands.build_parser(sys.argv[1])
os.setgroups([]), os.setgid({USER}), os.setuid({USER})
sys.exit(watchdogd.commands.main())
"""


@pytest.fixture
def inbox(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Webhook() as server:
        yield server


def as_plain_user(rig, command, *words):
    child = rig.spawn([sys.executable, "-c", AS_PLAIN_USER, command, *words], stdout=PIPE, stderr=PIPE, text=True)
    return child.communicate(timeout=DEADLINE_S)


def test_a_lines_literals_reach_its_owner_and_no_alert_log_hook_or_notice(rig, inbox):
    hooked = rig.folder / "hooked"
    hook = json.dumps(["/bin/sh", "-c", "cat > $0.new; mv $0.new $0", str(hooked)])
    rig.start(config=f"notify.urls = ['{inbox.url}']\nhook.command = {hook}", prefix=patient(rig))
    job = rig.spawn([sys.executable, rig.write("job.py", SECRET_LINE)], stderr=PIPE, text=True)
    notice = [line for line in job.communicate(timeout=DEADLINE_S)[1].splitlines() if line.startswith("gpu-watchdogd:")]
    wait_for(lambda: inbox.got and hooked.exists(), "the alert and the hook")
    rig.logged(" refused: ")
    record = json.loads(hooked.read_text())
    assert "S3CRET" not in json.dumps([inbox.got, record, rig.log, notice])
    for text in (inbox.got[0]["message"], record["message"], record["line"]["source"], rig.log, notice[2]):
        assert 'cuda.alloc(connect("***", auth=("***", "***")))  # ***' in text
    assert '("ana", "S3CRET3")' in rig.cli("show").stdout


def test_a_dead_launchers_command_line_is_kept_for_root_and_out_of_the_runtime_folder(rig):
    rig.runtime.mkdir()
    (rig.runtime / "parentage.json").write_text("S3CRET, as 0.1.0 left it")
    rig.start("--orphan-grace=1h")
    launcher = rig.worker("--login", "S3CRET")
    launcher.run("os.fork() or (ctypes.CDLL(None).prctl(15, b'pt_data_worker'), time.sleep(600))")
    rig.known(launcher.pid)
    caught_up(rig)
    launcher.process.kill()
    kept = rig.state / "parentage.json"
    wait_for(lambda: kept.exists() and "S3CRET" in kept.read_text(), "the loss")
    assert stat.S_IMODE(kept.stat().st_mode) == 0o600
    with stopped(rig.daemon):
        assert [path.name for path in rig.runtime.iterdir() if path.is_file() and path.stat().st_size] == []


def test_an_open_config_with_urls_is_closed_and_still_sends_and_serves_users(rig, inbox):
    config = rig.folder / "config.toml"
    folders = f"runtime_dir = '{rig.runtime}'\nstate_dir = '{rig.state}'\nprotect.names = ['precious']\n"
    rig.start(config=folders)
    assert config.stat().st_mode & stat.S_IROTH and list(rig.folder.glob("config.toml?*")) == []
    config.write_text(f"{folders}notify.urls = ['{inbox.url}']\nhook.command = ['/bin/true', 'hunter2']")
    rig.daemon.send_signal(signal.SIGHUP)
    rig.logged("reloaded")
    rig.worker().run("code_of(cuda.alloc, 400 * GIB)")
    wait_for(lambda: inbox.got, "the alert")

    with stopped(rig.daemon):
        for path in (path for path in rig.folder.rglob("*") if path.is_file() and "gpu" not in path.parts):
            assert not path.stat().st_mode & 0o044 or b"hunter2" not in path.read_bytes(), path
    flag = f"--config={config}"
    assert json.loads(as_plain_user(rig, "status", flag, "--json")[0])["pid"] == rig.daemon.pid
    assert as_plain_user(rig, "config", flag, "--json")[0].count("json://***") == 1
    assert "Run as root" in as_plain_user(rig, "notify", flag, "--test")[1]
    assert "Run as root" in as_plain_user(rig, "config", flag, "--check")[1]


def test_a_users_reap_spares_what_a_closed_config_protects(rig):
    rig.start(config="notify.urls = ['json://127.0.0.1:9/hunter2']\nprotect.names = ['precious']")
    rig.stop()
    spared = rig.worker()
    other = rig.worker()
    spared.run("ctypes.CDLL(None).prctl(15, b'precious')")
    for worker in (spared, other):
        worker.run(f"cuda.alloc(MIB); os.setgid({USER}); os.setuid({USER}); ctypes.CDLL(None).prctl(4, 1)")
    words = [*rig.folders, f"--only-under={os.getpid()}", f"--proc-root={rig.gpu.proc_root}", "--all", "--timeout=3s"]
    as_plain_user(rig, "reap", *words)
    assert (spared.alive, other.alive) == (True, False)


def test_a_users_reap_ends_nothing_while_the_public_copy_is_behind_the_config(rig):
    rig.start(config="notify.urls = ['json://127.0.0.1:9/hunter2']")
    rig.stop()
    worker = rig.worker()
    worker.run(f"cuda.alloc(MIB); os.setgid({USER}); os.setuid({USER}); ctypes.CDLL(None).prctl(4, 1)")
    words = [*rig.folders, f"--only-under={os.getpid()}", f"--proc-root={rig.gpu.proc_root}", "--all", "--timeout=3s"]
    with open(rig.folder / "config.toml", "a") as config:
        config.write("protect.names = ['puppet.py']\n")
    assert "may have changed since" in as_plain_user(rig, "reap", *words)[1]
    assert worker.alive
