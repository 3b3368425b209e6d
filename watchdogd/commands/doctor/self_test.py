"""The ledger and the gate at work, in a private daemon over a stand-in libcuda that takes no memory."""

import contextlib
import os
import time

from watchdogd import NAME
from watchdogd.base.errors import WatchdogError
from watchdogd.base.units import GIB, MIB, format_size
from watchdogd.commands.doctor.facts import Facts
from watchdogd.commands.doctor.findings import Finding, fail, ok, skip
from watchdogd.commands.doctor.kernel import AS_ROOT, PROBES_OFF
from watchdogd.commands.doctor.rehearsal import SUCCESS, Worker, last_words, private_settings, refusals
from watchdogd.demo.cuda import OUT_OF_MEMORY
from watchdogd.demo.stage import Stage, Unexpected, staged
from watchdogd.protocol.control import ask_status

_BLOCK_BYTES = 2 * MIB
_LIMIT_BYTES = 3 * MIB
_DISCOVERY_S = 3.0
_NO_ROOM = skip(
    f"Another daemon's gate has no room for the test's {format_size(2 * _BLOCK_BYTES)}.",
    f"The host or this user has no GPU memory left: see `{NAME} status`. Run this again when there is some.",
)


def _await_discovery(facts: Facts, stage: Stage) -> None:
    """Waits until a running daemon gates the stand-in too, or it might refuse a later call and not the first."""
    end = time.monotonic() + _DISCOVERY_S
    with contextlib.suppress(WatchdogError):
        while facts.daemon and facts.daemon["gate"]["armed"] and time.monotonic() < end:
            probed = ask_status(facts.config.runtime_dir, _DISCOVERY_S)["probes"]["libraries"]
            if any(stage.folder.name in path for path in probed):
                return
            time.sleep(0.05)


def _play(facts: Facts, stage: Stage) -> Finding:
    status = stage.start_daemon({}, private_settings(facts.config, _LIMIT_BYTES))
    if problem := status["missing"].get("probes"):
        return fail("A private daemon could not load the probes.", problem)
    if "returns" in status["missing"]:
        return skip("This kernel gives no ledger to test.", status["missing"]["returns"])
    worker = Worker(stage, stage.env)
    stage.expect(
        worker.loaded == SUCCESS and worker.call("context") == SUCCESS, "a worker to load the stand-in libcuda"
    )
    _await_discovery(facts, stage)

    def counted(size: int) -> None:
        stage.wait(
            f"the ledger to show {format_size(size)}", lambda: stage.process(worker.pid).get("gpu_bytes") == size
        )

    first = worker.call("device", _BLOCK_BYTES)
    if first == OUT_OF_MEMORY and not refusals(stage):
        return _NO_ROOM
    stage.expect(first == SUCCESS, "a call within the limit to succeed")
    counted(_BLOCK_BYTES)
    stage.expect(worker.call("device", _BLOCK_BYTES) == OUT_OF_MEMORY, "a call past the limit to be refused")
    stage.expect(refusals(stage) == 1, "the refusal to be the private daemon's")
    stage.expect(worker.call("free") == SUCCESS, "the worker to carry on after the refusal")
    counted(0)
    return ok(
        f"On a simulated GPU, the ledger followed {format_size(_BLOCK_BYTES)} in and out, and the gate refused a call "
        f"past a limit of {format_size(_LIMIT_BYTES)}."
    )


def self_test(facts: Facts) -> Finding:
    """Ends every descendant of the calling process."""
    if facts.config.loader == "none":
        return PROBES_OFF
    if os.geteuid():
        return skip("Only root can run it.", AS_ROOT)
    if facts.daemon_would_refuse(2 * _BLOCK_BYTES):
        return _NO_ROOM  # to admit the calls it might drop caches, or end an orphan early
    # The host is simulated too, so that a real shortage neither fails the test nor sets this daemon off.
    with staged("gpu-doctor-", facts.deadline_s, backing="none", host_total=64 * GIB) as stage:
        try:
            return _play(facts, stage)
        except Unexpected as expected:
            return fail(
                f"It expected {expected}. {last_words(stage)}",
                "See to any failure above. On a slow host, raise --timeout. "
                f"If {stage.folder.parent} is mounted noexec, set TMPDIR to another folder.",
            )
