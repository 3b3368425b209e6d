"""A stand-in CUDA runtime and cuBLAS over the simulated driver, on which unmodified CUDA builds of torch run.

Memory is accounted as on a GPU, but kernels do nothing, and whatever is copied back to the host is zero.
"""

import re
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
SIMULATOR = HERE.parents[2] / "watchdogd/demo/native"
# torch's RPATH leads to NVIDIA's runtime, which needs the real driver's private tables.
PRELOADED = ("libcudart.so.13", "libstandin-blas.so")
PRELOADED_FOR_CUDA12 = ("libcudart.so.12", PRELOADED[1])
DNN = "libcudnn.so.9"  # for JAX alone: it would hide the many functions that torch links from NVIDIA's
# Never an allocator: it would be probed, and report memory that nobody took.
_HARMLESS_DRIVER_CALL = re.compile(
    r"cu(Ctx(From|SetLimit|Get(Dev|Limit|Api))|Dev|Event|Func|Graph(?!AddMem)|Green|Kernel|Launch|Library|Link|Logs|Memset|"
    r"Memcpy|MemGetAddressRange|MemGetAllocationProp|MemSetAccess|Module|Multicast|Occ|Pointer|Stream|Tensor)"
)


def _declared(headers, pattern, *names):
    return set(re.findall(pattern, "".join((headers / name).read_text() for name in names)))


def _compile(headers, library, sources, succeeding=(), options=()):
    filler = library.with_name(f"succeed-{library.name}.c")
    filler.write_text("".join(f"__attribute__((weak)) int {f}(void) {{ return 0; }}\n" for f in sorted(succeeding)))
    command = ["gcc", "-O2", "-shared", "-fPIC", f"-I{SIMULATOR}", f"-I{headers}", f"-Wl,-soname,{library.name}"]
    subprocess.run([*command, *sources, filler, *options, "-o", library], check=True)


def build(headers: Path, folder: Path) -> None:
    """Compiles against the CUDA 13 headers that came with torch, which also name the calls that only succeed."""
    common = list(SIMULATOR.glob("common*.c"))
    driver = _declared(headers, r"CUDAAPI\s(cu\w+)\(", "cuda.h")
    driver |= _declared(headers, r"#define +cu\w+ +(cu\w+_v\d)\n", "cuda.h")
    sources = [*SIMULATOR.glob("cuda*.c"), *common, HERE / "driver.c"]
    own = set(re.findall(r"CUresult (cu\w+)\(", "".join(source.read_text() for source in sources)))
    aliases = {re.sub(r"_v\d$", "", name) for name in own} - own
    harmless = filter(_HARMLESS_DRIVER_CALL.match, driver - aliases)
    _compile(headers, folder / "libcuda.so.1", sources, harmless, ["-Wl,--wrap=block_commit"])
    _compile(headers, folder / "libnvidia-ml.so.1", [*SIMULATOR.glob("nvml*.c"), *common, HERE / "nvml.c"])
    build_runtime(headers, folder, 13)
    blas = _declared(headers, r"\b(cublas[A-Z]\w+)\(", "cublas_api.h", "cublasLt.h")
    _compile(headers, folder / PRELOADED[1], [HERE / "blas.c"], blas)


def build_dnn(folder: Path) -> None:
    _compile(HERE, folder / DNN, [HERE / "dnn.c"])


def build_runtime(headers: Path, folder: Path, major_version: int) -> None:
    """Compile libcudart over the driver in `folder`. Its structures differ by version, so the headers must match."""
    name = f"libcudart.so.{major_version}"
    calls = _declared(headers, r"CUDARTAPI (cuda\w+)\(", "cuda_runtime_api.h")
    calls |= {"cudaProfilerStart", "cudaProfilerStop"}
    calls |= {f"{call}_ptsz" for call in calls if "Launch" in call}
    calls |= _declared(headers, r"\b(__cuda[A-Z]\w+)\(", "crt/host_runtime.h", "crt/device_functions.h")
    versions = folder / "versions"
    versions.write_text(f"{name} {{ global: *; }};")
    linking = [folder / "libcuda.so.1", f"-Wl,--version-script={versions}"]
    _compile(headers, folder / name, [HERE / "runtime.c"], calls, linking)
