"""The real programs, each with the versions that it pins, and the model. `python -m` on this module fetches them."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
REQUIREMENTS = Path(__file__).with_name("requirements")
NAMES = ("torch", "vllm", "sglang", "launchers", "servers", "public-leaks", "cupy")
MODEL = "distilbert/distilgpt2"
PROGRAMS = ("python=3.14", "openmpi", "llama.cpp=*=cpu*")  # what PyPI does not have
LLAMA_FOR_CUDA = ("llama.cpp=7880=cuda129*",)
LLAMA_SERVER = "llama/bin/llama-server"
CUDA12_HEADERS = ("cuda-version=12", "cuda-cudart-dev", "cuda-crt")  # for the stand-in that this llama.cpp runs on
PYTHONS = ("3.10", "3.11", "3.12", "3.13", "3.14")  # each with torch alone, for the leak watch
MEMRAY = "memray==1.19.1"
_DOWNLOAD = "import sys, huggingface_hub as hub; hub.snapshot_download(sys.argv[1], allow_patterns=sys.argv[2:])"


def python_of(cache: Path, name: str) -> Path:
    return cache / name / "bin/python"


def set_up(cache: Path, name: str, requirements: str, python: str | Path) -> None:
    wanted, shim = REQUIREMENTS / f"{requirements}.txt", ROOT / "worker_shim"
    recipe = b"".join(path.read_bytes() for path in (wanted, shim / "pyproject.toml"))
    stamp = cache / name / f"ready-{hashlib.sha256(recipe).hexdigest()[:12]}"
    if stamp.exists() and python_of(cache, name).exists():
        return
    print(f"Installing {name} in {cache / name}", flush=True)
    shutil.rmtree(cache / name, ignore_errors=True)
    # uv links one copy of NVIDIA's libraries into them all. The shim is installed for its plugin entry points.
    uv = (sys.executable, "-m", "uv", "--quiet")
    subprocess.run([*uv, "venv", "--python", python, cache / name], check=True)
    subprocess.run([*uv, "pip", "install", "--python", cache / name, "--requirement", wanted, shim], check=True)
    stamp.touch()


def from_conda_forge(cache: Path, name: str, packages: tuple[str, ...]) -> bool:
    """Without micromamba, the tests that need them are skipped."""
    stamp = cache / name / f"ready-{hashlib.sha256(repr(packages).encode()).hexdigest()[:12]}"
    if not stamp.exists() and shutil.which("micromamba"):
        print(f"Installing {name} in {stamp.parent}", flush=True)
        options = ("--quiet", "--yes", "--override-channels", "--channel=conda-forge", f"--prefix={stamp.parent}")
        # A build for CUDA is otherwise installed only where there is a driver.
        env = os.environ | {"CONDA_OVERRIDE_CUDA": "13.0"}
        subprocess.run(["micromamba", "create", *options, *packages], env=env, check=True)
        stamp.touch()
    return stamp.exists()


def memray_folder(cache: Path) -> Path:
    """Install memray, which a benchmark compares with, in a folder for the torch environment's PYTHONPATH."""
    folder = cache / MEMRAY
    if not folder.exists():
        options = ("--quiet", "--python", cache / "torch", "--target", folder)
        subprocess.run([sys.executable, "-m", "uv", "pip", "install", *options, MEMRAY], check=True)
    return folder


def fetch_model(cache: Path) -> None:
    if not (stamp := cache / "models" / f"ready-{Path(MODEL).name}").exists():
        command = [python_of(cache, "torch"), "-c", _DOWNLOAD, MODEL, "*.json", "*.txt", "model.safetensors"]
        subprocess.run(command, env=os.environ | {"HF_HOME": str(cache / "models")}, check=True)
        stamp.touch()


if __name__ == "__main__":
    try:
        folder = Path(sys.argv[1])
        for environment in NAMES:
            set_up(folder, environment, environment, os.path.realpath(sys.executable))
        from_conda_forge(folder, "programs", PROGRAMS)
        from_conda_forge(folder, "llama", LLAMA_FOR_CUDA)
        from_conda_forge(folder, "cuda12", CUDA12_HEADERS)
        from_conda_forge(folder, "ntfy", ("ntfy",))
        for version in PYTHONS:
            if from_conda_forge(folder, f"python{version}", (f"python={version}",)):
                set_up(folder, f"torch{version}", "torch-alone", python_of(folder, f"python{version}"))
        fetch_model(folder)
    except subprocess.CalledProcessError:
        sys.exit("The set-up failed, for the reason above. It needs PyPI, Hugging Face and about 35 GB of disk.")
