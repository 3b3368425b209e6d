"""Real launchers, each killed at each layer. They run on the CPU, and their workers hold the simulated GPU."""

import json
import os
import subprocess
import sys
import time
from typing import NamedTuple

import psutil
import pytest

from tests.live.rig import wait_for
from tests.live.trees import ATTACHED, Member, caught_up, forget_known_names
from tests.real.bench import JOBS, QUICK_ENDINGS

# With loopback alone, so that no launcher can report usage or look for a cloud.
OFFLINE = ("unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")
QUIET = {"RAY_memory_monitor_refresh_ms": "0", "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
QUIET |= {"DS_ACCELERATOR": "cpu", "LOCAL_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
ENDED = "ended"
LISTED = "listed"
MISSED = "missed"
LEAVES = "leaves"
LEAVE_S = 6


class Launcher(NamedTuple):
    command: str  # from the cache, with {job} for launched.py and its folder
    holders: int = 1


PYTHON = "launchers/bin/python"
LAUNCHERS = {
    "torchrun": Launcher("launchers/bin/torchrun --nproc-per-node=2 --master-addr=127.0.0.1 {job} rank", 2),
    "deepspeed": Launcher("launchers/bin/deepspeed --num_gpus=2 {job} rank", 2),
    "accelerate": Launcher("launchers/bin/accelerate launch --cpu --num_processes=1 {job} hold"),
    "mpirun": Launcher("programs/bin/mpirun --allow-run-as-root --oversubscribe -n 2 {python} {job} hold", 2),
    "spawn": Launcher(f"{PYTHON} {{job}} spawn", 2),
    "ray": Launcher(f"{PYTHON} {{job}} ray"),
    "dask": Launcher(f"{PYTHON} {{job}} dask"),
    "loky": Launcher(f"{PYTHON} {{job}} loky", 2),
    "executor": Launcher(f"{PYTHON} {{job}} executor"),
    "forkserver": Launcher("programs/bin/python3.14 {job} forkserver"),
    "jupyter_client": Launcher(f"{PYTHON} {{job}} kernel"),
    "jupyter-server": Launcher(f"{PYTHON} {{job}} jupyter"),
    "editor": Launcher(f"{PYTHON} {{job}} editor"),
    "llama-server": Launcher(f"{PYTHON} {{job}} llama {{cache}}/programs/bin/llama-server"),
}
WAYS = [("daemon", "names"), ("daemon", "nameless"), ("reap", "names"), ("reap", "nameless")]
# By how far above the holders the killed process is, what becomes of them in each of those ways.
OUTCOMES = {
    ("torchrun", 1): (ENDED, ENDED, ENDED, ENDED),
    ("deepspeed", 1): (ENDED, ENDED, ENDED, ENDED),
    ("deepspeed", 2): (ENDED, ENDED, ENDED, LISTED),
    ("accelerate", 1): (ENDED, ENDED, LISTED, LISTED),
    ("mpirun", 1): (ENDED, ENDED, ENDED, ENDED),
    ("spawn", 1): (ENDED, ENDED, ENDED, LISTED),
    ("ray", 1): (LISTED,) * 4,
    ("ray", 2): (ENDED, LISTED, ENDED, LISTED),
    ("dask", 1): (LEAVES,) * 4,
    ("loky", 1): (ENDED, ENDED, ENDED, ENDED),
    ("executor", 1): (ENDED, ENDED, ENDED, ENDED),
    ("forkserver", 1): (ENDED, ENDED, ENDED, ENDED),
    ("forkserver", 2): (ENDED, ENDED, ENDED, ENDED),
    ("jupyter_client", 1): (LEAVES,) * 4,
    ("jupyter-server", 1): (LEAVES,) * 4,
    ("editor", 1): (ENDED, ENDED, ENDED, LISTED),
    ("llama-server", 1): (ENDED, ENDED, LISTED, LISTED),
}


def launch(rig, cache, name):
    """Detached, as a healthy job that has itself lost its parent. Returns the holders."""
    launcher = LAUNCHERS[name]
    folder = rig.folder / "job"
    folder.mkdir()
    words = launcher.command.format(job=f"{JOBS / 'launched.py'} {folder}", python=cache / PYTHON, cache=cache).split()
    if not (program := cache / words[0]).exists():
        pytest.skip(f"there is no {program}, which takes micromamba")
    env = QUIET | dict.fromkeys(("HOME", "TMPDIR", "RAY_TMPDIR"), str(rig.folder))
    env["PATH"] = f"{cache}/launchers/bin:{os.environ['PATH']}"
    before = set(psutil.Process().children())
    rig.spawn([*ATTACHED, *OFFLINE, "setsid", "--fork", program, *words[1:]], env, cwd=folder).wait()
    adopted = [Member(child.pid) for child in psutil.Process().children() if child not in before]

    def started():
        assert any(member.alive for member in adopted), "the launcher failed"
        return len(list(folder.glob("holder*"))) == launcher.holders

    wait_for(started, "the workers", 120)
    return [Member(int(path.stem.removeprefix("holder"))) for path in folder.glob("holder*")]


def command(rig, prefix, *words):
    line = [*prefix, sys.executable, "-m", "watchdogd", *words, *rig.folders, f"--only-under={os.getpid()}", "--json"]
    done = subprocess.run(line, env=rig.env, stdout=subprocess.PIPE)
    report = json.loads(done.stdout)
    assert done.returncode == (0 if report.get("clean", True) else 1)
    return report


def wait_until_gone(holders, seconds):
    deadline = time.monotonic() + seconds
    while any(holder.alive for holder in holders) and time.monotonic() < deadline:
        time.sleep(0.1)


@pytest.mark.parametrize(("reaper", "names"), WAYS)
@pytest.mark.parametrize(("name", "layer"), OUTCOMES)
def test_a_whole_job_is_left_alone_and_its_leftovers_are_not(rig, cache, name, layer, reaper, names):
    prefix = rig.altered(forget_known_names) if names == "nameless" else ()
    if reaper == "daemon":
        rig.start(f"--orphan-grace={LEAVE_S}s", config=QUICK_ENDINGS, prefix=prefix)
    holders = launch(rig, cache, name)
    if reaper == "daemon":
        caught_up(rig)
        wait_for(lambda: all(rig.process(holder.pid).get("command") for holder in holders), "the daemon to see them")
    whole = command(rig, prefix, "orphans")
    assert not whole["orphans"] and not whole["doubtful"] and all(holder.alive for holder in holders)

    Member(psutil.Process(holders[0].pid).parents()[layer - 1].pid).kill()
    wait_until_gone(holders, LEAVE_S * (4 if reaper == "daemon" else 1))
    found = command(rig, prefix, "orphans")
    print(*(f"{key}: {entry['name']}: {entry['reason']}" for key in found for entry in found[key]), sep="\n")
    if reaper == "daemon":
        ended = {pid for incident in rig.incidents("orphan") for pid in incident.details["members"]}
    else:
        report = command(rig, prefix, "reap")
        ended = {fate["pid"] for fate in report["processes"]}
        assert report["clean"] == (not report["doubtful"])
    listed = {pid for entries in found.values() for entry in entries for pid in entry["members"]}
    alive = {True: LISTED, False: MISSED}
    dead = {True: ENDED, False: LEAVES}
    outcomes = {alive[h.pid in listed] if h.alive else dead[h.pid in ended] for h in holders}
    assert outcomes == {OUTCOMES[name, layer][WAYS.index((reaper, names))]}
