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


def main() -> None:
    args = sys.argv[1:]
    if args[:1] in (["-h"], ["--help"]):
        print(USAGE)
        return
    if not args or (args[0].startswith("-") and (args[0] not in ("-m", "-c") or len(args) < 2)):
        print(USAGE, file=sys.stderr)
        sys.exit(2)

    arm()
    # Unlike runpy.run_path's, this module outlives the script's last line, for its threads and exit hooks.
    program = sys.modules["__main__"] = ModuleType("__main__")
    vars(program)["__builtins__"] = builtins
    try:
        if args[0] == "-m":
            sys.argv = ["-m", *args[2:]]
            _run_module(args[1], set_argv=True)
        elif args[0] == "-c":
            sys.argv = ["-c", *args[2:]]
            _replace_path_head("")
            exec(compile(args[1], "<string>", "exec", dont_inherit=True), vars(program))
        else:
            sys.argv = args
            _run_path(os.path.abspath(args[0]), program)
    except Exception as error:
        trace = error.__traceback__
        while trace is not None and trace.tb_frame.f_globals is globals():
            trace = trace.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        sys.exit(1)


def _run_path(path: str, program: ModuleType) -> None:
    if pkgutil.get_importer(path) is not None:  # A folder or a zip file with a __main__.py.
        _replace_path_head(None)
        sys.path.insert(0, path)
        _run_module("__main__", set_argv=False)
        return
    try:
        with open(path, "rb") as file:
            source = file.read()
    except OSError as error:
        say(f"can't open file {path!r}: {error.strerror}")
        sys.exit(2)
    _replace_path_head(os.path.dirname(os.path.realpath(path)))
    vars(program).update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    exec(compile(source, path, "exec", dont_inherit=True), vars(program))


def _run_module(name: str, set_argv: bool) -> None:
    # The function that the interpreter's own -m calls.
    runpy._run_module_as_main(name, set_argv)  # type: ignore[attr-defined]


def _replace_path_head(entry: str | None) -> None:
    """Swap out the working folder that `-m worker_shim` put first on sys.path, unless -I or -P forbade it."""
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[:1] = [] if entry is None else [entry]
