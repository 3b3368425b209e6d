import argparse
import re
from typing import Any

import shtab

from watchdogd import NAME
from watchdogd.commands import build_parser
from watchdogd.config import Config

_COMMAND = {"bash": "_gpu_watchdogd_commands", "zsh": "_normal", "fish": "(__fish_complete_subcommand --fcs-skip=2)"}
# What a value is, by the word that stands for it in the help.
_KINDS = {"FILE": shtab.FILE, "PATH": shtab.FILE, "DIR": shtab.DIR, "PID": shtab.cmd("ls /proc | grep '^[0-9]'")}
# bash splits --flag=value into three words, where shtab expects two.
_BASH = f"""
_gpu_watchdogd_commands() {{ compgen -c -f -- "$1"; }}
_gpu_watchdogd() {{
  local word typed=()
  for word in "${{COMP_WORDS[@]:0:COMP_CWORD}}"; do [[ $word == = ]] || typed+=("$word"); done
  local COMP_WORDS=("${{typed[@]}}" "${{COMP_WORDS[COMP_CWORD]#=}}") COMP_CWORD=${{#typed[@]}}
  _shtab_gpu_watchdogd
}}
complete -F _gpu_watchdogd {NAME}
"""


class _Hinted(argparse.ArgumentParser):
    """Tells shtab what each argument takes."""

    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        word = options.get("metavar", "")
        kind = _COMMAND if options.get("nargs") == argparse.REMAINDER else _KINDS.get(word)
        if not (names[0].startswith("-") or kind or "choices" in options):
            return argparse.Action([], names[0])  # an operand with nothing to offer keeps zsh from offering flags
        action = super().add_argument(*names, **options)
        if kind:
            vars(action)["complete"] = kind
        elif "|" in word:
            action.choices = word.split("|")
        return action


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=list(_COMMAND), help="The shell that will read the script.")


def script(shell: str) -> str:
    text = shtab.complete(build_parser(kind=_Hinted), shell).rstrip() + "\n"
    if shell == "zsh":  # shtab leaves out --flag=value, and registers itself under eval but not when sourced
        text = re.sub(r'"(--[\w-]+)(\[.*\]:)', r'"\1=\2', text)
        return text.replace("$zsh_eval_context[-1] == eval", "$zsh_eval_context[-1] == (eval|file)")
    return text + _BASH * (shell == "bash")


def run(arguments: argparse.Namespace, config: Config) -> None:
    print(script(arguments.shell), end="")
