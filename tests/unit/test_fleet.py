"""`fleet`'s command line, and what it makes of a host's answers."""

import json
import shutil
import subprocess

import msgspec
import pytest

from tests.unit import statuses
from watchdogd import __version__
from watchdogd.commands import main
from watchdogd.commands.fleet import view
from watchdogd.commands.fleet.host import Question
from watchdogd.commands.fleet.reports import from_status, with_incidents
from watchdogd.commands.fleet.ssh import destination
from watchdogd.protocol import control

JOB = statuses.job(pid=1, name="a", title="a", user="ada", gpu_bytes=1, host_bytes=1)
INCIDENT = {"id": "1", "kind": "refused", "time": 1e9, "summary": ""}


def report(name="spark1", incidents=(), **status):
    answered = from_status(name, json.dumps(statuses.status(**status)).encode(), 3)
    return with_incidents(answered, json.dumps(incidents).encode(), 3)


@pytest.fixture
def no_ssh(monkeypatch, tmp_path):
    """So that a name which is wrongly let through leads nowhere."""
    monkeypatch.setenv("PATH", str(tmp_path))


@pytest.mark.parametrize(
    "name", ["spark-1.lab", "ada@10.0.0.2", "ada@corp@spark", "fe80::1%eth0", "ssh://ada@[::1]:22"]
)
def test_what_ssh_takes_as_a_host_is_a_host(name):
    assert destination(name) == name


@pytest.mark.parametrize(
    "name", ["-oProxyCommand=x", "ada@-x", "ssh://-x", "", "a b", "a,b", "$(x)", "a;x", "a\n", "\x1b"]
)
def test_an_option_or_shell_text_is_no_host(name, no_ssh, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["fleet", "--", name])
    assert f"{name!r} is not a host" in capsys.readouterr().err


def test_a_missing_ssh_or_ssh_config_is_one_error(no_ssh, tmp_path, capsys):
    command = ["fleet", "spark1", "--config=/dev/null", f"--ssh-config={tmp_path}/none"]
    assert main(command) == 1
    assert "needs `ssh`" in capsys.readouterr().err
    (tmp_path / "ssh").touch(0o755)
    assert main(command) == 1
    assert f"{tmp_path}/none: No such file" in capsys.readouterr().err


@pytest.mark.optional
@pytest.mark.parametrize("shell", ["dash", "zsh", "fish", "tcsh"])
def test_any_login_shell_passes_the_question_on(shell, tmp_path):
    question = Question("echo", ("--state-dir=/it's $HOME",), 60, 3, 10, None)
    command = [shutil.which(shell) or pytest.skip(f"{shell} is not installed"), "-c", question.remote_command]
    said = subprocess.run(command, input="\n", capture_output=True, text=True, env={"HOME": tmp_path, "PATH": "/bin"})
    assert said.stdout.count("incidents --since=60s --json --state-dir=/it's $HOME\n") == 2


@pytest.mark.parametrize(
    ("status", "state"),
    [
        ({}, "ok"),
        ({"armed": False}, "no gate"),
        ({"armed": False, "dry_run": True}, "dry run"),
        ({"host": {"available_bytes": 1}, "paused": True}, "low, paused"),
    ],
)
def test_a_host_is_ok_only_if_it_is_guarded_and_has_memory(status, state):
    assert view.frame([report(**status)], 24)[2].split("  ")[1] == state


@pytest.mark.parametrize(("version", "older"), [("0.0.9", True), (__version__, False), ("0.10.0", False)])
def test_an_older_release_is_told_by_its_version(version, older):
    answered = report(version=version)
    assert answered.daemon.older_release == older
    assert ("Older release" in view.frame([answered], 24)[2]) == older


def test_a_status_that_lacks_a_field_is_rejected_by_its_name():
    status = statuses.status()
    del status["users"]
    with pytest.raises(msgspec.ValidationError, match="users"):
        from_status("spark1", json.dumps(status).encode(), 3)


def test_an_older_release_is_told_by_its_version_even_if_its_status_does_not_fit():
    answered = from_status("spark1", b'{"version": "0.1.0", "jobs": []}', 3)
    assert answered.state == "failed"
    assert "Older release: 0.1.0." in view.frame([answered], 24)[2]


