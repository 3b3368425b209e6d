"""The two ways from probes/ to loaded programs. Each gives a descriptor for every program."""

import contextlib
import ctypes
import errno
import json
import os
import struct
import subprocess
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from watchdogd import ARCH_DIR, BUILT_DIR
from watchdogd.base.errors import WatchdogError
from watchdogd.base.libc import MACHINE
from watchdogd.kernel import bpf, perf
from watchdogd.kernel.bytecode import with_callbacks, with_explicit_jumps
from watchdogd.kernel.libbpf import open_libbpf


class Build(NamedTuple):
    """One way of compiling one source in probes/. scripts/build_native.py makes an object of each."""

    name: str
    source: str
    programs: Mapping[str, int]
    sleepable: Collection[str] = ()
    callbacks: Sequence[str] = ()
    flags: Sequence[str] = ()


_UPROBES = {"on_enter": bpf.KPROBE, "on_return": bpf.KPROBE}
WATCH = Build("watch", "watch", _UPROBES)
LEDGER = Build(
    "ledger",
    "ledger",
    {
        **_UPROBES,
        "on_fork": bpf.TRACEPOINT,
        "on_signal": bpf.TRACEPOINT,
        "on_exec": bpf.RAW_TRACEPOINT,
        "on_thread_exit": bpf.RAW_TRACEPOINT,
        "on_command": bpf.RAW_TRACEPOINT,
    },
    sleepable=("on_enter",),
    callbacks=("wait_a_moment", "wait_a_while", "wait_for_terms", "unmap_next"),
)
STEERING_LEDGER = LEDGER._replace(name="ledger-steering", flags=("-DSTEERING",))
PREEMPTIBLE_LEDGER = LEDGER._replace(name="ledger-preemptible", flags=("-DPREEMPTIBLE",))
# BCC comes only from the distribution, for the distribution's own interpreter.
SYSTEM_PYTHON = "/usr/bin/python3"
BCC_DEADLINE_S = 240


def uprobe_attach_type() -> int:
    """Multi-uprobe links attach and detach in one step, where a perf event takes a grace period each."""
    return_zero = struct.pack("QQ", 0xB7, 0x95)
    program = bpf.load_program("trial", bpf.KPROBE, return_zero, bpf.ATTACH_UPROBE_MULTI)

    def objection(pid: int) -> int | None:
        try:
            os.close(bpf.attach_uprobes(program, b"/", [(0, 0)], False, pid))
        except OSError as error:
            return error.errno
        return None

    # Only a kernel that knows the link type gets as far as objecting to a folder. The first of them matched a PID
    # with its main thread alone, and the same fix made them object to a negative one.
    usable = (objection(0), objection(0xFFFFFFFF)) == (errno.EBADF, errno.EINVAL)
    os.close(program)
    return bpf.ATTACH_UPROBE_MULTI if usable else 0


def may_write_registers() -> bool:
    """Try whether the kernel takes a probe that writes a register, as most do from Linux 6.18."""
    store_and_return_zero = struct.pack("3Q", 0x017A, 0xB7, 0x95)
    try:
        os.close(bpf.load_program("trial", bpf.KPROBE, store_and_return_zero))
    except OSError:
        return False
    return True


def ledger_builds(registers: bool) -> list[Build]:
    """List the builds of the ledger that may work here, the best first. Each gives a whole gate."""
    builds = [LEDGER]
    if registers and may_write_registers():
        builds.insert(0, STEERING_LEDGER)
    # It needs no BTF, but under any other preemption model its wait would starve the daemon.
    if {"PREEMPT", "PREEMPT_RT"} & set(os.uname().version.split()):
        builds.append(PREEMPTIBLE_LEDGER)
    return builds


