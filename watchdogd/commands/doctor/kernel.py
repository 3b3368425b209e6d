"""Checks of what the kernel allows."""

import os
import re

from watchdogd.base import proc
from watchdogd.base.errors import WatchdogError
from watchdogd.commands.doctor.facts import Facts
from watchdogd.commands.doctor.findings import Finding, fail, ok, skip, warn
from watchdogd.host.sensors.host import Host
from watchdogd.kernel.canary import return_probes_are_safe
from watchdogd.kernel.ledger import Ledger

AS_ROOT = "Run this with sudo."
PROBES_OFF = skip("The config switches the probes off, and with them the ledger and the gate.", "Unset probes.loader.")
_CAP_SYS_PTRACE = 19
_SMALLEST_LEDGER = 16
_NO_PROBES = "The probes do not load, so there is no ledger and no gate."
_NO_RETURNS = "The probes load, but return probes crash processes under seccomp here, so there is no ledger."


def probes(facts: Facts) -> Finding:
    """The daemon's word comes first: it may run with other rights than this command."""
    missing = facts.missing
    if "probes" in missing:
        return fail("The daemon has no probes.", missing["probes"])
    if "returns" in missing:
        return warn("The daemon has no return probes.", missing["returns"])
    if facts.daemon and (loader := facts.daemon["probes"]["loader"]):
        return ok(f"The daemon has loaded them with {loader}.")
    if facts.config.loader == "none":
        return PROBES_OFF
    if os.geteuid():
        return skip("Only root can try to load them.", AS_ROOT)
    try:
        ledger = _load(facts)
    except WatchdogError as error:
        return fail(_NO_PROBES, f"On Linux {os.uname().release}, {error}")
    if not return_probes_are_safe(ledger.programs):
        return warn(_NO_RETURNS, "Upgrade to Linux 6.12.14, 6.13.3 or later.")
    return ok(f"They load with {ledger.loader} on Linux {os.uname().release}.")


def _load(facts: Facts) -> Ledger:
    """Load the programs that the daemon would, on a small ledger. They go when the check's process ends."""
    return Ledger(facts.config.loader, _SMALLEST_LEDGER, facts.config.registers)


def _method(facts: Facts) -> str | None:
    """Return how the gate refuses, as `status` names it, or None if there are no probes to ask."""
    if facts.daemon:
        return facts.daemon["gate"].get("method")
    if facts.config.loader == "none":
        return None
    try:
        return _load(facts).method
    except WatchdogError:
        return None


def gate(facts: Facts) -> Finding:
    method = _method(facts)
    if not method:
        return skip("There are no probes to ask.", "Run this with sudo, and with the probes on.")
    hold = "It holds only the calling thread, with no signal, and refuses the call by ptrace."
    if method == "registers":
        return ok(f"{hold} The probe itself refuses repeats, and calls under a debugger.")
    return ok(hold)


def ptrace(facts: Facts) -> Finding:
    scope = proc.read(f"{facts.config.proc_root}/sys/kernel/yama/ptrace_scope").strip()
    lost = "so a job cannot be frozen, stacks cannot be read from outside, and before Linux 6.18 no call can be refused"
    if scope == b"3":
        return fail(f"Yama forbids ptrace, {lost}.", "Set kernel.yama.ptrace_scope to 2 or less, and reboot.")
    if facts.daemon or not os.geteuid():
        who, pid = ("The daemon", facts.daemon["pid"]) if facts.daemon else ("Root", "self")
        capabilities = b"".join(proc.status_field(f"/proc/{pid}/status", b"CapEff"))
        if capabilities and not int(capabilities, 16) >> _CAP_SYS_PTRACE & 1:
            remedy = "Run the daemon as root on the host, or give its container --cap-add SYS_PTRACE."
            return fail(f"{who} lacks CAP_SYS_PTRACE, {lost}.", remedy)
    return ok(f"Yama's scope is {int(scope)}, which lets root trace." if scope else "Yama does not restrict it.")


def lockdown(facts: Facts) -> Finding:
    found = re.search(rb"\[(\w+)\]", proc.read(f"{facts.sys}/kernel/security/lockdown"))
    if not found:
        return ok("The kernel reports none.")
    if found[1] == b"confidentiality":
        remedy = "Boot with lockdown=integrity, which is all that Secure Boot needs."
        return fail("Lockdown is at confidentiality, which forbids the probes.", remedy)
    return ok("It is off." if found[1] == b"none" else f"It is at {found[1].decode()}, which allows tracing.")


def psi(facts: Facts) -> Finding:
    if Host(facts.config.proc_root).has_pressure:
        return ok("Memory stalls are measured.")
    return warn(
        "There is no PSI, so a host that stalls with memory to spare goes unseen.",
        "Boot with psi=1. If the kernel was built without CONFIG_PSI, raise memory.reserve.",
    )
