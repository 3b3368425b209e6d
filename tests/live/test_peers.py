"""Looking at another process's sockets, when the descriptor has become a file that cannot be closed."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.live.rig import DEADLINE_S, Rig
from watchdogd.host.sensors import peers

# Serves a FUSE file system of one empty file, and never answers a flush. A child opens the file.
# The server has nothing of its own to flush, so its end frees everyone who waits.
HUNG_MOUNT = """
    import ctypes, os, stat, signal, struct, sys
    GETATTR, OPEN, FLUSH, INIT, ENOSYS = 3, 14, 25, 26, 38
    device = os.open("/dev/fuse", os.O_RDWR)
    options = f"fd={device},rootmode={stat.S_IFREG:o},user_id=0,group_id=0,allow_other"
    assert ctypes.CDLL(None).mount(b"hung", sys.argv[1].encode(), b"fuse", 0, options.encode()) == 0
    ANSWERS = {
        INIT: struct.pack("IIII48x", 7, 31, 0, 0),
        GETATTR: struct.pack("16xQ52xI24x", 1, stat.S_IFREG | 0o644),
        OPEN: bytes(16),
    }

    if not os.fork():
        os.close(device)
        print(os.getpid(), os.open(sys.argv[1], os.O_RDONLY), flush=True)
        signal.pause()
    while True:
        _, operation, unique = struct.unpack_from("IIQ", os.read(device, 1 << 20))
        if operation != FLUSH:
            body = ANSWERS.get(operation, b"")
            os.write(device, struct.pack("IiQ", 16 + len(body), 0 if body else -ENOSYS, unique) + body)
"""


@pytest.mark.skipif(not os.access("/dev/fuse", os.W_OK) or os.geteuid() != 0, reason="it needs root and FUSE")
def test_a_file_on_a_hung_mount_costs_only_its_own_answer():
    ours, theirs = socket.socketpair()
    with Rig() as rig, ours, theirs, ThreadPoolExecutor() as pool:
        command = ["unshare", "--mount", sys.executable, rig.write("hung.py", HUNG_MOUNT), rig.write("file", "")]
        server = rig.spawn(command, stdout=subprocess.PIPE, pass_fds=[theirs.fileno()])
        pid, fd = map(int, server.stdout.readline().split())
        healthy = (pid, theirs.fileno())
        try:
            for _ in range(2):
                found = pool.submit(peers.find, [(pid, fd), healthy]).result(DEADLINE_S)
                assert found == {healthy: (os.getpid(), "", True)}
        finally:
            server.kill()
