"""Play a scene on a simulated DGX Spark, print the manual's samples, and retake its two pictures.

Run it as root from the checkout, with chromium installed: `.venv/bin/python -m scripts.make_samples`.
The scene's users, host name and /srv exist only in namespaces of its own.
"""

import io
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

from rich.console import Console
from rich.text import Text

from tests.live.rig import Rig, wait_for
from watchdogd.base.units import GIB
from watchdogd.commands.top.jobs import JobList
from watchdogd.commands.top.view import Messages, frame
from watchdogd.demo import cuda

DOCS = Path(__file__).resolve().parents[1] / "docs"
SRV = Path("/srv")
PACKAGES = SRV / "site-packages"  # The daemon names the job's own line, and none in such a folder.
USERS = {"ana": 61001, "ben": 61002, "serve": 61003}
TOP_SIZE = (100, 16)  # columns and lines
REPORT_SIZE = "1000,590"  # pixels: the headline and the chart
CONFIG = """
[warn]
margin = "15%"  # early enough for a leak watch, at this scene's pace

[protect]
users = ["serve"]

[[limit]]
user = "ben"
size = "16GiB"
"""
PRELUDE = """import time
from cuda import Cuda

GIB = 1 << 30
gpu = Cuda()
gpu.init()
"""
JOBS = {
    "serve.py": "weights = gpu.alloc(36 * GIB)\ntime.sleep(600)",
    "sweep.py": "batch = gpu.alloc(12 * GIB)\ntime.sleep(600)",
    "bigger.py": "batch = gpu.alloc(8 * GIB)\ntime.sleep(600)",
    "embed.py": "def load():\n    table = gpu.alloc(400 * 10**9)\nload()",
    "train.py": """def train():
    history = [gpu.alloc(20 * GIB)]
    while True:
        history.append(gpu.alloc(GIB // 8))
        time.sleep(0.1)
train()""",
    "render.py": """import ctypes
frames = []
while True:
    shape = (ctypes.c_size_t * 3)(65536, 1024, 1 | 1 << 32)  # a texture of 64 MiB, which the gate does not see
    frames.append(gpu.get("cuArrayCreate_v2", ctypes.byref(shape)))
    time.sleep(0.05)""",
    "launch.py": """import multiprocessing
def work():
    gpu.init()
    gpu.alloc(4 * GIB)
    time.sleep(600)
if __name__ == "__main__":
    multiprocessing.get_context("spawn").Process(target=work).start()""",
}


