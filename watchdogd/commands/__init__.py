"""The command line. Each command is a module with `run` and perhaps `add_arguments`, imported only when chosen."""

import argparse
import atexit
import functools
import gc
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NoReturn

from watchdogd import NAME, __version__
from watchdogd.base.errors import WatchdogError
from watchdogd.base.text import printable
from watchdogd.commands.options import add_common, config_from

COMMANDS = {
    "run": "run the daemon in the foreground",
    "status": "show where the memory is",
    "top": "watch where the memory is, live",
    "fleet": "show several hosts at once, over ssh",
    "snapshot": "store a process's stacks and torch snapshot",
    "leaks": "watch a running job, and name the lines whose allocations stay alive",
    "incidents": "list the incidents, newest first",
    "summary": "sum up what was done or would have been, and which settings to change",
    "show": "show one incident",
    "report": "write an incident or a time range as one HTML file",
    "history": "print the flight recorder's series",
    "postmortem": "show what happened before the last unclean end",
    "orphans": "list GPU processes that have lost their launcher",
    "reap": "end orphans, or with --all everything on a GPU",
    "exec": "run a command under guard",
    "pause": "suspend the daemon's actions",
    "resume": "restore the daemon's actions, and let paused jobs run",
    "notify": "list the URLs that alerts go to, or try each",
    "install": "install or upgrade the service",
    "uninstall": "remove the service, and keep the evidence",
    "doctor": "check what works on this host",
    "completion": "print a shell completion script",
    "config": "check the config file, and print its settings",
    "demo": "watch the daemon at work on a simulated GPU",
}
_HELP_COLUMNS = 78  # where there is no terminal to measure


class _Parser(argparse.ArgumentParser):
    """Reports a wrong command line in one line, without the usage."""

    def __init__(self, **options: Any) -> None:
        # Given no width, argparse imports shutil to find one, which the daemon would keep in locked memory.
        columns = os.get_terminal_size().columns if os.isatty(1) else 0
        formatter = functools.partial(argparse.HelpFormatter, width=columns or _HELP_COLUMNS)
        super().__init__(formatter_class=formatter, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)}. See `{self.prog} --help`.\n")


def _module_of(command: str) -> ModuleType:
    """Import a command: the module of its name, or `command.py` in the folder of its name."""
    module = importlib.import_module(f"{__name__}.{command}")
    is_folder = hasattr(module, "__path__")
    if is_folder:
        return importlib.import_module(f"{module.__name__}.command")
    return module


def _add_arguments(parser: argparse.ArgumentParser, command: str) -> None:
    module = _module_of(command)
    if hasattr(module, "add_arguments"):
        module.add_arguments(parser)
    add_common(parser)


def command_parser(command: str) -> argparse.ArgumentParser:
    """Build a parser for the words that follow one command's name."""
    parser = _Parser(prog=f"{NAME} {command}")
    _add_arguments(parser, command)
    return parser


def build_parser(first_word: str | None = None) -> argparse.ArgumentParser:
    """Build as much of the parser as a command line with that first word needs, or with None all of it.

    A command's name needs that command alone. Any other word needs the list of commands, without their flags.
    """
    parser = _Parser(prog=NAME, description="Keeps an NVIDIA host alive when a GPU job runs away.")
    parser.add_argument("--version", action="version", version=f"{NAME} {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", title="commands")
    names = [first_word] if first_word in COMMANDS else list(COMMANDS)
    for name in names:
        summary = COMMANDS[name]
        sentence = f"{summary[0].upper()}{summary[1:]}."
        subparser = commands.add_parser(name, help=summary, description=sentence)
        if first_word in (None, name):
            _add_arguments(subparser, name)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that the words name, and return its exit status."""
    atexit.register(gc.freeze)  # Python's last collections would add a fifth to a short command
    words = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may not fit the locale
    parser = build_parser(words[0] if words else "")
    arguments = parser.parse_args(words)
    if not arguments.command:
        parser.print_help(sys.stderr)
        return 2
    try:
        status: int | None = _module_of(arguments.command).run(arguments, config_from(arguments))
        print(end="", flush=True)  # a closed pipe must fail here, where it is handled
    except BrokenPipeError:
        # Python flushes stdout once more as it exits, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (WatchdogError, OSError) as error:
        print(f"{NAME}: {printable(_explain(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status or 0


def _explain(error: WatchdogError | OSError) -> str:
    problem = str(error)
    if isinstance(error, OSError) and error.filename:
        problem = f"{error.filename}: {error.strerror}"
    if isinstance(error, PermissionError):
        return f"{problem}. Run as root."
    return problem
