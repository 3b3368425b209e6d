"""The helpers that parse what a user controls have few rights, and caps."""

import errno
import fcntl
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.live.jobs import as_user
from tests.live.rig import DEADLINE_S, wait_for
from watchdogd.base import proc, sandbox
from watchdogd.base.children import ChildFailed, module_command, output_of, reader_command
from watchdogd.daemon.incidents.collect.stacks import native_stacks, python_stacks
from watchdogd.daemon.leaks.switch import _ANSWER, _REQUEST, Watched, _Server, _Verb

USER = 12345
# Stands in for a py-spy that has gone wrong, and tries each thing on a process or file of the test's own.
TRIALS = """
import ctypes, os, socket, sys
target, neighbour, address = map(int, sys.argv[1:4])
path = sys.argv[4]
libc = ctypes.CDLL(None, use_errno=True)

def copy(call, pid):
    buffer = ctypes.create_string_buffer(8)
    local, remote = ((ctypes.c_size_t * 2)(at, 8) for at in (ctypes.addressof(buffer), address))
    if call(pid, local, 1, remote, 1, 0) < 0 and ctypes.get_errno() == 1:
        raise PermissionError

for name, trial in {
    "read its target": lambda: copy(libc.process_vm_readv, target),
    "read a file": lambda: open(path).read(),
    "read its neighbour": lambda: copy(libc.process_vm_readv, neighbour),
    "write to its target": lambda: copy(libc.process_vm_writev, target),
    "write a file": lambda: open(path, "a"),
    "delete a file": lambda: os.unlink(path),
    "signal": lambda: os.kill(target, 0),
    "make a socket": lambda: socket.socket(socket.AF_UNIX),
    "take a gigabyte": lambda: bytearray(1 << 30),
}.items():
    try:
        trial()
        print(name)
    except (PermissionError, MemoryError):
        pass
"""
UNDER_THE_UNIT = ["setpriv", "--bounding-set=-all,+sys_admin,+sys_ptrace,+dac_override,+setuid,+setgid,+kill"]


def rights(pid):
    """Return a process's uids and its permitted capabilities."""
    status = f"/proc/{pid}/status"
    uids = set(map(int, proc.status_field(status, b"Uid")))
    return uids, int(proc.status_field(status, b"CapPrm")[0], 16)


@pytest.mark.parametrize("prefix", [as_user(USER), []], ids=["a user's job", "root's"])
def test_a_reader_of_stacks_can_read_its_target_and_do_nothing_else(rig, prefix):
    target = rig.worker(prefix=prefix, gpu=False)
    neighbour = rig.worker(prefix=prefix, gpu=False)
    address = target.run("ctypes.addressof(kept := ctypes.create_string_buffer(8))")
    path = rig.write("file", "text")
    path.chmod(0o666)
    trials = [
        os.path.realpath(sys.executable),
        "-IS",
        "-c",
        TRIALS,
        *map(str, (target.pid, neighbour.pid, address, path)),
    ]
    allowed = output_of(reader_command(target.pid, DEADLINE_S, trials), DEADLINE_S).decode().splitlines()
    assert allowed == ["read its target", "read a file"]
    assert len(output_of(trials, DEADLINE_S).splitlines()) == 9  # with no sandbox


def test_a_reader_has_the_jobs_user_and_one_capability(rig):
    job = rig.spawn(["setpriv", f"--reuid={USER}", f"--regid={USER}", "--clear-groups", "sleep", "600"])
    wait_for(lambda: psutil.Process(job.pid).name() == "sleep")
    reader = rig.spawn(reader_command(job.pid, 600, ["/bin/cat"]), stdin=subprocess.PIPE)
    wait_for(lambda: psutil.Process(reader.pid).cmdline() == ["/bin/cat"])
    assert rights(reader.pid) == ({USER}, sandbox.CAP_SYS_PTRACE)


def test_a_reader_that_hangs_ends_by_itself(rig):
    reader = rig.spawn(reader_command(os.getpid(), 0.1, ["/bin/sleep", "600"]))
    assert reader.wait(DEADLINE_S) == -signal.SIGALRM


