"""The checks, in the order that they are shown."""

from collections.abc import Callable, Iterator
from functools import partial

from watchdogd.commands.doctor import gpu, host, kernel, service
from watchdogd.commands.doctor.facts import Facts
from watchdogd.commands.doctor.findings import Finding, fail
from watchdogd.commands.doctor.isolation import Isolated
from watchdogd.commands.doctor.proof import prove
from watchdogd.commands.doctor.self_test import self_test

CHECKS: dict[str, Callable[[Facts], Finding]] = {
    "config": service.settings,
    "daemon": service.daemon,
    "memory": gpu.memory,
    "cma": host.cma,
    "probes": kernel.probes,
    "gate": kernel.gate,
    "libraries": gpu.libraries,
    "nvml": gpu.nvml,
    "psi": kernel.psi,
    "ptrace": kernel.ptrace,
    "lockdown": kernel.lockdown,
    "watchdog": host.hardware_watchdog,
    "pools": gpu.pools,
    "swap": host.swap,
    "stacks": service.stacks,
    "shims": service.shims,
    "rivals": host.rivals,
}
# Longer than their own waits, which can say what was late.
_SELF_TEST_DEADLINES = 3
_PROOF_DEADLINES = 4


def examine(facts: Facts) -> Iterator[tuple[str, Finding]]:
    running = {name: Isolated(partial(check, facts), facts.deadline_s) for name, check in CHECKS.items()}
    for name, check in running.items():
        yield name, check.finding()
    yield "self-test", Isolated(partial(self_test, facts), _SELF_TEST_DEADLINES * facts.deadline_s).finding(late=fail)
    yield "driver", examine_driver(facts, prove)


def examine_driver(facts: Facts, proof: Callable[[Facts], Finding]) -> Finding:
    """Run the proof on the host's own driver, in a child that has a deadline."""
    return Isolated(partial(proof, facts), _PROOF_DEADLINES * facts.deadline_s).finding()
