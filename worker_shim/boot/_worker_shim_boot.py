"""Arms the shim at start-up, in an interpreter that may not have it installed."""

from __future__ import annotations

import os
import sys
from types import ModuleType

# These run beside workers or build them, and never hold a GPU. Arming would only slow them.
_HELPER_PROGRAMS = {"pip", "pip3", "ninja", "cmake", "meson", "conda", "pip-compile", "gpu-watchdogd"}
_HELPER_MODULES = {"pip", "venv", "ensurepip", "compileall", "py_compile", "sysconfig", "cpuinfo", "watchdogd"}
_HELPER_CODE = ("from multiprocessing.resource_tracker ", "from joblib.externals.loky.backend.resource_tracker ")
_HELPER_SCRIPTS = ("/_inductor/compile_worker/__main__.py", "/_in_process.py", "/__pip-runner__.py", "/cpuinfo.py")


def arm_unless_helper() -> None:
    try:
        if not _is_helper():
            _import_shim().arm()
    except Exception as error:
        print(f"worker_shim[{os.getpid()}]: arming failed: {error!r}", file=sys.stderr)


def _is_helper() -> bool:
    program = sys.argv[0]
    if program not in ("-m", "-c"):
        return os.path.basename(program) in _HELPER_PROGRAMS or program.endswith(_HELPER_SCRIPTS)
    target = _read_module_or_code()
    module = target.removeprefix("-m")  # `python -mpip` has both in one argument.
    package, _, _ = module.partition(".")
    return package in _HELPER_MODULES or target.startswith(_HELPER_CODE)


def _read_module_or_code() -> str:
    """Read the argument of -m or -c. sys.argv lacks it, and sys.orig_argv came only with 3.10."""
    with open("/proc/self/cmdline", "rb") as file:
        arguments = file.read().removesuffix(b"\0").split(b"\0")
    # The command line ends with that argument and then sys.argv[1:].
    return os.fsdecode(arguments[-len(sys.argv)])


def _import_shim() -> ModuleType:
    """Import the job's own copy of the shim, or else ours by its path, so that the packages beside it stay hidden."""
    from importlib import import_module, util

    installed = util.find_spec("worker_shim")
    if installed and installed.origin:
        return import_module("worker_shim")
    boot_folder = os.path.dirname(os.path.abspath(__file__))
    init_file = os.path.join(os.path.dirname(boot_folder), "__init__.py")
    spec = util.spec_from_file_location("worker_shim", init_file)
    assert spec and spec.loader
    module = util.module_from_spec(spec)
    sys.modules["worker_shim"] = module
    spec.loader.exec_module(module)
    return module
