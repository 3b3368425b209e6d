"""Completion scripts. They run nothing of ours, so Tab does not wait for Python to start."""

import re
from collections.abc import Callable
from shlex import quote

from watchdogd.usage.grammar import Argument, Command

_BASH = """\
_FUNCTION() {
    local cur=${COMP_WORDS[COMP_CWORD]} prev=${COMP_WORDS[COMP_CWORD-1]} options= operand=words: wanted=
    # bash splits --flag=value into three words.
    if [[ $cur == = ]]; then cur=; elif [[ $prev == = ]]; then prev=${COMP_WORDS[COMP_CWORD-2]}; fi
    if ((COMP_CWORD == 1)); then
        FIRST
    else
        case ${COMP_WORDS[1]} in
CASES
        esac
    fi
    if [[ $operand == command && " ${COMP_WORDS[*]:0:COMP_CWORD} " == *" -- "* ]]; then
        if [[ $prev == -- ]]; then wanted=command; else wanted=file; fi
    fi
    if [[ ! $wanted ]]; then
        if [[ $cur == -* || $operand == words: ]]; then wanted=words:$options; else wanted=$operand; fi
    fi
    case $wanted in
        words:*) mapfile -t COMPREPLY < <(compgen -W "${wanted#words:}" -- "$cur") ;;
        file) compopt -o filenames 2>/dev/null; mapfile -t COMPREPLY < <(compgen -f -- "$cur") ;;
        folder) compopt -o filenames 2>/dev/null; mapfile -t COMPREPLY < <(compgen -d -- "$cur") ;;
        command) mapfile -t COMPREPLY < <(compgen -c -- "$cur") ;;
        pid) mapfile -t COMPREPLY < <(cd /proc && compgen -d -X '*[!0-9]*' -- "$cur") ;;
    esac
}
complete -F _FUNCTION PROGRAM
"""
_ZSH = """\
#compdef PROGRAM
_FUNCTION() {
    local context state state_descr line
    local -A opt_args
    local -a names=(
NAMES
    )
    _arguments FIRST '1:command:->name' '*::argument:->rest' && return
    case $state in
        name) _describe command names ;;
        rest)
            case $words[1] in
CASES
            esac ;;
    esac
}
# From a folder in $fpath this file runs for each completion. Otherwise it was sourced.
if (($+compstate)); then _FUNCTION "$@"; else compdef _FUNCTION PROGRAM; fi
"""
_ZSH_ACTIONS = {"file": "_files", "folder": "_files -/", "pid": "_pids", "command": "_normal"}
_FISH_ACTIONS = {
    "file": "-F",
    "folder": "-a '(__fish_complete_directories)'",
    "pid": "-a '(__fish_complete_pids)'",
    "command": "-a '(__fish_complete_subcommand --fcs-skip=2)'",
}


def _fill(template: str, program: Command, **parts: str) -> str:
    parts |= {"PROGRAM": program.name, "FUNCTION": program.name.replace("-", "_")}
    return re.sub("|".join(parts), lambda found: parts[found[0]], template)


def _brief(explanation: str) -> str:
    return explanation.partition(". ")[0].removesuffix(".")


def _bash_wanted(argument: Argument) -> str:
    return quote(f"words:{' '.join(argument.choices)}" if argument.choices else argument.kind or "nothing")


def _bash_options(command: Command) -> str:
    return f"options={quote(' '.join(flag for option in command.options for flag in option.flags))}"


def bash(program: Command, commands: list[Command]) -> str:
    lines = []
    for command in commands:
        lines += [f"{command.name})", f"    {_bash_options(command)}"]
        lines += [f"    operand={_bash_wanted(operand)}" for operand in command.operands[:1]]
        lines.append("    case $prev in")
        lines += [f"        {'|'.join(o.flags)}) wanted={_bash_wanted(o)} ;;" for o in command.options if o.value]
        lines.append("    esac ;;")
    first = f"{_bash_options(program)} operand={quote('words:' + ' '.join(command.name for command in commands))}"
    return _fill(_BASH, program, FIRST=first, CASES="\n".join(" " * 12 + line for line in lines))


def _zsh_specs(command: Command) -> list[str]:
    def value(argument: Argument) -> str:
        action = f"({' '.join(argument.choices)})" if argument.choices else _ZSH_ACTIONS.get(argument.kind, " ")
        return f":{argument.value}:{action}"

    specs = []
    for option in command.options:
        explanation = re.sub(r"[][:\\]", r"\\\g<0>", _brief(option.help))
        for flag in option.flags:
            joint = "=" if flag.startswith("--") else "+"
            specs.append(f"{flag}{joint}[{explanation}]{value(option)}" if option.value else f"{flag}[{explanation}]")
    # An operand with nothing to offer would keep zsh from completing a flag in its place.
    operands = (operand for operand in command.operands if operand.choices or operand.kind in _ZSH_ACTIONS)
    specs += [("*::" if operand.kind == "command" else "") + value(operand) for operand in operands]
    return list(map(quote, specs))


def zsh(program: Command, commands: list[Command]) -> str:
    names = "\n".join(" " * 8 + quote(f"{command.name}:{_brief(command.help)}") for command in commands)
    joint = " \\\n" + " " * 20
    cases = "\n".join(f"{' ' * 16}{c.name}) _arguments -S{joint}{joint.join(_zsh_specs(c))} ;;" for c in commands)
    return _fill(_ZSH, program, NAMES=names, FIRST=" ".join(_zsh_specs(program)), CASES=cases)


def _fish_quote(text: str) -> str:
    return "'" + re.sub(r"['\\]", r"\\\g<0>", text) + "'"


def _fish_rules(command: Command) -> list[str]:
    rules = []
    for argument in (*command.options, *command.operands):
        words = [f"-l {flag[2:]}" if flag.startswith("--") else f"-s {flag[1:]}" for flag in argument.flags]
        if argument.flags:
            words += [f"-d {_fish_quote(_brief(argument.help))}", "-r" * bool(argument.value)]
        words.append(f"-a '{' '.join(argument.choices)}'" if argument.choices else _FISH_ACTIONS.get(argument.kind, ""))
        if any(words):
            rules.append(" ".join(filter(None, [*words, "-f" * (argument.kind != "file")])))
    return rules


def fish(program: Command, commands: list[Command]) -> str:
    first = [*_fish_rules(program), *(f"-a {c.name} -d {_fish_quote(_brief(c.help))}" for c in commands)]
    rules = ["-f", *(f"-n __fish_use_subcommand {rule}" for rule in first)]
    for command in commands:
        rules += [f"-n 'contains -- {command.name} (commandline -opc)[2]' {rule}" for rule in _fish_rules(command)]
    return "".join(f"complete -c {program.name} {rule}\n" for rule in rules)


SHELLS: dict[str, Callable[[Command, list[Command]], str]] = {"bash": bash, "zsh": zsh, "fish": fish}
