"""The flags of `exec`, and everything that happens before the job starts."""

import argparse
import os
import shutil
import signal
from typing import Any, NoReturn

from watchdogd.base.errors import WatchdogError
from watchdogd.base.text import printable
from watchdogd.base.units import Size
from watchdogd.commands.exec import forks, mps
from watchdogd.commands.exec.gpus import NVML_DEADLINE_S, VisibleGpus
from watchdogd.commands.exec.job import GuardedCommand, job_environment, with_own_meminfo
from watchdogd.commands.exec.limit import Limit
from watchdogd.commands.exec.messages import FAILED, NOT_FOUND, SIGNAL_STATUS_BASE, say
from watchdogd.commands.exec.need import Need
from watchdogd.commands.exec.supervisor import BackgroundTask, supervise
from watchdogd.commands.options import add_proc_root, add_value
from watchdogd.config import Config, values
from watchdogd.host.programs import program_of
from watchdogd.host.sensors import nvml
from watchdogd.host.sensors.host import Host
from watchdogd.protocol.control import LONGEST_PROGRAM_CHARS, NoDaemon, ask_status
from watchdogd.protocol.status import Status
from worker_shim import visible

# A stuck daemon delays the job's start by this much at most.
_STATUS_DEADLINE_S = 3.0
_MOST_GPUS = 64


def _positive_size(text: object) -> Size:
    size = values.size(text)
    if not size.amount:
        raise ValueError(f"{text!r} is not above 0")
    return size


class _StoreCommand(argparse.Action):
    """Stores the job's command line without the `--` before it."""

    def __call__(self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, words: Any, _: Any = "") -> None:
        if words[:1] == ["--"]:
            words = words[1:]
        if not words:
            parser.error("give a command to run, after --")
        namespace.words = words


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTION...] -- COMMAND [ARGUMENT...]"
    add_value(parser, "--limit", "SIZE", _positive_size, "The most GPU memory that the whole tree may have.")
    explanation = "Wait in a queue until each of the job's GPUs has this much, and lock it until the job has loaded."
    add_value(parser, "--need", "SIZE", _positive_size, explanation)
    explanation = "With --need, pick this many of the visible GPUs, and show the job only those."
    add_value(parser, "--gpus", "COUNT", values.count(1, _MOST_GPUS), explanation)
    add_value(parser, "--need-timeout", "TIME", values.duration(), "How long to wait for that.", default="30m")
    explanation = "How long to keep that lock at most."
    add_value(parser, "--load-timeout", "TIME", values.duration(), explanation, default="10m")
    parser.add_argument("--mps", action="store_true", help="Run under MPS, on one GPU.")
    explanation = "Put nothing into the job: neither the shim, nor the library that corrects its /proc/meminfo."
    parser.add_argument("--no-shim", action="store_true", help=explanation)
    add_proc_root(parser)
    explanation = "The job, with its arguments."
    parser.add_argument("words", metavar="COMMAND", nargs=argparse.REMAINDER, action=_StoreCommand, help=explanation)


def run(arguments: argparse.Namespace, config: Config) -> int:
    forks.fill_closed_streams()
    program = arguments.words[0]
    if arguments.gpus and not arguments.need:
        say("--gpus picks the GPUs that have room, so give --need too.")
        return FAILED
    # Check this now, and not after a long wait for memory.
    if not shutil.which(program, os.F_OK):
        say(f"cannot run {program}: no such program.")
        return NOT_FOUND
    try:
        _run_job(arguments, config)
    except visible.BadDevice as error:
        say(f"{visible.VARIABLE}: {error}.")
    except (WatchdogError, OSError) as error:
        say(error)
    return FAILED


def _run_job(arguments: argparse.Namespace, config: Config) -> NoReturn:
    inherited_handler = signal.getsignal(signal.SIGTERM)
    # Without a handler, a container's PID 1 would ignore `docker stop` while it waits for memory.
    if os.getpid() == 1:
        signal.signal(signal.SIGTERM, _exit_on_signal)
    job, tasks = _prepare(arguments, config)
    signal.signal(signal.SIGTERM, inherited_handler)
    exit_status = supervise(job, tasks, config.runtime_dir)
    # Skip Python's clean-up, since a background task may be waiting for NVML.
    os._exit(exit_status)


def _exit_on_signal(number: int, _frame: object) -> NoReturn:
    os._exit(SIGNAL_STATUS_BASE + number)


def _prepare(arguments: argparse.Namespace, config: Config) -> tuple[GuardedCommand, list[BackgroundTask]]:
    """Apply --mps, --need and --limit. Return the job, and the tasks that must run beside it."""
    env = job_environment(config.runtime_dir, shim=not arguments.no_shim)
    reading = nvml.Reading()
    if arguments.mps or arguments.need:
        reading = nvml.read_once(NVML_DEADLINE_S)

    private_mps = None
    if arguments.mps and not arguments.gpus:
        env, private_mps = mps.prepare(reading, env)

    program = _program_name(arguments.words)
    status = _daemon_status(config, program)
    is_unified = status is not None and status["host"]["memory_model"] == "unified"
    env = with_own_meminfo(env, is_unified and not arguments.no_shim)
    tasks: list[BackgroundTask] = []
    if arguments.need:
        gpus = VisibleGpus(config, program, status, reading, env, arguments.gpus)
        need = Need(gpus, arguments.need.of(gpus.total_bytes), config.runtime_dir, arguments.load_timeout)
        if arguments.limit and arguments.limit.of(Host(config.proc_root).total) < need.size:
            raise WatchdogError("--need is more than --limit lets the job have")
        need.wait(arguments.need_timeout)
        env |= need.variables
        tasks.append(need.release_when_loaded)
    if arguments.mps and arguments.gpus:  # only now is the GPU known
        env, private_mps = mps.prepare(reading, env)
    if arguments.limit:
        limit = Limit(config.runtime_dir, arguments.limit.of(Host(config.proc_root).total))
        # Asked for before the job is forked, the limit covers the job's first allocation.
        limit.request()
        tasks.append(limit.maintain)
    return GuardedCommand(arguments.words, env, config.stop_grace_s, private_mps), tasks


def _program_name(words: list[str]) -> str:
    """Name the job's program as a rule would: by its script or module, or else by its file."""
    name = program_of(words).name or os.path.basename(words[0])
    return printable(name)[:LONGEST_PROGRAM_CHARS]


def _daemon_status(config: Config, program: str) -> Status | None:
    """Ask the daemon for its status, and warn the user if there is no answer."""
    try:
        return ask_status(config.runtime_dir, _STATUS_DEADLINE_S, program)
    except NoDaemon:
        say(f"no daemon is running in {config.runtime_dir}, so nothing warns, refuses allocations or keeps incidents.")
    except WatchdogError as error:
        say(f"the job may be unguarded: {error}")
    return None