def furnish_host(rig):
    """Give this process's namespaces the scene's host name, users and programs."""
    socket.sethostname("simulated-spark")
    accounts = [f"{name}:x:{uid}:{uid}::/srv:/bin/sh" for name, uid in USERS.items()]
    passwd = rig.write("passwd", "\n".join(["root:x:0:0::/root:/bin/sh", *accounts]))
    subprocess.run(["mount", "--bind", passwd, "/etc/passwd"], check=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", SRV], check=True)
    PACKAGES.mkdir()
    shutil.copy(cuda.__file__, PACKAGES)
    for name, source in JOBS.items():
        (SRV / name).write_text(f"{PRELUDE}{source}\n")


def start(rig, user, program):
    uid = USERS[user]
    command = ["/usr/bin/python3", SRV / program]
    with open(rig.folder / f"{program}.log", "w") as log:
        return rig.spawn(command, env={"PYTHONPATH": str(PACKAGES)}, user=uid, group=uid, extra_groups=[], stderr=log)


def wait_until_holding(rig, job, size_bytes):
    wait_for(lambda: rig.process(job.pid).get("gpu_bytes", 0) >= size_bytes, "the job to allocate")


def print_sample(rig, heading, text):
    """Print a sample with the default folders in place of the rig's."""
    text = text.replace(f" --state-dir={rig.state}", "")
    text = text.replace(str(rig.state), "/var/lib/gpu-watchdogd")
    print(f"$ {heading}\n{text}", flush=True)


def print_command(rig, *words):
    result = rig.cli(*words)
    print_sample(rig, " ".join(["gpu-watchdogd", *map(str, words)]), result.stdout + result.stderr)


def draw_top(rig):
    status = rig.status()
    # Leave out what belongs to the real machine: its own jobs, and the features that it lacks.
    status["jobs"] = [job for job in status["jobs"] if job["user"] in USERS]
    status["users"] = [user for user in status["users"] if user["user"] in USERS]
    status["missing"] = {}
    jobs = JobList("ram")
    jobs.update(status)
    console = Console(record=True, width=TOP_SIZE[0], file=io.StringIO())
    for line in frame(status, jobs, rig.incidents()[::-1], TOP_SIZE, Messages()):
        console.print(Text.assemble(*line), no_wrap=True)
    svg = console.export_svg(title="gpu-watchdogd top", unique_id="top")
    # Rich's own font would be fetched from the web.
    before_fonts = svg[: svg.index("@font-face")]
    after_fonts = svg[svg.index(".top-matrix") :]
    (DOCS / "top.svg").write_text(before_fonts + after_fonts.replace("Fira Code, ", ""))


def draw_report(rig, incident):
    page = rig.folder / "report.html"
    rig.cli("report", incident.id, "-o", page, check=True)
    browser = ["chromium", "--headless", "--no-sandbox", "--hide-scrollbars", f"--user-data-dir={rig.folder}/browser"]
    browser += ["--run-all-compositor-stages-before-draw", "--virtual-time-budget=5000"]  # wait for the whole page
    picture = [f"--window-size={REPORT_SIZE}", f"--screenshot={DOCS / 'report.png'}"]
    subprocess.run(["unshare", "--net", *browser, *picture, page], check=True, capture_output=True)


def play_refusal(rig):
    job = start(rig, "ana", "embed.py")
    job.wait()
    incident = rig.incident("refused", job.pid)
    log = rig.folder / "embed.py.log"
    wait_for(lambda: "next:" in log.read_text(), "the notice")
    print_sample(rig, "python3 /srv/embed.py", log.read_text())
    print_command(rig, "show", incident.id)


def play_leak(rig):
    """Let a job leak until it is refused, and return the warning about it."""
    job = start(rig, "ana", "train.py")
    wait_until_holding(rig, job, 30 * GIB)
    print_command(rig, "leaks", job.pid)
    print_command(rig, "status")
    draw_top(rig)
    job.wait()
    time.sleep(3)  # so that the chart shows the memory coming back
    return rig.incident("warning", job.pid)


def play_stop(rig):
    job = start(rig, "ana", "render.py")
    job.wait()
    print_command(rig, "show", rig.incident("stopped", job.pid, "came back").id)


def play_orphan(rig):
    launcher = start(rig, "ben", "launch.py")
    wait_for(lambda: any(entry["gpu_bytes"] == 4 * GIB for entry in rig.status()["processes"]), "the worker")
    launcher.kill()
    launcher.wait()
    print_command(rig, "orphans", f"--only-under={os.getpid()}")
    rig.incident("orphan", action="came back")


def play_pause(rig):
    rig.cli("pause", check=True)
    job = start(rig, "ben", "bigger.py")
    rig.incident("refused", job.pid)
    print_command(rig, "summary")


def main():
    if "--inside" not in sys.argv:
        os.execvp("unshare", ["unshare", "--mount", "--uts", sys.executable, "-m", __spec__.name, "--inside"])
    with Rig() as rig:
        furnish_host(rig)
        rig.simulate(available=112 * GIB)
        rig.start("--orphan-grace=8s", config=CONFIG)
        wait_until_holding(rig, start(rig, "serve", "serve.py"), 36 * GIB)
        wait_until_holding(rig, start(rig, "ben", "sweep.py"), 12 * GIB)
        play_refusal(rig)
        draw_report(rig, play_leak(rig))
        play_stop(rig)
        play_orphan(rig)
        play_pause(rig)
        print_command(rig, "incidents")
        print_command(rig, "history", "--step=20s")


if __name__ == "__main__":
    main()
