"""The ledger and the gate at work on the host's own driver: an unprivileged worker under a private daemon."""

import os
import re
from pathlib import Path

import msgspec

from watchdogd import NAME
from watchdogd.base.units import GIB, MIB, format_size
from watchdogd.commands.doctor import record
from watchdogd.commands.doctor.counters import ledger_bytes, listed_bytes, read_counters
from watchdogd.commands.doctor.facts import Facts
from watchdogd.commands.doctor.figures import Figures, Sample
from watchdogd.commands.doctor.findings import Finding, skip, warn
from watchdogd.commands.doctor.kernel import AS_ROOT, PROBES_OFF
from watchdogd.commands.doctor.rehearsal import SUCCESS, Worker, last_words, private_settings, refusals
from watchdogd.commands.doctor.subject import NO_LIBRARY
from watchdogd.commands.doctor.verdict import REPORT_IT, verdict
from watchdogd.demo.cuda import OUT_OF_MEMORY
from watchdogd.demo.stage import Stage, Unexpected, staged_on_host
from watchdogd.host.sensors.host import Host
from watchdogd.host.sensors.nvml import Device, Instance
from watchdogd.host.thresholds import Thresholds

# The worker holds one block at a time, so a gate that fails costs no more than a sample.
_SAMPLE_BYTES = 128 * MIB
_SMALL_BYTES = 2 * MIB
_ALLOWED_BYTES = 32 * MIB
_REFUSED_BYTES = 96 * MIB
# Ample for the driver's context and one sample. As much again is left for the jobs that are running.
_NEEDED_BYTES = GIB
_ROOM_BYTES = 2 * _NEEDED_BYTES
_NO_DEVICE = 100
_NOT_SUPPORTED = 801
# Any other process of the worker's user could read its environment, so the rest of root's stays behind.
_PASSED_ON = ("LD_", "PYTHON", "GPU_WATCHDOGD_")
_LIBCUDA = re.compile(r"/(libcuda\.so[.\d]*)( \(deleted\))?$", re.MULTILINE)
_LATER = f"Run this again when `{NAME} status` shows more room."
_CHECK_DRIVER = "Check that nvidia-smi works, and that any user can run a CUDA program."


class _Ended(Exception):
    """The proof can go no further."""

    def __init__(self, finding: Finding) -> None:
        self.finding = finding


def prove(facts: Facts) -> Finding:
    """Try the gate on the host's driver, and record the outcome. Ends every descendant of the calling process."""
    if facts.config.loader == "none":
        return PROBES_OFF
    if os.geteuid():
        return skip("Only root can try the gate on the driver.", AS_ROOT)
    if facts.nvml.error and not facts.nvml.absent and not facts.by_nvmap:
        return skip("NVML gives no answer, so the GPU may have no room for a test.", "See the nvml check.")
    figures = Figures()
    with staged_on_host("gpu-proof-", facts.deadline_s, facts.config.proc_root) as stage:
        try:
            _Proof(facts, stage, figures).run()
            finding = verdict(figures, facts.unified, facts.by_nvmap)
            figures.passed = finding.status != "fail"
            record.store(facts, figures.passed)
        except _Ended as ended:
            finding = ended.finding
        except Unexpected as expected:
            remedy = f"On a slow or busy host, raise --timeout. If it stays so: {REPORT_IT}"
            finding = warn(f"The test expected {expected}. {last_words(stage)}", remedy)
    return msgspec.structs.replace(finding, figures=figures)


def prove_if_idle(facts: Facts) -> Finding:
    """Run the proof unless a process uses CUDA. A desktop's graphics do not count."""
    pids = {pid for device in facts.nvml.devices for pid in device.processes}
    if facts.daemon:
        pids |= {process["pid"] for process in facts.daemon["processes"]}
    if any(map(_libcuda_of, pids)):
        return skip("A job is using the GPU.", _LATER)
    return prove(facts)


def _libcuda_of(pid: int) -> str | None:
    """Name the libcuda file that the process has mapped."""
    try:
        mapped = _LIBCUDA.search(Path(f"/proc/{pid}/maps").read_text(errors="replace"))
    except OSError:
        return None
    return mapped[1] if mapped else None


def _free_bytes(gpu: Device | Instance) -> int:
    return (gpu.total_bytes or 0) - (gpu.used_bytes or 0)


def _emptiest_gpu(facts: Facts) -> Device | Instance | None:
    """Choose among the GPUs, or MIG devices, that have memory of their own."""
    parts: list[Device | Instance] = []
    for device in facts.nvml.devices:
        parts += device.instances or [device]
    return max((part for part in parts if part.total_bytes), key=_free_bytes, default=None)


def _shortage(facts: Facts) -> str | None:
    """Say what room is lacking to run without setting off the service or squeezing a job."""
    host = Host(facts.config.proc_root)
    host.unified = facts.unified
    warn_bytes = Thresholds.of(facts.config, host.total, facts.unified).warn_bytes
    if host.level().available - warn_bytes < _ROOM_BYTES:
        return f"{format_size(_ROOM_BYTES)} of RAM above the level at which the daemon warns"
    gpu = _emptiest_gpu(facts)
    if not facts.unified and (not gpu or _free_bytes(gpu) < _ROOM_BYTES):
        return f"a GPU on which NVML shows {format_size(_ROOM_BYTES)} free"
    if facts.daemon_would_refuse(_NEEDED_BYTES):
        return f"{format_size(_NEEDED_BYTES)} within the running daemon's limits"
    return None


