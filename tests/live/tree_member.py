"""One process of a test tree, over the simulated GPU. Usage: tree_member.py SPEC_FILE [words for show].

It starts its children, writes its PID to a file of its name, and waits. Its spec can have these keys:

name, children  as `trees.node` gives them
how             how its parent starts it: exec (the default), fork, double fork, spawn or forkserver
python, words   with exec: its interpreter, and words that only show in its command line
prefix, shell   with exec: a command before it, or a script that runs it as "$@"
session, env    with exec: whether it leads a session, and more variables
given           with exec: it inherits one end of a "pipe" or a "socket", "both ends" of a pipe, or one as its "input"
title, comm     its command line, and its name in the kernel
mib, gpus       how much it allocates, and its CUDA_VISIBLE_DEVICES
listens, calls  it listens on "tcp", "udp", "unix" or "unix datagram", or connects to the member of that name
chosen_port     its port is below those that the kernel hands out
saved           it has written this many MiB to a file
reloads         it handles SIGHUP
deaf            it never takes a client, like a fork that has inherited its parent's port
works           it "computes", "reads", "writes", "touches" new memory or "beats" on a pipe of its own,
                until the file NAME.done appears
stubborn        it ignores SIGTERM
subreaper, shim it adopts orphans, or arms the shim
zombie          its main thread exits
then            "restart its children" whenever one ends; or on SIGUSR2 "setsid", "exit" with `status`,
                or "fork and die", which leaves the spec in `heir` running
"""

import contextlib
import ctypes
import json
import mmap
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

libc = ctypes.CDLL(None)
PR_SET_NAME = 15
PR_SET_CHILD_SUBREAPER = 36
STEP_CPU_S = 0.005


def command(spec, folder):
    path = Path(folder, f"{spec['name']}.json")
    path.write_text(json.dumps(spec))
    return [spec.get("python", sys.executable), __file__, str(path), *spec.get("words", "").split()]


def inherited_end(kind):
    """Make Popen's options for a child that inherits one end of something. This process keeps the other end."""
    if not kind:
        return {}
    if kind == "both ends":
        return {"pass_fds": os.pipe()}
    if kind == "socket":
        theirs, _ours = (end.detach() for end in socket.socketpair())
    else:
        theirs, _ours = os.pipe()
    if kind == "input":
        return {"stdin": theirs}
    return {"pass_fds": [theirs]}


def socket_path(name, folder):
    return str(Path(folder, f"{name}.sock"))


SOCKET_KINDS = {
    "tcp": (socket.AF_INET, socket.SOCK_STREAM),
    "udp": (socket.AF_INET, socket.SOCK_DGRAM),
    "unix": (socket.AF_UNIX, socket.SOCK_STREAM),
    "unix datagram": (socket.AF_UNIX, socket.SOCK_DGRAM),
}


def connect(name, folder):
    """Connect to the member of that name."""
    kind, address = json.loads(Path(folder, f"{name}.address").read_text())
    client = socket.socket(*SOCKET_KINDS[kind])
    client.connect(address if client.family == socket.AF_UNIX else tuple(address))
    return client


def call_briefly(name, folder):
    """Send the member of that name one byte, and hang up."""
    with connect(name, folder) as client:
        client.send(b"?")


def bind_to_chosen_port(server):
    for port in range(20000, 30000):
        with contextlib.suppress(OSError):
            return server.bind(("127.0.0.1", port))
    raise OSError("no port is free")


def listen(spec, folder):
    kind = spec["listens"]
    name = spec["name"]
    server = socket.socket(*SOCKET_KINDS[kind])
    if spec.get("chosen_port"):
        bind_to_chosen_port(server)
    else:
        server.bind(socket_path(name, folder) if server.family == socket.AF_UNIX else ("127.0.0.1", 0))
    Path(folder, f"{name}.address").write_text(json.dumps([kind, server.getsockname()]))
    if server.type == socket.SOCK_STREAM:
        server.listen()
    if spec.get("deaf"):
        server.detach()
    elif server.type == socket.SOCK_STREAM:
        repeat(lambda: threading.Thread(target=serve, args=(server.accept()[0],), daemon=True).start())
    else:
        repeat(lambda: server.recv(1))


def serve(client):
    with client:
        while client.recv(1):
            pass


def repeat(step):
    def run():
        while True:
            step()

    threading.Thread(target=run, daemon=True).start()


