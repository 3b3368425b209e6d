"""One process of a test tree, over the simulated GPU. Usage: tree_member.py SPEC_FILE [words for show].

It starts its children, writes its PID to a file of its name, and waits. SIGUSR2 makes it act as `then` says.
"""

import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

libc = ctypes.CDLL(None)


def command(spec, folder):
    path = Path(folder, f"{spec['name']}.json")
    path.write_text(json.dumps(spec))
    return [spec.get("python", sys.executable), __file__, str(path), *spec.get("words", "").split()]


def channel(kind):
    """Popen's options for a child that is given one end of something. This process keeps the other."""
    if not kind:
        return {}
    theirs, _ = [end.detach() for end in socket.socketpair()] if kind == "socket" else os.pipe()
    return {"stdin": theirs} if kind == "input" else {"pass_fds": [theirs]}


def address(name, folder):
    """Where the member of that name listens."""
    path = Path(folder, f"{name}.port")
    return ("127.0.0.1", int(path.read_text())) if path.exists() else str(Path(folder, f"{name}.sock"))


def connect(name, folder):
    where = address(name, folder)
    client = socket.socket(socket.AF_UNIX if isinstance(where, str) else socket.AF_INET)
    client.connect(where)
    return client


def listen(kind, name, folder):
    if kind == "tcp":
        server = socket.create_server(("127.0.0.1", 0))
        Path(folder, f"{name}.port").write_text(str(server.getsockname()[1]))
    else:
        server = socket.create_server(address(name, folder), family=socket.AF_UNIX)
    clients = []
    repeat(lambda: clients.append(server.accept()))


def repeat(step):
    def run():
        while True:
            step()

    threading.Thread(target=run, daemon=True).start()


def work(kind, name, folder):
    """Until a file says that it is done."""
    if Path(folder, f"{name}.done").exists():
        threading.Event().wait()
    if kind == "computes":
        sum(range(300_000))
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
        subprocess.Popen([*spec.get("prefix", ()), *words], **options, **channel(spec.get("given")))
    elif not os.fork():
        if how == "double fork":
            os.setsid()
            live({"name": f"{spec['name']}-middle", "children": [spec | {"how": "fork"}]}, folder)
        live(spec, folder)


def live(spec, folder):
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
    signal.signal(signal.SIGTERM, signal.SIG_IGN if spec.get("stubborn") else signal.SIG_DFL)
    if "title" in spec:
        import setproctitle

        setproctitle.setproctitle(spec["title"])
    if "comm" in spec:
        libc.prctl(15, spec["comm"].encode("latin-1"))
    libc.prctl(36, int(spec.get("subreaper", False)), 0, 0, 0)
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
    for child in spec.get("children", ()):
        start(child, folder)
    if "listens" in spec:
        listen(spec["listens"], spec["name"], folder)
    if "calls" in spec:
        while not Path(folder, f"{spec['calls']}.pid").exists():
            time.sleep(0.02)
        connect(spec["calls"], folder).detach()
    if "works" in spec:
        repeat(lambda: work(spec["works"], spec["name"], folder))
    announce(spec["name"], folder)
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
    draft = Path(folder, f".{os.getpid()}")
    draft.write_text(str(os.getpid()))
    draft.replace(Path(folder, f"{name}.pid"))


if __name__ == "__main__":
    live(json.loads(Path(sys.argv[1]).read_text()), os.path.dirname(sys.argv[1]))
