"""What other programs can see of this one, as a set of facts. A release's facts must all stay true.

At a release, `sudo python -m tests.released.interface FOLDER` in its checkout records them, with what it stores.
Then cut the list to what the manual shows, since only that is promised.
"""

import importlib
import inspect
import json
import os
import re
import shutil
import sys
from pathlib import Path

import tomli

import watchdogd
from tests.live.rig import Rig, wait_for
from tests.live.test_black_box import crash, reboot, recorded
from tests.live.test_guard import AVAILABLE, TOTAL, grow_to_the_floor, grower
from tests.live.trees import Tree, lone_engine
from tests.released.journal_file import send_journal_to
from watchdogd.base.units import GIB
from watchdogd.commands import COMMANDS, command_parser
from watchdogd.config.settings import SETTINGS
from watchdogd.daemon.alerts import KINDS

# The manual's examples use these, or get them back.
IMPORTS = {
    "worker_shim": "arm",
    "worker_shim.gpu": "BadDevice BudgetSpent DeviceInfo LockTimeout NegativeLoad budget_left device_info load_bytes"
    " physical_device process_bytes startup_lock visible_devices",
    "watchdogd.evidence.history": "read",
    "watchdogd.evidence.postmortem": "last_minutes",
    "watchdogd.evidence.samples": "Sample ProcessSample",
}
CONFIG = """
    version = 1
    [memory]
    reserve = "2.5%"
    [alerts]
    journal = true
    [reap]
    orphan_grace = "1h"
    [metrics]
    textfile = "{folder}/gpu.prom"
    [hook]
    command = ["/bin/sh", "-c", "cat >> {folder}/hook"]
    [[limit]]
    user = "root"
    size = "64GiB"
"""
# What is inside these depends on the machine.
UNSTABLE_KEYS = ("missing", "watchdog", "helpers")
JSON_TYPES = {bool: "bool", str: "str", int: "number", float: "number"}
FAILURES = ("", "nonsense", "status --nonsense", "show 999", "snapshot 4194304", "exec -- false", "exec -- /none")


def static_facts():
    """Yield the facts that need no daemon."""
    for command in COMMANDS:
        yield from _flag_facts(command)
    for setting in SETTINGS.values():
        yield f"setting {setting.key}"
    for name, kind in KINDS.items():
        yield f"alert {name} {kind.message_id} priority {kind.priority}"
    for module, names in IMPORTS.items():
        for name in names.split():
            yield from _import_facts(f"import {module}.{name}", getattr(importlib.import_module(module), name))
    root = Path(watchdogd.__file__).parents[1]
    yield from _entry_point_facts(root / "pyproject.toml")
    yield from _entry_point_facts(root / "worker_shim/pyproject.toml")


def _flag_facts(command):
    for action in command_parser(command)._actions:  # argparse has no public list of them
        count = 1 if action.nargs is None else action.nargs
        for word in action.option_strings or ["OPERAND"]:
            yield f"command {command} {word} takes {count}"
            for choice in action.choices or ():
                yield f"command {command} {word} accepts {choice}"


def _entry_point_facts(pyproject):
    """Yield each entry point's name. Where it leads is free to change."""
    project = tomli.loads(pyproject.read_text())["project"]
    groups = project["entry-points"] | {"scripts": project.get("scripts", {})}
    for group, entries in groups.items():
        for name in entries:
            yield f"entry {project['name']} {group} {name}"


def _import_facts(label, value):
    yield label
    if inspect.isfunction(value):
        for index, parameter in enumerate(inspect.signature(value).parameters.values()):
            optional = "" if parameter.default is parameter.empty else " optional"
            yield f"{label} argument {index} {parameter.name}{optional}"
        return
    for name in dir(value):
        if not name.startswith("_") and not hasattr(Exception, name):
            yield f"{label}.{name}"


