"""The demo: the real daemon, probes and signals, over the simulated GPU."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil

import watchdogd
import watchdogd.demo
from watchdogd.base.errors import WatchdogError
from watchdogd.base.units import MIB, format_size
from watchdogd.commands.incidents import readable
from watchdogd.demo.stage import ExpectationFailed, Stage, staged
from watchdogd.evidence.incidents import Incident
from watchdogd.evidence.wording import layout
from watchdogd.host.sensors.host import Host

_ROOM_BYTES = 4096 * MIB  # Ample, so that other programs on the host cannot upset the story.
_MAX_ROOM_FRACTION = 0.75  # Of the available memory, on a host that has less than that to spare.
_SERVER_BYTES = 32 * MIB  # What the job "server" allocates.
_VISIBLE_LEAK_BYTES = 64 * MIB  # Eight of the leaking job's steps.
_PATIENCE_S = 20.0  # For each thing that must happen.
_COLUMNS = 100
# The jobs share the demo's stderr, where a notice would repeat the incident that the demo prints.
_SETTINGS = 'warn.margin = "100%"\nnotices.enabled = false\n'


def _say(text: str, indent: str = "   ") -> None:
    paragraph = textwrap.fill(
        text, _COLUMNS, initial_indent=indent, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
    print(paragraph, flush=True)


def _print_incident(incident: Incident) -> None:
    """Print an incident as `show` does. Its rows are not wrapped, so that a path stays whole."""
    print(textwrap.indent(layout.for_terminal(incident), "   "), flush=True)


def _title(text: str) -> None:
    print(f"\n{text}", flush=True)


class Demo:
    """Four scenes. Each checks what it says, and raises ExpectationFailed if that did not happen."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        # The daemon names a job's own line, never one inside this package.
        self._script = stage.folder / "jobs.py"
        shutil.copy(Path(watchdogd.demo.__file__).with_name("workloads.py"), self._script)

    def play(self) -> None:
        server, _ = self._start_job("server")
        self._start_daemon()
        self._show_refusal()
        self._show_leak()
        self._show_orphan()
        self._show_bystander(server)

    def _start_daemon(self) -> None:
        # A high reserve makes the daemon act as if memory were short, though it is not.
        available = Host(Path("/proc")).level().available
        room = min(_ROOM_BYTES, int(available * _MAX_ROOM_FRACTION))
        flags = {"reserve": available - room, "memory-model": "unified", "orphan-grace": "2s"}
        status = self._stage.start_daemon(flags, _SETTINGS)
        if "probes" in status["missing"]:
            raise WatchdogError(f"the demo needs the probes. {status['missing']['probes']}")
        loader = status["probes"]["loader"]
        _say(f"The daemon is up, with {loader}, and acts only on this demo's own processes.", indent="")
        _say(f"Its reserve is set to leave GPU jobs {format_size(room)}, so nothing really runs out.", indent="")

    def _show_refusal(self) -> None:
        _title("1. A worker asks for 400 GB in one call.")
        worker, output = self._start_job("greedy")
        refused_but_alive = "error 2" in output and worker.poll() is None
        self._stage.expect(refused_but_alive, f"the call to be refused, but: {output}")
        incident = self._wait_for_incident("refused", worker.pid)
        self._tell(incident, guilty_code="400 * 10**9")
        _say(f"The worker is alive, and saw: {output}")

    def _show_leak(self) -> None:
        _title("2. A training job leaks.")
        leaker, _ = self._start_job("leaky")
        self._stage.wait("the leak to show", lambda: self._gpu_bytes(leaker.pid) >= _VISIBLE_LEAK_BYTES)
        size = format_size(self._gpu_bytes(leaker.pid))
        _say(f"status attributes {size} to PID {leaker.pid}, in pages that its RSS does not show.")
        incident = self._wait_for_incident("warning", leaker.pid)
        self._tell(incident, guilty_code="history.append")
        leaker.kill()
        leaker.wait()

    def _show_orphan(self) -> None:
        _title("3. A server is killed, and its engine lives on with the GPU.")
        launcher, engine_pid = self._start_job("vllm", "serve")
        engine = psutil.Process(int(engine_pid))
        self._stage.wait("the engine to show", lambda: self._stage.process(engine.pid).get("command"))
        launcher.kill()
        incident = self._wait_for_incident("orphan", engine.pid, detail="returned_bytes")
        _print_incident(incident)
        self._stage.expect(engine.status() == psutil.STATUS_ZOMBIE, "the orphan to have ended")

    def _show_bystander(self, server: "subprocess.Popen[str]") -> None:
        _title("4. A healthy server ran beside them all along.")
        blamed = any(incident.pid == server.pid for incident in readable(self._stage.state))
        untouched = server.poll() is None and self._gpu_bytes(server.pid) == _SERVER_BYTES
        self._stage.expect(untouched and not blamed, "the healthy server to be untouched")
        _say(f"PID {server.pid} still has its {format_size(_SERVER_BYTES)}, and is in no incident.")

    def _start_job(self, name: str, *arguments: str) -> tuple["subprocess.Popen[str]", str]:
        """Start one of the jobs in workloads.py, and return it with the first line that it prints."""
        command = [sys.executable, str(self._script), name, *arguments]
        job = subprocess.Popen(command, env=self._stage.env, stdout=subprocess.PIPE, text=True)
        assert job.stdout
        first_line = job.stdout.readline().strip()
        self._stage.expect(bool(first_line), f"the job {name!r} to start")
        return job, first_line

    def _gpu_bytes(self, pid: int) -> int:
        return int(self._stage.process(pid).get("gpu_bytes", 0))

    def _wait_for_incident(self, kind: str, pid: int, detail: str = "") -> Incident:
        """Wait for a process's incident of this kind to have an outcome, and that key in its details."""

        def find() -> Incident | None:
            for incident in readable(self._stage.state):
                if incident.kind != kind or incident.pid != pid or not incident.action:
                    continue
                if not detail or detail in incident.details:
                    return incident
            return None

        return self._stage.wait(f"an incident of kind {kind!r}", find)

    def _tell(self, incident: Incident, guilty_code: str) -> None:
        """Print an incident, and check that the line which it names contains `guilty_code`."""
        _print_incident(incident)
        line = incident.line
        source = ""
        if line and line.file == str(self._script):
            script_lines = self._script.read_text().splitlines()
            source = script_lines[line.line - 1].strip()
        self._stage.expect(guilty_code in source, f"the guilty line to be named, but got {line}")
        if line and not line.source:  # On a slow host the daemon may not have read the line in time.
            _say(f"That line reads:  {source}")


def play() -> None:
    if os.geteuid() != 0:
        program = shutil.which(sys.argv[0]) or watchdogd.NAME
        remedy = f"Run `sudo {program} demo`. It touches only its own processes."
        raise WatchdogError("the demo needs root, to load eBPF probes and to trace its own workers", remedy)
    _say("The GPU is simulated: a stand-in libcuda that takes real RAM, 1 GiB at most.", indent="")
    _say("The daemon, its eBPF probes and its signals are the real ones.", indent="")
    with staged("gpu-demo-", _PATIENCE_S, backing="ram") as stage:
        try:
            Demo(stage).play()
        except ExpectationFailed as expected:
            sys.stderr.write(stage.log)
            raise WatchdogError(f"the demo failed: it expected {expected}", "The daemon's log is above.") from None
    _title("All four happened as they should. Nothing is left running.")
