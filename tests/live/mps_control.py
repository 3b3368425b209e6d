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
        if behaviour:
            path.write_text(behaviour)
        else:
            path.unlink(missing_ok=True)

    def connect(self, pipe_folder, *pids):
        """Make these processes clients, as libcuda would. PIDs are in the daemon's namespace."""
        assert _send(str(pipe_folder), " ".join(["connect", *map(str, pids)])) == ""

    @property
    def record(self):
        """Each request with `uid`, `pipe` and `env` of its daemon; terminate_client also has `client_was_alive`."""
        path = self.folder / "record"
        if not path.exists():
            return []
        return [json.loads(line) for line in path.read_text().splitlines()]

    @property
    def requests(self):
        return [entry["request"] for entry in self.record]


def _behaviour(request):
    """Read a request's switch, and wait for as long as it says "hang"."""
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
    """Yield a short address for the control socket, however long the folder's path is."""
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


class _Daemon:
    """The control daemon. It has one MPS server, from its first client on."""

    def __init__(self, listener, pipe):
        self._listener = listener
        self._pipe = pipe
        self._clients = set()
        self._server = None

    def serve(self):
        while True:
            channel, _ = self._listener.accept()
            with channel, contextlib.suppress(OSError):
                request = channel.makefile().readline().strip()
                answer = self._answer(request, channel)
                channel.sendall("".join(f"{line}\n" for line in answer).encode())

    def _answer(self, request, channel):
        verb, _, rest = request.partition(" ")
        numbers = [int(word) for word in rest.split()]
        if verb == "ping":
            return []
        if verb == "connect":
            self._server = self._server or _start_server(self._listener, channel)
            self._clients.update(numbers)
            return []
        if verb == "terminate_client" and numbers[0] == self._server and numbers[1] in self._clients:
            return self._terminate(request, numbers[1])

        _note(request, self._pipe)
        if verb == "get_server_list":
            return [self._server] if self._server else []
        if verb == "get_client_list" and numbers == [self._server]:
            return sorted(filter(_alive, self._clients))
        if verb == "quit":
            Path(self._pipe, "control").unlink(missing_ok=True)
            Path(self._pipe, f"{PROGRAM}.pid").unlink(missing_ok=True)
            os._exit(0)
        return ["Invalid command"]

    def _terminate(self, request, client):
        was_alive = _alive(client)
        fails = _behaviour("terminate_client") == "fail"
        _note(request, self._pipe, client_was_alive=was_alive)
        if fails:
            return [1]
        self._clients.remove(client)
        return [0]


def _start_server(*inherited):
    """Fork an MPS server, which lives as long as the daemon does. Return its PID."""
    daemon = os.pidfd_open(os.getpid())
    pid = os.fork()
    if not pid:
        for channel in inherited:
            os.close(channel.detach())
        select.select([daemon], [], [])
        os._exit(0)
    return pid


def _start(pipe):
    _note("-d", pipe)
    behaviour = _behaviour("start")
    if behaviour == "fail":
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
    _Daemon(listener, pipe).serve()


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