def shape(label, value):
    """Yield each path in a JSON value, with its type. Whether a value is null or whole depends on the moment."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{label}.{key}"
            if key not in UNSTABLE_KEYS:
                yield from shape(f"{label}.{key}", inner)
    elif isinstance(value, list):
        for inner in value:
            yield from shape(f"{label}[]", inner)
    elif value is not None:
        yield f"{label} is {JSON_TYPES[type(value)]}"


def _command_facts(rig, line):
    command, *arguments = line.split() or ["--"]
    result = rig.cli(command, *arguments)
    label = re.sub(r"\d+(?= --json)", "PID", line)
    yield f"exit `{label}` {result.returncode}"
    if "--json" in arguments:
        yield from shape(f"json `{label}`", json.loads(result.stdout))


def live_facts(rig):
    """Make an incident of every kind, run every command that has --json, and yield the facts that show."""
    config = CONFIG.format(folder=rig.folder)
    journal = rig.folder / "journal"
    prefix = rig.altered(send_journal_to, str(journal))
    hook = rig.folder / "hook"

    def told(kind):
        wait_for(lambda: hook.exists() and f'"kind":"{kind}"' in hook.read_text(), f"the hook of a {kind} incident")
        wait_for(lambda: f'"GPU_ALERT": "{kind}"' in journal.read_text(), f"the alert of a {kind} incident")

    def facts(*lines):
        for line in lines:
            yield from _command_facts(rig, line)

    rig.simulate(total=TOTAL, available=GIB)
    yield from facts("status", "incidents --json", *FAILURES)
    rig.start(config=config, prefix=prefix)
    worker = rig.worker()
    tree = Tree(rig, lone_engine(mib=8))
    worker.run("import worker_shim; worker_shim.arm(); cuda.alloc(64 * MIB)")
    wait_for(lambda: rig.process(worker.pid).get("nvml_bytes"), "NVML's figure")
    worker.run("code_of(cuda.alloc, 400 * GIB)")
    told("refused")
    tree.seen_by(rig)["top"].kill()
    wait_for(lambda: rig.status()["orphans"] and rig.process(worker.pid)["shim"], "the orphan and the shim")
    yield from facts("status --json", f"snapshot {worker.pid} --json", "show --json", "orphans --json", "config --json")
    yield from facts(f"reap --dry-run --only-under={os.getpid()} --json", "pause 1m", "resume")
    checks = json.loads(rig.cli("doctor", "--json").stdout)
    yield from shape("json `doctor`", checks)
    for check in checks["checks"]:
        yield f"check {check['name']}"

    rig.gpu.take(rig.status()["host"]["available_bytes"] - AVAILABLE)
    worker.run("kept = []")
    while not rig.incidents("warning"):
        worker.run("kept.append(cuda.alloc(MIB // 2)); time.sleep(0.03)")
    worker.run("for block in kept: cuda.free(block)")
    culprit = grower(rig)
    grow_to_the_floor(rig, culprit.pid)
    for kind in ("orphan", "stopped"):
        told(kind)
        rig.incident(kind, action="ended on")  # the outcome may be stored after the hook has run
    recorded(rig, lambda sample: sample.danger)
    crash(rig)
    reboot(rig, config=config, prefix=prefix)
    told("postmortem")
    yield from facts("postmortem --json", "history --json", "incidents --json")

    yield from _metric_facts(rig.folder / "gpu.prom")
    yield from _hook_facts(hook)
    yield from _journal_facts(journal)


def _metric_facts(textfile):
    # A daemon's first file may be written before it has found the jobs that were already running, and their users.
    wait_for(lambda: textfile.exists() and re.search(r'job_gpu_bytes{.*user="root"', textfile.read_text()), "the jobs")
    for name, labels in re.findall(r"^(\w+)(?:\{(.*)\})? ", textfile.read_text(), re.MULTILINE):
        if "degraded" not in name:
            yield f"metric {name} " + re.sub(r'(version|program)="[^"]*"', r"\1", labels)


def _hook_facts(path):
    for record in map(json.loads, path.read_text().splitlines()):
        if record["kind"] != "warning":  # there may be none
            yield from shape(f"hook {record['kind']}", record)


def _journal_facts(path):
    for fields in map(json.loads, path.read_text().splitlines()):
        if fields.get("GPU_ALERT") in ("refused", "snapshot", "stopped", "orphan", "postmortem"):
            yield from (f"journal {fields['GPU_ALERT']} {name}" for name in fields)


def portable(facts):
    """Drop the facts that depend on where the processes run, or on whether a stack was read in time."""
    return {fact for fact in facts if not re.search(r"(unit|container|cgroup|stall_share|_time) is |GPU_UNIT", fact)}


if __name__ == "__main__":
    target = Path(sys.argv[1])
    with Rig() as recording:
        found = portable([*static_facts(), *live_facts(recording)])
        recording.stop()
        shutil.copytree(recording.state, target / "state", ignore=shutil.ignore_patterns(".*"))
        (target / "history.json").write_text(json.dumps(json.loads(recording.cli("history", "--json").stdout)) + "\n")
    found -= {fact.partition(" is ")[0] for fact in found if " is " in fact}  # implied
    (target / "facts.txt").write_text("".join(f"{fact}\n" for fact in sorted(found)))
