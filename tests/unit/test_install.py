"""The parts of `install` that need no systemd. tests/packaging builds a release, and tests/vm has the rest."""

from pathlib import Path

import pytest

from watchdogd.base.errors import WatchdogError
from watchdogd.commands.install import service, settings, system
from watchdogd.commands.install.changes import Changes, Secret
from watchdogd.config import Config

MOVED = Config(state_dir=Path("/srv/gpu évidence"))


def test_flags_shape_a_first_config_which_only_root_can_read():
    text, config = settings.choose(None, MOVED, None)
    assert config == MOVED
    assert isinstance(text, Secret)


def test_neither_flags_nor_another_file_replace_an_installed_config(tmp_path):
    installed, _ = settings.choose(None, MOVED, None)
    assert settings.choose(None, MOVED, installed) == (installed, MOVED)
    with pytest.raises(WatchdogError, match="takes state_dir from its config"):
        settings.choose(None, Config(state_dir=tmp_path), installed)

    other = tmp_path / "other.toml"
    other.write_text("dry_run = true")
    with pytest.raises(WatchdogError, match="exists and is kept"):
        settings.choose(other, Config(), installed)


def test_the_unit_is_given_a_folder_that_has_moved():
    assert settings.folders_drop_in(Config()) is None
    assert settings.folders_drop_in(MOVED).decode().splitlines() == [
        "[Unit]",
        'RequiresMountsFor="/srv/gpu évidence"',
        "[Service]",
        'ExecStartPre=+mkdir -p "/srv/gpu évidence"',
        'ReadWritePaths="-/srv/gpu évidence"',
    ]


def test_a_folders_name_cannot_add_lines_to_the_unit():
    with pytest.raises(WatchdogError, match="cannot name"):
        settings.folders_drop_in(Config(state_dir=Path("/srv/a\nExecStart=/b")))


def test_changes_are_taken_back(tmp_path):
    file = tmp_path / "file"
    link = tmp_path / "link"
    file.write_bytes(b"old")
    link.symlink_to("nowhere")

    changes = Changes()
    changes.put(file, None)
    changes.put(file, b"second")
    changes.put(link, file)
    changes.put(tmp_path / "new", b"new")
    assert link.read_bytes() == b"second"

    changes.undo()
    assert file.read_bytes() == b"old"
    assert link.readlink() == Path("nowhere")
    assert set(tmp_path.iterdir()) == {file, link}


@pytest.fixture
def unit(tmp_path, monkeypatch):
    """Return the unit file of a running service, under a fake systemd that cannot start a unit saying "broken"."""
    path = tmp_path / "unit"
    path.write_bytes(b"old")

    def attempt(*command):
        if command[:2] != ("systemctl", "restart"):
            return system.Result(True, "")
        if path.read_bytes() == b"broken":
            return system.Result(False, "")
        path.with_name("running").write_bytes(path.read_bytes())
        return system.Result(True, "")

    monkeypatch.setattr(system, "attempt", attempt)
    monkeypatch.setattr(service, "ask_status", lambda runtime_dir: {})
    return path


def test_an_upgrade_that_starts_is_kept(unit):
    service.apply_and_restart({unit: b"new"}, Config())
    assert unit.read_bytes() == b"new"
    assert unit.with_name("running").read_bytes() == b"new"


def test_an_upgrade_that_does_not_start_is_rolled_back(unit):
    with pytest.raises(WatchdogError, match="previous version is back"):
        service.apply_and_restart({unit: b"broken"}, Config())
    assert unit.read_bytes() == b"old"
    assert unit.with_name("running").read_bytes() == b"old"


def test_a_missing_systemd_module_comes_from_apt_with_no_compiler(monkeypatch):
    commands = []

    def attempt(*command):
        commands.append(command)
        return system.Result("import systemd.journal" not in command, "")

    monkeypatch.setattr(system, "attempt", attempt)
    monkeypatch.setattr("shutil.which", lambda name, path: name)
    system.provide_packages()
    assert commands[-1][:2] == ("apt-get", "install")
    assert commands[-1][-2:] == ("DPkg::Lock::Timeout=120", "python3-systemd")


def test_a_folder_that_others_can_write_is_refused(tmp_path):
    system.require_root_only(Path("/usr/bin/python3"))
    tmp_path.chmod(0o777)
    with pytest.raises(WatchdogError, match="users other than root"):
        system.require_root_only(tmp_path / "python3")
