"""Sizes, durations and the config file: what loads, what is rejected, and what is reported as a probable mistake."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from watchdogd import config
from watchdogd.base.errors import WatchdogError
from watchdogd.base.units import GIB, MIB, Size, parse_duration, parse_size
from watchdogd.commands import main
from watchdogd.config import Config, Selector
from watchdogd.config.load import parse
from watchdogd.config.reference import commented_config, markdown_table
from watchdogd.config.settings import SETTINGS

SAMPLE = """version = 1
[memory]
reserve = "2GiB"
[protect]
units = ["postgresql"]
cgroups = ["/sys/fs/cgroup/system.slice/"]
[[limit]]
user = "root"
size = "25%"
"""


def loaded(text):
    data = text if isinstance(text, bytes) else text.encode()
    return Config(**parse(data, "config.toml"))


def written(folder, text):
    path = folder / "config.toml"
    path.write_text(text)
    return path


def checked(folder, capsys, text):
    """Return what `config --check` says of a file that loads."""
    assert main(["config", "--check", f"--config={written(folder, text)}"]) == 0
    return capsys.readouterr().err


@pytest.mark.parametrize(
    "text", ["8G", "8g", "8gb", "8 GiB", " 8GB ", "8Gi", "8.0G", "8192MiB", "8\u00a0GiB", str(8 * GIB)]
)
def test_sizes_as_people_type_them(text):
    assert parse_size(text).of(0) == 8 * GIB


@pytest.mark.parametrize(
    ("text", "cause"),
    [("8", "needs a unit"), ("1,5G", "not a size"), ("-1G", "not a size"), ("120%", "100%"), ("9999999T", "more than")],
)
def test_a_doubtful_size_names_its_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_size(text)


def test_percentages_and_durations():
    assert parse_size("2.5 %").of(40 * GIB) == GIB
    assert [parse_duration(text) for text in ("500ms", "2s", "2", "1.5 min", "1H")] == [0.5, 2, 2, 90, 3600]
    assert [parse_duration(text) for text in ("10 minutes", "1 hour", "2 days")] == [600, 3600, 172800]


@given(st.integers(1, 1 << 20), st.sampled_from(["M", "mb", " MiB"]))
def test_every_size_reads_back(number, unit):
    assert parse_size(f"{number}{unit}") == Size(number * MIB)


@pytest.mark.parametrize("data", [SAMPLE.encode(), SAMPLE.encode("utf-8-sig"), SAMPLE.replace("\n", "\r\n").encode()])
def test_a_file_reads_the_same_however_it_was_saved(data):
    settings = loaded(data)
    assert settings.reserve == Size(2 * GIB)
    assert settings.protected == (Selector("unit", "postgresql.service"), Selector("cgroup", "/system.slice"))
    assert (settings.limits[0].selector, settings.limits[0].size.of(4 * GIB)) == (Selector("user", "0"), GIB)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (SAMPLE.encode("utf-16"), "not UTF-8"),
        ("[memory]\nreserve = 2GiB", "line 2.*plain quotes"),
        ('[memory]\nreserv = "2G"', r"unknown key 'memory.reserv'. Did you mean reserve under \[memory\]"),
        ('[[limits]]\nsize = "2G"', r"Did you mean \[\[limit\]\]"),
        ('[[priorities]]\nlevel = "low"', r"Did you mean \[\[priority\]\]"),
        ('reserve = "2G"', r"Did you mean reserve under \[memory\]"),
        ("[reap]\ndry_run = true", "above the first section"),
        ("[memroy]", "unknown key 'memroy'"),
        ('[warn]\nenabled = "no"', "warn.enabled: expected true or false"),
        ('[protect]\nnames = "redis"', "expected a list"),
        ('[[limit]]\nsize = "1G"', "exactly one of"),
        ('[[limit]]\ncontainer = "vllm/vllm-openai:latest"\nsize = "1G"', "name or id"),
        ('[reap]\nworkers = ["("]', "not a regular expression"),
        ('reap.workers = ["a{99999999999999999999}"]', "not a regular expression"),
        ('memory.reserve = ""', "memory.reserve: a value is empty"),
        ('incidents.max_size = "10%"', "disk space"),
        ("gate.process_limit = 0", "more than 0"),
        ('hook.command = "curl x | sh"', "no shell"),
        ('[[limit]]\nuser = "*"\nsize = 0', "more than 0"),
        (SAMPLE + '[[limit]]\nuser = ""\nsize = "1G"', "limit: rule 2: a value is empty"),
        ("hook.deadline = 0", "more than 0"),
        ('protect.names = ["/usr/bin/redis-server"]', "give 'redis-server'"),
        ('state_dir = "data"', "full path"),
        ('probes.libcuda = ["~/libcuda.so"]', "full path"),
        ('metrics.textfile = "/var/lib/node-exporter/"', "end in .prom"),
        (commented_config() + '[hook]\ndeadline = "5s"', "twice.*move these lines"),
        ("version = 2", "version 2"),
        ("#" * (MIB + 1), "larger than 1 MiB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_gets_one_line_that_names_the_cause(data, cause):
    with pytest.raises(WatchdogError, match=cause) as caught:
        loaded(data)
    assert "\n" not in str(caught.value)


def test_a_dot_in_a_units_name_is_not_its_type():
    units = loaded('protect.units = ["llama.cpp", "qwen2.5-server", "a.slice", "b.*"]').protect_units
    assert [unit.pattern for unit in units] == ["llama.cpp.service", "qwen2.5-server.service", "a.slice", "b.*"]


def test_a_name_that_the_locale_lacks_is_escaped(tmp_path):
    path = written(tmp_path, 'protect.names = ["训练"]')
    command = [sys.executable, "-m", "watchdogd", "config", f"--config={path}"]
    assert rb"\u8bad\u7ec3" in subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "latin-1"})


def test_the_check_refuses_what_the_daemon_would(tmp_path, capsys):
    path = written(tmp_path, 'memory.reserve = "100%"')
    assert main(["config", "--check", f"--config={path}"]) == 1
    assert "is all of this host" in capsys.readouterr().err


_SCALARS = st.booleans() | st.integers() | st.text(max_size=12) | st.sampled_from(["auto", "1G", "2s", "~x", "a{9}{9}"])
_VALUES = _SCALARS | st.lists(_SCALARS, max_size=2)


@given(st.sampled_from([setting.key for setting in SETTINGS.values()]), _VALUES)
def test_any_value_is_taken_or_refused_by_its_key(key, value):
    try:
        assert len(parse(f"{key} = {json.dumps(value, ensure_ascii=False)}".encode(), "f")) == 1
    except WatchdogError as error:
        assert key in str(error) or "not valid TOML" in str(error)


@given(st.integers(0, len(SAMPLE)), st.binary(max_size=4))
def test_a_damaged_file_never_crashes_the_reader(position, junk):
    try:
        assert loaded(SAMPLE[:position].encode() + junk + SAMPLE[position + 1 :].encode()).max_incidents == 200
    except WatchdogError as error:
        assert "config.toml" in str(error)


def test_the_commented_config_holds_the_defaults():
    assert loaded(commented_config()) == Config()
    active = re.sub(r"(?m)^#(?=\S)", "", commented_config())
    assert len(parse(active.encode(), "f")) == len(SETTINGS)
    assert loaded(active.partition("[[limit]]")[0]) == Config()


def test_the_settings_are_printed_with_their_units(tmp_path, capsys):
    path = written(tmp_path, SAMPLE.replace("version = 1", 'version = "1"'))
    assert main(["config", f"--config={path}"]) == 0
    rows = dict(line.split(None, 1) for line in capsys.readouterr().out.splitlines())
    assert [rows[key] for key in ("memory.reserve", "stop.grace", "dry_run")] == ["2.0 GiB", "5 s", "false"]


def test_the_docs_list_every_setting():
    assert markdown_table() in (Path(__file__).parents[2] / "docs/configuration.md").read_text()


def test_flags_win_over_the_file_and_add_to_its_libraries(tmp_path):
    path = written(tmp_path, 'memory.reserve = "2G"\nprobes.libcuda = ["/a"]')
    settings = config.load(path, {"reserve": Size(GIB), "libcuda": (Path("/b"),)})
    assert (settings.reserve, settings.libcuda) == (Size(GIB), (Path("/a"), Path("/b")))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["status"], "no daemon is running"),
        (["snapshot", "1"], "no daemon is running"),
        (["show"], "no incidents"),
        (["show", "../x"], "there is no incident"),
        (["status", "--config=/no/such/file"], "cannot read /no/such/file"),
        (["run", "--only-under=4194303", "--reserve=lots"], "'lots' is not a size"),
        (["run", f"--only-under={os.getpid()}", "--reserve=100%"], "is all of this host"),
        (["incidents", "--since=1798213216000"], "neither an age"),
        (["snapshot", "me"], "whole number"),
    ],
)
def test_commands_fail_with_one_line(words, cause, tmp_path, capsys):
    try:
        status = main([*words, f"--runtime-dir={tmp_path}", f"--state-dir={tmp_path}"])
    except SystemExit as stop:
        status = stop.code
    out, errors = capsys.readouterr()
    assert status
    assert not out
    assert cause in errors
    assert errors.count("\n") == 1


def test_a_bad_default_file_stops_the_daemon_but_not_the_reports(tmp_path, monkeypatch, capsys):
    path = written(tmp_path, "typo = 1")
    monkeypatch.setattr(sys.modules["watchdogd.config.load"], "DEFAULT_PATH", path)
    folders = [f"--runtime-dir={tmp_path}", f"--state-dir={tmp_path}"]
    assert main(["incidents", "--json", *folders]) == 0
    assert "unknown key 'typo'" in capsys.readouterr().err
    assert main(["incidents", f"--config={path}", *folders]) == main(["config", *folders]) == 1


def test_the_parts_of_a_duration_add_up():
    typed = ("1h30m", "1h 30m", "1 hour 30 minutes", "1H30M", "90m0s", "1h1799s1000ms")
    assert {parse_duration(text) for text in typed} == {5400}
    for text in ("1h30", "1h-30m", "h30m", "1h, 30m", "1s" * 100_000):
        with pytest.raises(ValueError, match="is not a duration"):
            parse_duration(text)


@pytest.mark.parametrize(
    ("text", "doubtful"),
    [
        ('protect.names = ["vllm, ollama"]', True),
        ('protect.names = ["vllm ollama"]', True),
        ('protect.names = ["python train.py"]', True),
        ('protect.names = ["./train.py"]', True),
        ('protect.names = ["vllm|ollama"]', True),
        ('protect.names = [".*vllm.*"]', True),
        ('protect.names = ["vllm.*"]', True),
        ('protect.units = ["{a,b}.service"]', True),
        ('protect.cgroups = ["/a.slice,/b.slice"]', True),
        ('[[limit]]\nunit = "train, serve"\nsize = "8G"', True),
        ('[[priority]]\nname = "^ray$"\nlevel = "low"', True),
        ('protect.names = ["vllm", "VLLM::*", "tmux: server", "train[.]*", "Web?Content"]', False),
        ('protect.units = ["user@1000", "db-*"]\nprotect.cgroups = ["/lab.slice/a.scope"]', False),
        ('[[limit]]\nuser = "*"\nsize = "8G"', False),
    ],
)
def test_a_pattern_that_can_match_nothing_gets_a_message_and_still_loads(tmp_path, capsys, text, doubtful):
    message = checked(tmp_path, capsys, text)
    assert ("probably matches nothing" in message) == doubtful
    assert bool(message) == doubtful


@pytest.mark.parametrize(("mode", "doubtful"), [(None, True), (0o644, True), (0o755, False)])
def test_a_hook_that_cannot_run_gets_a_message_and_still_loads(tmp_path, capsys, mode, doubtful):
    if mode:
        (tmp_path / "s3cret").touch(mode)
    message = checked(tmp_path, capsys, f"hook.command = ['{tmp_path}/s3cret']")
    assert ("missing or not executable" in message) == (doubtful and not os.geteuid())
    assert "s3cret" not in message


@pytest.mark.parametrize(("program", "hidden"), [("/tmp/hook", True), ("/var/tmp/hook", True), ("/bin/true", False)])
def test_a_hook_that_the_service_cannot_see_gets_a_message(tmp_path, capsys, program, hidden):
    message = checked(tmp_path, capsys, f"hook.command = ['{program}']")
    assert ("of its own" in message) == hidden


@pytest.mark.parametrize(
    ("key", "first", "second", "shadowed"),
    [
        ("limit", 'user = "*"', 'user = "root"', True),
        ("limit", 'user = "0"', 'user = "root"', True),
        ("limit", 'unit = "batch-*"', 'unit = "batch-big"', True),
        ("limit", 'unit = "batch-*"', 'unit = "batch-big-*"', True),
        ("limit", 'unit = "user-*.slice"', 'unit = "user-1000.slice"', True),
        ("limit", 'container = "*"', 'container = "lab-[ab]"', True),
        ("limit", 'user = "root"', 'user = "*"', False),
        ("limit", 'user = "*"', 'unit = "batch-*"', False),
        ("limit", 'unit = "*"', 'unit = "ml.slice"', False),
        ("limit", 'cgroup = "/*"', 'cgroup = "/ml.slice"', False),
        ("limit", 'cgroup = "/ml.slice"', 'cgroup = "/ml.slice/a.service"', False),
        ("limit", 'container = "lab-?"', 'container = "lab-*"', False),
        ("priority", 'user = "*"', 'unit = "vllm"', True),
        ("priority", 'cgroup = "/ml.slice"', 'cgroup = "/ml.slice/a.service"', True),
        ("priority", 'unit = "vllm"', 'user = "*"', False),
    ],
)
def test_a_rule_that_an_earlier_one_shadows_is_reported(tmp_path, capsys, key, first, second, shadowed):
    value = {"limit": 'size = "8G"', "priority": 'level = "low"'}[key]
    message = checked(tmp_path, capsys, f"[[{key}]]\n{first}\n{value}\n[[{key}]]\n{second}\n{value}")
    assert bool(re.match(rf"{key}: rule 2 \(.*\) is shadowed by rule 1", message)) == shadowed
    assert bool(message) == shadowed


@pytest.mark.parametrize(
    "rule",
    ['protect.users = ["%s"]', 'limit = [{user = "%s", size = "1G"}]', 'priority = [{user = "%s", level = "low"}]'],
)
def test_a_rule_for_an_unknown_user_is_reported_and_the_file_still_loads(tmp_path, capsys, rule):
    assert "there is no user 'no-such-user'" in checked(tmp_path, capsys, rule % "no-such-user")
    assert checked(tmp_path, capsys, rule % "root") == ""


def test_an_exemption_is_printed_as_it_was_written(tmp_path, capsys):
    path = written(tmp_path, 'limit = [{user = "root", size = "None"}]')
    assert main(["config", "--json", f"--config={path}"]) == 0
    assert json.loads(capsys.readouterr().out)["limit"] == [{"selector": "user 0", "size": "none"}]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[[guarantee]]\nuser = "*"\nsize = "8G"', "name one user in place of"),
        ('[[guarantee]]\nunit = "a"\nsize = "none"', "not a size"),
        ('[[guarantee]]\nprogram = "vllm"\nsize = "8G"', "exactly one of name, .* has 'program', 'size'"),
        ('[[release]]\nunit = "a"\ncommand = "ollama stop"', "give a list of quoted words"),
        ('[[release]]\nunit = "a"\ncommand = []', "its command is empty"),
        ('[[release]]\nunit = "a"\ncommand = ["/bin/true"]\ndeadline = "5m"', "longer than the limit of 60s"),
        ('[[view]]\nunit = "a"\nsees = "old"', "one of room, driver"),
    ],
)
def test_a_bad_rule_for_sharing_names_its_cause(text, cause):
    with pytest.raises(WatchdogError, match=cause):
        loaded(text)


def test_a_group_that_is_not_there_costs_only_its_own_rule(tmp_path, capsys):
    text = 'limit = [{group = "no such", size = "8G"}, {group = "root", size = "9G"}]'
    assert [rule.selector.members for rule in loaded(text).limits] == [None, {0}]
    assert "there is no group 'no such'" in checked(tmp_path, capsys, text)


def test_a_guarantee_above_its_owners_limit_and_a_missing_release_program_are_reported(tmp_path, capsys):
    guarantee = 'guarantee = [{user = "root", size = "1GiB"}]\n'
    release = 'release = [{unit = "a", command = ["/usr/bin/curl -X POST"]}]\n'
    said = checked(tmp_path, capsys, guarantee + release + 'limit = [{user = "*", size = "512MiB"}]')
    assert "user root has a smaller limit" in said and "release: rule 1: its program is missing" in said
    exempt = 'limit = [{user = "root", size = "none"}, {user = "*", size = "512MiB"}]'
    assert checked(tmp_path, capsys, guarantee + exempt) == ""
