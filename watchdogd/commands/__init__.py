"""The command line. Each command is a module with `run` and perhaps `add_arguments`, imported only when chosen."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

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
    "resume": "restore the daemon's actions",
    "notify": "list the URLs that alerts go to, or try each",
    "install": "install or upgrade the service",
    "uninstall": "remove the service, and keep the evidence",
    "doctor": "check what works on this host",
    "completion": "print a shell completion script",
    "config": "check the config file, and print its settings",
    "demo": "watch the daemon at work on a simulated GPU",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)}. See `{self.prog} --help`.\n")


def _module_of(command: str) -> ModuleType:
    """Import a command: the module of its name, or `command.py` in the folder of its name."""
    module = importlib.import_module(f"{__name__}.{command}")
    is_folder = hasattr(module, "__path__")
    if is_folder:
        return importlib.import_module(f"{module.__name__}.command")
    return module


def build_parser(only: str | None = None, kind: type[argparse.ArgumentParser] = _Parser) -> argparse.ArgumentParser:
    parser = kind(prog=NAME, description="Keeps an NVIDIA host alive when a GPU job runs away.")
    parser.add_argument("--version", action="version", version=f"{NAME} {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", title="commands")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if only in (None, name):
            if add_arguments := getattr(_module_of(name), "add_arguments", None):
                add_arguments(command)
            add_common(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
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
        print(end="", flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (WatchdogError, OSError) as error:
        hint = " Run as root." if isinstance(error, PermissionError) else ""
        problem = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)
        print(f"{NAME}: {printable(problem)}{'.' * bool(hint)}{hint}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status or 0
