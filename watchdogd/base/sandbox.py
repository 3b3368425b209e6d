"""Confines the helpers that parse what a user controls, by capping their resources and dropping their rights.

Run as a script, it confines itself and then becomes py-spy: `python -IS sandbox.py SECONDS PID PROGRAM ARGUMENT...`.
A job's thread is held meanwhile, so this module imports as little as it can, and nothing of this package.
"""

import ctypes
import os
import resource
import stat
import struct
import sys

NOBODY = 65534
CAP_DAC_OVERRIDE = 1 << 1
CAP_DAC_READ_SEARCH = 1 << 2
CAP_SYS_PTRACE = 1 << 19
CAP_SYS_ADMIN = 1 << 21
CAP_BPF = 1 << 39
MEMORY_BYTES = 512 << 20  # a helper that is fed a damaged file must not exhaust the host

_PR_SET_DUMPABLE = 4
_PR_SET_KEEPCAPS = 8
_PR_SET_SECCOMP = 22
_PR_SET_NO_NEW_PRIVS = 38
_PR_CAP_AMBIENT = 47
_PR_CAP_AMBIENT_RAISE = 2
_LINUX_CAPABILITY_VERSION_3 = 0x20080522
_CAPABILITY_HEADER = struct.pack("Ii", _LINUX_CAPABILITY_VERSION_3, 0)
_READ_ANY_FILE = CAP_DAC_OVERRIDE | CAP_DAC_READ_SEARCH

_SECCOMP_MODE_FILTER = 2
# An instruction of a seccomp filter: an operation, how many to skip if its test holds and if not, and an operand.
_Instruction = tuple[int, int, int, int]
_Call = tuple[int | None, int | None]
# A call, one of its arguments, and a test of that. The test runs on past its end to allow, and one further to deny.
_Restriction = tuple[_Call, int, list[_Instruction]]
_LOAD = 0x20
_JUMP_IF_EQUAL = 0x15
_JUMP_IF_ANY_BIT = 0x45
_RETURN = 0x06
_ALLOW = 0x7FFF0000
_DENY = 0x00050001  # with EPERM
# Offsets in struct seccomp_data.
_NUMBER_AT = 0
_ARCHITECTURE_AT = 4
_ARGUMENTS_AT = 16
_ARGUMENT_BYTES = 8

# Each pair below has the value for x86_64 and then for aarch64. None means that the machine has no such call.
_MACHINE = ("x86_64", "aarch64").index(os.uname().machine)
_AUDIT_ARCHITECTURE = (0xC000003E, 0xC00000B7)[_MACHINE]
# The system calls that a reader may make freely.
_HARMLESS_CALLS = {
    "read": (0, 63),
    "write": (1, 64),
    "close": (3, 57),
    "stat": (4, None),
    "fstat": (5, 80),
    "lstat": (6, None),
    "poll": (7, None),
    "lseek": (8, 62),
    "mmap": (9, 222),
    "mprotect": (10, 226),
    "munmap": (11, 215),
    "brk": (12, 214),
    "rt_sigaction": (13, 134),
    "rt_sigprocmask": (14, 135),
    "rt_sigreturn": (15, 139),
    "pread64": (17, 67),
    "readv": (19, 65),
    "writev": (20, 66),
    "mremap": (25, 216),
    "madvise": (28, 233),
    "dup2": (33, None),
    "nanosleep": (35, 101),
    "getpid": (39, 172),
    "execve": (59, 221),
    "exit": (60, 93),
    "uname": (63, 160),
    "fcntl": (72, 25),
    "getcwd": (79, 17),
    "readlink": (89, None),
    "sigaltstack": (131, 132),
    "arch_prctl": (158, None),
    "gettid": (186, 178),
    "futex": (202, 98),
    "sched_getaffinity": (204, 123),
    "getdents64": (217, 61),
    "set_tid_address": (218, 96),
    "clock_gettime": (228, 113),
    "clock_nanosleep": (230, 115),
    "exit_group": (231, 94),
    "newfstatat": (262, 79),
    "readlinkat": (267, 78),
    "ppoll": (271, 73),
    "set_robust_list": (273, 99),
    "dup3": (292, 24),
    "getrandom": (318, 278),
    "execveat": (322, 281),
    "statx": (332, 291),
}
# The calls that a reader may make only with certain arguments.
_OPEN = (2, None)
_OPENAT = (257, 56)
_PRLIMIT = (302, 261)
_PROCESS_VM_READV = (310, 270)
_WRITE_FLAGS = os.O_ACCMODE | os.O_CREAT | os.O_TRUNC
# What a prober may do besides: talk over the socket that it has, and attach programs that are already loaded.
_PROBERS_CALLS = {
    "sendto": (44, 206),
    "recvfrom": (45, 207),
    "sendmsg": (46, 211),
    "perf_event_open": (298, 241),
}
_BPF = (321, 280)
_BPF_MAP_UPDATE = 2
_BPF_LINK_CREATE = 28

