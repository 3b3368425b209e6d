"""What a hold does to an interactive shell's foreground job."""

import sys

from tests.live.rig import state_of, wait_for
from tests.live.terminal import Terminal

JOB = """
    import os, threading
    from tests.cuda import Cuda, CudaError

    def attempt():
        try:
            cuda.alloc(400 << 30)
        except CudaError as error:
            print("code", error.code, flush=True)

    cuda = Cuda()
    cuda.init()
    print("pid", os.getpid(), ".", flush=True)
    while input():
        thread = threading.Thread(target=attempt)
        thread.start()
        thread.join()
"""


def start_job(rig, terminal):
    terminal.type(f"{sys.executable} {rig.write('job.py', JOB)}; echo status $?.\n")
    pid = int(terminal.expect(r"pid (\d+) \.")[1])
    rig.known(pid)
    return pid


def test_a_refused_job_keeps_the_foreground_and_its_job_control(rig):
    rig.start()
    terminal = Terminal(rig)
    pid = start_job(rig, terminal)
    for _ in range(20):
        terminal.type("go\n")
        assert terminal.expect(r"code \d+|Stopped")[0] == "code 2"
    terminal.type("\x1a")
    terminal.expect("status 148")
    assert state_of(pid) == "T"
    terminal.type("fg; echo status $?.\n")
    wait_for(lambda: state_of(pid) == "S")
    terminal.type("go\n")
    terminal.expect("code 2")
    terminal.type("\n")
    terminal.expect("status 0")
    terminal.close()