def test_a_reader_is_not_started_for_a_process_that_has_gone(rig):
    job = rig.spawn(["true"])
    job.wait()
    with pytest.raises(ChildFailed, match="py-spy: cannot be started as a reader of the process"):
        python_stacks(job.pid, DEADLINE_S)


def test_stacks_and_source_are_read_with_only_the_units_capabilities(rig):
    worker = rig.worker(prefix=as_user(USER), gpu=False)
    code = f"""
from watchdogd.daemon.incidents.collect import sources, stacks
line = stacks.guilty_line(stacks.python_stacks({worker.pid}, 30))
print(sources.read_from(sources.file_access_of({worker.pid}), [line], 30)[0].source)
print(stacks.native_stacks({worker.pid}, 30))
"""
    reader = rig.spawn([*UNDER_THE_UNIT, sys.executable, "-c", code], stdout=subprocess.PIPE, text=True)
    text, _ = reader.communicate()
    assert "for line in sys.stdin:" in text
    assert " Py_RunMain+" in text


def test_the_native_scanner_parses_as_nobody(rig):
    worker = rig.worker(gpu=False)
    wait_for(lambda: psutil.Process(worker.pid).status() == psutil.STATUS_SLEEPING)
    reader, writer = os.pipe()
    with open(reader, "rb"), open(writer, "wb", buffering=0) as full:
        full.write(bytes(fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ)))  # which keeps it at its first line
        scanner = rig.spawn(module_command("watchdogd.daemon.incidents.collect.native", worker.pid), stdout=full)
        wait_for(lambda: rights(scanner.pid) == ({sandbox.NOBODY}, 0), "its rights to go")
        assert data_cap(scanner.pid) == sandbox.MEMORY_BYTES
        scanner.kill()
    assert " Py_RunMain+" in native_stacks(worker.pid, DEADLINE_S)


def test_the_switch_of_a_leak_watch_can_read_and_do_nothing_else(rig):
    target = rig.worker(prefix=as_user(USER), gpu=False)
    path = rig.write("file", "text")
    confined = "import socket; from watchdogd.base import sandbox; from watchdogd.kernel import bpf\n"
    confined += f"sandbox.limit(60); sandbox.become_prober(); open('/proc/{target.pid}/mem', 'rb')\n"
    load = "try: bpf.load_program('trial', bpf.KPROBE, bpf.RETURN_ZERO); print('load')\nexcept PermissionError: pass"
    trials = [sys.executable, "-c", confined + TRIALS + load, *map(str, (target.pid, target.pid, 0, path))]
    assert output_of(trials, DEADLINE_S).decode().splitlines() == ["read a file"]


def data_cap(pid):
    return int(re.search(r"Max data size +(\d+)", Path(f"/proc/{pid}/limits").read_text())[1])


def test_what_parses_debugging_information_has_caps_and_none_of_the_watchs_capabilities():
    program = """if True:
        from watchdogd.base import sandbox
        from watchdogd.daemon.leaks.source_lines import run_confined
        sandbox.drop_rights(keep=sandbox.CAP_BPF)
        print(run_confined(["/bin/cat", "/proc/self/status", "/proc/self/limits"], 0, 60).decode())
    """
    printed = output_of([sys.executable, "-c", program], DEADLINE_S).decode()
    assert re.findall(r"Cap(?:Inh|Prm|Eff|Amb):\s+(\w+)", printed) == ["0" * 16] * 4
    assert re.search(rf"Max data size +{sandbox.MEMORY_BYTES} ", printed)
    assert re.search(r"Max cpu time +61 ", printed)


@pytest.mark.parametrize("case", ["watched", "not watched", "PID used again", "another user's"])
def test_the_switch_serves_only_the_owners_watched_processes(rig, case):
    pid = rig.worker(prefix=as_user(USER), gpu=False).pid
    start = proc.stat(pid).start - (case == "PID used again")
    watched = {} if case == "not watched" else {pid: Watched(start, None)}
    server = _Server(None, watched, USER + (case == "another user's"))
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with ours, theirs:
        ours.send(_REQUEST.pack(_Verb.LIST_OPEN, pid, 0))
        ours.shutdown(socket.SHUT_WR)
        server.serve(theirs)
        (error,) = _ANSWER.unpack(ours.recv(_ANSWER.size))
    assert error == (0 if case == "watched" else errno.EPERM)
