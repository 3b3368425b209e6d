"""Reading the commands out of the parser. argparse has no public way to list them."""

import argparse
from dataclasses import dataclass

# What a value is, by the word that stands for it in the help.
_KINDS = {"FILE": "file", "PATH": "file", "DIR": "folder", "PID": "pid", "COMMAND": "command"}


@dataclass(frozen=True)
class Argument:
    flags: tuple[str, ...]  # none for a positional
    value: str  # as the help shows it, and empty for a switch
    help: str
    choices: tuple[str, ...]
    kind: str  # one of _KINDS' values, or empty
    optional: bool


@dataclass(frozen=True)
class Command:
    name: str
    help: str
    options: list[Argument]
    operands: list[Argument]


def _argument(action: argparse.Action) -> Argument:
    choices = tuple(map(str, action.choices or ()))
    value = "" if action.nargs == 0 else str(action.metavar or "|".join(choices) or action.dest.upper())
    choices = choices or (tuple(value.split("|")) if "|" in value else ())
    kind = "command" if action.nargs == argparse.REMAINDER else _KINDS.get(value, "")
    explanation = (action.help or "") % {**vars(action), "prog": ""}
    return Argument(tuple(action.option_strings), value, explanation, choices, kind, not action.required)


def _command(name: str, parser: argparse.ArgumentParser) -> Command:
    hidden = (argparse._SubParsersAction,)
    arguments = [_argument(a) for a in parser._actions if a.help != argparse.SUPPRESS and not isinstance(a, hidden)]
    return Command(
        name, parser.description or "", [a for a in arguments if a.flags], [a for a in arguments if not a.flags]
    )


def describe(parser: argparse.ArgumentParser) -> tuple[Command, list[Command]]:
    """The program itself, and its commands."""
    (commands,) = (action for action in parser._actions if isinstance(action, argparse._SubParsersAction))
    return _command(parser.prog, parser), [_command(name, command) for name, command in commands.choices.items()]
