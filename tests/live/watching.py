"""A job in a loop, and leak watches that last for as long as a test needs, whatever the machine's speed."""

import contextlib
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from subprocess import PIPE

import psutil

from tests.live.rig import wait_for
from watchdogd.base.files import read_or_empty
from watchdogd.base.units import MIB
from watchdogd.daemon.leaks.launch import UPDATE_EVERY_S, Launch
from watchdogd.daemon.leaks.messages import Means
from watchdogd.evidence.leaks import LONGEST_S, SHORTEST_S

LOOP = """
    import collections
    def remember(kept=collections.deque()):
        kept.append(cuda.alloc({size}))  # <b>kept</b>
        if len(kept) > {most}: cuda.free(kept.popleft())
    def loop():
        while not done:
            scratch = cuda.alloc(64 * MIB)
            remember()
            cuda.free(scratch)
            time.sleep(0.02)
    done = False
    for _ in range(4): remember()
"""


def looping(rig, leaks=True, size=MIB, in_thread=False, **options):
    """Start a worker in its loop. Return it, and the file that has the loop."""
    worker = rig.worker(**options)
    file = worker.start(LOOP.format(size=size, most=10**9 if leaks else 4))
    worker.result()
    if in_thread:
        worker.run("threading.Thread(target=loop, daemon=True).start()")
    else:
        worker.start("loop()")
    return worker, str(file)


def watch_until(rig, pids, is_enough):
    """Watch with no daemon, until the result is enough. `pids` is the job, and may grow meanwhile."""

    def watch():
        launch = Launch(pids[0], LONGEST_S, False, Means(rig.loader))

        def is_over():
            time.sleep(UPDATE_EVERY_S)
            launch.update(dict.fromkeys(pids))
            if launch.so_far and launch.so_far.seconds >= SHORTEST_S and is_enough(launch.so_far):
                launch.finish()
            return outcome.done()

        with ThreadPoolExecutor(1) as pool, contextlib.closing(launch):
            outcome = pool.submit(launch.run, list(pids))
            try:
                wait_for(is_over, "the watch to see enough")
            finally:
                print(launch.so_far)
            # A pause of the job in the last moment can undo a young trend.
            return outcome.result() if is_enough(outcome.result()) else None

    return wait_for(watch, "a result that is enough")


def find_leak(rig, pid):
    return watch_until(rig, [pid], lambda found: found.leak)


def find_leak_by_command(rig, pid):
    """Run `leaks --json` for ever longer, until it names a line."""
    for seconds in (1, 2, 4, 8, 16):
        found = json.loads(rig.cli("leaks", pid, f"--for={seconds}s", "--json", check=True).stdout)
        if any(site["growth_bytes_per_s"] for site in found["sites"]):
            return found
    raise AssertionError(f"no line was named: {found}")


def watchers(rig):
    children = psutil.Process(rig.daemon.pid).children()
    return [
        child for child in children if b"watchdogd.daemon.leaks.watch" in read_or_empty(f"/proc/{child.pid}/cmdline")
    ]


def begin_long_watch(rig, worker, *flags):
    """Start a watch of a GPU process. Return the command, and the daemon's child once its probes are in."""
    command = [sys.executable, "-m", "watchdogd", "leaks", *rig.folders, worker.pid, *flags]
    client = rig.spawn(command, stdout=PIPE, text=True)
    (watcher,) = wait_for(lambda: watchers(rig), "the watch")
    wait_for(lambda: _is_following(watcher), "its probes")
    return client, watcher


def _is_following(watcher):
    """Tell whether the watch's switch has more links than the watch, which has only those for page faults."""
    return any(_links(switch) > _links(watcher) > 0 for switch in watcher.children())


def _links(process):
    infos = Path(f"/proc/{process.pid}/fdinfo").glob("*")
    return sum(b"link_type" in read_or_empty(path) for path in infos)
