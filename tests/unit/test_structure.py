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
    " reclaim stop giveway gate warn blackbox api handover housekeeping passes reload startup main",
    "watchdogd.commands": "options render config run pause resume notify completion manual status top incidents leaks"
    " snapshot show history summary postmortem report fleet reap orphans exec demo doctor install uninstall",
}
# The daemon's pure rules: these, and every file whose name ends in rules.py. They get figures and return a decision.
RULES = (
    "stop/judge stop/falls stop/blame stop/inquiry stop/unseen view/forecast view/trend view/managed"
    " blackbox/danger ending/victims ending/ranks"
)
# Outside the daemon, what reads the host or acts on it. A rule may take the name of a type or a constant from a sensor.
SENSORS = ("watchdogd.host.sensors.", "watchdogd.base.proc.")
EFFECTS = (
    "asyncio ctypes logging os pathlib select signal socket subprocess threading time"
    " watchdogd.base.children watchdogd.base.files watchdogd.base.libc watchdogd.base.tasks watchdogd.base.workers"
    " watchdogd.host.actions watchdogd.kernel.ledger"
)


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


def rule_modules():
    paths = [ROOT / "daemon" / f"{name}.py" for name in RULES.split()]
    paths += (ROOT / "daemon").rglob("*rules.py")
    return {".".join(path.relative_to(ROOT.parent).with_suffix("").parts): path for path in paths}


def is_within(name, modules):
    return any(f"{name}.".startswith(f"{module}.") for module in modules)


def reads_or_acts(name):
    if name.startswith("watchdogd.daemon."):
        return not is_within(name, rule_modules())
    if name.startswith(SENSORS):
        return name.rpartition(".")[2][0].islower()
    return is_within(name, EFFECTS.split())


@pytest.mark.parametrize("module", sorted(rule_modules()))
def test_a_rule_imports_nothing_that_reads_or_acts(module):
    assert list(filter(reads_or_acts, imports_of(rule_modules()[module]))) == []


@pytest.mark.parametrize("name", ["time", "watchdogd.base.proc.stat", "watchdogd.daemon.view.view.HostView"])
def test_the_clock_a_sensor_and_the_view_count_as_reading(name):
    assert reads_or_acts(name)
