"""What the self-test and the proof share. Each runs one worker under a private daemon that sees only that worker."""

import json
import select
import subprocess
from collections.abc import Mapping

from watchdogd.base.children import module_command, spawn
from watchdogd.config import Config
from watchdogd.config.settings import SETTINGS
from watchdogd.demo.stage import ExpectationFailed, Stage

# The private daemon only counts and refuses.
_SWITCHED_OFF = ("dump", "warn", "notices", "stop", "reap", "recorder", "reclaim", "swap")
# These choose the probes and the gate, which must be the same as the service's.
_COPIED = ("loader", "registers", "spare_ucx", "skip_libcuda")


def private_settings(config: Config, limit_bytes: int | None) -> str:
    """Return the private daemon's config file, with this limit for each process."""
    values: dict[str, object] = {"process_limit": str(limit_bytes or "none")}
    for name in _SWITCHED_OFF:
        values[name] = False
    for name in _COPIED:
        values[name] = getattr(config, name)

    text = ""
    for name, value in values.items():
        toml = json.dumps(value, default=str, ensure_ascii=False)  # TOML writes these types as JSON does
        text += f"{SETTINGS[name].key} = {toml}\n"
    return text


def count_refusals(stage: Stage) -> int:
    """Count the calls that the private daemon has refused. One that does not answer counts as having refused none."""
    status = stage.status()
    if not status:
        return 0
    return int(status["gate"]["refused"])


def quote_daemon_log(stage: Stage) -> str:
    lines = stage.log.splitlines() or ["nothing."]
    return f"The private daemon last said: {lines[-1]}"


class Worker:
    """A child that runs worker.py, and makes CUDA calls on request."""

    def __init__(self, stage: Stage, env: Mapping[str, str], *flags: str) -> None:
        self._deadline_s = stage.patience_s
        command = module_command("watchdogd.commands.doctor.worker", *flags)
        self._child = spawn(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self.pid = self._child.pid
        self.load_result = self._read_result("load")  # SUCCESS or NO_LIBRARY

    def call(self, operation: str, size: int = 0) -> int:
        """Have the worker perform an operation, and return CUDA's result."""
        assert self._child.stdin
        self._child.stdin.write(f"{operation} {size}\n".encode())
        return self._read_result(operation)

    def _read_result(self, operation: str) -> int:
        assert self._child.stdout
        readable, _, _ = select.select([self._child.stdout], [], [], self._deadline_s)
        if not readable:
            raise ExpectationFailed(f"the worker's `{operation}` call to return within {self._deadline_s:g} s")
        line = self._child.stdout.readline()
        if not line:
            raise ExpectationFailed(f"the worker to survive its `{operation}` call")
        return int(line)
