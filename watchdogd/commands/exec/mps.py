"""--mps: the operator's control daemon, or a private one for as long as the job lasts."""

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
_LONGEST_TMPDIR = 50


def one_gpu(reading: nvml.Reading, env: Mapping[str, str]) -> str:
    """By UUID, since the MPS server renumbers its devices."""
    remedy = f"Name one whole GPU in {visible.VARIABLE}."
    if mig := [name for name in visible.split(env.get(visible.VARIABLE, "")) if name.upper().startswith("MIG-")]:
        raise MpsError(f"--mps cannot use the MIG device {mig[0]}", remedy)
    if reading.error:
        raise MpsError(f"--mps cannot list the GPUs: {reading.error}", "Check that nvidia-smi works.")
    gpus = nvml.catalogue(reading.devices)
    chosen = visible.from_environment(gpus, env)
    gpus = gpus if chosen is None else [choice.gpu for choice in chosen]
    if len(gpus) != 1:
        raise MpsError(f"--mps needs exactly one GPU, and {len(gpus)} are visible", remedy)
    if gpus[0].migs:
        raise MpsError(f"--mps cannot use GPU {gpus[0].number}, which is split into MIG devices", remedy)
    return gpus[0].uuid


def join_operators(env: Mapping[str, str]) -> dict[str, str]:
    """Check the daemon, since a client that cannot reach one runs without MPS and says nothing."""
    folder = os.path.abspath(env[PIPE_VARIABLE])
    try:
        Control(find_program(), folder, env).servers()
    except MpsError as error:
        remedy = f"Start that daemon, or empty {PIPE_VARIABLE} to get a private one."
        raise MpsError(f"no MPS daemon answers in {folder}: {error}", remedy) from None
    return {PIPE_VARIABLE: folder}


class PrivateMps:
    """Its daemon is a descendant of whoever calls `start`, so a half-started one ends with the job's tree."""

    def __init__(self, env: Mapping[str, str]) -> None:
        base = tempfile.gettempdir()
        name = f"gpu-watchdogd-mps-{os.urandom(6).hex()}"
        self.folder = os.path.join(base if len(os.fsencode(base)) <= _LONGEST_TMPDIR else "/tmp", name)
        self.variables = {PIPE_VARIABLE: f"{self.folder}/pipe", LOG_VARIABLE: f"{self.folder}/log"}
        # Our callers block every signal, and the daemon must not inherit that.
        options = {"preexec_fn": lambda: signal.pthread_sigmask(signal.SIG_SETMASK, ())}
        self._control = Control(find_program(), self.variables[PIPE_VARIABLE], {**env, **self.variables}, options)
        self._failed = False

    def start(self) -> None:
        self._failed = True
        try:
            for folder in (self.folder, *self.variables.values()):
                os.mkdir(folder, 0o700)
            self._control.start()
            self._control.servers()
        except (MpsError, OSError) as error:
            raise MpsError(f"cannot start a private MPS daemon: {error}") from None
        self._failed = False

    def daemon(self) -> proc.Stat | None:
        """The one to spare until it has been asked to quit."""
        pid, own = self._control.pid(), proc.stat(os.getpid())
        return proc.stat(pid) if pid and own and not self._failed and descends_from(pid, own) else None

    def quit(self) -> bool:
        """False if the daemon lives on. Its files then stay, as they are the only way to reach it."""
        try:
            if not self._failed:
                self._control.quit()
        except MpsError as error:
            if (daemon := self.daemon()) and not daemon.ended:
                retry = f"echo quit | {PIPE_VARIABLE}={self._control.pipe_folder} {self._control.program}"
                say(f"the private MPS daemon did not quit: {error}. Its files stay in {self.folder}. Try `{retry}`.")
                return False
        return True

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
