"""The live tests' rig, with real programs on the GPU, or where there is none on the stand-in runtime."""

import json
import select
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu.machine import BACKENDS, Machine
from tests.live.rig import SPARK_BYTES, Rig, wait_for
from tests.real import standin
from tests.real.environments import MODEL, python_of
from watchdogd.base.units import GIB, MIB

JOBS = Path(__file__).with_name("jobs")
QUICK_ENDINGS = '[stop]\ngrace = "500ms"\n[dump]\nenabled = false\n'  # a config
CONTEXT_BYTES = 300 * MIB
# An engine takes a minute to import on two cores, and the first time several to compile its modules and kernels.
DEADLINE_S = 600
# `exec` may have put a library of its own there.
_PRELOAD = 'export LD_PRELOAD="$0 $LD_PRELOAD"; exec "$@"'
_BIND_MEMINFO = 'mount --bind "$0" /proc/meminfo && exec "$@"'


def line_of(script, text):
    """The one line of a job's source that holds `text`, as an incident names it."""
    (number,) = (n for n, line in enumerate((JOBS / script).read_text().splitlines(), 1) if text in line)
    return str(JOBS / script), number


class Job:
    """A program that prints what it has to say as lines of JSON, among whatever its libraries print."""

    def __init__(self, bench, command, env):
        self._log = bench.folder / f"job{next(bench.numbers)}.log"
        with self._log.open("wb") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log, "bufsize": 0}
            # Under a shell of its own, as a user's is: that makes it a job of its own.
            self.process = bench.spawn(["sh", "-c", '"$@"; exit $?', "sh", *command], env, cwd=bench.folder, **pipes)

    @property
    def errors(self):
        return self._log.read_text(errors="replace")

    def said(self):
        while select.select([self.process.stdout], [], [], DEADLINE_S)[0] and (line := self.process.stdout.readline()):
            if line.startswith(b"{"):
                return json.loads(line)
        raise AssertionError(f"the job said no more:\n{self.errors[-6000:]}")

    def ask(self, request="go"):
        self.process.stdin.write(f"{request}\n".encode())
        return self.said()

    def finish(self):
        self.process.stdin.close()
        return self.process.wait(DEADLINE_S)


class Bench(Machine):
    def __init__(self, cache, standins):
        """`standins` is the folder of the stand-in's libraries, or None for the machine's GPU."""
        super().__init__(simulated=False)
        self.cache = cache
        self._standins = standins
        self.on_gpu = not standins

    def start_with_room(self, room_bytes, *flags, devices=1, config=""):
        """Jobs can have `room_bytes`: on the stand-in all together, as the host's, and on a GPU each, as a limit."""
        if self.on_gpu:
            return self.start_with_probes(f"--process-limit={room_bytes}", *flags, config=config)
        self.simulate_host(room_bytes + GIB, SPARK_BYTES, devices=devices)
        # The usual margin is more than most scenes have.
        return Rig.start(self, *flags, config=f"warn.margin = '1GiB'\n{config}")

    def simulate_host(self, available_bytes, total_bytes, **options):
        """Put the stand-in on a simulated host. `options` are the simulated GPU's."""
        if self.on_gpu:
            pytest.skip("this scene needs a simulated host")
        self.simulate(available_bytes, total_bytes, context_overhead=CONTEXT_BYTES, **options)
        for library in self._standins.glob("lib*.so*"):
            shutil.copy(library, self.gpu.libcuda.parent)

    def job(self, *arguments, **options):
        """Runs Python with `arguments`, of which scripts are taken from jobs/. `shim` runs it under `exec`."""
        return Job(self, *self.command(*arguments, **options))

    def command(self, *arguments, environment="torch", allocator="native", shim=False, host_meminfo=False, **variables):
        """Returns such a job's words and environment."""
        words = [JOBS / word if str(word).endswith(".py") else word for word in arguments]
        command = [python_of(self.cache, environment), *words]
        command = self.wrapped(command, standin.PRELOADED, shim, host_meminfo)
        env = {
            "HF_HOME": self.cache / "models",
            "HF_HUB_OFFLINE": 1,
            "USE_HUB_KERNELS": 0,
            "MODEL": MODEL,
            "HOME": self.folder,
        }
        env["TRITON_CACHE_DIR"] = self.cache / "triton"
        env |= {"TMPDIR": self.folder, "PYTORCH_CUDA_ALLOC_CONF": BACKENDS[allocator], "OMP_NUM_THREADS": 1}
        return command, {name: str(value) for name, value in (env | variables).items()}

    def wrapped(self, command, libraries, under_exec, host_meminfo):
        """Put a command on the stand-in's `libraries`. `host_meminfo` makes its /proc/meminfo the simulated host's."""
        if self._standins:
            preloaded = " ".join(str(self.gpu.libcuda.with_name(name)) for name in libraries)
            command = ["sh", "-c", _PRELOAD, preloaded, *command]
        if under_exec:
            command = [sys.executable, "-m", "watchdogd", "exec", *self.folders, "--", *command]
        if self._standins and host_meminfo:
            command = ["unshare", "--mount", "sh", "-c", _BIND_MEMINFO, self.gpu.proc_root / "meminfo", *command]
        return command

    def ledger_bytes(self, pid, *kinds):
        return sum(self.process(pid)["kinds"][kind] for kind in kinds or ("device", "pool", "vmm"))

    def refusal(self, pid):
        """Once its alert has gone out, by when it is complete."""
        wait_for(lambda: "refused: " in self.log, "the alert")
        return self.incident("refused", pid, "CUDA_ERROR_OUT_OF_MEMORY")

    def stacks_of(self, incident):
        return self.artefact(incident, "stacks.txt").read_text()

    def assert_no_incident(self):
        self.stop()  # which files whatever was still in doubt
        assert [incident.story() for incident in self.incidents()] == []
        assert not any(f" {kind}: " in self.log for kind in ("refused", "warning", "stopped", "orphan")), self.log
