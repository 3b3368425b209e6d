"""Runs in the guest, and serves the host's requests as JSON lines over a virtio port.

It is locked in memory and never waits on a child, so it goes on relaying output, delivering signals
and answering pings while the guest has no memory left. Bytes travel as Latin-1 text.
"""

import contextlib
import ctypes
import json
import os
import select
import signal

MCL_CURRENT, MCL_FUTURE = 1, 2


class Agent:
    def __init__(self, port):
        self.port = port
        self.received = b""
        self.readers = {port: self.read_requests}
        self.pids = {}
        self.inputs = {}

    def send(self, **message):
        data = json.dumps(message).encode() + b"\n"
        while data:
            data = data[os.write(self.port, data) :]

    def serve(self):
        self.send(id=0, status=0)
        while True:
            for fd in select.select(list(self.readers), [], [])[0]:
                # An earlier reader of this round may have closed it, and a new command reused the number.
                if fd in self.readers and select.select([fd], [], [], 0)[0]:
                    self.readers[fd]()

    def read_requests(self):
        *lines, self.received = (self.received + os.read(self.port, 65536)).split(b"\n")
        for line in lines:
            request = json.loads(line)
            action, key = getattr(self, request.pop("action")), request.pop("id")
            try:
                action(key, **request)
            except OSError as error:
                self.send(id=key, stderr=f"guest agent: {error}\n")
                if key not in self.pids:
                    self.send(id=key, status=126)

    def ping(self, key):
        self.send(id=key, status=0)

    def start(self, key, command):
        stdin, stdout, stderr = os.pipe(), os.pipe(), os.pipe()
        ends = (stdin[0], stdout[1], stderr[1])
        # Not subprocess, which waits for the exec, and that may take minutes in a shortage.
        pid = os.fork()
        if not pid:
            become(command, ends)
        for fd in ends:
            os.close(fd)
        self.pids[key], self.inputs[key] = pid, stdin[1]
        for fd in (stdin[1], stdout[0], stderr[0]):
            os.set_blocking(fd, False)
        relays = [self.relay(key, "stdout", stdout[0]), self.relay(key, "stderr", stderr[0])]
        pidfd = os.pidfd_open(pid)
        self.readers[pidfd] = lambda: self.finish(key, pidfd, relays)
        self.send(id=key, pid=pid)

    def relay(self, key, stream, fd):
        def read():
            if self.readers.get(fd) is not read:
                return
            with contextlib.suppress(BlockingIOError):
                # One read empties the pipe, whose capacity this is.
                if data := os.read(fd, 65536):
                    self.send(id=key, **{stream: data.decode("latin-1")})
                else:
                    self.forget(fd)

        self.readers[fd] = read
        return read

    def forget(self, fd):
        del self.readers[fd]
        os.close(fd)

    def finish(self, key, pidfd, relays):
        """The output pipes stay open for whatever the command left running."""
        for read in relays:
            read()
        self.forget(pidfd)
        self.close_input(key)
        self.send(id=key, status=os.waitstatus_to_exitcode(os.waitpid(self.pids.pop(key), 0)[1]))

    def write(self, key, data):
        if key in self.inputs and os.write(self.inputs[key], data.encode("latin-1")) < len(data):
            raise OSError("the command is not reading its input")

    def close_input(self, key):
        if key in self.inputs:
            os.close(self.inputs.pop(key))

    def kill(self, key, number, group):
        if key in self.pids:
            (os.killpg if group else os.kill)(self.pids[key], number)


def become(command, descriptors):
    """A command gets none of the agent's protection."""
    try:
        os.setsid()
        for number, fd in enumerate(descriptors):
            os.dup2(fd, number)
        os.write(os.open("/proc/self/oom_score_adj", os.O_WRONLY), b"0")
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        os.execv("/bin/bash", ["bash", "-c", command])
    finally:
        os._exit(126)


if __name__ == "__main__":
    if ctypes.CDLL(None).mlockall(MCL_CURRENT | MCL_FUTURE):
        raise SystemExit("cannot lock the agent in memory")
    (name,) = os.listdir("/sys/class/virtio-ports")
    Agent(os.open(f"/dev/{name}", os.O_RDWR)).serve()
