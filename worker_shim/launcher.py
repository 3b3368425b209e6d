"""`python -m worker_shim`: arm, then run a program as the interpreter itself would."""

from __future__ import annotations

import builtins
import os
import pkgutil
import runpy
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType

from . import arm
from .log import say

USAGE = "usage: python -m worker_shim (SCRIPT | -m MODULE | -c CODE) [ARG...]"
_USAGE_ERROR = 2  # The interpreter's own exit status for bad arguments.


def main() -> None:
    args = sys.argv[1:]
    if args and args[0] in ("-h", "--help"):
        print(USAGE)
        return
    if not _names_a_program(args):
        print(USAGE, file=sys.stderr)
        sys.exit(_USAGE_ERROR)

    arm()
    try:
        _run_program(args)
    except Exception as error:
        _print_program_traceback(error)
        sys.exit(1)


def _names_a_program(args: list[str]) -> bool:
    if not args:
        return False
    if args[0] in ("-m", "-c"):
        return len(args) >= 2
    return not args[0].startswith("-")


def _run_program(args: list[str]) -> None:
    # Unlike runpy.run_path's, this module outlives the script's last line, for its threads and exit hooks.
    program = ModuleType("__main__")
    vars(program)["__builtins__"] = builtins
    sys.modules["__main__"] = program
    if args[0] == "-m":
        sys.argv = ["-m", *args[2:]]
        _run_module(args[1], set_argv=True)  # which runs it in `program`, and replaces the "-m"
    elif args[0] == "-c":
        sys.argv = ["-c", *args[2:]]
        _replace_path_head([""])
        exec(compile(args[1], "<string>", "exec", dont_inherit=True), vars(program))
    else:
        sys.argv = args
        _run_path(os.path.abspath(args[0]), program)


def _print_program_traceback(error: Exception) -> None:
    """Print an uncaught exception without this module's frames."""
    trace = error.__traceback__
    while trace is not None and trace.tb_frame.f_globals is globals():
        trace = trace.tb_next
    sys.excepthook(type(error), error.with_traceback(trace), trace)


def _run_path(path: str, program: ModuleType) -> None:
    if pkgutil.get_importer(path) is not None:  # A folder or a zip file with a __main__.py.
        _replace_path_head([])
        sys.path.insert(0, path)
        _run_module("__main__", set_argv=False)
        return
    try:
        with open(path, "rb") as file:
            source = file.read()
    except OSError as error:
        say(f"can't open file {path!r}: {error.strerror}")
        sys.exit(_USAGE_ERROR)
    script_folder = os.path.dirname(os.path.realpath(path))
    _replace_path_head([script_folder])
    vars(program).update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    exec(compile(source, path, "exec", dont_inherit=True), vars(program))


def _run_module(name: str, set_argv: bool) -> None:
    # The function that the interpreter's own -m calls.
    runpy._run_module_as_main(name, set_argv)  # type: ignore[attr-defined]


def _replace_path_head(entries: list[str]) -> None:
    """Replace the working folder that `-m worker_shim` put first on sys.path."""
    if sys.flags.isolated or getattr(sys.flags, "safe_path", False):
        return  # With -I or -P the interpreter put nothing there.
    sys.path[:1] = entries
