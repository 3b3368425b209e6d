"""Checks of what the kernel allows."""

import os
import re

from watchdogd.base import proc
from watchdogd.base.errors import WatchdogError
from watchdogd.base.files import read_or_empty
from watchdogd.commands.doctor.facts import Facts
from watchdogd.commands.doctor.findings import AS_ROOT, PROBES_OFF, Finding, fail, ok, skip, warn
from watchdogd.host.sensors.host import Host
from watchdogd.kernel.canary import return_probes_are_safe
from watchdogd.kernel.ledger import Ledger

_CAP_SYS_PTRACE = 19  # from linux/capability.h
_YAMA_NO_ATTACH = 3  # the scope at which not even root may trace
_LEDGER_ENTRIES = 16  # the ledger is only loaded, and never filled


def check_probes(facts: Facts) -> Finding:
    """Check that the probes load. A running daemon's answer comes first, since it may have other rights than we do."""
    if "probes" in facts.missing:
        return fail("The daemon has no probes.", facts.missing["probes"])
    if "returns" in facts.missing:
        return warn("The daemon has no return probes.", facts.missing["returns"])
    if facts.daemon and facts.daemon["probes"]["loader"]:
        return ok(f"The daemon has loaded them with {facts.daemon['probes']['loader']}.")
    if facts.config.loader == "none":
        return PROBES_OFF
    if os.geteuid() != 0:
        return skip("Only root can try to load them.", AS_ROOT)

    linux = f"Linux {os.uname().release}"
    try:
        ledger = _load_probes(facts)
    except WatchdogError as error:
        return fail("The probes do not load, so there is no ledger and no gate.", f"On {linux}, {error}")
    if not return_probes_are_safe(ledger.programs):
        detail = "The probes load, but return probes crash processes under seccomp here, so there is no ledger."
        return warn(detail, "Upgrade to Linux 6.12.14, 6.13.3 or later.")
    return ok(f"They load with {ledger.loader} on {linux}.")


def _load_probes(facts: Facts) -> Ledger:
    """Load the programs that the daemon would. The kernel unloads them when the check's process ends."""
    return Ledger(facts.config.loader, _LEDGER_ENTRIES, facts.config.registers)


def check_gate(facts: Facts) -> Finding:
    """Say how the gate holds and refuses a call on this kernel."""
    method = _gate_method(facts)
    if not method:
        return skip("There are no probes to ask.", "Run this with sudo, and with the probes on.")
    detail = "It holds only the calling thread, with no signal, and refuses the call by ptrace."
    if method == "registers":
        detail += " The probe itself refuses repeats, and calls under a debugger."
    else:
        detail += " Under gdb that takes a signal, which the program ignores."
    return ok(detail)


def _gate_method(facts: Facts) -> str | None:
    """Return how the gate refuses, as `status` names it, or None if there are no probes to ask."""
    if facts.daemon:
        return facts.daemon["gate"]["method"]
    if facts.config.loader == "none":
        return None
    try:
        return _load_probes(facts).method
    except WatchdogError:
        return None


def check_ptrace(facts: Facts) -> Finding:
    """Check that the daemon may trace other users' processes."""
    scope = read_or_empty(facts.config.proc_root / "sys/kernel/yama/ptrace_scope").strip()
    cost = "so a job cannot be frozen, stacks cannot be read from outside, and before Linux 6.18 no call can be refused"
    if scope and int(scope) == _YAMA_NO_ATTACH:
        return fail(f"Yama forbids ptrace, {cost}.", "Set kernel.yama.ptrace_scope to 2 or less, and reboot.")

    remedy = "Run the daemon as root on the host, or give its container --cap-add SYS_PTRACE."
    if facts.daemon:
        if _lacks_ptrace_capability(f"/proc/{facts.daemon['pid']}/status"):
            return fail(f"The daemon lacks CAP_SYS_PTRACE, {cost}.", remedy)
    elif os.geteuid() == 0 and _lacks_ptrace_capability("/proc/self/status"):
        return fail(f"Root lacks CAP_SYS_PTRACE, {cost}.", remedy)

    if scope:
        return ok(f"Yama's scope is {int(scope)}, which lets root trace.")
    return ok("Yama does not restrict it.")


def _lacks_ptrace_capability(status_path: str) -> bool:
    """Say whether a process is known to lack CAP_SYS_PTRACE. One whose status cannot be read is not."""
    field = proc.status_field(status_path, b"CapEff")
    if not field:
        return False
    capabilities = int(field[0], 16)
    return not capabilities & (1 << _CAP_SYS_PTRACE)


def check_lockdown(facts: Facts) -> Finding:
    """Check that the kernel's lockdown allows probes. Its file lists the levels, with the one in force in brackets."""
    levels = read_or_empty(facts.sys_root / "kernel/security/lockdown")
    in_force = re.search(rb"\[(\w+)\]", levels)
    if not in_force:
        return ok("The kernel reports none.")
    level = in_force[1].decode()
    if level == "confidentiality":
        remedy = "Boot with lockdown=integrity, which is all that Secure Boot needs."
        return fail("Lockdown is at confidentiality, which forbids the probes.", remedy)
    if level == "none":
        return ok("It is off.")
    return ok(f"It is at {level}, which allows tracing.")


def check_psi(facts: Facts) -> Finding:
    """Check that the kernel gives pressure stall information."""
    if Host(facts.config.proc_root).has_pressure:
        return ok("Memory stalls are measured.")
    return warn(
        "There is no PSI, so a host that stalls with memory to spare goes unseen.",
        "Boot with psi=1. If the kernel was built without CONFIG_PSI, raise memory.reserve.",
    )
