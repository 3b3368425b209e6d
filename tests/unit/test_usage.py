"""The completion scripts in their real shells, and the man page in groff."""

import os
import shlex
import shutil
import subprocess

import pytest

from watchdogd.cli import COMMANDS, build_parser
from watchdogd.cli.completion import script
from watchdogd.cli.manual import man_page
from watchdogd.config.settings import SETTINGS
from watchdogd.usage.grammar import describe

CASES = [
    ("re", {"report", "reap", "resume", "release"}),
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
    ("line", "offered"), [*CASES, ("top --sort = g", {"gpu", "growth"}), ("top --interval ", set())]
)
def test_bash(folder, line, offered):
    assert in_bash(line, folder) == offered


def test_bash_offers_every_command_and_real_pids(folder):
    assert in_bash("", folder) == set(COMMANDS)
    assert str(os.getpid()) in in_bash("snapshot ", folder)


@pytest.mark.optional
def test_fish(folder):
    asks = "".join(f"complete -C 'gpu-watchdogd {line}'; echo ==\n" for line, _ in CASES)
    answers = output("fish", "--no-config", input=script("fish") + asks, cwd=folder).split("==\n")
    for (line, offered), answer in zip(CASES, answers, strict=False):
        found = {row.split("\t")[0].rstrip("/") for row in answer.splitlines()}
        assert {word for word in found if word.startswith(line.split()[-1])} == offered


@pytest.mark.optional
def test_zsh_registers_the_script():
    ask = f"autoload -U compinit; compinit -uD\n{script('zsh')}\necho $_comps[gpu-watchdogd]"
    assert output("zsh", "-fc", ask) == "_gpu_watchdogd\n"


def test_the_man_page_has_every_command_flag_and_setting():
    page = man_page().replace(r"\-", "-")
    for command in describe(build_parser())[1]:
        assert f"\n.SS {command.name}" in page
        assert all(rf"\fB{flag}\fR" in page for option in command.options for flag in option.flags)
    assert all(rf"\fB{setting.key}\fR = " in page for setting in SETTINGS.values())
    assert "%%" not in page


@pytest.mark.optional
def test_groff_has_no_warning():
    assert "report [ID]" in output("groff", "-man", "-ww", "-Tascii", "-P-cbou", input=man_page())
