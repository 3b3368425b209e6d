"""What one call is held to: its margin, its limits, and the guarantees."""

from typing import NamedTuple

from watchdogd.daemon.gate.guarantees import Claims
from watchdogd.daemon.gate.kernel_limits import KernelLimits
from watchdogd.daemon.giveway.request import RoomRequest
from watchdogd.daemon.giveway.rules import Shortfall, Surplus
from watchdogd.host.model import Process
from watchdogd.host.room import Allowance
from watchdogd.kernel.layout import KINDS, Hold


class CallTerms(NamedTuple):
    must_leave_bytes: int  # of the host, above the reserve: its margin, or others' unused guarantees
    allowances: list[Allowance]
    claims: Claims
    kept_for: dict[str, int]  # the others' guarantees that it must leave, by their names

    def request(self, process: Process, hold: Hold, headroom_bytes: int) -> RoomRequest:
        """List everything that the call does not fit, so that nobody gives way for a call that is refused anyway."""
        shortfalls = [Shortfall(hold.size - limit.left_bytes, limit.processes) for limit in self.allowances]
        if hold.host_size:
            shortfalls.append(Shortfall(hold.host_size + self.must_leave_bytes - headroom_bytes))
        short = [shortfall for shortfall in shortfalls if shortfall.bytes > 0]
        return room_request(process, hold.size, self.claims)._replace(shortfalls=short)


def terms_of_call(limits: KernelLimits, process: Process, hold: Hold, margin_bytes: int) -> CallTerms:
    """Read a call's terms as they are now. `margin_bytes` is that of the process's priority."""
    guarantees = limits.guarantees
    claims = guarantees.claims_for(process)
    allowances = limits.allowances(process)
    if KINDS[hold.kind] != "pinned":
        allowances += guarantees.on_gpus(claims, hold.size)
    must_leave_bytes = guarantees.host_margin(claims, hold.size, margin_bytes)
    kept_for = {}
    if must_leave_bytes > margin_bytes:
        kept_for = {claim.name: claim.unused_bytes for claim in claims.others if claim.unused_bytes}
    return CallTerms(must_leave_bytes, allowances, claims, kept_for)


def room_request(process: Process, size: int, claims: Claims) -> RoomRequest:
    """Give a call the rank that the guarantees mean for it."""
    surpluses = {}
    for claim in claims.others:
        for job in filter(None, (owner.job for owner in claim.processes)):
            surpluses[job] = Surplus(claim.name, claim.used_bytes - claim.size_bytes)
    own = claims.own
    if not own:
        return RoomRequest(process, size, surpluses=surpluses)
    guarantee = own.name if claims.covers(size) else ""
    return RoomRequest(process, size, guarantee=guarantee, same_guarantee=own.processes, surpluses=surpluses)
