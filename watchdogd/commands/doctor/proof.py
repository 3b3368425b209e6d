"""Prove that the ledger and the gate work on the host's own driver, with an unprivileged worker.

The outcome is kept in the state folder. It holds for one kernel, one driver and one version of this program.
"""

import contextlib
import os
import re
from typing import NamedTuple

import msgspec

from watchdogd import NAME, __version__
from watchdogd.base import proc
from watchdogd.base.files import read_or_empty, write_atomically
from watchdogd.base.units import GIB, MIB, format_size
from watchdogd.commands.doctor.facts import Facts
from watchdogd.commands.doctor.findings import AS_ROOT, PROBES_OFF, Change, Figures, Finding, Sample, skip, warn
from watchdogd.commands.doctor.trial import Worker, count_refusals, private_settings, quote_daemon_log
from watchdogd.commands.doctor.verdict import REPORT_IT, verdict
from watchdogd.commands.doctor.worker import NO_LIBRARY, SUCCESS
from watchdogd.demo.cuda import OUT_OF_MEMORY
from watchdogd.demo.stage import ExpectationFailed, Stage, staged_on_host
from watchdogd.host.sensors import nvmap, nvml
from watchdogd.host.sensors.host import Host
from watchdogd.host.sensors.nvml import Device, Instance
from watchdogd.host.thresholds import Thresholds

# The block that is measured. The worker holds one block at a time, so a gate that fails costs no more than this.
_SAMPLE_BYTES = 128 * MIB
_SMALL_BYTES = 2 * MIB  # for calls that only have to work
# The limit is set this far above what the worker holds, and then the worker asks for well over that.
_ALLOWED_BYTES = 32 * MIB
_REFUSED_BYTES = 96 * MIB
# Ample for the driver's context, which is a few hundred MiB, and one sample.
_NEEDED_BYTES = GIB
_ROOM_BYTES = 2 * _NEEDED_BYTES  # as much again is left for the jobs that are running

_CUDA_ERROR_NO_DEVICE = 100
_CUDA_ERROR_NOT_SUPPORTED = 801
# Any other process of the worker's user could read its environment, so the rest of root's stays behind.
_PASSED_ENV_PREFIXES = ("LD_", "PYTHON", "GPU_WATCHDOGD_")
_MAPPED_LIBCUDA = re.compile(rb"/(libcuda\.so[.\d]*)( \(deleted\))?$", re.MULTILINE)
_RECORD_FILE = "proof.json"
_TRY_LATER = f"Run this again when `{NAME} status` shows more room."
_CHECK_DRIVER = "Check that nvidia-smi works, and that any user can run a CUDA program."


class _Aborted(Exception):
    """The proof can go no further, and has no verdict. The finding says why."""

    def __init__(self, finding: Finding) -> None:
        self.finding = finding


def prove(facts: Facts) -> Finding:
    """Run the proof and record its outcome. Call this in a process of its own, since it ends all its descendants."""
    if facts.config.loader == "none":
        return PROBES_OFF
    if os.geteuid() != 0:
        return skip("Only root can try the gate on the driver.", AS_ROOT)
    if facts.nvml.error and not facts.nvml.absent and not facts.uses_nvmap:
        return skip("NVML gives no answer, so the GPU may have no room for a test.", "See the nvml check.")

    figures = Figures()
    with staged_on_host("gpu-proof-", facts.deadline_s, facts.config.proc_root) as stage:
        try:
            _Proof(facts, stage, figures).run()
            finding = verdict(figures, facts.unified, facts.uses_nvmap)
            figures.passed = finding.status != "fail"
            _store_outcome(facts, figures.passed)
        except _Aborted as aborted:
            finding = aborted.finding
        except ExpectationFailed as expected:
            remedy = f"On a slow or busy host, raise --timeout. If it stays so: {REPORT_IT}"
            finding = warn(f"The test expected {expected}. {quote_daemon_log(stage)}", remedy)
    return msgspec.structs.replace(finding, figures=figures)