def load_with_libbpf(build: Build, maps: Mapping[str, bpf.Map], attach_type: int) -> dict[str, int]:
    libbpf = open_libbpf()

    def call(name: str, *arguments: object) -> ctypes.c_void_p:
        function = getattr(libbpf, name)
        function.restype = ctypes.c_void_p
        result = ctypes.c_void_p(function(*arguments))
        if not result:
            raise OSError(f"{name}: {os.strerror(ctypes.get_errno())}")
        return result

    def check(name: str, *arguments: object) -> int:
        result: int = getattr(libbpf, name)(*arguments)
        if result < 0:
            raise OSError(f"{name}: {os.strerror(-result)}")
        return result

    loaded = call("bpf_object__open_file", os.fsencode(f"{ARCH_DIR}/{build.name}.bpf.o"), None)
    try:
        for name, table in maps.items():
            placeholder = call("bpf_object__find_map_by_name", loaded, f"{name}_map".encode())
            check("bpf_map__reuse_fd", placeholder, table.fd)
        programs = {name: call("bpf_object__find_program_by_name", loaded, name.encode()) for name in build.programs}
        for name in _UPROBES:
            check("bpf_program__set_expected_attach_type", programs[name], attach_type)
        check("bpf_object__load", loaded)
        return {name: os.dup(check("bpf_program__fd", program)) for name, program in programs.items()}
    finally:
        libbpf.bpf_object__close(loaded)


def _compile_with_bcc(build: Build, maps: Mapping[str, bpf.Map]) -> dict[str, bytes]:
    """Compile in a child, so that BCC's 125 MiB of LLVM is never locked into the daemon."""
    flags = [f"-DARCH_{MACHINE}", f"-I{BUILT_DIR}/probes", *build.flags]
    flags += [f"-DFD_{name}={table.fd}" for name, table in maps.items()]
    flags += [f"-DSTEP_{name}={index}" for index, name in enumerate(build.callbacks)]
    request = json.dumps({"flags": flags, "source": build.source, "functions": [*build.programs, *build.callbacks]})
    command = [SYSTEM_PYTHON, "-I", os.path.join(os.path.dirname(__file__), "bcc_compile.py")]
    try:
        result = subprocess.run(command, input=request, capture_output=True, text=True, timeout=BCC_DEADLINE_S)
    except subprocess.TimeoutExpired:
        raise OSError(f"it did not compile within {BCC_DEADLINE_S:g} s") from None
    if result.returncode:
        lines = result.stderr.strip().splitlines() or ["no output"]
        raise OSError(next((line for line in lines if "error" in line.lower()), lines[-1]))
    return {name: with_explicit_jumps(bytes.fromhex(code)) for name, code in json.loads(result.stdout).items()}


def load_with_bcc(build: Build, maps: Mapping[str, bpf.Map], attach_type: int) -> dict[str, int]:
    functions = _compile_with_bcc(build, maps)
    callbacks = [functions[name] for name in build.callbacks]
    programs = {}
    with contextlib.ExitStack() as undo:
        for name, kind in build.programs.items():
            code, starts = with_callbacks(functions[name], callbacks)
            flags = bpf.SLEEPABLE if name in build.sleepable else 0
            programs[name] = bpf.load_program(name, kind, code, attach_type if name in _UPROBES else 0, flags, starts)
            undo.callback(os.close, programs[name])
        undo.pop_all()
    return programs


LOADERS = {"libbpf": load_with_libbpf, "bcc": load_with_bcc}


class Programs:
    """The programs of the first of `builds` that loads, by the first loader that works. The caller closes `fds`."""

    def __init__(self, builds: Sequence[Build], maps: Mapping[str, bpf.Map], loader: str = "auto") -> None:
        self._attach_type = uprobe_attach_type()
        failures = {}
        for self.loader in LOADERS if loader == "auto" else (loader,):
            for self.build in builds:
                try:
                    self.fds = LOADERS[self.loader](self.build, maps, self._attach_type)
                    return
                except OSError as error:
                    failures[self.loader] = f"{self.loader}: {error}"
        remedy = "They need Linux 6.0 with BTF, and either glibc 2.34, or python3-bpfcc with the kernel's headers."
        raise WatchdogError(f"cannot load the probes ({'; '.join(failures.values())})", remedy)

    def attach_points(
        self, path: bytes, points: Collection[tuple[int, int]], returns: bool, pid: int = 0
    ) -> Iterator[int]:
        """Each point is an offset and a cookie. Closing a link detaches it."""
        program = self.fds["on_return" if returns else "on_enter"]
        if self._attach_type and points:
            yield bpf.attach_uprobes(program, path, list(points), returns, pid)
            return
        for offset, cookie in points:
            yield bpf.attach_perf_event(program, perf.open_uprobe(path, offset, returns, pid), cookie)
