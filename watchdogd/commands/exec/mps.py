"""--mps: running the job under the operator's MPS control daemon, or under a private one."""

import os
import shutil
import signal
import tempfile
from collections.abc import Mapping

from watchdogd.base import proc
from watchdogd.commands.exec.messages import say
from watchdogd.host.actions.mps import LOG_VARIABLE, PIPE_VARIABLE, Control, MpsError, find_program
from watchdogd.host.actions.scope import descends_from
from watchdogd.host.sensors import nvml
from worker_shim import visible

# The kernel's 108 bytes for a socket's path, less room for our folder and the names that MPS adds.
_MAX_TMPDIR_BYTES = 50


class PrivateMps:
    """An MPS control daemon that lasts as long as the job.

    It is a descendant of whoever calls `start`, so a half-started one ends with the job's tree.
    """

    def __init__(self, program: str, env: Mapping[str, str]) -> None:
        self._folder = _new_folder_path()
        pipe_folder = f"{self._folder}/pipe"
        self.variables = {PIPE_VARIABLE: pipe_folder, LOG_VARIABLE: f"{self._folder}/log"}
        # Our processes block every signal, and the daemon must not inherit that.
        self._control = Control(program, pipe_folder, {**env, **self.variables}, {"preexec_fn": _unblock_signals})
        self._start_failed = False

    def start(self) -> None:
        # Set first, so that it holds however this call is cut short.
        self._start_failed = True
        try:
            for folder in (self._folder, *self.variables.values()):
                os.mkdir(folder, 0o700)
            self._control.start()
            self._control.servers()
        except (MpsError, OSError) as error:
            raise MpsError(f"cannot start a private MPS daemon: {error}") from None
        self._start_failed = False

    def daemon(self) -> proc.Stat | None:
        """Return the daemon's process, if it started properly and is our descendant."""
        if self._start_failed:
            return None
        pid = self._control.pid()
        this_process = proc.stat(os.getpid())
        if pid and this_process and descends_from(pid, this_process):
            return proc.stat(pid)
        return None

    def quit(self) -> bool:
        """Ask the daemon to quit. Return False if it lives on: its files are then the only way to reach it."""
        if self._start_failed:
            return True
        try:
            self._control.quit()
        except MpsError as error:
            daemon = self.daemon()
            if daemon and not daemon.ended:
                retry = f"echo quit | {PIPE_VARIABLE}={self._control.pipe_folder} {self._control.program}"
                say(f"the private MPS daemon did not quit: {error}. Its files stay in {self._folder}. Try `{retry}`.")
                return False
        return True

    def remove_files(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


def prepare(reading: nvml.Reading, env: dict[str, str]) -> tuple[dict[str, str], PrivateMps | None]:
    """Return the job's environment under MPS, and a private daemon to start unless `env` names the operator's."""
    env = env | {visible.VARIABLE: _only_gpu_uuid(reading, env)}
    program = find_program()
    if env.get(PIPE_VARIABLE):
        pipe_folder = os.path.abspath(env[PIPE_VARIABLE])
        _check_daemon(Control(program, pipe_folder, env))
        return env | {PIPE_VARIABLE: pipe_folder}, None
    private = PrivateMps(program, env)
    return env | private.variables, private


def _only_gpu_uuid(reading: nvml.Reading, env: Mapping[str, str]) -> str:
    """Return the UUID of the job's one GPU. An index would not do, since the MPS server renumbers its devices."""
    remedy = f"Name one whole GPU in {visible.VARIABLE}."
    for name in visible.split(env.get(visible.VARIABLE, "")):
        if name.upper().startswith("MIG-"):
            raise MpsError(f"--mps cannot use the MIG device {name}", remedy)
    if reading.error:
        raise MpsError(f"--mps cannot list the GPUs: {reading.error}", "Check that nvidia-smi works.")
    gpus = nvml.catalogue(reading.devices)
    choices = visible.from_environment(gpus, env)
    if choices is not None:
        gpus = [choice.gpu for choice in choices]
    if len(gpus) != 1:
        raise MpsError(f"--mps needs exactly one GPU, and {len(gpus)} are visible", remedy)
    gpu = gpus[0]
    if gpu.migs:
        raise MpsError(f"--mps cannot use GPU {gpu.number}, which is split into MIG devices", remedy)
    return gpu.uuid


def _check_daemon(control: Control) -> None:
    """Check that a control daemon answers. A client that cannot reach one runs without MPS and says nothing."""
    try:
        control.servers()
    except MpsError as error:
        remedy = f"Start that daemon, or empty {PIPE_VARIABLE} to get a private one."
        raise MpsError(f"no MPS daemon answers in {control.pipe_folder}: {error}", remedy) from None


def _new_folder_path() -> str:
    parent = tempfile.gettempdir()
    if len(os.fsencode(parent)) > _MAX_TMPDIR_BYTES:
        parent = "/tmp"
    return os.path.join(parent, f"gpu-watchdogd-mps-{os.urandom(6).hex()}")


def _unblock_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
