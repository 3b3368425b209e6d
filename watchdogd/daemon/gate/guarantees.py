"""Keeps memory for the jobs that a `[[guarantee]]` names. What they do not use of it, nobody else may take."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from watchdogd.base.text import printable
from watchdogd.config import Guarantee
from watchdogd.daemon.gate.limits import Group, used_bytes
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.view.view import HostView
from watchdogd.host.model import Process
from watchdogd.host.room import Allowance
from watchdogd.host.selectors import first_rule
from watchdogd.protocol.limits import UNGUARANTEED
from watchdogd.protocol.status import GuaranteeStatus


class Claim(NamedTuple):
    """A guarantee, and how much of it is in use."""

    rule: Guarantee
    size_bytes: int
    used_bytes: int
    processes: list[Process]

    @property
    def name(self) -> str:
        return printable(str(self.rule.selector))

    @property
    def unused_bytes(self) -> int:
        return max(0, self.size_bytes - self.used_bytes)


class Claims(NamedTuple):
    """What the guarantees mean for one process, at one moment."""

    own: Claim | None = None
    others: tuple[Claim, ...] = ()

    @property
    def own_bytes(self) -> int:
        """What it may still take under its own guarantee."""
        return self.own.unused_bytes if self.own else 0

    @property
    def kept_bytes(self) -> int:
        """What is kept from it for others, unless its own guarantee covers its call."""
        return sum(claim.unused_bytes for claim in self.others)

    def covers(self, size: int) -> bool:
        return 0 < size <= self.own_bytes


class Guarantees:
    """Works out who uses each guarantee. A process is under the first that matches it."""

    def __init__(self, mode: Mode, view: HostView) -> None:
        self._mode = mode
        self._view = view

    def claims_for(self, process: Process) -> Claims:
        return _split(first_rule(self._mode.config.guarantees, process), self._read_all())

    def host_margin(self, claims: Claims, size: int, margin_bytes: int) -> int:
        """Return how much of the host a call must leave above the reserve, given the margin of its priority."""
        if claims.covers(size):
            return 0
        if not self._view.thresholds.unified:
            return margin_bytes
        return max(margin_bytes, claims.kept_bytes)

    def on_gpus(self, claims: Claims, size: int) -> list[Allowance]:
        """Return what the guarantees leave a call of the discrete GPUs, which count together, as a limit."""
        total_bytes = self._gpus_total_bytes()
        if not self._mode.config.guarantees or not total_bytes:
            return []
        kept_bytes = 0 if claims.covers(size) else claims.kept_bytes
        processes = list(self._view.tracker.gpu_processes)
        return [Allowance(UNGUARANTEED, total_bytes - kept_bytes, self._gpus_used_bytes(), processes)]

    def groups(self, processes: Iterable[Process], read_host_room: Callable[[], int]) -> dict[str, Group]:
        """Make a meter's group of each guarantee's processes, and one of all the rest.

        Its room is what is free beyond the other guarantees. What their owners free is not credited to it, and so
        stays theirs without the daemon's help.
        """
        rules = self._mode.config.guarantees
        unified = self._view.thresholds.unified
        if not rules or not (unified or self._gpus_total_bytes()):
            return {}
        # Calls go on while the processes are counted, so take the lower of the rooms before and after.
        room_before = read_host_room()
        all_claims = self._read_all()
        free_bytes = min(room_before, read_host_room())
        if not unified:
            free_bytes = self._gpus_total_bytes() - self._gpus_used_bytes()

        groups: dict[str, Group] = {}
        for process in processes:
            claims = _split(first_rule(rules, process), all_claims)
            if unified and not claims.others:
                continue  # the host's own meter says it all
            name = f"the guarantee of {claims.own.name}" if claims.own else UNGUARANTEED
            group = groups.setdefault(name, Group(name, free_bytes - claims.kept_bytes, is_limit=False))
            group.kept_bytes = claims.kept_bytes
            group.processes.append(process)
            group.limit_bytes += used_bytes(process)
        return groups

    def report(self) -> list[GuaranteeStatus]:
        return [
            {"name": claim.name, "size_bytes": claim.size_bytes, "used_bytes": claim.used_bytes}
            for claim in self._read_all()
        ]

    def _read_all(self) -> list[Claim]:
        rules = self._mode.config.guarantees
        if not rules:
            return []
        rule_of = {}
        for process in self._view.tracker.gpu_processes:
            self._view.tracker.recount(process)
            rule_of[process] = first_rule(rules, process)
        claims = []
        for rule in rules:
            if not rule.selector.is_unknown:
                owners = [process for process in rule_of if rule_of[process] is rule]
                claims.append(Claim(rule, rule.size.of(self._view.host.total), sum(map(used_bytes, owners)), owners))
        return claims

    def _gpus_total_bytes(self) -> int:
        return sum(gpu.total_bytes or 0 for gpu in self._view.devices.discrete)

    def _gpus_used_bytes(self) -> int:
        """Sum the processes' device memory. NVML's own sum would be too late for a call that follows a free."""
        processes = self._view.tracker.gpu_processes
        return sum(used_bytes(process) - process.gpu.account.pinned for process in processes if process.gpu)


def _split(rule: Guarantee | None, claims: list[Claim]) -> Claims:
    """Split the claims into that of `rule`, and the others."""
    own = next((claim for claim in claims if claim.rule is rule), None)
    return Claims(own, tuple(claim for claim in claims if claim is not own))
