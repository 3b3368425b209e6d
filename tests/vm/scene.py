"""A guest with the simulated GPU, one guard, and two bystanders: a flat GPU server and a larger CPU database.

stage = Stage(guest)  # on installed_image()
with stage.scene() as scene:
    culprit = scene.start("burst")  # a function of files/workloads.py
    assert culprit.outcome() == "error 2"
    scene.assert_unharmed()
"""

import contextlib
import json
import signal
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from tests.vm import installed
from tests.vm.harness.channel import GuestError, GuestTimeout, Process
from tests.vm.harness.guest import Guest
from watchdogd.daemon.view.trend import STALL_WINDOW_S

T = TypeVar("T")

OURS = "gpu-watchdogd"
# Each guard's unit, and for earlyoom its arguments.
GUARDS = {
    "none": (None, None),
    "earlyoom": ("earlyoom", "-r 3600"),  # as Debian ships it
    "earlyoom -m 2 -s 80": ("earlyoom", "-r 3600 -m 2 -s 80"),
    "nohang": ("nohang", None),
    OURS: (OURS, None),
}
GUARD_UNITS = (OURS, "earlyoom", "nohang", "nohang-desktop")
# An emulated CPU needs several seconds to start py-spy from a cold disk.
CONFIG = "gate.stack_deadline = '30s'\n"
GPU = "/opt/gpu"
GPU_ENV = f"GPU_WATCHDOGD_SIM_DIR={GPU} LD_LIBRARY_PATH={GPU}/lib"
WORKLOADS = "/opt/project/tests/vm/files/workloads.py"
AS_WORKER = "setpriv --reuid worker --regid worker --clear-groups"
INCIDENTS = f"/var/lib/{OURS}/incidents"
SERVER_MIB, DATABASE_MIB = 128, 160
SIGNALLED = 128  # a shell adds this to the number of the signal that ended its command
# What a failed scene prints. The pause is for a stop, which is logged only once its memory is seen to come back.
DIAGNOSIS = f"""cat /proc/meminfo /proc/pressure/memory; ps -eo pid,ppid,stat,rss,args | grep -v ' \\[.*]$'
sleep 5; dmesg | tail -n 120; journalctl -qb -o short-monotonic -n 60 _TRANSPORT=stdout _TRANSPORT=journal
for incident in $(ls -t {INCIDENTS} | head -n 3); do /usr/local/bin/{OURS} show $incident; done
"""

# The drop-in only shows the service the stand-in NVML, whose state is a file. The rest of the hardening stays.
PLUG_IN_GPU = f"""set -e
rm -rf {GPU}
python -c 'from watchdogd.demo.gpu import *; SimulatedGpu(Path("{GPU}"), backing="module", managed_mapped=True)'
mkdir -p /etc/systemd/system/{OURS}.service.d
printf '[Service]\\nEnvironment={GPU_ENV}\\nReadWritePaths={GPU}\\n' > /etc/systemd/system/{OURS}.service.d/gpu.conf
"""
START_DOCKER = """set -e
mkdir -p /etc/docker
echo '{"data-root": "/srv/docker", "bridge": "none", "iptables": false}' > /etc/docker/daemon.json
systemctl unmask docker.service docker.socket containerd.service
systemctl start docker
"""


def wait_for(condition: Callable[[], T], what: str, deadline_s: float = 120) -> T:
    deadline = time.monotonic() + deadline_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.3)
    return value


class Job:
    """A workload under a shell of its own, which makes it a job of its own."""

    def __init__(self, guest: Guest, workload: str, prefix: str = AS_WORKER) -> None:
        self.process: Process = guest.start(f"{GPU_ENV} {prefix} python {WORKLOADS} {workload}; exit $?")
        self.pid = int(self.process.expect(r"^pid (\d+)$")[1])

    def outcome(self, timeout_s: float = 120) -> str:
        """`done`, `error N` for a CUDA error, `killed`, `crashed by SIGNAL`, or `stuck` at the deadline."""
        try:
            return self.process.expect(r"^outcome (.+)$", timeout_s)[1]
        except GuestTimeout:
            return "stuck"
        except GuestError:
            status = self.process.status or 0
            if 0 <= status <= SIGNALLED:
                raise
            ending = signal.Signals(-status if status < 0 else status - SIGNALLED)  # a guard may kill its shell too
            print(f"{ending.name} ended {self.process}")
            return "killed" if ending in (signal.SIGTERM, signal.SIGKILL) else f"crashed by {ending.name}"

    def answers(self, timeout_s: float = 60) -> bool:
        self.process.write("\n")
        try:
            return bool(self.process.expect("^alive$", timeout_s))
        except GuestError:
            return False

    def end(self) -> None:
        self.process.kill(group=True)
        self.process.wait()