def prove_if_idle(facts: Facts) -> Finding:
    """Run the proof unless a process uses CUDA. A desktop's graphics do not count."""
    pids: set[int] = set()
    for device in facts.nvml.devices:
        pids.update(device.processes)
    if facts.daemon:
        pids.update(process["pid"] for process in facts.daemon["processes"])
    if any(_mapped_libcuda(pid) for pid in pids):
        return skip("A job is using the GPU.", _TRY_LATER)
    return prove(facts)


class _Setup(msgspec.Struct, frozen=True):
    kernel: str
    driver: str
    version: str


class _Record(msgspec.Struct, frozen=True):
    """The content of proof.json."""

    setup: _Setup
    proven: bool


def _current_setup(facts: Facts) -> _Setup:
    return _Setup(os.uname().release, facts.nvml.driver, __version__)


def _store_outcome(facts: Facts, proven: bool) -> None:
    record = _Record(_current_setup(facts), proven)
    # Only a daemon makes the state folder. An outcome that cannot be kept just means another proof.
    with contextlib.suppress(OSError):
        write_atomically(facts.config.state_dir / _RECORD_FILE, msgspec.json.encode(record))


def is_proven(facts: Facts) -> bool:
    """Say whether the last proof passed, and on the kernel, driver and version that run now."""
    stored = read_or_empty(facts.config.state_dir / _RECORD_FILE)
    try:
        record = msgspec.json.decode(stored, type=_Record)
    except (msgspec.DecodeError, ValueError):
        return False
    return record.proven and record.setup == _current_setup(facts)


class _Counters(NamedTuple):
    """One reading of every counter in which the worker's GPU memory could show."""

    ledger_bytes: int
    driver_bytes: int | None
    available_bytes: int
    usage: proc.Usage

    def since(self, before: "_Counters") -> Change:
        driver_change = None
        if self.driver_bytes is not None and before.driver_bytes is not None:
            driver_change = self.driver_bytes - before.driver_bytes
        return Change(
            ledger_bytes=self.ledger_bytes - before.ledger_bytes,
            nvml_bytes=driver_change,
            mem_available_bytes=before.available_bytes - self.available_bytes,
            rss_anon_bytes=self.usage.anonymous - before.usage.anonymous,
            rss_shmem_bytes=self.usage.shared - before.usage.shared,
            rss_file_bytes=self.usage.file - before.usage.file,
        )


