"""The loaded probes, and the ledger that they keep in the kernel."""

import contextlib
import os
import re
import struct
import threading
from collections.abc import Mapping

from watchdogd.base import proc
from watchdogd.base.errors import WatchdogError
from watchdogd.base.units import MIB
from watchdogd.kernel import bpf, layout, perf
from watchdogd.kernel.layout import ACCOUNT, HOLD, ID, KEY, MARK_UNIT, MEMBER, Account, Command, Flag, Hold, Turn
from watchdogd.kernel.loaders import STEERING_LEDGER, Programs, ledger_builds
from watchdogd.kernel.placement.exits import with_cookies
from watchdogd.kernel.placement.points import Points, find_points
from watchdogd.kernel.placement.symbols import ENTRY_ONLY

_EXPORTED = re.compile(r"/dev/nv|dmabuf|^pipe:")


class Ledger:
    def __init__(
        self, loader: str = "auto", max_entries: int = 262144, steer: bool = False, kept: Mapping[str, int] = {}
    ) -> None:
        if not proc.in_host_pid_namespace():
            raise WatchdogError("the probes need the host's PID namespace", "Run on the host, or with --pid=host.")
        if b"[confidentiality]" in proc.read("/sys/kernel/security/lockdown"):
            raise WatchdogError("kernel lockdown forbids the probes", "Boot with lockdown=integrity instead.")
        self._open = contextlib.ExitStack()
        self.links: list[int] = []  # to the tracepoints
        with self._open:  # a failure must not leave 30 MiB of maps in the kernel
            self._set_up(loader, max_entries, steer, kept)
            self._open = self._open.pop_all()

    def _set_up(self, loader: str, max_entries: int, steer: bool, kept: Mapping[str, int]) -> None:
        try:
            self.maps = layout.create_maps(max_entries, self._open, kept)
        except PermissionError:
            raise WatchdogError("this user may not load eBPF programs", "Run as root.") from None
        except OSError as error:
            raise WatchdogError(f"eBPF is unavailable: {error}", "The probes need Linux 6.0.") from None
        self.programs = Programs(ledger_builds(steer), self.maps, loader)
        self.loader, self._programs = self.programs.loader, self.programs.fds
        self.method = "registers" if self.programs.build is STEERING_LEDGER else "ptrace"
        for program in self._programs.values():
            self._open.callback(os.close, program)
        try:
            for name, tracepoint in (("on_exec", b"sched_process_exec"), ("on_thread_exit", b"sched_process_exit")):
                self._keep(bpf.attach_raw_tracepoint(self._programs[name], tracepoint))
            forks = perf.open_tracepoint("task/task_newtask", {"pid": 8, "clone_flags": 32})
            self._keep(bpf.attach_perf_event(self._programs["on_fork"], forks))
        except OSError as error:
            remedy = "The probes need tracepoints, which lockdown=confidentiality forbids."
            raise WatchdogError(f"cannot follow fork and exit: {error}", remedy) from None
        with contextlib.suppress(OSError):  # without it, killers go unnamed, and only the daemon credits the dead
            signals = perf.open_tracepoint("signal/signal_generate", {"sig": 8, "code": 16, "pid": 36, "result": 44})
            self._keep(bpf.attach_perf_event(self._programs["on_signal"], signals))
        self.shared = layout.map_shared(self.maps["shared"].fd)
        self._export_targets: dict[bytes, str] = {}
        self.shared.large_bytes = 64 * MIB
        self.shared.lease_until_ns = self.shared.refused = 0
        self._numbering = threading.Lock()
        for key, _ in self.maps["terms"].items():  # a kept one names the last daemon's meters
            self.maps["terms"].remove(key)
        self.events = bpf.Ring(self.maps["events"].fd, layout.RING_BYTES)

    def _keep(self, link: int) -> None:
        self.links.append(link)
        self._open.callback(os.close, link)

    def close(self) -> None:
        self._open.close()

    def set_flag(self, flag: Flag, on: bool) -> None:
        self.shared.flags = self.shared.flags | flag.value if on else self.shared.flags & ~flag.value

    def attach(self, fd: int, found: Points | None = None, pid: int = 0) -> tuple[list[int], int]:
        """Probe an open libcuda, in one process or all. Returns the links, whose closing detaches, and a count."""
        found = found or find_points(fd)
        path = b"/proc/self/fd/%d" % fd
        with self._numbering:  # in the map, since the last daemon's probes may still be attached
            self.shared.attachments += 1
            cookies = with_cookies(found.ops, found.exit, self.shared.attachments)
        with contextlib.ExitStack() as undo:
            links = []
            # Returns first, so that no entry is left waiting for a return that nothing will report.
            for returns in (False,) if self.shared.flags & Flag.NO_RETURNS else (True, False):
                wanted = [(at, cookies[at]) for at, op in found.ops.items() if not (returns and op in ENTRY_ONLY)]
                for link in self.programs.attach_points(path, wanted, returns, pid):
                    undo.callback(os.close, link)
                    links.append(link)
            undo.pop_all()
        return links, len(cookies)

    def drain_events(self) -> list[Hold]:
        return [Hold(*HOLD.unpack(record)) for record in self.events.drain()]

    def accounts(self) -> dict[int, Account]:
        return {ID.unpack(key)[0]: Account(*ACCOUNT.unpack(value)) for key, value in self.maps["processes"].items()}

    def account(self, pid: int) -> Account | None:
        value = self.maps["processes"].get(ID.pack(pid))
        return Account(*ACCOUNT.unpack(value)) if value else None

    def thread(self, tid: int) -> layout.Call | None:
        return layout.read_call(self.maps["calls"], tid)

    def is_in_flight(self, call: Hold) -> bool:
        return layout.turn_of(self.maps["calls"], call) is not None

    def is_held(self, call: Hold) -> bool:
        return layout.turn_of(self.maps["calls"], call) not in (None, Turn.RUNNING)

    def forget(self, pid: int, account_id: int) -> None:
        account = self.account(pid)
        if not account or account.id == account_id:
            self.maps["processes"].remove(ID.pack(pid))
            self.maps["rules"].remove(ID.pack(pid))

    def command(self, command: Command, pid: int, tid: int = 0, first: int = 0, second: int = 0) -> None:
        layout.run_command(self._programs["on_command"], command, pid, tid, first, second)

    def command_call(self, command: Command, call: Hold, until_ns: int = 0) -> None:
        self.command(command, call.pid, call.tid, call.time_ns, until_ns)

    def member(self, pid: int) -> tuple[int, int]:
        """The scope and the budget that the process inherited."""
        scope, budget = MEMBER.unpack(self.maps["members"].get(ID.pack(pid)) or bytes(MEMBER.size))
        return scope, budget

    def set_member(self, pid: int, scope: int, budget: int) -> None:
        self.maps["members"].put(ID.pack(pid), MEMBER.pack(scope, budget))

    def mark(self, pid: int, mark: int) -> None:
        """Gives the process a number that all its later descendants inherit, however they are reparented."""
        scope, budget = self.member(pid)
        self.set_member(pid, scope % MARK_UNIT + mark * MARK_UNIT, budget)

    def marked(self, mark: int) -> list[int]:
        members = self.maps["members"].items()
        return [ID.unpack(key)[0] for key, value in members if MEMBER.unpack(value)[0] // MARK_UNIT == mark]

    def sweep_entries(self) -> None:
        """Drop what ended processes left behind. Slow, so not for the loop."""
        newest = self.shared.next_id
        live = {account.id for account in self.accounts().values()}
        entries = self.maps["entries"]
        for key, _ in entries.items(1024):
            owner = KEY.unpack(key)[0]
            if owner <= newest and owner not in live:
                entries.remove(key)

    def sweep_members(self) -> None:
        for key, _ in self.maps["members"].items():
            if not os.path.exists(f"/proc/{ID.unpack(key)[0]}"):
                self.maps["members"].remove(key)

    def has_exports(self) -> bool:
        return next(self.maps["exports"].items(8), None) is not None

    def sweep_exports(self) -> None:
        """An exported descriptor keeps its block alive until its process closes it."""
        exports = list(self.maps["exports"].items())
        owners = {account.id: pid for pid, account in self.accounts().items()} if exports else {}
        earlier, self._export_targets = self._export_targets, {}
        for key, value in exports:
            owner, _, fd = KEY.unpack(key)
            if owner not in owners:
                self.maps["exports"].remove(key)
                continue
            target = None
            with contextlib.suppress(OSError):
                target = os.readlink(f"/proc/{proc.live_thread(owners[owner])}/fd/{fd}")
            # Its number may have been reused before we first looked.
            if target and _EXPORTED.search(target) and earlier.get(key + value, target) == target:
                self._export_targets[key + value] = target
            else:
                self.command(Command.CLOSE_EXPORT, owners[owner], 0, fd, struct.unpack("Q", value)[0])