_libc = ctypes.CDLL(None, use_errno=True)


def cap(seconds: float, memory_bytes: int = MEMORY_BYTES, oom_score_adj: int = 0) -> None:
    """Cap this process's memory and time, and raise its OOM score, which starts as the daemon's immunity.

    The daemon also kills a helper that is late. These caps hold when the daemon has died.
    """
    limit(seconds, memory_bytes)
    with open("/proc/self/oom_score_adj", "r+b", buffering=0) as score:
        if int(score.read()) < oom_score_adj:
            score.seek(0)
            score.write(b"%d" % oom_score_adj)


def limit(seconds: float, memory_bytes: int = MEMORY_BYTES) -> None:
    """Cap this process's memory and time. Unlike `cap`, this works after `drop_rights` too."""
    whole_seconds = max(0, int(seconds)) + 1
    _lower_limit(resource.RLIMIT_DATA, memory_bytes)
    _lower_limit(resource.RLIMIT_CPU, whole_seconds)
    _lower_limit(resource.RLIMIT_CORE, 0)
    _libc.alarm(whole_seconds)


def drop_rights(uid: int = NOBODY, gid: int = NOBODY, groups: tuple[int, ...] = (), keep: int = 0) -> None:
    """Take these ids for good, and give up every capability but those in `keep`.

    A process that is not root keeps its own ids.
    """
    is_root = 0 in os.getresuid()
    if is_root:
        os.seteuid(0)
    # Python imports a codec at its first use, and may be installed where the new user cannot read.
    for codec in ("unicode_escape", "utf-16-le", "utf-32-le"):
        "".encode(codec)
    keep &= _capabilities(_status("self"), "CapPrm")
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)
    if is_root:
        _prctl(_PR_SET_KEEPCAPS, 1)
        os.setgroups(groups)
        os.setresgid(gid, gid, gid)
        os.setresuid(uid, uid, uid)
    _set_capabilities(keep)
    _prctl(_PR_SET_DUMPABLE, 0)


def _set_capabilities(mask: int) -> None:
    """Keep exactly these capabilities, across an exec too."""
    high, low = divmod(mask, 1 << 32)
    # capset() takes the effective, permitted and inheritable sets, first their low halves and then their high ones.
    sets = struct.pack("6I", low, low, low, high, high, high)
    _check(_libc.capset(_CAPABILITY_HEADER, sets))
    for number in range(mask.bit_length()):
        if mask & (1 << number):
            _prctl(_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE, number)


def become_reader_of(pid: int) -> None:
    """Keep only the right to read the memory of process `pid`, and the files that this process may read.

    Yama asks even a process's own user for CAP_SYS_PTRACE. That would give away every other process too, so a seccomp
    filter leaves no call that writes, signals, traces or connects.
    """
    target = _status(pid)
    uid = int(target["Uid"][1])  # the effective ids
    gid = int(target["Gid"][1])
    groups = tuple(map(int, target["Groups"]))
    in_our_namespace = os.readlink(f"/proc/{pid}/ns/user") == os.readlink("/proc/self/ns/user")
    target_reads_any_file = in_our_namespace and _capabilities(target, "CapEff") & _READ_ANY_FILE
    keep = CAP_SYS_PTRACE
    # The reader of a job of root's runs as the user `nobody`, and must still find root's Python.
    if uid == 0 or target_reads_any_file:
        keep |= _READ_ANY_FILE
    elif in_our_namespace and _runs_from_a_root_only_folder(pid):
        keep |= CAP_DAC_READ_SEARCH
    drop_rights(uid or NOBODY, gid or NOBODY, groups, keep)
    only_the_target = [(_JUMP_IF_EQUAL, 0, 1, pid)]
    _install_filter(_filter([], [(_PROCESS_VM_READV, 0, only_the_target)]))