class _Proof:
    """The steps of one proof, which fill in its figures."""

    def __init__(self, facts: Facts, stage: Stage, figures: Figures) -> None:
        self._facts = facts
        self._stage = stage
        self._figures = figures
        self._worker = Worker(stage, _worker_environment(facts, stage), "--unprivileged")

    def run(self) -> None:
        figures = self._figures
        self._create_context()
        kinds = self._warm_up()
        figures.context_bytes = self._driver_bytes()
        self._start_daemon()
        figures.counted = self._probes_count_allocations()
        if figures.counted:
            self._try_refusal()
        if figures.worked_after_refusal is False:
            return
        for kind in kinds:
            figures.samples[kind] = self._measure(kind)

    def _create_context(self) -> None:
        if self._worker.load_result == NO_LIBRARY:
            raise _Aborted(skip("There is no libcuda.so.1 to try the gate on.", "Install the driver."))
        self._figures.libcuda = _mapped_libcuda(self._worker.pid)

        code = self._worker.call("start")
        if code != SUCCESS:
            problem = "finds no GPU" if code == _CUDA_ERROR_NO_DEVICE else "does not start"
            raise _Aborted(skip(f"libcuda {problem}: cuInit gives error {code}.", _CHECK_DRIVER))
        lacking = _lacking_room(self._facts)
        if lacking:
            raise _Aborted(skip(f"To harm no job, the test needs {lacking}.", _TRY_LATER))
        code = self._worker.call("context")
        if code != SUCCESS:
            detail = f"The GPU gives no context (error {code}). A job may have it to itself."
            raise _Aborted(skip(detail, _CHECK_DRIVER))

    def _warm_up(self) -> list[str]:
        """Use each kind of memory once, and return the kinds that the driver supports.

        The first block of a kind makes the driver load more, which would otherwise be measured with the sample.
        """
        supported = []
        for kind in ("device", "pinned", "managed"):
            code = self._worker.call(kind, _SMALL_BYTES)
            if kind == "managed" and code == _CUDA_ERROR_NOT_SUPPORTED:  # as on most virtual GPUs
                continue
            if code != SUCCESS:
                raise _Aborted(_failed_call(kind, code))
            self._call("write")
            self._call("free")
            supported.append(kind)
        return supported

    def _start_daemon(self) -> None:
        model = "unified" if self._facts.unified else "discrete"
        status = self._stage.start_daemon({"memory-model": model}, private_settings(self._facts.config, None))
        for feature in ("probes", "returns"):
            if feature in status["missing"]:
                raise _Aborted(skip("There is no ledger to try on the driver.", status["missing"][feature]))
        self._figures.loader = status["probes"]["loader"]
        self._figures.gate_method = status["gate"]["method"]

    def _probes_count_allocations(self) -> bool:
        """Wait for the probes to see an allocation. They are attached to the worker alone, which takes a moment."""
        try:
            return self._stage.wait("the probes to count an allocation", self._is_one_allocation_counted)
        except ExpectationFailed:
            return self._is_one_allocation_counted()  # this raises again if the worker or the daemon was at fault

    def _is_one_allocation_counted(self) -> bool:
        before_bytes = self._ledger_bytes()
        self._call("device", _SMALL_BYTES)
        after_bytes = self._ledger_bytes()
        self._call("free")
        return after_bytes > before_bytes

    def _try_refusal(self) -> None:
        """Ask for more than a limit allows, and then check that the driver still serves a call that fits."""
        stage = self._stage
        worker = self._worker
        if self._figures.context_bytes:  # a limit counts the context too
            stage.wait("the daemon to count the context", lambda: stage.process(worker.pid).get("nvml_bytes"))
        held_bytes = stage.process(worker.pid).get("gpu_bytes", 0)
        self._set_limit(held_bytes + _ALLOWED_BYTES)

        code = self._allocate_under_limit(_REFUSED_BYTES)
        if code == SUCCESS:
            self._call("free")
        self._figures.result_past_limit = code
        self._figures.refused = code == OUT_OF_MEMORY
        if self._figures.refused:
            self._figures.worked_after_refusal = self._small_block_works()
        self._set_limit(None)

    def _small_block_works(self) -> bool:
        code = self._allocate_under_limit(_SMALL_BYTES)
        return code == SUCCESS and all(self._worker.call(operation) == SUCCESS for operation in ("write", "free"))

    def _allocate_under_limit(self, size: int) -> int:
        """Return a call's result. A lack of memory that is not our gate's doing says nothing of the gate."""
        refusals_before = count_refusals(self._stage)
        code = self._worker.call("device", size)
        if code == OUT_OF_MEMORY and count_refusals(self._stage) == refusals_before:
            raise _Aborted(_failed_call("device", code))
        return code

    def _set_limit(self, limit_bytes: int | None) -> None:
        def is_in_force() -> bool:
            room = self._stage.status().get("room")  # the status is empty while the daemon does not answer
            return room is not None and room["process_limit_bytes"] == limit_bytes

        self._stage.configure(private_settings(self._facts.config, limit_bytes))
        self._stage.wait("the daemon to change its limit", is_in_force)

    def _measure(self, kind: str) -> Sample:
        """Allocate, write and free one block of this kind, and note how each counter changes."""
        before = self._read_counters()
        self._call(kind, _SAMPLE_BYTES)
        self._call("write")
        written = self._read_counters()
        self._call("free")
        freed = self._read_counters()
        return Sample(_SAMPLE_BYTES, written.since(before), freed.since(before))

    def _read_counters(self) -> _Counters:
        meminfo = Host(self._facts.config.proc_root).meminfo()  # first, since asking NVML takes memory
        usage = proc.usage(self._worker.pid)
        if not usage:
            raise ExpectationFailed("the worker to be running")
        return _Counters(self._ledger_bytes(), self._driver_bytes(), meminfo["MemAvailable"], usage)

    def _ledger_bytes(self) -> int:
        """Add up what the probes have counted for the worker. The kind "other" comes from NVML, and is left out."""
        status = self._stage.wait("the private daemon to answer", self._stage.status)
        for process in status["processes"]:
            if process["pid"] == self._worker.pid:
                kinds: dict[str, int] = process["kinds"]
                return sum(size for kind, size in kinds.items() if kind != "other")
        return 0

    def _driver_bytes(self) -> int | None:
        """Ask the driver afresh what the worker holds."""
        if self._facts.uses_nvmap:
            return nvmap.read(self._facts.sys_root).sizes.get(self._worker.pid)
        for device in nvml.read_once(self._facts.deadline_s).devices:
            size = device.processes.get(self._worker.pid)
            if size is not None:
                return size
        return None

    def _call(self, operation: str, size: int = 0) -> None:
        """Make a call that the proof cannot go on without."""
        code = self._worker.call(operation, size)
        if code != SUCCESS:
            raise _Aborted(_failed_call(operation, code))


