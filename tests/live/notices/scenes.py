"""Jobs that are refused, and ways to wait for their notices."""

import contextlib
import os
import select

import psutil

from tests.live.rig import DEADLINE_S, wait_for
from watchdogd.daemon.incidents.notices import notices

USER = 12345
REFUSE = "code_of(cuda.alloc, 400 * GIB)"
DIE_OF_A_REFUSAL = """
    import os
    from tests.cuda import Cuda
    cuda = Cuda()
    cuda.init()
    try:
        cuda.alloc(400 << 30)
    finally:
        os._exit(3)
"""


def patient(rig, **figures):
    """Make a prefix for start() that holds a job longer for its courier, which is slow to start on a busy machine."""
    return rig.with_figures(notices, WAIT_S=2.5, **figures)


def finish_script(rig, script):
    """Let a script that waits on its stdin go on once the couriers are done, and return its exit status."""
    settled(rig)
    script.communicate(b"\n", timeout=DEADLINE_S)
    return script.returncode


def refuse(rig, worker, gibibytes=400):
    """Ask for too much twice, as torch does, which makes the refusal final at once. Return its incident."""
    assert worker.run(f"[code_of(cuda.alloc, {gibibytes} * GIB) for _ in range(2)]") == [2, 2]
    return rig.incident("refused", worker.pid)


def end(worker, status):
    worker.start(f"os._exit({status})")
    assert worker.process.wait(DEADLINE_S) == status


def couriers(rig):
    found = []
    for child in psutil.Process(rig.daemon.pid).children():
        with contextlib.suppress(psutil.Error):
            if "watchdogd.daemon.incidents.notices.courier" in child.cmdline():
                found.append(child)
    return found


def settled(rig, alerts=1):
    """Wait for that many alerts, and until whatever was to be written has been."""
    wait_for(lambda: rig.log.count("evidence: /") >= alerts and rig.status() and not couriers(rig), "the couriers")


def read_notice(fd):
    text = b""
    while b"  next:  " not in text or not text.endswith(b"\n"):
        assert select.select([fd], [], [], DEADLINE_S)[0], text
        text += os.read(fd, 65536)
    return text.decode()


def is_empty(fd):
    return not select.select([fd], [], [], 0)[0]
