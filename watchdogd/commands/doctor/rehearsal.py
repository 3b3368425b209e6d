"""What the self-test and the proof share: a worker that takes orders, and the settings of their private daemon."""

import json
import select
import subprocess
from collections.abc import Mapping

from watchdogd.base.children import module_command, spawn
from watchdogd.config import Config
from watchdogd.config.settings import SETTINGS
from watchdogd.demo.stage import Stage, Unexpected

SUCCESS = 0
# It only counts and refuses.
_SWITCHED_OFF = ("dump", "warn", "notices", "stop", "reap", "recorder", "reclaim", "swap")
# These choose the probes and the gate, which must be the same as the service's.
_COPIED = ("loader", "registers", "spare_ucx", "skip_libcuda")


def private_settings(config: Config, limit_bytes: int | None) -> str:
    values: dict[str, object] = dict.fromkeys(_SWITCHED_OFF, False)
    values |= {name: getattr(config, name) for name in _COPIED}
    values["process_limit"] = str(limit_bytes or "none")
    lines = [f"{SETTINGS[name].key} = {_toml(value)}\n" for name, value in values.items()]
    return "".join(lines)


def _toml(value: object) -> str:
    return json.dumps(value, default=str, ensure_ascii=False)


def refusals(stage: Stage) -> int:
    """Count the calls that the private daemon has refused."""
    return int(stage.status().get("gate", {}).get("refused", 0))


def last_words(stage: Stage) -> str:
    lines = stage.log.splitlines() or ["nothing."]
    return f"The private daemon last said: {lines[-1]}"


class Worker:
    """A child that runs `subject.py`. `loaded` is its first answer, to the loading of libcuda."""

    def __init__(self, stage: Stage, env: Mapping[str, str], *flags: str) -> None:
        self._deadline_s = stage.patience_s
        command = module_command("watchdogd.commands.doctor.subject", *flags)
        self._child = spawn(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self.pid = self._child.pid
        self.loaded = self._result("load")

    def call(self, order: str, size: int = 0) -> int:
        """Give an order, and return CUDA's result."""
        assert self._child.stdin
        self._child.stdin.write(f"{order} {size}\n".encode())
        return self._result(order)

    def _result(self, order: str) -> int:
        assert self._child.stdout
        if not select.select([self._child.stdout], [], [], self._deadline_s)[0]:
            raise Unexpected(f"the worker's `{order}` call to return within {self._deadline_s:g} s")
        if not (line := self._child.stdout.readline()):
            raise Unexpected(f"the worker to survive its `{order}` call")
        return int(line)