def compute():
    """Use the same CPU time on any machine."""
    until = time.thread_time() + STEP_CPU_S
    while time.thread_time() < until:
        sum(range(1000))


def work(kind, name, folder):
    """Do one step of work, or rest for ever once a file says that the work is done."""
    if Path(folder, f"{name}.done").exists():
        threading.Event().wait()
    if kind == "computes":
        compute()
    elif kind == "reads":
        compute()
        Path(__file__).read_bytes()
    elif kind == "beats":
        reader, writer = os.pipe()
        os.write(writer, b"?")
        os.read(reader, 1)
        os.close(reader)
        os.close(writer)
    elif kind == "touches":
        compute()
        mmap.mmap(-1, 1 << 20).write(bytes(1 << 20))
    else:
        Path(folder, f"{name}.log").write_text("a step")
    time.sleep(0.2)


def start(spec, folder):
    how = spec.get("how", "exec")
    if how in ("spawn", "forkserver"):
        import multiprocessing

        multiprocessing.get_context(how).Process(target=live, args=(spec, folder)).start()
    elif how == "exec":
        words = command(spec, folder)
        if "shell" in spec:
            words = ["bash", "-c", spec["shell"], "bash", *words]
        options = {"start_new_session": spec.get("session", False), "env": os.environ | spec.get("env", {})}
        subprocess.Popen([*spec.get("prefix", ()), *words], **options, **inherited_end(spec.get("given")))
    elif not os.fork():
        if how == "double fork":
            os.setsid()
            live({"name": f"{spec['name']}-middle", "children": [spec | {"how": "fork"}]}, folder)
        live(spec, folder)


def live(spec, folder):
    """Play the member that `spec` describes. This never returns."""
    take_on_traits(spec)
    for child in spec.get("children", ()):
        start(child, folder)
    start_activities(spec, folder)
    announce(spec["name"], folder)
    wait_for_orders(spec, folder)


def take_on_traits(spec):
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
    signal.signal(signal.SIGTERM, signal.SIG_IGN if spec.get("stubborn") else signal.SIG_DFL)
    if spec.get("reloads"):
        signal.signal(signal.SIGHUP, lambda *_: None)
    if "title" in spec:
        import setproctitle

        setproctitle.setproctitle(spec["title"])
    if "comm" in spec:
        libc.prctl(PR_SET_NAME, spec["comm"].encode("latin-1"))
    libc.prctl(PR_SET_CHILD_SUBREAPER, int(spec.get("subreaper", False)), 0, 0, 0)
    if "gpus" in spec:
        os.environ["CUDA_VISIBLE_DEVICES"] = spec["gpus"]
    if spec.get("shim"):
        import worker_shim

        worker_shim.arm()
    if "mib" in spec:
        from tests.cuda import Cuda

        cuda = Cuda()
        cuda.init()
        cuda.alloc(spec["mib"] << 20)


def start_activities(spec, folder):
    if "listens" in spec:
        listen(spec, folder)
    if "saved" in spec:
        Path(folder, f"{spec['name']}.checkpoint").write_bytes(bytes(spec["saved"] << 20))
    if "calls" in spec:
        while not Path(folder, f"{spec['calls']}.pid").exists():
            time.sleep(0.02)
        connect(spec["calls"], folder).detach()
    if "works" in spec:
        repeat(lambda: work(spec["works"], spec["name"], folder))


def wait_for_orders(spec, folder):
    if spec.get("zombie"):
        threading.Thread(target=threading.Event().wait).start()
        libc.pthread_exit(None)
    while spec.get("then") == "restart its children":
        os.wait()
        start(spec["children"][0], folder)
    while signal.sigwait([signal.SIGUSR2]):
        if spec["then"] == "setsid":
            os.setsid()
            announce(f"{spec['name']}-detached", folder)
        elif spec["then"] == "exit":
            os._exit(spec["status"])
        elif spec["then"] == "fork and die":
            start(spec["heir"], folder)
            os._exit(1)


def announce(name, folder):
    """Write this process's PID to NAME.pid, which tells the test that it is ready."""
    draft = Path(folder, f".{os.getpid()}")
    draft.write_text(str(os.getpid()))
    draft.replace(Path(folder, f"{name}.pid"))


if __name__ == "__main__":
    live(json.loads(Path(sys.argv[1]).read_text()), os.path.dirname(sys.argv[1]))
