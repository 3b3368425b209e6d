"""The parts of `install` that need no systemd. tests/vm/test_install.py has the rest."""

import importlib.metadata
import subprocess
import sys
from pathlib import Path

import pytest

from watchdogd.base.errors import WatchdogError
from watchdogd.commands.install import release, settings, system
from watchdogd.commands.install.changes import Changes, Secret
from watchdogd.config import Config


def test_the_running_code_repacks_as_a_wheel_that_pip_installs(tmp_path):
    info = tmp_path / "gpu_watchdogd-1.2.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: gpu-watchdogd\nVersion: 1.2\n")
    (info / "entry_points.txt").write_text("[console_scripts]\ngpu-watchdogd = watchdogd.commands:main\n")
    wheel, target = release.repack(importlib.metadata.PathDistribution(info), tmp_path), tmp_path / "site"
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-compile", f"--target={target}"]
    subprocess.run([*pip, wheel], check=True)
    wanted = ("bin/gpu-watchdogd", "worker_shim/arming.py", "watchdogd/_built/aarch64/ledger.bpf.o")
    assert [name for name in wanted if not (target / name).exists()] == []


def test_flags_shape_a_first_config_and_never_replace_one(tmp_path):
    wanted = Config(state_dir=Path("/srv/gpu évidence"))
    text, config = settings.choose(None, wanted, None)
    assert config == wanted and isinstance(text, Secret)
    assert 'ReadWritePaths="-/srv/gpu évidence"' in settings.folders_drop_in(config).decode()
    assert settings.choose(None, wanted, text) == (text, wanted)
    with pytest.raises(WatchdogError, match="takes state_dir from its config"):
        settings.choose(None, Config(state_dir=tmp_path), text)
    (tmp_path / "other.toml").write_text("dry_run = true")
    with pytest.raises(WatchdogError, match="exists and is kept"):
        settings.choose(tmp_path / "other.toml", Config(), text)
    with pytest.raises(WatchdogError, match="cannot name"):
        settings.folders_drop_in(Config(state_dir=Path("/srv/a\nExecStart=/b")))


def test_changes_are_taken_back(tmp_path):
    file, link, new = (tmp_path / name for name in ("file", "link", "new"))
    file.write_bytes(b"old")
    link.symlink_to("nowhere")
    changes = Changes()
    for path, content in ((file, None), (file, b"second"), (link, file), (new, b"new")):
        changes.put(path, content)
    assert link.read_bytes() == b"second"
    changes.undo()
    assert (file.read_bytes(), link.readlink(), set(tmp_path.iterdir())) == (b"old", Path("nowhere"), {file, link})


def test_a_folder_that_others_can_write_is_refused(tmp_path):
    tmp_path.chmod(0o777)
    with pytest.raises(WatchdogError, match="users other than root"):
        system.require_root_only(tmp_path / "python3")
