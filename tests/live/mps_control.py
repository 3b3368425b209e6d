"""A stand-in for nvidia-cuda-mps-control: a real daemon behind a real socket, with no GPU.

`StandIn(folder)` installs it. Its switches and its record of requests are files beside the program,
so they work whatever environment it is run with.
"""

import contextlib
import json
import os
import select
import socket
import sys
import time
from pathlib import Path

PROGRAM = "nvidia-cuda-mps-control"


class StandIn:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir()
        self.folder.chmod(0o777)
        self.program = self.folder / PROGRAM
        self.program.write_text(f"#!{sys.executable} -IS\n{Path(__file__).read_text()}")
        self.program.chmod(0o755)
        self.env = {"PATH": f"{self.folder}:{os.environ['PATH']}"}

    def set(self, request, behaviour):
        """Make a request ("start" for -d) "fail" or "hang", or with None work again.

        "start" can also "fail late", which leaves its daemon running.
        """
        path = self.folder / f"switch-{request}"
        path.write_text(behaviour) if behaviour else path.unlink(missing_ok=True)

    def connect(self, pipe_folder, *pids):
        """Make these processes clients, as libcuda would. PIDs are in the daemon's namespace."""
        assert _send(str(pipe_folder), " ".join(["connect", *map(str, pids)])) == ""

    @property
    def record(self):
        """Each request with `uid`, `pipe` and `env` of its daemon; terminate_client also has `client_was_alive`."""
        path = self.folder / "record"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    @property
    def requests(self):
        return [entry["request"] for entry in self.record]


def _behaviour(request):
    path = Path(__file__).with_name(f"switch-{request}")
    while True:
        try:
            behaviour = path.read_text()
        except FileNotFoundError:
            return None
        if behaviour != "hang":
            return behaviour
        time.sleep(0.02)


def _note(request, pipe, **more):
    env = {name: value for name, value in os.environ.items() if name.startswith("CUDA_")}
    entry = {"request": request, "uid": os.getuid(), "pid": os.getpid(), "pipe": pipe, "env": env, **more}
    os.umask(0)
    with Path(__file__).with_name("record").open("a") as file:
        file.write(json.dumps(entry) + "\n")


def _alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1] not in b"ZX"
    except OSError:
        return False


@contextlib.contextmanager
def _address(pipe):
    """Short, however long the folder's path is."""
    fd = os.open(pipe, os.O_PATH)
    try:
        yield f"/proc/self/fd/{fd}/control"
    finally:
        os.close(fd)


def _send(pipe, request):
    with socket.socket(socket.AF_UNIX) as channel, _address(pipe) as address:
        channel.connect(address)
        channel.sendall(request.encode() + b"\n")
        return channel.makefile().read()


def _serve(listener, pipe):
    clients, server = set(), None
    while True:
        channel, _ = listener.accept()
        with channel, contextlib.suppress(OSError):
            request = channel.makefile().readline().strip()
            verb, *numbers = request.split() or [""]
            answer, more = [], {}
            if verb == "connect":
                server = server or _start_server(listener, channel)
                clients |= set(map(int, numbers))
            elif verb == "get_server_list":
                answer = [server] if server else []
            elif verb == "get_client_list" and numbers == [str(server)]:
                answer = sorted(filter(_alive, clients))
            elif verb == "terminate_client" and numbers[:1] == [str(server)] and int(numbers[1]) in clients:
                more = {"client_was_alive": _alive(numbers[1])}
                answer = [1 if _behaviour(verb) == "fail" else 0]
                clients -= {int(numbers[1])} if answer == [0] else set()
            elif verb != "quit":
                answer = ["Invalid command"]
            if verb not in ("connect", "ping"):
                _note(request, pipe, **more)
            if verb == "quit":
                for name in ("control", f"{PROGRAM}.pid"):
                    Path(pipe, name).unlink(missing_ok=True)
                os._exit(0)
            channel.sendall("".join(f"{line}\n" for line in answer).encode())


def _start_server(*inherited):
    """It lives as long as the daemon does."""
    daemon = os.pidfd_open(os.getpid())
    if pid := os.fork():
        return pid
    for channel in inherited:
        os.close(channel.detach())
    select.select([daemon], [], [])
    return os._exit(0)


def _start(pipe):
    _note("-d", pipe)
    if (behaviour := _behaviour("start")) == "fail":
        sys.exit("Failed to start the MPS control daemon")
    with contextlib.suppress(OSError):
        _send(pipe, "ping")
        sys.exit("An instance of this daemon is already running")
    os.makedirs(pipe, exist_ok=True)
    Path(pipe, "control").unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    with _address(pipe) as address:
        listener.bind(address)
        os.chmod(address, 0o666)
    listener.listen()
    if pid := os.fork():
        Path(pipe, f"{PROGRAM}.pid").write_text(f"{pid}\n")
        if os.path.isdir(logs := os.environ.get("CUDA_MPS_LOG_DIRECTORY", "")):
            Path(logs, "control.log").write_text("Start\n")
        sys.exit("Failed to start the MPS server" if behaviour == "fail late" else 0)
    os.setsid()
    for fd in range(3):
        os.dup2(os.open(os.devnull, os.O_RDWR), fd)
    _serve(listener, pipe)


def main():
    pipe = os.environ.get("CUDA_MPS_PIPE_DIRECTORY") or "/tmp/nvidia-mps"
    if sys.argv[1:] == ["-d"]:
        _start(pipe)
    for request in filter(None, map(str.strip, sys.stdin)):
        verb = request.split()[0]
        if _behaviour(verb) == "fail" and verb != "terminate_client":
            sys.exit("Connection to the MPS control daemon was lost")
        try:
            print(_send(pipe, request), end="")
        except OSError:
            sys.exit("Cannot find MPS control daemon process")


if __name__ == "__main__":
    main()