def _failed_call(operation: str, code: int) -> Finding:
    if code == OUT_OF_MEMORY:
        return skip("The driver, or another daemon's gate, had no memory for the test.", _TRY_LATER)
    return warn(f"The driver failed the test's `{operation}` call with error {code}.", REPORT_IT)


def _worker_environment(facts: Facts, stage: Stage) -> dict[str, str]:
    env = {name: value for name, value in stage.env.items() if name.startswith(_PASSED_ENV_PREFIXES)}
    env["CUDA_CACHE_DISABLE"] = "1"
    # No MPS daemon listens there. The host's would make its clients wait while it changed servers for our user.
    env["CUDA_MPS_PIPE_DIRECTORY"] = str(stage.folder)
    gpu = _emptiest_gpu(facts)
    if gpu:
        env["CUDA_VISIBLE_DEVICES"] = gpu.uuid
    return env


def _mapped_libcuda(pid: int) -> str | None:
    """Name the libcuda file that the process has mapped."""
    match = _MAPPED_LIBCUDA.search(read_or_empty(f"/proc/{pid}/maps"))
    if not match:
        return None
    return match[1].decode()


def _free_bytes(gpu: Device | Instance) -> int:
    return (gpu.total_bytes or 0) - (gpu.used_bytes or 0)


def _emptiest_gpu(facts: Facts) -> Device | Instance | None:
    """Choose among the GPUs, or MIG devices, that have memory of their own."""
    gpus: list[Device | Instance] = []
    for device in facts.nvml.devices:
        if device.instances:
            gpus.extend(device.instances)
        else:
            gpus.append(device)
    with_memory = [gpu for gpu in gpus if gpu.total_bytes]
    return max(with_memory, key=_free_bytes, default=None)


def _lacking_room(facts: Facts) -> str | None:
    """Name the room that the proof lacks to run without setting off the service or squeezing a job."""
    host = Host(facts.config.proc_root)
    host.unified = facts.unified
    warn_bytes = Thresholds.of(facts.config, host.total, facts.unified).warn_bytes
    if host.level().available - warn_bytes < _ROOM_BYTES:
        return f"{format_size(_ROOM_BYTES)} of RAM above the level at which the daemon warns"
    if not facts.unified:
        gpu = _emptiest_gpu(facts)
        if not gpu or _free_bytes(gpu) < _ROOM_BYTES:
            return f"a GPU on which NVML shows {format_size(_ROOM_BYTES)} free"
    if facts.daemon_would_refuse(_NEEDED_BYTES):
        return f"{format_size(_NEEDED_BYTES)} within the running daemon's limits"
    return None
