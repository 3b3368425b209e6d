"""Run a command with one fault or figure changed, for a case that no setting or real condition can bring about.

The change is an ordinary function of a test module. It goes through `replace`, so a rename fails the test.
"""

import importlib
import json
import sys


def replace(owner, name, value):
    """Replace a public attribute of a module or a class, and return the old value."""
    assert not name.startswith("_"), f"{name} is private"
    old = getattr(owner, name)
    setattr(owner, name, value)
    return old


def set_figures(module_name, figures):
    """Give constants other values, in their module and wherever the daemon has already imported them by name."""
    module = importlib.import_module(module_name)
    importers = [other for name, other in sys.modules.items() if name.startswith("watchdogd.daemon.")]
    for name, value in figures.items():
        old = replace(module, name, value)
        for importer in importers:
            if getattr(importer, name, None) is old:
                replace(importer, name, value)


def main():
    module_name, function_name, arguments, *command = sys.argv[1:]
    change = getattr(importlib.import_module(module_name), function_name)
    change(*json.loads(arguments))
    words = command[command.index("watchdogd") + 1 :]
    return importlib.import_module("watchdogd.commands").main(words)


if __name__ == "__main__":
    sys.exit(main())
