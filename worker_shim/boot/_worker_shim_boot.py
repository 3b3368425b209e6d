"""Arms the shim at start-up, in an interpreter that may not have it installed."""

from __future__ import annotations

import os
import sys

# These run beside workers or build them, and never hold a GPU. Arming would only slow them.
_HELPER_PROGRAMS = {"pip", "pip3", "ninja", "cmake", "meson", "conda", "pip-compile", "gpu-watchdogd"}
_HELPER_MODULES = {"pip", "venv", "ensurepip", "compileall", "py_compile", "sysconfig", "cpuinfo", "watchdogd"}
_HELPER_CODE = ("from multiprocessing.resource_tracker ", "from joblib.externals.loky.backend.resource_tracker ")
_HELPER_SCRIPTS = ("/_inductor/compile_worker/__main__.py", "/_in_process.py", "/__pip-runner__.py", "/cpuinfo.py")


def arm_unless_helper() -> None:
    try:
        if not _is_helper():
            _import_shim()
            sys.modules["worker_shim"].arm()
    except Exception as error:
        print(f"worker_shim[{os.getpid()}]: arming failed: {error!r}", file=sys.stderr)


def _is_helper() -> bool:
    first = sys.argv[0]
    if first not in ("-m", "-c"):
        return os.path.basename(first) in _HELPER_PROGRAMS or first.endswith(_HELPER_SCRIPTS)
    # sys.argv lacks the module or the code, and sys.orig_argv came with 3.10.
    with open("/proc/self/cmdline", "rb") as file:
        target = os.fsdecode(file.read().split(b"\0")[-len(sys.argv) - 1])
    return target.removeprefix("-m").partition(".")[0] in _HELPER_MODULES or target.startswith(_HELPER_CODE)


def _import_shim() -> None:
    """The job's own copy if it has one. Ours is loaded by its path, so that its neighbours stay hidden."""
    from importlib import import_module, util

    installed = util.find_spec("worker_shim")
    if installed and installed.origin:
        import_module("worker_shim")
        return
    package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    spec = util.spec_from_file_location("worker_shim", os.path.join(package, "__init__.py"))
    assert spec and spec.loader
    module = sys.modules["worker_shim"] = util.module_from_spec(spec)
    spec.loader.exec_module(module)