class Stage:
    """Scenes can follow one another on it. Make a new one after a reboot, with `refresh=False` to keep history."""

    def __init__(self, guest: Guest, guard: str = OURS, config: str = "", *, refresh: bool = True) -> None:
        self.guest, self.guard = guest, guard
        self.bystanders: dict[str, Job] = {}
        if refresh:
            installed.refresh(guest, CONFIG + config, start=False)
            guest.run(PLUG_IN_GPU + "systemctl daemon-reload; sync")
            self.use(guard)

    def use(self, guard: str, config: str | None = None) -> None:
        """Stops the guard that runs and starts this one. `config` replaces ours."""
        unit, arguments = GUARDS[guard]
        steps = [f"systemctl stop {' '.join(GUARD_UNITS)} || true"]
        if config is not None:
            (self.guest.share / "config.toml").write_text(CONFIG + config)
            steps.append(f"cp /mnt/share/config.toml /etc/{OURS}/")
        if arguments:
            steps.append(f"echo 'EARLYOOM_ARGS=\"{arguments}\"' > /etc/default/earlyoom")
        if unit:
            steps += [f"systemctl unmask {unit}"] * (unit != OURS) + [f"systemctl start {unit}"]
        if unit == "nohang":  # it counts as started before it watches anything
            own_lines = "journalctl _PID=$(systemctl show -P MainPID nohang)"
            steps.append(f"until {own_lines} | grep -q 'Monitoring has started'; do sleep 1; done")
        self.guest.run("set -e\n" + "\n".join(steps), 300)
        self.guard = guard

    def assert_one_guard(self) -> None:
        units = " ".join(GUARD_UNITS)
        states = self.guest.run(f"systemctl is-active {units}", check=False).stdout.split()
        running = [unit for unit, state in zip(GUARD_UNITS, states, strict=True) if state not in ("inactive", "failed")]
        assert running == [unit for unit in GUARDS[self.guard][:1] if unit]

    def status(self) -> dict[str, Any]:
        return json.loads(self.guest.run(f"PATH=/usr/local/bin:/usr/bin {OURS} status --json").stdout)

    @contextlib.contextmanager
    def scene(self, swap: bool = False) -> Iterator["Scene"]:
        """`swap` needs a guest that was booted with some."""
        self.assert_one_guard()
        was_swap_used = bool(self.guest.run("awk 'NR > 1 && $4 > 0' /proc/swaps").stdout)
        self.guest.run("swapoff -a")
        if swap:
            self.guest.run("swapon /dev/vdb")
        if swap and was_swap_used:
            # swapoff reads those pages back. Just after the last scene's stall, that looks like a host that thrashes.
            time.sleep(STALL_WINDOW_S)
        for name, mib in (("server", SERVER_MIB), ("database", DATABASE_MIB)):
            if name not in self.bystanders or self.bystanders[name].process.status is not None:
                self.bystanders[name] = Job(self.guest, f"{name} {mib}")
                assert self.bystanders[name].outcome() == "done"
        scene = Scene(self)
        try:
            yield scene
        except Exception:
            with contextlib.suppress(GuestError):
                print(self.guest.run(DIAGNOSIS, check=False).stdout)
            raise
        finally:
            with contextlib.suppress(GuestError):  # the guest may be gone, by the scene's design or by its failure
                for job in scene.jobs:
                    job.process.kill(group=True)
                for job in scene.jobs:
                    job.process.wait(30)
                print(scene.journal(30))


class Scene:
    """Everything that it reports counts from its own start."""

    def __init__(self, stage: Stage) -> None:
        self.stage, self.guest = stage, stage.guest
        self.jobs: list[Job] = []
        self._kills = self._oom_kills()
        # Not a cursor: with a filter, journalctl 252 skips the first entry after one.
        self._earlier_lines = 0
        self._earlier_lines = len(self.journal().splitlines())
        self._earlier = set(self.guest.run(f"ls {INCIDENTS}", check=False).stdout.split())

    def start(self, workload: str, prefix: str = AS_WORKER) -> Job:
        self.jobs.append(Job(self.guest, workload, prefix))
        return self.jobs[-1]

    def kernel_kills(self) -> int:
        return self._oom_kills() - self._kills

    def dead_bystanders(self) -> list[str]:
        return [name for name, job in self.stage.bystanders.items() if not job.answers()]

    def journal(self, timeout_s: float = 120) -> str:
        """The guard's own lines."""
        unit = GUARDS[self.stage.guard][0]
        text = self.guest.run(f"journalctl -qb -o short-monotonic -u {unit}", timeout_s).stdout if unit else ""
        return "\n".join(text.splitlines()[self._earlier_lines :])

    def incidents(self, kind: str | None = None) -> list[dict[str, Any]]:
        """Oldest first. Read with cat, since the host may have no memory for our command line."""
        text = self.guest.run(f"cat {INCIDENTS}/*/incident.json", check=False).stdout.lstrip()
        records = []
        while text:
            record, end = json.JSONDecoder().raw_decode(text)
            records.append(record)
            text = text[end:].lstrip()
        found = (r for r in records if r["id"] not in self._earlier and kind in (None, r["kind"]))
        return sorted(found, key=lambda record: int(record["id"]))

    def incident(self, kind: str, action: str = "") -> dict[str, Any]:
        """Waits for one whose recorded action contains `action`."""
        return wait_for(lambda: next((i for i in self.incidents(kind) if action in i["action"]), None), kind, 60)

    def artefact(self, incident: dict[str, Any], name: str) -> str:
        return self.guest.run(f"cat {INCIDENTS}/{incident['id']}/{name}").stdout

    def assert_unharmed(self) -> None:
        """The host responds, the kernel has killed nobody, both bystanders live, and the guard has run throughout."""
        assert self.guest.health(60) == "responsive"
        assert (self.kernel_kills(), self.dead_bystanders()) == (0, [])
        self.stage.assert_one_guard()
        journal = self.journal()
        assert "internal error" not in journal and "Main process exited" not in journal, journal

    def _oom_kills(self) -> int:
        return int(self.guest.run("grep '^oom_kill ' /proc/vmstat").stdout.split()[1])
