"""Loads the programs of probes/: prebuilt objects through libbpf, or else the source through the host's BCC."""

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


class Build(NamedTuple):
    """One way of compiling one source in probes/. scripts/build_native.py makes an object of each."""

    name: str
    source: str
    programs: Mapping[str, int]  # each one's type, by its name
    sleepable: Collection[str] = ()
    callbacks: Sequence[str] = ()  # the functions that bpf_loop() calls
    flags: Sequence[str] = ()  # for the compiler


_UPROBES = {"on_enter": bpf.KPROBE, "on_return": bpf.KPROBE}
WATCH = Build("watch", "watch", {**_UPROBES, "on_fault": bpf.PERF_EVENT})
LEDGER = Build(
    "ledger",
    "ledger",
    {
        **_UPROBES,
        "on_answer": bpf.KPROBE,
        "on_fork": bpf.TRACEPOINT,
        "on_signal": bpf.TRACEPOINT,
        "on_exec": bpf.RAW_TRACEPOINT,
        "on_thread_exit": bpf.RAW_TRACEPOINT,
        "on_command": bpf.RAW_TRACEPOINT,
    },
    sleepable=("on_enter", "on_answer"),
    callbacks=("wait_a_moment", "wait_a_while", "wait_for_terms", "unmap_next"),
)
# Its probe can refuse a call by writing registers.
REGISTER_WRITING_LEDGER = LEDGER._replace(name="ledger-registers", flags=("-DWRITE_REGISTERS",))
# Its probe never yields the CPU while it waits, and so needs no BTF.
PREEMPTIBLE_LEDGER = LEDGER._replace(name="ledger-preemptible", flags=("-DPREEMPTIBLE",))
# BCC comes only from the distribution, for the distribution's own interpreter.
SYSTEM_PYTHON = "/usr/bin/python3"
BCC_DEADLINE_S = 240
_BCC_SCRIPT = os.path.join(os.path.dirname(__file__), "bcc_compile.py")

_ATTACH_BY_PERF_EVENT = 0  # such a program is loaded with no attach type
_NEGATIVE_PID = 0xFFFFFFFF
_WRITE_FIRST_REGISTER = struct.pack("Q", 0x017A)  # *(u64 *)(r1 + 0) = 0


def uprobe_attach_type() -> int:
    """Choose multi-uprobe links where they work. They attach and detach in one step, and perf events one by one."""
    program = bpf.load_program("trial", bpf.KPROBE, bpf.RETURN_ZERO, bpf.ATTACH_UPROBE_MULTI)
    # Only a kernel that knows the link type gets as far as objecting to a folder.
    has_links = _error_on_probing_a_folder(program, pid=0) == errno.EBADF
    # The first such kernels matched a PID with its main thread alone. The same fix made them reject a negative PID.
    has_pid_fix = _error_on_probing_a_folder(program, pid=_NEGATIVE_PID) == errno.EINVAL
    os.close(program)
    if has_links and has_pid_fix:
        return bpf.ATTACH_UPROBE_MULTI
    return _ATTACH_BY_PERF_EVENT


def _error_on_probing_a_folder(program: int, pid: int) -> int | None:
    try:
        link = bpf.attach_uprobes(program, b"/", [(0, 0)], returns=False, pid=pid)
    except OSError as error:
        return error.errno
    os.close(link)
    return None


def may_write_registers() -> bool:
    """Try whether the kernel takes a probe that writes a register, as most do from Linux 6.18."""
    try:
        program = bpf.load_program("trial", bpf.KPROBE, _WRITE_FIRST_REGISTER + bpf.RETURN_ZERO)
    except OSError:
        return False
    os.close(program)
    return True


def ledger_builds(registers: bool) -> list[Build]:
    """List the builds of the ledger that may work here, the best first. Each gives a whole gate."""
    builds = []
    if registers and may_write_registers():
        builds.append(REGISTER_WRITING_LEDGER)
    builds.append(LEDGER)
    # Under any other preemption model, a wait that never yields would starve the daemon.
    version_words = os.uname().version.split()
    if "PREEMPT" in version_words or "PREEMPT_RT" in version_words:
        builds.append(PREEMPTIBLE_LEDGER)
    return builds


class _Libbpf:
    """The libbpf that the product carries. The host's is never used: Ubuntu 22.04's is too old for the probes."""

    def __init__(self) -> None:
        # libbpf asks for libelf by name, and the dynamic linker then takes the one that is already loaded.
        ctypes.CDLL(os.path.join(ARCH_DIR, "libelf.so.1"))
        self._library = ctypes.CDLL(os.path.join(ARCH_DIR, "libbpf.so.1"), use_errno=True)

    def call_for_pointer(self, name: str, *arguments: object) -> ctypes.c_void_p:
        """Call a function that returns a pointer. Raises OSError for a null one."""
        function = getattr(self._library, name)
        function.restype = ctypes.c_void_p
        pointer = ctypes.c_void_p(function(*arguments))
        if not pointer:
            raise OSError(f"{name}: {os.strerror(ctypes.get_errno())}")
        return pointer

    def call(self, name: str, *arguments: object) -> int:
        """Call a function that returns a number. Raises OSError for a negative one."""
        function = getattr(self._library, name)
        result: int = function(*arguments)
        if result < 0:
            raise OSError(f"{name}: {os.strerror(-result)}")
        return result

    def close_object(self, bpf_object: ctypes.c_void_p) -> None:
        self._library.bpf_object__close(bpf_object)


