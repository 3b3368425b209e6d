"""What the commands say when they have no incident to show."""

import os

import pytest

from tests.unit.test_report import store
from watchdogd.commands import main

NOBODY = 65534
COMMANDS = ["incidents", "show", "postmortem", "report --output=-"]


@pytest.fixture
def said(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tmp_path.chmod(0o755)
    monkeypatch.setattr(
        "watchdogd.evidence.incidents.incidents_dir", lambda _: tmp_path.relative_to(tmp_path) / "incidents"
    )

    def said(command):
        main([*command.split(), f"--config={os.devnull}", f"--state-dir={tmp_path}"])
        return capsys.readouterr().err

    return said


@pytest.mark.parametrize("command", COMMANDS)
def test_with_none_stored_nothing_is_said_of_rights(said, command):
    text = said(command).lower()
    assert ("no incident" in text or "no post-mortem" in text) and "this user" not in text and "as root" not in text


@pytest.mark.parametrize("command", COMMANDS)
def test_a_user_is_told_how_many_are_withheld(tmp_path, said, command):
    said(command)  # loads its modules, which the user may be unable to read
    for number in (1, 2):
        store(tmp_path, number, "refused", "trainer")
        (tmp_path / "incidents" / str(number)).chmod(0)
    own = os.geteuid()
    os.seteuid(own or NOBODY)
    try:
        text = said(command)
    finally:
        os.seteuid(own)
    assert "Run as root to see 2 incidents that this user may not read." in text


def test_an_empty_list_names_its_filters(tmp_path, said):
    store(tmp_path, 1, "refused", "trainer")
    assert said("incidents --user=0 --since=2100-01-01") == f"No incidents of root in {tmp_path} for that time.\n"
