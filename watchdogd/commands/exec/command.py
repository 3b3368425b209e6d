import argparse
import os
import shutil
import signal
from collections.abc import Callable
from functools import partial
from typing import Any

from watchdogd.base.errors import WatchdogError
from watchdogd.base.units import Size
from watchdogd.commands.exec import forks, job, mps
from watchdogd.commands.exec.limit import Limit
from watchdogd.commands.exec.messages import FAILED, NOT_FOUND, say
from watchdogd.commands.exec.need import Need
from watchdogd.commands.exec.room import NVML_DEADLINE_S, Room
from watchdogd.commands.exec.supervisor import supervise
from watchdogd.commands.options import add_proc_root, add_value
from watchdogd.config import Config, values
from watchdogd.host.actions.mps import PIPE_VARIABLE, find_program
from watchdogd.host.sensors import nvml
from watchdogd.host.sensors.host import Host
from watchdogd.protocol.control import NoDaemon, ask_status
from watchdogd.protocol.status import Status
from worker_shim import visible

_STATUS_DEADLINE_S = 3.0


def _size(text: object) -> Size:
    if not (size := values.size(text)).amount:
        raise ValueError(f"{text!r} is not above 0")
    return size


class _Command(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, words: Any, _: Any = "") -> None:
        namespace.words = words[1:] if words[:1] == ["--"] else words
        if not namespace.words:
            parser.error("give a command to run, after --")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTION...] -- COMMAND [ARGUMENT...]"
    add, value, time = parser.add_argument, partial(add_value, parser), values.duration()
    value("--limit", "SIZE", _size, "The most GPU memory that the whole tree may have.")
    value("--need", "SIZE", _size, "Wait until each visible GPU has this much, and lock it until the job has loaded.")
    value("--need-timeout", "TIME", time, "How long to wait for that.", default="30m")
    value("--load-timeout", "TIME", time, "How long to keep that lock at most.", default="10m")
    add("--mps", action="store_true", help="Run under MPS, on one GPU.")
    add("--no-shim", action="store_true", help="Do not arm the shim in the job's Python processes.")
    add_proc_root(parser)
    add("words", metavar="COMMAND", nargs=argparse.REMAINDER, action=_Command, help="The job, with its arguments.")


def run(arguments: argparse.Namespace, config: Config) -> int:
    forks.fill_closed_streams()
    program = arguments.words[0]
    if not shutil.which(program, os.F_OK):  # now, and not after a long wait
        say(f"cannot run {program}: no such program.")
        return NOT_FOUND
    try:
        # A container's PID 1 would otherwise ignore `docker stop` while it waits for memory.
        inherited = signal.getsignal(signal.SIGTERM)
        if os.getpid() == 1:
            signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
        prepared = _prepare(arguments, config)
        signal.signal(signal.SIGTERM, inherited)
        os._exit(supervise(*prepared, config.runtime_dir))  # a chore may be waiting for NVML
    except visible.BadDevice as error:
        say(f"{visible.VARIABLE}: {error}.")
    except (WatchdogError, OSError) as error:
        say(error)
    return FAILED


def _prepare(arguments: argparse.Namespace, config: Config) -> tuple[job.Launch, list[Callable[[int], object]]]:
    env = job.environment(config.runtime_dir, shim=not arguments.no_shim)
    reading = nvml.read_once(NVML_DEADLINE_S) if arguments.mps or arguments.need else nvml.Reading()
    chores: list[Callable[[int], object]] = []
    private = None
    if arguments.mps:
        env[visible.VARIABLE] = mps.one_gpu(reading, env)
        find_program()
        private = None if env.get(PIPE_VARIABLE) else mps.PrivateMps(env)
        env |= private.variables if private else mps.join_operators(env)
    status = _daemon_status(config)
    if arguments.need:
        room = Room(config, status, reading, env)
        need = Need(room, arguments.need.of(room.total), config.runtime_dir, arguments.load_timeout)
        need.wait(arguments.need_timeout)
        env |= need.lock.variables
        chores.append(need.release_when_loaded)
    if arguments.limit:
        limit = Limit(config.runtime_dir, arguments.limit.of(Host(config.proc_root).total))
        limit.request()
        chores.append(limit.maintain)
    return job.Launch(arguments.words, env, config.stop_grace_s, private), chores


def _daemon_status(config: Config) -> Status | None:
    try:
        return ask_status(config.runtime_dir, _STATUS_DEADLINE_S)
    except NoDaemon:
        say(f"no daemon is running in {config.runtime_dir}, so nothing warns, refuses allocations or keeps incidents.")
    except WatchdogError as error:
        say(f"the job may be unguarded: {error}")
    return None
