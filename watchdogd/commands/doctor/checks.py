"""List the checks, and run each in a child process that has a deadline."""

import os
import select
import signal
import time
from collections.abc import Callable, Iterator

import msgspec

from watchdogd import NAME
from watchdogd.base.errors import WatchdogError
from watchdogd.commands.doctor import gpu, host, kernel, proof, service
from watchdogd.commands.doctor.facts import Facts, gather
from watchdogd.commands.doctor.findings import Finding, fail, warn
from watchdogd.commands.doctor.self_test import self_test
from watchdogd.config import Config

Check = Callable[[Facts], Finding]

# In the order that they are shown.
CHECKS: dict[str, Check] = {
    "config": service.check_config,
    "daemon": service.check_daemon,
    "memory": gpu.check_memory_model,
    "cma": host.check_cma,
    "probes": kernel.check_probes,
    "gate": kernel.check_gate,
    "libraries": gpu.check_libraries,
    "nvml": gpu.check_nvml,
    "psi": kernel.check_psi,
    "ptrace": kernel.check_ptrace,
    "lockdown": kernel.check_lockdown,
    "watchdog": host.check_hardware_watchdog,
    "pools": gpu.check_pools,
    "swap": host.check_swap,
    "stacks": service.check_stacks,
    "shims": service.check_shims,
    "rivals": host.check_other_oom_killers,
}
# The two trials get several times a check's deadline, so that their own waits end first and can say what was late.
_SELF_TEST_DEADLINE_FACTOR = 3
_PROOF_DEADLINE_FACTOR = 4
_AFTER_INSTALL_DEADLINE_S = 15.0  # as doctor's own default
_READ_BYTES = 65536  # a pipe's capacity
_SEE_DMESG = "Check the kernel's log (dmesg), and report this if the cause is not there."


def examine(facts: Facts) -> Iterator[tuple[str, Finding]]:
    """Yield each check's name and finding. The plain checks run together, and then the two trials in turn."""
    running = {name: _CheckProcess(check, facts, facts.deadline_s) for name, check in CHECKS.items()}
    for name, process in running.items():
        yield name, process.wait()

    process = _CheckProcess(self_test, facts, _SELF_TEST_DEADLINE_FACTOR * facts.deadline_s)
    yield "self-test", process.wait(timeout_fails=True)

    process = _CheckProcess(proof.prove, facts, _PROOF_DEADLINE_FACTOR * facts.deadline_s)
    yield "driver", process.wait()


def prove_after_install(config: Config) -> str:
    """Run the proof if no job uses the GPU, and say whether the gate is proven. The outcome never fails an install."""
    proven = "The gate has been proven on this host's kernel and driver."
    not_proven = "The gate has not been proven on this host."
    doctor = f"`sudo {NAME} doctor`"
    try:
        facts = gather(config, None, _AFTER_INSTALL_DEADLINE_S)
        process = _CheckProcess(proof.prove_if_idle, facts, _PROOF_DEADLINE_FACTOR * facts.deadline_s)
        finding = process.wait()
    except (WatchdogError, OSError) as error:
        return f"{not_proven} The test did not start: {error}. Run {doctor}."
    if not proof.is_proven(facts):
        return f"{not_proven} {finding.detail} Run {doctor}."
    if finding.status in ("ok", "skip"):
        return proven
    return f"{proven} {doctor} has something to look at."


class _CheckProcess:
    """A check in a forked child, which starts at once.

    A thread would not do: one that is stuck in the driver keeps its process from ending.
    """

    def __init__(self, check: Check, facts: Facts, deadline_s: float) -> None:
        self._deadline_s = deadline_s
        self._end = time.monotonic() + deadline_s
        self._reader, writer = os.pipe()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                _run_in_child(check, facts, writer)
            finally:
                os._exit(0)
        os.close(writer)

    def wait(self, timeout_fails: bool = False) -> Finding:
        """Return the check's finding. At the deadline, end the child and return a warning or a failure."""
        answer = self._read_answer()
        if answer:
            return msgspec.json.decode(answer, type=Finding)
        if answer is not None:
            return fail("The check ended without an answer.", _SEE_DMESG)

        os.kill(self._pid, signal.SIGTERM)  # the child is never reaped, so the PID is still its own
        detail = f"No answer in {self._deadline_s:g} s."
        remedy = "The driver or the host may be stuck: check the kernel's log (dmesg). On a slow host, raise --timeout."
        if timeout_fails:
            return fail(detail, remedy)
        return warn(detail, remedy)

    def _read_answer(self) -> bytes | None:
        """Read all that the child writes, or return None if the deadline comes first."""
        answer = b""
        with open(self._reader, "rb", buffering=0) as pipe:
            while True:
                left_s = max(0, self._end - time.monotonic())
                readable, _, _ = select.select([pipe], [], [], left_s)
                if not readable:
                    return None
                chunk = pipe.read(_READ_BYTES)
                if not chunk:
                    return answer
                answer += chunk


def _run_in_child(check: Check, facts: Facts, writer: int) -> None:
    # Let go of the standard streams, or a stuck child would hold open the pipe that doctor's caller reads.
    null = os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1, 2):
        os.dup2(null, fd)
    try:
        finding = check(facts)
    except Exception as error:
        cause = str(error).encode(errors="backslashreplace").decode()  # JSON cannot hold a name that is not UTF-8
        finding = fail(f"The check itself failed: {cause}.", _SEE_DMESG)
    with open(writer, "wb") as pipe:
        pipe.write(msgspec.json.encode(finding))