class _Proof:
    def __init__(self, facts: Facts, stage: Stage, figures: Figures) -> None:
        self._facts = facts
        self._stage = stage
        self._figures = figures
        self._kinds: list[str] = []
        env = {name: value for name, value in stage.env.items() if name.startswith(_PASSED_ON)}
        env["CUDA_CACHE_DISABLE"] = "1"
        # No MPS daemon listens there. The host's would make its clients wait while it changed servers for our user.
        env["CUDA_MPS_PIPE_DIRECTORY"] = str(stage.folder)
        if gpu := _emptiest_gpu(facts):
            env["CUDA_VISIBLE_DEVICES"] = gpu.uuid
        self._worker = Worker(stage, env, "--unprivileged")

    def run(self) -> None:
        figures = self._figures
        self._start_driver()
        self._start_daemon()
        figures.counted = self._probes_count()
        if figures.counted:
            self._try_refusal()
        if figures.worked_after_refusal is False:
            return
        for kind in self._kinds:
            figures.samples[kind] = self._sample(kind)

    def _start_driver(self) -> None:
        worker = self._worker
        if worker.loaded == NO_LIBRARY:
            raise _Ended(skip("There is no libcuda.so.1 to try the gate on.", "Install the driver."))
        self._figures.libcuda = _libcuda_of(worker.pid)
        if code := worker.call("start"):
            problem = "finds no GPU" if code == _NO_DEVICE else "does not start"
            raise _Ended(skip(f"libcuda {problem}: cuInit gives error {code}.", _CHECK_DRIVER))
        if lacking := _shortage(self._facts):
            raise _Ended(skip(f"To harm no job, the test needs {lacking}.", _LATER))
        if code := worker.call("context"):
            raise _Ended(skip(f"The GPU gives no context (error {code}). A job may have it to itself.", _CHECK_DRIVER))
        # The first of each kind makes the driver load more, which would otherwise be measured with it.
        for kind in ("device", "pinned", "managed"):
            code = worker.call(kind, _SMALL_BYTES)
            if kind == "managed" and code == _NOT_SUPPORTED:  # as on most virtual GPUs
                continue
            if code:
                raise self._failure(kind, code)
            self._call("write")
            self._call("free")
            self._kinds.append(kind)
        self._figures.context_bytes = listed_bytes(self._facts, worker.pid)

    def _start_daemon(self) -> None:
        flags = {"memory-model": "unified" if self._facts.unified else "discrete"}
        status = self._stage.start_daemon(flags, private_settings(self._facts.config, None))
        for feature in ("probes", "returns"):
            if problem := status["missing"].get(feature):
                raise _Ended(skip("There is no ledger to try on the driver.", problem))
        self._figures.loader = status["probes"]["loader"]
        self._figures.gate_method = status["gate"]["method"]

    def _probes_count(self) -> bool:
        """Wait for the probes to see an allocation. They are attached to the worker alone, which takes a moment."""

        def counts_one() -> bool:
            before = ledger_bytes(self._stage, self._worker.pid)
            self._call("device", _SMALL_BYTES)
            held = ledger_bytes(self._stage, self._worker.pid)
            self._call("free")
            return held > before

        try:
            return self._stage.wait("the probes to count an allocation", counts_one)
        except Unexpected:
            return counts_one()  # this raises again if the worker or the daemon was at fault

    def _try_refusal(self) -> None:
        stage = self._stage
        worker = self._worker
        if self._figures.context_bytes:  # a limit counts it too
            stage.wait("the daemon to count the context", lambda: stage.process(worker.pid).get("nvml_bytes"))
        self._set_limit(stage.process(worker.pid).get("gpu_bytes", 0) + _ALLOWED_BYTES)
        code = worker.call("device", _REFUSED_BYTES)
        if code == SUCCESS:
            self._call("free")
        elif not refusals(stage):
            raise self._failure("device", code)
        self._figures.refused = code == OUT_OF_MEMORY
        if self._figures.refused:
            orders = ("device", "write", "free")
            self._figures.worked_after_refusal = all(worker.call(order, _SMALL_BYTES) == SUCCESS for order in orders)
        self._set_limit(None)

    def _set_limit(self, limit_bytes: int | None) -> None:
        def in_force() -> bool:
            room = self._stage.status().get("room")
            return room is not None and room["process_limit_bytes"] == limit_bytes

        self._stage.configure(private_settings(self._facts.config, limit_bytes))
        self._stage.wait("the daemon to change its limit", in_force)

    def _sample(self, kind: str) -> Sample:
        before = read_counters(self._facts, self._stage, self._worker.pid)
        self._call(kind, _SAMPLE_BYTES)
        self._call("write")
        written = read_counters(self._facts, self._stage, self._worker.pid)
        self._call("free")
        freed = read_counters(self._facts, self._stage, self._worker.pid)
        return Sample(_SAMPLE_BYTES, written.since(before), freed.since(before))

    def _call(self, order: str, size: int = 0) -> None:
        if code := self._worker.call(order, size):
            raise self._failure(order, code)

    @staticmethod
    def _failure(order: str, code: int) -> _Ended:
        if code == OUT_OF_MEMORY:
            return _Ended(skip("The driver, or another daemon's gate, had no memory for the test.", _LATER))
        return _Ended(warn(f"The driver failed the test's `{order}` call with error {code}.", REPORT_IT))
