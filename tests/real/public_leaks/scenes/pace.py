"""Play a scene's cured twin and then its leak in one process, and record each step in the working directory."""

import contextlib
import gc
import os
import time

_phase = "cured"


class _TwinIsOver(BaseException):
    """No library's `except Exception` may swallow this."""


def wait_for_gpu(kernel_s):
    """End a step. Sleep for as long as its kernels would have run, since the stand-in's take no time."""
    time.sleep(kernel_s)
    with open("steps", "a") as steps:
        print(_phase, time.monotonic(), file=steps)
    if _phase == "cured" and os.path.exists("leak"):
        raise _TwinIsOver


def play(scene):
    """Run `scene(leaks=False)` until there is a file called `leak`, and then `scene(leaks=True)`."""
    global _phase
    with contextlib.suppress(_TwinIsOver):
        scene(leaks=False)
    gc.collect()
    _phase = "leaking"
    scene(leaks=True)
