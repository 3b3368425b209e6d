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
from watchdogd.demo.stage import Stage, Unexpected, staged
from watchdogd.evidence.incidents import Incident
from watchdogd.host.sensors.host import Host

_ROOM_BYTES = 4096 * MIB  # ample, so that other programs on the host cannot upset the story
_PATIENCE_S = 20.0


def _say(text: str, indent: str = "   ") -> None:
    print(
        textwrap.fill(
            text, 100, initial_indent=indent, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
        ),
        flush=True,
    )


def _title(text: str) -> None:
    print(f"\n{text}", flush=True)


class Demo:
    def __init__(self, stage: Stage) -> None:
        self._stage, self._wait, self._expect = stage, stage.wait, stage.expect
        self._script = shutil.copy(Path(watchdogd.demo.__file__).with_name("workloads.py"), stage.folder / "jobs.py")
        self._neighbour, _ = self._start("server")

    def start_daemon(self) -> None:
        # A high reserve brings the edge into view, with no real shortage.
        available = Host(Path("/proc")).level().available
        room = min(_ROOM_BYTES, available * 3 // 4)
        flags = {"reserve": available - room, "memory-model": "unified", "orphan-grace": "2s"}
        status = self._stage.start_daemon(flags, '[warn]\nmargin = "100%"\n')
        if "probes" in status["missing"]:
            raise WatchdogError(f"the demo needs the probes. {status['missing']['probes']}")
        _say(
            f"The daemon is up, with {status['probes']['loader']}, and acts only on this demo's own processes.",
            "",
        )
        _say(
            f"Its reserve is set to leave GPU jobs {format_size(room)}, so nothing really runs out.",
            "",
        )

    def play(self) -> None:
        neighbour = self._neighbour

        _title("1. A worker asks for 400 GB in one call.")
        worker, said = self._start("greedy")
        self._expect("error 2" in said and worker.poll() is None, f"the call to be refused, but: {said}")
        self._tell(self._incident("refused", worker.pid), "400 * 10**9")
        _say(f"The worker is alive, and saw: {said}")

        _title("2. A training job leaks.")
        leaker, _ = self._start("leaky")
        size = self._wait("the leak to show", lambda: (n := self._gpu_bytes(leaker.pid)) >= 64 * MIB and n)
        _say(f"status attributes {format_size(size)} to PID {leaker.pid}, in pages that its RSS does not show.")
        self._tell(self._incident("warning", leaker.pid), "history.append")
        leaker.kill()
        leaker.wait()

        _title("3. A server is killed, and its engine lives on with the GPU.")
        launcher, said = self._start("vllm", "serve")
        engine = psutil.Process(int(said))
        self._wait("the engine to show", lambda: self._stage.process(engine.pid).get("command"))
        launcher.kill()
        _say(self._incident("orphan", engine.pid, "came back").story())
        self._expect(engine.status() == psutil.STATUS_ZOMBIE, "the orphan to have ended")

        _title("4. A healthy server ran beside them all along.")
        blamed = any(incident.pid == neighbour.pid for incident in readable(self._stage.state))
        untouched = neighbour.poll() is None and self._gpu_bytes(neighbour.pid) == 32 * MIB and not blamed
        self._expect(untouched, "the healthy server to be untouched")
        _say(f"PID {neighbour.pid} still has its {format_size(32 * MIB)}, and is in no incident.")

    def _start(self, *job: str) -> tuple["subprocess.Popen[str]", str]:
        command = [sys.executable, str(self._script), *job]
        child = subprocess.Popen(command, env=self._stage.env, stdout=subprocess.PIPE, text=True)
        assert child.stdout
        said = child.stdout.readline().strip()
        self._expect(bool(said), f"the job {job[0]!r} to start")
        return child, said

    def _gpu_bytes(self, pid: int) -> int:
        return int(self._stage.process(pid).get("gpu_bytes", 0))

    def _incident(self, kind: str, pid: int, outcome: str = "") -> Incident:
        def find() -> Incident | None:
            matching = (i for i in readable(self._stage.state) if (i.kind, i.pid) == (kind, pid))
            return next((incident for incident in matching if incident.action and outcome in incident.action), None)

        return self._wait(f"an incident of kind {kind!r}", find)

    def _tell(self, incident: Incident, guilty: str) -> None:
        _say(incident.story())
        line = incident.line
        lines = Path(self._script).read_text().splitlines()
        source = lines[line.line - 1].strip() if line and line.file == str(self._script) else ""
        self._expect(guilty in source, f"the guilty line to be named, but got {line}")
        if not (line and line.source):  # on a slow host it may not have been read in time
            _say(f"That line reads:  {source}")


def play() -> None:
    if os.geteuid():
        remedy = f"Run `sudo {shutil.which(sys.argv[0]) or watchdogd.NAME} demo`. It touches only its own processes."
        raise WatchdogError("the demo needs root, to load eBPF probes and to trace its own workers", remedy)
    _say("The GPU is simulated: a stand-in libcuda that takes real RAM, 1 GiB at most.", "")
    _say("The daemon, its eBPF probes and its signals are the real ones.", "")
    with staged("gpu-demo-", _PATIENCE_S, backing="ram") as stage:
        try:
            demo = Demo(stage)
            demo.start_daemon()
            demo.play()
        except Unexpected as expected:
            sys.stderr.write(stage.log)
            raise WatchdogError(f"the demo failed: it expected {expected}", "The daemon's log is above.") from None
    _title("All four happened as they should. Nothing is left running.")
