"""`completion`: write a script for bash, zsh or fish from the parser, so that it cannot go stale."""

import argparse
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from watchdogd import NAME
from watchdogd.commands import COMMANDS, command_parser
from watchdogd.config import Config


class _Offer(NamedTuple):
    """How each shell offers one kind of value."""

    bash: str  # arguments of compgen
    zsh: str  # an action of _arguments
    fish: str  # arguments of complete


_NOTHING = _Offer("-W ''", " ", "-f")
_FILES = _Offer("-f", "_files", "-F")
_COMMAND_LINE = _Offer("-c -f", "_normal", "-f -a '(__fish_complete_subcommand --fcs-skip=2)'")
# By the word that stands for the value in the help.
_OFFERS = {
    "FILE": _FILES,
    "PATH": _FILES,
    "DIR": _Offer("-d", "_files -/", "-f -a '(__fish_complete_directories)'"),
    "PID": _Offer("-W \"$(ls /proc | grep '^[0-9]')\"", "_pids", "-f -a '(__fish_complete_pids)'"),
}

_BASH = """\
_gpu_watchdogd() {{
  local word=${{COMP_WORDS[COMP_CWORD]}} previous=${{COMP_WORDS[COMP_CWORD-1]}} offer
  # bash splits --flag=value into three words.
  if [[ $word == = ]]; then
    word=
  elif [[ $previous == = ]]; then
    previous=${{COMP_WORDS[COMP_CWORD-2]}}
  fi
  if (( COMP_CWORD == 1 )); then
    offer=(-W '{commands}')
    [[ $word != -* ]] || offer=(-W '--help --version')
  else
    case "${{COMP_WORDS[1]}} $previous $word" in
{cases}
      *) return ;;
    esac
  fi
  [[ $offer == -W ]] || compopt -o filenames 2>/dev/null
  mapfile -t COMPREPLY < <(compgen "${{offer[@]}}" -- "$word")
}}
complete -o bashdefault -F _gpu_watchdogd {name}
"""
_ZSH = """\
#compdef {name}
_{name}() {{
  if (( CURRENT == 2 )); then
    local -a summaries=({summaries})
    _describe command summaries || compadd -- --help --version
    return
  fi
  shift words
  (( CURRENT-- ))
  case $words[1] in
{cases}
  esac
}}
# Loaded from fpath, this file is the function's first call, and replaces itself. Sourced, it registers the function.
if [[ $zsh_eval_context[-1] == loadautofunc ]]; then
  _{name} "$@"
else
  compdef _{name} {name}
fi
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=list(_WRITERS), help="The shell that will read the script.")


def run(arguments: argparse.Namespace, config: Config) -> None:
    print(script(arguments.shell), end="")


def script(shell: str) -> str:
    return _WRITERS[shell]()


def _words(words: list[str]) -> _Offer:
    listed = " ".join(words)
    return _Offer(f"-W '{listed}'", f"({listed})", f"-f -a '{listed}'")


def _offer(action: argparse.Action) -> _Offer:
    """Choose what to offer as the value of a flag or an operand."""
    placeholder = str(action.metavar)
    if action.nargs == argparse.REMAINDER:
        return _COMMAND_LINE
    if action.choices:
        return _words(list(action.choices))
    if "|" in placeholder:
        return _words(placeholder.split("|"))
    return _OFFERS.get(placeholder, _NOTHING)


def _arguments(command: str) -> tuple[list[argparse.Action], _Offer]:
    """Return a command's flags, and what to offer as its operand."""
    flags = []
    operand = _NOTHING
    for action in command_parser(command)._actions:  # argparse has no public list of them
        if action.help == argparse.SUPPRESS:
            continue
        if action.option_strings:
            flags.append(action)
        else:
            operand = _offer(action)
    return flags, operand


def _takes_value(flag: argparse.Action) -> bool:
    return flag.nargs != 0


def _help(flag: argparse.Action) -> str:
    return (flag.help or "").replace("%%", "%")


def _bash() -> str:
    cases: list[str] = []
    for command in COMMANDS:
        cases.extend(f"      {pattern}) offer=({offer.bash}) ;;" for pattern, offer in _bash_cases(command))
    return _BASH.format(name=NAME, commands=" ".join(COMMANDS), cases="\n".join(cases))


def _bash_cases(command: str) -> Iterator[tuple[str, _Offer]]:
    """Yield patterns for "COMMAND PREVIOUS_WORD CURRENT_WORD", each with what to offer there."""
    flags, operand = _arguments(command)
    names = []
    for flag in flags:
        for name in flag.option_strings:
            names.append(name)
            if _takes_value(flag):
                yield f"'{command} {name} '*", _offer(flag)
    if operand == _NOTHING:
        yield f"'{command} '*", _words(names)
    else:
        yield f"'{command} '*' -'*", _words(names)
        yield f"'{command} '*", operand


def _zsh() -> str:
    summaries = [f"{command}:{summary}" for command, summary in COMMANDS.items()]
    cases = [f"    {command}) _arguments -S {shlex.join(_zsh_specs(command))} ;;" for command in COMMANDS]
    return _ZSH.format(name=NAME, summaries=shlex.join(summaries), cases="\n".join(cases))


def _zsh_specs(command: str) -> Iterator[str]:
    flags, operand = _arguments(command)
    for flag in flags:
        explanation = _help(flag).replace("[", r"\[").replace("]", r"\]")
        for name in flag.option_strings:
            if _takes_value(flag):
                yield f"*{name}=[{explanation}]:value:{_offer(flag).zsh}"  # the star lets it be repeated
            else:
                yield f"{name}[{explanation}]"
    if operand == _COMMAND_LINE:
        yield f"(-)*::command:{operand.zsh}"
    elif operand != _NOTHING:  # an operand with nothing to offer would keep zsh from offering flags
        yield f":operand:{operand.zsh}"


def _fish() -> str:
    rules = ["-e", "-f", "-n __fish_use_subcommand -l help", "-n __fish_use_subcommand -l version"]
    for command, summary in COMMANDS.items():
        rules.append(f"-n __fish_use_subcommand -a {command} -d {shlex.quote(summary)}")
        rules.extend(f"-n '__gpu_watchdogd_runs {command}' {rule}" for rule in _fish_rules(command))
    lines = ["function __gpu_watchdogd_runs", "  set -l words (commandline -opc)", '  test "$words[2]" = $argv', "end"]
    lines.extend(f"complete -c {NAME} {rule}" for rule in rules)
    return "\n".join(lines) + "\n"


def _fish_rules(command: str) -> Iterator[str]:
    flags, operand = _arguments(command)
    for flag in flags:
        parts = []
        for name in flag.option_strings:
            parts.append("-l" if name.startswith("--") else "-s")
            parts.append(name.lstrip("-"))
        if _takes_value(flag):
            parts.append(f"-r {_offer(flag).fish}")
        parts.append(f"-d {shlex.quote(_help(flag))}")
        yield " ".join(parts)
    if operand != _NOTHING:
        yield operand.fish


_WRITERS = {"bash": _bash, "zsh": _zsh, "fish": _fish}
