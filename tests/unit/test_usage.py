"""The completion scripts in their real shells, and the man page in groff."""

import os
import re
import shlex
import shutil
import subprocess

import pytest

from watchdogd.commands import COMMANDS, build_parser
from watchdogd.commands.completion import script
from watchdogd.commands.manual import man_page
from watchdogd.config.settings import SETTINGS

CASES = [
    ("re", {"report", "reap", "resume"}),
    ("report --re", {"--redact"}),
    ("top --sort g", {"gpu", "growth"}),
    ("run --memory-model u", {"unified"}),
    ("completion f", {"fish"}),
    ("status --config co", {"config.toml", "copies"}),
    ("status --state-dir co", {"copies"}),
]


def output(*command, **options):
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.toml").touch()
    (tmp_path / "copies").mkdir()
    return tmp_path


def in_bash(line, folder):
    words = ["gpu-watchdogd", *line.split(" ")]
    ask = f'COMP_WORDS=({shlex.join(words)}) COMP_CWORD={len(words) - 1}; _gpu_watchdogd; echo "${{COMPREPLY[@]}}"'
    return set(output("bash", input=script("bash") + ask, cwd=folder).split())


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        *CASES,
        ("top --sort = g", {"gpu", "growth"}),
        ("top --interval ", set()),
        ("exec -- cat config.", {"config.toml"}),
        ("snapshot --j", {"--json"}),
    ],
)
def test_bash_offers_what_fits_the_place(folder, line, offered):
    assert in_bash(line, folder) == offered


def test_bash_offers_every_command_and_real_pids(folder):
    assert in_bash("", folder) == set(COMMANDS)
    assert str(os.getpid()) in in_bash("snapshot ", folder)


@pytest.mark.optional
def test_fish_offers_what_fits_the_place(folder):
    asks = "".join(f"complete -C 'gpu-watchdogd {line}'; echo ==\n" for line, _ in CASES)
    home = os.environ | {"HOME": str(folder)}
    answers = output("fish", "--no-config", input=script("fish") + asks, cwd=folder, env=home).split("==\n")
    for (line, offered), answer in zip(CASES, answers[:-1], strict=True):
        found = {row.split("\t")[0].rstrip("/") for row in answer.splitlines()}
        assert {word for word in found if word.startswith(line.split()[-1])} == offered


@pytest.mark.optional
@pytest.mark.parametrize("setup", ["compinit -u -D; source _gpu-watchdogd", "fpath+=$PWD; compinit -u -D"])
def test_zsh_completes_what_fits_the_place(folder, setup):
    """zsh completes only in its line editor, so the lines are typed into one, and a stand-in prints the result."""
    (folder / "_gpu-watchdogd").write_text(script("zsh"))
    typed = ["resu", "report --red", "top --sort=gr", "completion f", "status --state-dir co", "exec -- cat con"]
    lines = [f"autoload -U compinit; {setup}", "gpu-watchdogd() echo $* >>seen"]
    lines += [*(f"gpu-watchdogd {line}\t" for line in typed), "exit"]
    drive = 'zmodload zsh/zpty; zpty z zsh -fi; for line; zpty -w z "$line"; zpty -r z >/dev/null; cat seen'
    seen = output("zsh", "-fc", drive, "zsh", *lines, cwd=folder, env=os.environ | {"TERM": "xterm"})
    assert seen.splitlines() == [
        "resume",
        "report --redact",
        "top --sort=growth",
        "completion fish",
        "status --state-dir copies",
        "exec -- cat config.toml",
    ]


def test_the_man_page_has_every_command_flag_and_setting(capsys):
    page = man_page().replace(r"\-", "-")
    for command in COMMANDS:
        with pytest.raises(SystemExit):
            build_parser().parse_args([command, "--help"])
        flags = set(re.findall(r"^  (?:-\w(?: \w+)?, )?(--[\w-]+)", capsys.readouterr().out, re.MULTILINE)) - {"--help"}
        (section,) = (text for text in page.split("\n.SS ") if re.match(rf"\S*gpu-watchdogd {command}\b", text))
        assert flags and all(rf"\fB{flag}\fR" in section for flag in flags)
    assert all(rf"\fB{setting.key} = " in page for setting in SETTINGS.values())
    assert "%%" not in page


@pytest.mark.optional
def test_groff_has_no_warning():
    assert "gpu-watchdogd report" in output("groff", "-man", "-ww", "-Tascii", "-P-cbou", input=man_page())
