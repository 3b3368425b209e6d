"""The leaks in reports.toml, and how each one's scene is built and started."""

import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import tomli

from tests.real import standin
from tests.real.bench import Job
from tests.real.environments import python_of

SCENES = Path(__file__).with_name("scenes")
TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")


@dataclass(frozen=True)
class Leak:
    name: str
    report: str
    library: str
    memory: str
    cause: str
    differs: str = ""

    @property
    def source(self):
        (path,) = SCENES.glob(f"{self.name}.*")
        return path

    @property
    def true_line(self):
        lines = self.source.read_text().splitlines()
        (number,) = (number for number, line in enumerate(lines, 1) if line.endswith("# true line"))
        return str(self.source), number


def read_leaks():
    reports = tomli.loads(Path(__file__).with_name("reports.toml").read_text())
    return {name: Leak(name, **fields) for name, fields in reports.items()}


def _nvidia_packages(cache, environment):
    return next(cache.glob(f"{environment}/lib/python3*/site-packages/nvidia"))


def build(cache, folder):
    """Compile the stand-in's libraries and the native scenes into `folder`."""
    headers = _nvidia_packages(cache, "public-leaks") / "cu13/include"
    standin.build(headers, folder)
    standin.build_dnn(folder)

    # CUDA 12's headers come in two packages.
    headers12 = folder / "include12"
    packages = _nvidia_packages(cache, "cupy")
    for package in ("cuda_runtime", "cuda_nvcc"):
        shutil.copytree(packages / package / "include", headers12, dirs_exist_ok=True)
    standin.build_runtime(headers12, folder, 12)

    compiler = ["gcc", "-O2", "-g", f"-I{headers}"]
    cuda = [folder / "libcudart.so.13", folder / "libcuda.so.1"]
    library = ["-shared", "-fPIC", SCENES / "vision.c", *cuda, "-o", folder / "libvision.so"]
    subprocess.run([*compiler, *library], check=True)
    subprocess.run([*compiler, SCENES / "flow_pyramid.c", *cuda, "-o", folder / "flow_pyramid"], check=True)


def start(leak, bench, built):
    """Start a leak's scene, as its cured twin. `built` is the folder that `build` filled."""
    command = [python_of(bench.cache, "public-leaks"), leak.source]
    preloaded = standin.PRELOADED
    # No scene may leave files in the user's home, or compete for the cores with threads that only spin.
    env = {"HOME": str(bench.folder), "TMPDIR": str(bench.folder), "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    env["MPLCONFIGDIR"] = str(bench.cache / "matplotlib")  # Its list of fonts is slow to build.
    if leak.source.suffix == ".c":
        command = [built / leak.name]
    elif leak.name == "uncleared_rank":
        command[1:1] = TORCHRUN
    elif leak.library == "jax":
        preloaded = (*standin.PRELOADED, standin.DNN)
    elif leak.library == "cupy":
        command[0] = python_of(bench.cache, "cupy")
        preloaded = standin.PRELOADED_FOR_CUDA12
        packages = _nvidia_packages(bench.cache, "cupy")
        env["CUDA_PATH"] = str(packages / "cuda_runtime")
        folders = [bench.gpu.libcuda.parent, *packages.glob("*/lib")]
        env["LD_LIBRARY_PATH"] = ":".join(map(str, folders))
    return Job(bench, bench.wrapped(command, preloaded, under_exec=False, host_meminfo=False), env)