def become_prober() -> None:
    """Keep only the rights to attach BPF programs that are already loaded, and to read other users' files in /proc.

    A uprobe by perf event takes CAP_SYS_ADMIN, as does any perf event on Debian and Ubuntu. That is nearly all of
    root, so a seccomp filter leaves no call that loads a program, writes a file, signals, traces, forks or connects.
    """
    drop_rights(keep=CAP_SYS_ADMIN | CAP_SYS_PTRACE | _READ_ANY_FILE)
    only_to_attach = [(_JUMP_IF_EQUAL, 1, 0, _BPF_MAP_UPDATE), (_JUMP_IF_EQUAL, 0, 1, _BPF_LINK_CREATE)]
    _install_filter(_filter(list(_PROBERS_CALLS.values()), [(_BPF, 0, only_to_attach)]))


def _runs_from_a_root_only_folder(pid: int) -> bool:
    """Tell whether a process's program is where only root may go, as when a Python in /root has changed user."""
    folder = os.path.dirname(os.readlink(f"/proc/{pid}/exe"))
    while folder not in ("/", ""):
        if _is_root_only_folder(f"/proc/{pid}/root{folder}"):
            return True
        folder = os.path.dirname(folder)
    return False


def _is_root_only_folder(path: str) -> bool:
    try:
        info = os.lstat(path)
    except OSError:
        return False
    others_may_enter = info.st_mode & (stat.S_IXGRP | stat.S_IXOTH)
    return info.st_uid == 0 and stat.S_ISDIR(info.st_mode) and not others_may_enter


def _filter(free_calls: list[_Call], restrictions: list[_Restriction]) -> list[_Instruction]:
    """Build a seccomp filter that denies every call but these, the harmless ones, and opening a file to read."""
    allow = (_RETURN, 0, 0, _ALLOW)
    deny = (_RETURN, 0, 0, _DENY)
    program = [
        # Another architecture's calls have other numbers.
        (_LOAD, 0, 0, _ARCHITECTURE_AT),
        (_JUMP_IF_EQUAL, 1, 0, _AUDIT_ARCHITECTURE),
        deny,
        (_LOAD, 0, 0, _NUMBER_AT),
    ]
    for numbers in (*_HARMLESS_CALLS.values(), *free_calls):
        number = numbers[_MACHINE]
        if number is not None:
            program += [(_JUMP_IF_EQUAL, 0, 1, number), allow]

    only_to_read = [(_JUMP_IF_ANY_BIT, 1, 0, _WRITE_FLAGS)]
    only_itself = [(_JUMP_IF_EQUAL, 0, 1, 0)]
    usual: list[_Restriction] = [(_OPEN, 1, only_to_read), (_OPENAT, 2, only_to_read), (_PRLIMIT, 0, only_itself)]
    for numbers, argument_index, test in usual + restrictions:
        number = numbers[_MACHINE]
        if number is not None:
            load_argument = (_LOAD, 0, 0, _ARGUMENTS_AT + _ARGUMENT_BYTES * argument_index)
            check = [load_argument, *test, allow, deny]
            program += [(_JUMP_IF_EQUAL, 0, len(check), number), *check]
    program.append(deny)
    return program


def _install_filter(program: list[_Instruction]) -> None:
    packed = b"".join(struct.pack("HBBI", *instruction) for instruction in program)
    code = ctypes.create_string_buffer(packed)
    sock_fprog = ctypes.create_string_buffer(struct.pack("HP", len(program), ctypes.addressof(code)))
    _prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.addressof(sock_fprog))


def _lower_limit(kind: int, value: int) -> None:
    _, hard = resource.getrlimit(kind)
    if hard != resource.RLIM_INFINITY:
        value = min(value, hard)
    resource.setrlimit(kind, (value, value))


def _status(pid: int | str) -> dict[str, list[bytes]]:
    """Read /proc/PID/status, as the words of each field."""
    with open(f"/proc/{pid}/status", "rb") as file:
        rows = [row.partition(b":") for row in file]
    return {name.decode(): values.split() for name, _, values in rows}


def _capabilities(status: dict[str, list[bytes]], name: str) -> int:
    return int(status[name][0], 16)


def _prctl(option: int, first: int, second: int = 0) -> None:
    _check(_libc.prctl(option, *map(ctypes.c_ulong, (first, second, 0, 0))))


def _check(result: int) -> None:
    if result:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))


def _run_as_reader(seconds: float, pid: int, command: list[str]) -> None:
    # Open the program first, since the job's user may not be able to reach it.
    program = os.open(command[0], os.O_RDONLY)
    os.set_inheritable(program, True)
    cap(seconds)
    become_reader_of(pid)
    os.execve(program, command, {})


if __name__ == "__main__":
    try:
        _run_as_reader(float(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
    except OSError as error:
        sys.exit(f"cannot be started as a reader of the process: {error.strerror}")
