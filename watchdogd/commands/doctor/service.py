"""Checks of the daemon, its config and its workers."""

import os
import re
import subprocess
import sys
from pathlib import Path

from watchdogd import NAME, __version__, config
from watchdogd.base.children import ChildFailed, spawn
from watchdogd.base.errors import WatchdogError
from watchdogd.commands.doctor.facts import Facts
from watchdogd.commands.doctor.findings import Finding, fail, ok, skip, warn
from watchdogd.config.doubts import doubts
from watchdogd.daemon.incidents.collect.stacks import GET_PY_SPY, py_spy_problem, python_stacks
from watchdogd.daemon.startup import check_fits
from watchdogd.host.sensors.host import Host
from watchdogd.protocol.status import ProcessStatus

# Each of these has a check of its own.
_CHECKED_ELSEWHERE = {"probes", "returns", "psi", "nvml", "nvmap", "model", "functions", "config_patterns", "stacks"}
_PYTHON_NAME = re.compile(r"python|::")
_MOST_NAMED = 5
_IN_FULL = "Run this without --json to see why."


def settings(facts: Facts) -> Finding:
    path = facts.config_file or config.DEFAULT_PATH
    if path.exists() and not os.access(path, os.R_OK, effective_ids=True):
        return skip(f"This user may not read {path}, so it is not checked.", "Run this with sudo.")
    correct = "Correct the file, and run this again."
    try:
        loaded = config.load(facts.config_file)
    except WatchdogError as error:
        public = f"The daemon would not start, since {path} is not valid. {_IN_FULL}"
        return Finding("fail", f"The daemon would not start: {error}", correct, public_detail=public)
    try:
        check_fits(loaded, Host(facts.config.proc_root).total)
    except WatchdogError as error:
        return fail(f"The daemon would not start: {error}", correct)
    if found := doubts(loaded):
        detail = f"{path} is valid, but may not do what it says."
        return Finding("warn", detail, " ".join(found), public_remedy=_IN_FULL)
    return ok(f"{path} is valid." if path.exists() else f"There is no {path}, so the defaults apply.")


def daemon(facts: Facts) -> Finding:
    status, restart = facts.daemon, f"`sudo systemctl restart {NAME}`"
    if facts.silence:
        return fail(f"No status: {facts.silence}", f"If it stays so, run {restart}.")
    if not status:
        remedy = f"Run `sudo {NAME} install`, or give a running daemon's --runtime-dir."
        return warn(f"None is running in {facts.config.runtime_dir}, so nothing guards this host.", remedy)
    running = f"Version {status['version']} runs as PID {status['pid']}"
    if status["dry_run"]:
        remedy = f"Run `sudo {NAME} install --no-observe`, or start it without --dry-run."
        if facts.config.dry_run:
            remedy = f"Switch off dry_run in the config, and run `sudo systemctl reload {NAME}`."
        return warn(f"{running}, but as a dry run, which touches nothing.", remedy)
    if status["paused"]:
        return warn(f"{running}, but is paused.", f"Run `sudo {NAME} resume`.")
    if status["probes"]["loader"] and not status["gate"]["armed"]:
        return warn(f"{running}, but its gate is not armed.", f"Switch on gate.enabled, or see `journalctl -u {NAME}`.")
    if status["version"] != __version__:
        return warn(f"{running}, but this command is version {__version__}.", f"Run `sudo {NAME} install`.")
    if missing := {feature: text for feature, text in status["missing"].items() if feature not in _CHECKED_ELSEWHERE}:
        public = f"It has trouble with: {', '.join(missing)}. {_IN_FULL}"
        return Finding("warn", f"{running}, but not in full.", " ".join(missing.values()), public_remedy=public)
    return ok(f"{running}.")


def stacks(facts: Facts) -> Finding:
    if problem := facts.missing.get("stacks"):
        return warn(problem, "Then restart the daemon.")
    if not facts.config.dump:
        return warn("Dumping is switched off, so incidents have no stacks and name no line.", "Switch on dump.enabled.")
    lost = "Only jobs with the shim give Python stacks"
    if problem := py_spy_problem():
        return warn(f"{lost}, since {problem}.", GET_PY_SPY)
    if os.geteuid():
        return skip("py-spy is there, but only root can try it.", "Run this with sudo.")
    waits = [sys.executable, "-c", "import os; os.write(1, b'\\n'); os.read(0, 1)"]
    with spawn(waits, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as subject:
        assert subject.stdout
        subject.stdout.readline()
        try:
            python_stacks(subject.pid, facts.deadline_s / 2)
        except ChildFailed as error:
            return warn(f"{lost}: {error}.", "See the ptrace check, or upgrade py-spy if this Python is newer than it.")
    return ok("py-spy reads the stacks of a job that has no shim.")


def _runs_python(process: ProcessStatus) -> bool:
    try:
        return b"python" in Path(f"/proc/{process['pid']}/maps").read_bytes()
    except OSError:  # another user's
        return bool(_PYTHON_NAME.search(process["name"]))


def shims(facts: Facts) -> Finding:
    if not facts.daemon:
        return skip("Only a running daemon knows which workers have the shim.", "Start it, and run this again.")
    processes = facts.daemon["processes"]
    bare = [process for process in processes if not process["shim"] and _runs_python(process)]
    if not bare:
        return ok("Every Python GPU worker has the shim." if processes else "No process is using a GPU.")
    return Finding(
        "warn",
        _no_shim_in([f"{process.get('title', process['name'])} (PID {process['pid']})" for process in bare]),
        f"Start them with `{NAME} exec -- COMMAND`, or call worker_shim.arm() in them.",
        public_detail=_no_shim_in([f"a worker (PID {process['pid']})" for process in bare]),
    )


def _no_shim_in(workers: list[str]) -> str:
    named = ", ".join(workers[:_MOST_NAMED])
    if len(workers) > _MOST_NAMED:
        named += f" and {len(workers) - _MOST_NAMED} more"
    return f"No shim in {named}. Their incidents will have stacks, but no torch snapshot."
