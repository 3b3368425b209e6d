"""Imports go only downward, as docs/architecture.md says."""

import ast
from pathlib import Path

import pytest

import watchdogd

ROOT = Path(watchdogd.__file__).parent
# The parts of each package, lowest first.
ORDERS = {
    "watchdogd": "base config kernel host evidence protocol daemon demo commands",
    "watchdogd.daemon": "mode systemd sockets alerts libraries tracer view outbox incidents leaks idle ending orphans"
    " reclaim stop gate blackbox api handover housekeeping passes reload startup main",
}


def imports_of(path):
    """List the dotted names that a module, or any module in a folder, imports."""
    files = path.rglob("*.py") if path.is_dir() else [path]
    names = []
    for file in files:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                names += [f"{node.module}.{alias.name}" for alias in node.names]
    return names


def parts_of(package):
    folder = ROOT.parent.joinpath(*package.split("."))
    return {path.stem: path for path in folder.iterdir() if not path.name.startswith("_")}


@pytest.mark.parametrize("package", ORDERS)
def test_every_part_has_a_place_in_the_order(package):
    assert sorted(parts_of(package)) == sorted(ORDERS[package].split())


@pytest.mark.parametrize("package", ORDERS)
def test_no_part_imports_one_above_it(package):
    order = ORDERS[package].split()
    upward = []
    for part, path in parts_of(package).items():
        higher = tuple(f"{package}.{name}." for name in order[order.index(part) + 1 :])
        upward += [(part, name) for name in imports_of(path) if f"{name}.".startswith(higher)]
    assert upward == []
