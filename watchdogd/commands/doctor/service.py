"""Checks of the daemon, its config and the jobs that it watches."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from watchdogd import NAME, __version__, config
from watchdogd.base.children import ChildFailed, spawn
from watchdogd.base.errors import WatchdogError
from watchdogd.commands.doctor.facts import Facts
from watchdogd.commands.doctor.findings import AS_ROOT, Finding, fail, ok, skip, warn
from watchdogd.config.lint import probable_mistakes
from watchdogd.daemon.incidents.collect.stacks import GET_PY_SPY, py_spy_problem, python_stacks
from watchdogd.daemon.outbox.delivery import unreadable_urls
from watchdogd.daemon.startup import check_fits_host
from watchdogd.protocol.status import ProcessStatus

# The daemon's missing features that have a check of their own.
_CHECKED_ELSEWHERE = {"probes", "returns", "psi", "nvml", "nvmap", "model", "functions", "config_patterns", "stacks"}
_PYTHON_NAME = re.compile(r"python|::")  # engines retitle their workers, as in VLLM::EngineCore
_MOST_NAMED_WORKERS = 5  # keeps the finding to a few lines
_SEE_TEXT_REPORT = "Run this without --json to see why."
_IDLE_SCRIPT = "import os; os.write(1, b'\\n'); os.read(0, 1)"  # says that it is ready, and ends when stdin closes


def check_config(facts: Facts) -> Finding:
    """Check that the daemon would start with the config file, and that the file does what it says."""
    path = facts.config_file or config.DEFAULT_PATH
    if path.exists() and not os.access(path, os.R_OK, effective_ids=True):
        return skip(f"This user may not read {path}, so it is not checked.", AS_ROOT)
    remedy = "Correct the file, and run this again."
    try:
        loaded = config.load(facts.config_file)
    except WatchdogError as error:
        public = f"The daemon would not start, since {path} is not valid. {_SEE_TEXT_REPORT}"
        return Finding("fail", f"The daemon would not start: {error}", remedy, public_detail=public)
    try:
        check_fits_host(replace(loaded, proc_root=facts.config.proc_root))
    except WatchdogError as error:
        return fail(f"The daemon would not start: {error}", remedy)

    warnings = probable_mistakes(loaded) + unreadable_urls(loaded.notify_urls)
    if warnings:
        detail = f"{path} is valid, but may not do what it says."
        return Finding("warn", detail, " ".join(warnings), public_remedy=_SEE_TEXT_REPORT)
    if path.exists():
        return ok(f"{path} is valid.")
    return ok(f"There is no {path}, so the defaults apply.")


def check_daemon(facts: Facts) -> Finding:
    """Check that a daemon is running, with all its features, and may act."""
    if facts.daemon_error:
        return fail(f"No status: {facts.daemon_error}", f"If it stays so, run `sudo systemctl restart {NAME}`.")
    status = facts.daemon
    if not status:
        remedy = f"Run `sudo {NAME} install`, or give a running daemon's --runtime-dir."
        return warn(f"None is running in {facts.config.runtime_dir}, so nothing guards this host.", remedy)

    running = f"Version {status['version']} runs as PID {status['pid']}"
    if status["dry_run"]:
        if facts.config.dry_run:
            remedy = f"Switch off dry_run in the config, and run `sudo systemctl reload {NAME}`."
        else:
            remedy = f"Run `sudo {NAME} install --no-observe`, or start it without --dry-run."
        return warn(f"{running}, but as a dry run, which touches nothing.", remedy)
    if status["paused"]:
        return warn(f"{running}, but is paused.", f"Run `sudo {NAME} resume`.")
    if status["probes"]["loader"] and not status["gate"]["armed"]:
        return warn(f"{running}, but its gate is not armed.", f"Switch on gate.enabled, or see `journalctl -u {NAME}`.")
    if status["version"] != __version__:
        return warn(f"{running}, but this command is version {__version__}.", f"Run `sudo {NAME} install`.")

    missing = {feature: text for feature, text in status["missing"].items() if feature not in _CHECKED_ELSEWHERE}
    if missing:
        public = f"It has trouble with: {', '.join(missing)}. {_SEE_TEXT_REPORT}"
        return Finding("warn", f"{running}, but not in full.", " ".join(missing.values()), public_remedy=public)
    return ok(f"{running}.")


def check_stacks(facts: Facts) -> Finding:
    """Check that py-spy can read a Python process's stacks, by trying it on a child."""
    if "stacks" in facts.missing:
        return warn(facts.missing["stacks"], "Then restart the daemon.")
    if not facts.config.dump:
        return warn("Dumping is switched off, so incidents have no stacks and name no line.", "Switch on dump.enabled.")
    cost = "Only jobs with the shim give Python stacks"
    problem = py_spy_problem()
    if problem:
        return warn(f"{cost}, since {problem}.", GET_PY_SPY)
    if os.geteuid() != 0:
        return skip("py-spy is there, but only root can try it.", AS_ROOT)

    py_spy_deadline_s = facts.deadline_s / 2  # leaves the check time to say that py-spy was late
    with spawn([sys.executable, "-c", _IDLE_SCRIPT], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdout
        child.stdout.readline()
        try:
            python_stacks(child.pid, py_spy_deadline_s)
        except ChildFailed as error:
            return warn(f"{cost}: {error}.", "See the ptrace check, or upgrade py-spy if this Python is newer than it.")
    return ok("py-spy reads the stacks of a job that has no shim.")


def check_shims(facts: Facts) -> Finding:
    """Check that each Python process on a GPU has the shim."""
    if not facts.daemon:
        return skip("Only a running daemon knows which workers have the shim.", "Start it, and run this again.")
    processes = facts.daemon["processes"]
    if not processes:
        return ok("No process is using a GPU.")
    without_shim = [process for process in processes if not process["shim"] and _runs_python(process)]
    if not without_shim:
        return ok("Every Python GPU worker has the shim.")

    named = [f"{process['title']} (PID {process['pid']})" for process in without_shim]
    anonymous = [f"a worker (PID {process['pid']})" for process in without_shim]
    remedy = f"Start them with `{NAME} exec -- COMMAND`, or call worker_shim.arm() in them."
    return Finding("warn", _describe_missing_shims(named), remedy, public_detail=_describe_missing_shims(anonymous))


def _runs_python(process: ProcessStatus) -> bool:
    try:
        return b"python" in Path(f"/proc/{process['pid']}/maps").read_bytes()
    except OSError:  # another user's process, so only its name can tell
        return bool(_PYTHON_NAME.search(process["name"]))


def _describe_missing_shims(workers: list[str]) -> str:
    listing = ", ".join(workers[:_MOST_NAMED_WORKERS])
    if len(workers) > _MOST_NAMED_WORKERS:
        listing += f" and {len(workers) - _MOST_NAMED_WORKERS} more"
    return f"No shim in {listing}. Their incidents will have stacks, but no torch snapshot."