def load_with_libbpf(build: Build, maps: Mapping[str, bpf.Map], attach_type: int) -> dict[str, int]:
    """Load a prebuilt object over the given maps, and return each program's descriptor."""
    libbpf = _Libbpf()
    path = os.fsencode(f"{ARCH_DIR}/{build.name}.bpf.o")
    bpf_object = libbpf.call_for_pointer("bpf_object__open_file", path, None)
    try:
        for name, table in maps.items():
            placeholder = libbpf.call_for_pointer("bpf_object__find_map_by_name", bpf_object, f"{name}_map".encode())
            libbpf.call("bpf_map__reuse_fd", placeholder, table.fd)
        programs = {}
        for name in build.programs:
            programs[name] = libbpf.call_for_pointer("bpf_object__find_program_by_name", bpf_object, name.encode())
        for name, kind in build.programs.items():
            if kind == bpf.KPROBE:
                libbpf.call("bpf_program__set_expected_attach_type", programs[name], attach_type)
        libbpf.call("bpf_object__load", bpf_object)
        # Closing the object closes its own descriptors.
        return {name: os.dup(libbpf.call("bpf_program__fd", program)) for name, program in programs.items()}
    finally:
        libbpf.close_object(bpf_object)


def _compile_with_bcc(build: Build, maps: Mapping[str, bpf.Map]) -> dict[str, bytes]:
    """Return each function's bytecode. A child compiles it, so that BCC's 125 MiB is never locked into the daemon."""
    flags = [f"-DARCH_{MACHINE}", f"-I{BUILT_DIR}/probes", *build.flags]
    flags += [f"-DFD_{name}={table.fd}" for name, table in maps.items()]
    flags += [f"-DSTEP_{name}={index}" for index, name in enumerate(build.callbacks)]
    request = json.dumps({"flags": flags, "source": build.source, "functions": [*build.programs, *build.callbacks]})
    command = [SYSTEM_PYTHON, "-I", _BCC_SCRIPT]
    try:
        result = subprocess.run(command, input=request, capture_output=True, text=True, timeout=BCC_DEADLINE_S)
    except subprocess.TimeoutExpired:
        raise OSError(f"it did not compile within {BCC_DEADLINE_S:g} s") from None
    if result.returncode:
        raise OSError(_first_error(result.stderr))
    functions = json.loads(result.stdout)
    return {name: with_explicit_jumps(bytes.fromhex(code)) for name, code in functions.items()}


def _first_error(output: str) -> str:
    """Pick the first line of a compiler's output that names an error, or else the last line."""
    lines = output.strip().splitlines()
    for line in lines:
        if "error" in line.lower():
            return line
    return lines[-1] if lines else "no output"


def load_with_bcc(build: Build, maps: Mapping[str, bpf.Map], attach_type: int) -> dict[str, int]:
    """Compile and load the source over the given maps, and return each program's descriptor."""
    functions = _compile_with_bcc(build, maps)
    callbacks = [functions[name] for name in build.callbacks]
    programs = {}
    with contextlib.ExitStack() as undo:
        for name, kind in build.programs.items():
            code, callback_starts = with_callbacks(functions[name], callbacks)
            own_attach_type = attach_type if kind == bpf.KPROBE else 0
            flags = bpf.SLEEPABLE if name in build.sleepable else 0
            programs[name] = bpf.load_program(name, kind, code, own_attach_type, flags, callback_starts)
            undo.callback(os.close, programs[name])
        undo.pop_all()
    return programs


LOADERS = {"libbpf": load_with_libbpf, "bcc": load_with_bcc}


class Programs:
    """The programs of the first of `builds` that loads, by the first loader that works. The caller closes `fds`."""

    def __init__(self, builds: Sequence[Build], maps: Mapping[str, bpf.Map], loader: str = "auto") -> None:
        self._attach_type = uprobe_attach_type()
        loader_names = list(LOADERS) if loader == "auto" else [loader]
        last_errors = {}
        for name in loader_names:
            for build in builds:
                try:
                    self.fds = LOADERS[name](build, maps, self._attach_type)
                except OSError as error:
                    last_errors[name] = f"{name}: {error}"
                    continue
                self.loader = name
                self.build = build
                return
        reasons = "; ".join(last_errors.values())
        remedy = "They need Linux 6.0 with BTF, and either glibc 2.34, or python3-bpfcc with the kernel's headers."
        raise WatchdogError(f"cannot load the probes ({reasons})", remedy)

    def attach_points(self, name: str, path: bytes, points: Collection[tuple[int, int]], pid: int = 0) -> Iterator[int]:
        """Attach a uprobe's program at each (offset, cookie) of a file. Yield links, to close to detach."""
        program = self.fds[name]
        returns = name != "on_enter"
        if self._attach_type == _ATTACH_BY_PERF_EVENT:
            for offset, cookie in points:
                event = perf.open_uprobe(path, offset, returns, pid)
                yield bpf.attach_perf_event(program, event, cookie)
        elif points:
            yield bpf.attach_uprobes(program, path, list(points), returns, pid)
