"""The live tests' rig, on the machine's own GPU."""

import functools
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tests.live.rig import PUPPET, Rig, Worker, wait_for, why_no_probes
from tests.real import standin
from watchdogd.base.units import GIB

# No test takes more than 3 GiB, even where the gate fails.
ROOM_BYTES = 5 * GIB
BACKENDS = {
    "native": "backend:native",
    "expandable": "expandable_segments:True",
    "cudaMallocAsync": "backend:cudaMallocAsync",
}
# The first kernels load modules, which would otherwise show as growth.
WARM_UP = """
    import torch
    def tensor(size):
        return torch.ones(size, dtype=torch.uint8, device="cuda")
    def settle():
        torch.cuda.synchronize(), torch.cuda.empty_cache(), torch.cuda.synchronize()
        return torch.cuda.memory_reserved()
    def fits(size):
        try:
            return tensor(size)[-1].item() == ONE
        except torch.cuda.OutOfMemoryError:
            return False
    fits(MIB) and settle()
"""
_ASK_NVML = """
import sys, pynvml
pynvml.nvmlInit()
handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
listed = [process for handle in handles for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)]
print(sum(process.usedGpuMemory or 0 for process in listed if process.pid == int(sys.argv[1])))
"""


def _last_error(source, python=sys.executable, env=None):
    """In a child, so that the tests' own process never holds the GPU."""
    result = subprocess.run([python, "-c", source], capture_output=True, text=True, env=env)
    return result.returncode and (result.stderr.strip().splitlines() or ["it crashed"])[-1]


@functools.cache
def why_no_gpu():
    check = "from tests.cuda import Cuda; c = Cuda(); c.init(); total = c.memory_info()[1]"
    if error := _last_error(f"{check}; assert total > {ROOM_BYTES}, 'it has under 5 GiB'"):
        return f"no usable NVIDIA GPU: {error}"
    return psutil.virtual_memory().available < ROOM_BYTES and "under 5 GiB of RAM is available"


def why_no_uprobes():
    if not os.path.exists("/sys/bus/event_source/devices/uprobe"):
        return "this kernel has no uprobes"
    return why_no_probes()


class Machine(Rig):
    """`python` runs torch and the other frameworks. `runtime` is the folder of the stand-in CUDA runtime."""

    # Shared by the whole run, whose summary names the gates.
    gates = set()  # noqa: RUF012
    _problems = {}  # noqa: RUF012

    def __init__(self, simulated, python=sys.executable, runtime=None):
        super().__init__()
        self.simulated = simulated
        self.python = python
        self.preload = {}
        if simulated:
            self.simulate(model="discrete", context_overhead=300 << 20, pinned_shared=True, managed_mapped=True)
        else:
            self.gpu = SimpleNamespace(env={}, proc_root=Path("/proc"), close=lambda: None)
        if runtime:
            for library in runtime.glob("lib*.so*"):
                shutil.copy(library, self.gpu.libcuda.parent)
            self.preload["LD_PRELOAD"] = " ".join(str(self.gpu.libcuda.with_name(name)) for name in standin.PRELOADED)

    @property
    def env(self):
        return {name: value for name, value in super().env.items() if not name.endswith("_ALLOC_CONF")}

    def require(self, name, source):
        """Skip the test unless the frameworks' Python can run the source. Each is tried once in a run."""
        if name not in self._problems:
            self._problems[name] = _last_error(source, self.python, self.env | self.preload)
        if problem := self._problems[name]:
            pytest.skip(f"{name} cannot use the GPU: {problem}. Set PYTHON to an interpreter in which it can")

    def start_with_probes(self, *flags, **options):
        if reason := why_no_uprobes():
            pytest.skip(reason)
        status = self.start(*flags, **options)
        assert status["probes"]["loader"], status["missing"]
        self.gates.add(f"{status['gate']['method']}, loaded by {status['probes']['loader']}")
        scout = self.worker()
        self.await_probes(scout, "cuda.alloc(4 * KIB)")
        scout.process.kill()
        scout.process.wait()

    def await_probes(self, worker, allocation):
        """Repeat an allocation until it is counted. A confined daemon probes each process after it loads libcuda."""

        def is_counted():
            worker.run(allocation)
            return self.counted_bytes(worker.pid)

        wait_for(is_counted, "the probes to fire")

    def counted_bytes(self, pid, *kinds):
        """Add up these kinds of memory, or by default all that the probes count."""
        held = self.process(pid).get("kinds", {})
        return sum(held.get(kind, 0) for kind in kinds or held.keys() - {"other"})

    def listed_bytes(self, pid):
        """Ask NVML itself what the process holds. 0 if it gives no figure."""
        return int(subprocess.check_output([sys.executable, "-c", _ASK_NVML, str(pid)], env=self.env))

    def set_limit(self, size):
        """Change the running daemon's limit for each process. None lifts it."""
        self.write("config.toml", f'gate.process_limit = "{size or "none"}"')
        reloads = self.log.count("was reloaded")
        self.daemon.send_signal(signal.SIGHUP)
        wait_for(lambda: self.log.count("was reloaded") > reloads, "the daemon to reload")
        self.status()  # answered only once the reload is over

    def leave_room(self, worker, size):
        """Set a limit that leaves the worker this much more. Its context counts, and NVML tells of that late."""
        listed = self.listed_bytes(worker.pid) or None
        wait_for(lambda: self.process(worker.pid)["nvml_bytes"] == listed, "the daemon to hear from NVML")
        self.set_limit(self.process(worker.pid)["gpu_bytes"] + size)

    def framework_worker(self, **variables):
        """A worker in the frameworks' Python. In it, `ONE` is what a 1 reads as: the stand-in computes nothing."""
        env = self.preload | {name: str(value) for name, value in variables.items()} | {"TMPDIR": str(self.folder)}
        with open(self.folder / "worker.log", "ab") as log:
            worker = Worker(self, [self.python, PUPPET, "--no-gpu"], env=env, stderr=log)
        worker.run(f"ONE = {0 if self.simulated else 1}")
        return worker

    def torch_worker(self, backend="native", shim=False, **variables):
        worker = self.framework_worker(PYTORCH_CUDA_ALLOC_CONF=BACKENDS[backend], **variables)
        if shim:
            worker.run("import worker_shim; worker_shim.arm()")
        worker.run(WARM_UP)
        assert worker.run("torch.cuda.get_allocator_backend()") == backend.replace("expandable", "native")
        return worker

    @property
    def worker_log(self):
        return (self.folder / "worker.log").read_text()
