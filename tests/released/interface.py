"""What other programs can see of this one, as a set of facts. A release's facts must all stay true.

At a release, `sudo python -m tests.released.interface FOLDER` in its checkout records them, with what it stores.
"""

import argparse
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
from watchdogd.base.units import GIB
from watchdogd.commands import build_parser
from watchdogd.config.settings import SETTINGS
from watchdogd.daemon.alerts import KINDS

# The docs name these, or what these return.
IMPORTS = {
    "worker_shim": "arm",
    "worker_shim.gpu": "BadDevice BudgetSpent DeviceInfo LockTimeout NegativeLoad budget_left device_info load_bytes"
    " physical_device process_bytes startup_lock visible_devices",
    "worker_shim.plugin": "register",
    "watchdogd.evidence.history": "read boots segments history_dir",
    "watchdogd.evidence.postmortem": "last_minutes",
    "watchdogd.evidence.samples": "Sample JobSample ProcessSample Call",
    "watchdogd.evidence.incidents": "Incident Artefact Line read readable stored_ids incidents_dir",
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
# There may be no journald here, so its client library writes to a file.
TO_A_FILE = """
import json, systemd.journal
systemd.journal.send = lambda message, **fields: print(json.dumps(fields), file=open("{folder}/journal", "a"))
"""
FAILURES = ("", "nonsense", "status --nonsense", "show 999", "snapshot 4194304", "exec -- false", "exec -- /none")


def static_facts():
    (commands,) = (a.choices for a in build_parser()._actions if isinstance(a, argparse._SubParsersAction))
    for name, command in commands.items():
        for action in command._actions:
            for word in action.option_strings or [f"<{action.dest}>"]:
                yield f"command {name} {word} takes {action.nargs if action.nargs is not None else 1}"
                yield from (f"command {name} {word} accepts {choice}" for choice in action.choices or ())
    yield from (f"setting {setting.key}" for setting in SETTINGS.values())
    yield from (f"alert {name} {kind.message_id} priority {kind.priority}" for name, kind in KINDS.items())
    for module, names in IMPORTS.items():
        for name in names.split():
            yield from _facts_of(f"import {module}.{name}", getattr(importlib.import_module(module), name))
    for folder in (".", "worker_shim"):
        project = tomli.loads((Path(watchdogd.__file__).parents[1] / folder / "pyproject.toml").read_text())["project"]
        for group, entries in (project["entry-points"] | {"scripts": project.get("scripts", {})}).items():
            yield from (f"entry {project['name']} {group} {name} {target}" for name, target in entries.items())


def _facts_of(label, value):
    yield label
    if inspect.isfunction(value):
        for index, (name, parameter) in enumerate(inspect.signature(value).parameters.items()):
            yield f"{label} argument {index} {name}" + " optional" * (parameter.default is not parameter.empty)
    else:
        own = (name for name in dir(value) if name[0] != "_" and not hasattr(Exception, name))
        yield from (f"{label}.{name}" for name in own)


def shape(label, value):
    """Each path in a JSON value, with its type. Whether a value is null or whole depends on the moment."""
    if isinstance(value, dict):
        for key, inner in value.items():
            if key not in ("missing", "watchdog", "helpers"):  # these depend on the machine
                yield from shape(f"{label}.{key}", inner)
            yield f"{label}.{key}"
    elif isinstance(value, list):
        for inner in value:
            yield from shape(f"{label}[]", inner)
    elif isinstance(value, bool | str | int | float):
        yield f"{label} is {type(value).__name__.replace('int', 'number').replace('float', 'number')}"


def _command_facts(rig, line):
    command, *arguments = line.split() or ["--"]
    result = rig.cli(command, *arguments)
    label = re.sub(r"\d+(?= --json)", "PID", line)
    yield f"exit `{label}` {result.returncode}"
    if "--json" in arguments:
        yield from shape(f"json `{label}`", json.loads(result.stdout))


def live_facts(rig):
    """Makes an incident of every kind, and runs every command that has --json."""
    config, prefix = CONFIG.format(folder=rig.folder), rig.patched(TO_A_FILE.format(folder=rig.folder))

    def told(kind):
        wait_for(lambda: (hook := rig.folder / "hook").exists() and f'"kind":"{kind}"' in hook.read_text(), kind)

    def facts(*lines):
        return [fact for line in lines for fact in _command_facts(rig, line)]

    rig.simulate(total=TOTAL, available=GIB)
    yield from facts("status", "incidents --json", *FAILURES)
    rig.start(config=config, prefix=prefix)
    worker, tree = rig.worker(), Tree(rig, lone_engine(mib=8))
    worker.run("import worker_shim; worker_shim.arm(); cuda.alloc(64 * MIB)")
    wait_for(lambda: rig.process(worker.pid).get("nvml_bytes"), "NVML's figure")
    worker.run("code_of(cuda.alloc, 400 * GIB)")
    told("refused")
    tree.seen_by(rig)["top"].kill()
    wait_for(lambda: rig.status()["orphans"] and rig.process(worker.pid)["shim"], "the orphan and the shim")
    yield from facts("status --json", f"snapshot {worker.pid} --json", "show --json", "orphans --json", "config --json")
    yield from facts(f"reap --dry-run --only-under={os.getpid()} --json", "pause 1m", "resume")
    checks = json.loads(rig.cli("doctor", "--json").stdout)
    yield from (*shape("json `doctor`", checks), *(f"check {check['name']}" for check in checks["checks"]))

    rig.gpu.take(rig.status()["host"]["available_bytes"] - AVAILABLE)
    culprit = grower(rig)
    grow_to_the_floor(rig, culprit.pid)
    for kind in ("orphan", "stopped"):
        told(kind)
    recorded(rig, lambda sample: sample.danger)
    crash(rig)
    reboot(rig, config=config, prefix=prefix)
    told("postmortem")
    yield from facts("postmortem --json", "history --json", "incidents --json")

    wait_for((rig.folder / "gpu.prom").exists, "the metrics")
    for name, labels in re.findall(r"^(\w+)(?:\{(.*)\})? ", (rig.folder / "gpu.prom").read_text(), re.MULTILINE):
        if "degraded" not in name:
            yield f"metric {name} " + re.sub(r'(version|program)="[^"]*"', r"\1", labels)
    for record in map(json.loads, (rig.folder / "hook").read_text().splitlines()):
        if record["kind"] != "warning":  # there may be none
            yield from shape(f"hook {record['kind']}", record)
    for fields in map(json.loads, (rig.folder / "journal").read_text().splitlines()):
        if fields.get("GPU_ALERT") in ("refused", "snapshot", "stopped", "orphan", "postmortem"):
            yield from (f"journal {fields['GPU_ALERT']} {name}" for name in fields)


def portable(facts):
    """Without those that depend on where the processes run, or on whether a stack was read in time."""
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