@pytest.mark.parametrize("command", [["status"], ["status", "--json"]])
def test_a_daemon_whose_status_does_not_fit_gives_one_line_that_says_to_restart_it(command, monkeypatch, capsys):
    monkeypatch.setattr(control, "ask", lambda *_: {"version": "0.1.0", "jobs": []})
    assert main([*command, "--config=/dev/null"]) == 1
    printed = capsys.readouterr()
    (line,) = printed.err.splitlines()
    assert "release 0.1.0" in line
    assert "systemctl restart gpu-watchdogd" in line
    assert not printed.out


def test_a_status_with_the_fields_of_a_later_release_is_passed_on_whole(monkeypatch, capsys):
    monkeypatch.setattr(control, "ask", lambda *_: statuses.status(version="9.0.0") | {"later": 1})
    assert main(["status", "--json", "--config=/dev/null"]) == 0
    assert json.loads(capsys.readouterr().out)["later"] == 1


def test_with_no_daemon_status_json_has_an_exit_status_of_its_own_and_prints_no_result(tmp_path, capsys):
    assert main(["status", "--json", "--config=/dev/null", f"--runtime-dir={tmp_path}"]) == 3
    printed = capsys.readouterr()
    assert printed.out == ""
    assert "no daemon is running" in printed.err


def test_room_is_never_negative_and_never_adds_gpus_up():
    assert report(room=statuses.room(bytes=-1)).room_bytes == 0
    gpus = [statuses.device(total_bytes=80, used_bytes=used) for used in (70, 30)]
    assert report(host={"memory_model": "discrete"}, devices=gpus, room=statuses.room(bytes=50)).room_bytes == 50


@pytest.mark.parametrize("gpus", [[], [statuses.device()]])
def test_ram_is_not_the_room_of_a_discrete_gpu_that_cannot_be_read(gpus):
    blind = report(host={"memory_model": "discrete"}, devices=gpus, room=None)
    assert blind.room_bytes is None and view.frame([blind], 24)[2].endswith("The GPU's memory is unknown.")


@pytest.mark.parametrize(
    ("uid", "limit", "title"), [(0, "user 0", "user ada"), (7, "user 7", "your user"), (0, "unit a", "unit a")]
)
def test_a_daemons_own_figure_is_the_room_and_its_user_has_the_name_that_the_host_gives(uid, limit, title):
    users = [statuses.user(uid=5, user="bob"), statuses.user(uid=0, user="ada")]
    limited = report(room=statuses.room(bytes=1, limit=limit, uid=uid), users=users)
    assert (limited.room_bytes, limited.room_limit) == (1, limit)
    assert view.frame([limited], 24)[2].endswith(f"Room is what is left of the limit on {title}.")


def test_a_later_releases_fields_and_kinds_pass_and_a_repeat_makes_an_incident_recent():
    incidents = [INCIDENT | {"id": "2", "time": 2e9}, INCIDENT | {"kind": "novel", "last_time": 3e9, "more": 1}]
    assert [found.kind for found in report(incidents=incidents, more=1).incidents] == ["novel", "refused"]


@pytest.mark.parametrize(
    "answer", [{"jobs": [JOB | {"gpu_bytes": 10**400}]}, {"incidents": [INCIDENT | {"time": 1e30}]}]
)
def test_a_figure_that_cannot_be_shown_is_rejected(answer):
    with pytest.raises(msgspec.ValidationError):
        report(**answer)


def test_every_remote_text_is_escaped_and_cut():
    text = "\x1b[2J\n\u202e\x9b" + "x" * 10000
    process = {"title": text, "user": text}
    line = {"file": text, "line": 1, "function": text}
    incident = INCIDENT | {"id": text, "kind": text, "process": process, "line": line}
    lines = view.frame([report(jobs=[JOB | process], incidents=[incident])], 24)
    assert sum(line.count(r"\x1b[2J\n\u202e\x9b") for line in lines) == 7
    assert all(line.isprintable() and len(line) < 1000 for line in lines)


def test_on_a_short_terminal_every_host_keeps_its_share():
    reports = [report(f"spark{n}", [INCIDENT] * 3, jobs=[JOB] * 3) for n in range(4)]
    for height, rows in ((50, 7), (24, 3), (10, 1)):
        lines = view.frame(reports, height)
        assert len(lines) <= height
        for each in reports:
            assert sum(each.host in line for line in lines) == rows
    assert "taller terminal" in view.frame(reports, 4)[-1]
