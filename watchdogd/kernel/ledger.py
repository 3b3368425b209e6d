"""The loaded probes, and the ledger that they keep in the kernel."""

import contextlib
import os
import re
import threading
from collections.abc import Mapping

from watchdogd.base import proc
from watchdogd.base.errors import WatchdogError
from watchdogd.base.files import read_or_empty
from watchdogd.base.units import MIB
from watchdogd.kernel import bpf, layout, perf
from watchdogd.kernel.layout import ACCOUNT, HOLD, ID, KEY, MARK_UNIT, MEMBER, Account, Command, Flag, Hold, Turn
from watchdogd.kernel.loaders import REGISTER_WRITING_LEDGER, Programs, ledger_builds
from watchdogd.kernel.placement.exits import with_cookies
from watchdogd.kernel.placement.points import Points, find_points
from watchdogd.kernel.placement.symbols import ENTRY_ONLY, QUESTIONS

_LARGE_CALL_BYTES = 64 * MIB  # the probes report each call of this size, for the black box
_PEEK_BATCH = 8
# What /proc shows for a descriptor of exported GPU memory. The simulated GPU exports a pipe.
_EXPORT_TARGET = re.compile(r"/dev/nv|dmabuf|^pipe:")
# The offsets at which probes/lifecycle.h reads the records of two tracepoints.
_FORK_FIELDS = {"pid": 8, "clone_flags": 32}
_SIGNAL_FIELDS = {"sig": 8, "code": 16, "pid": 36, "result": 44}


def _read_account(pid: int, value: bytes) -> Account:
    """Unpack an account. A process that the probes took to have ended counts for nothing, if it really has."""
    account = Account(*ACCOUNT.unpack(value))
    if account.exit_stage != layout.ExitStage.EXIT_CREDITED:
        return account
    stat = proc.stat(pid)
    if stat and not stat.ended:
        return account
    return account._replace(counted=0)


class Ledger:
    """Loads the probes and their maps, attaches them to libraries, and reads what they have counted.

    With `write_registers`, a probe may refuse a call by writing registers, where the kernel allows that. `kept` has the
    descriptors of the last daemon's maps, so that a restart loses no count.
    """

    def __init__(
        self,
        loader: str = "auto",
        max_entries: int = 262144,
        write_registers: bool = False,
        kept: Mapping[str, int] = {},
    ) -> None:
        if not proc.in_host_pid_namespace():
            raise WatchdogError("the probes need the host's PID namespace", "Run on the host, or with --pid=host.")
        if b"[confidentiality]" in read_or_empty("/sys/kernel/security/lockdown"):
            raise WatchdogError("kernel lockdown forbids the probes", "Boot with lockdown=integrity instead.")
        self.links: list[int] = []  # to the tracepoints
        self._export_targets: dict[bytes, str] = {}  # where each exported descriptor led at the last sweep
        self._attachments_lock = threading.Lock()
        self._descriptors = contextlib.ExitStack()
        with self._descriptors:  # a failure must not leave 30 MiB of maps in the kernel
            self.maps = self._create_maps(max_entries, kept)
            self.programs = Programs(ledger_builds(write_registers), self.maps, loader)
            for program in self.programs.fds.values():
                self._descriptors.callback(os.close, program)
            self._attach_tracepoints()
            self.shared = layout.map_shared(self.maps["shared"].fd)
            self.shared.large_bytes = _LARGE_CALL_BYTES
            self._reset_kept_state()
            self.events = bpf.Ring(self.maps["events"].fd, layout.RING_BYTES)
            self._descriptors = self._descriptors.pop_all()
        self.loader = self.programs.loader
        self.method = "registers" if self.programs.build is REGISTER_WRITING_LEDGER else "ptrace"

    def _create_maps(self, max_entries: int, kept: Mapping[str, int]) -> dict[str, bpf.Map]:
        try:
            return layout.create_maps(max_entries, self._descriptors, kept)
        except PermissionError:
            raise WatchdogError("this user may not load eBPF programs", "Run as root.") from None
        except OSError as error:
            raise WatchdogError(f"eBPF is unavailable: {error}", "The probes need Linux 6.0.") from None

    def _attach_tracepoints(self) -> None:
        programs = self.programs.fds
        try:
            self._keep_link(bpf.attach_raw_tracepoint(programs["on_exec"], b"sched_process_exec"))
            self._keep_link(bpf.attach_raw_tracepoint(programs["on_thread_exit"], b"sched_process_exit"))
            forks = perf.open_tracepoint("task/task_newtask", _FORK_FIELDS)
            self._keep_link(bpf.attach_perf_event(programs["on_fork"], forks))
        except OSError as error:
            remedy = "The probes need tracepoints, which lockdown=confidentiality forbids."
            raise WatchdogError(f"cannot follow fork and exit: {error}", remedy) from None
        # This one is optional. Without it no killer is named, and only the daemon credits a process that has ended.
        with contextlib.suppress(OSError):
            signals = perf.open_tracepoint("signal/signal_generate", _SIGNAL_FIELDS)
            self._keep_link(bpf.attach_perf_event(programs["on_signal"], signals))

    def _keep_link(self, link: int) -> None:
        self.links.append(link)
        self._descriptors.callback(os.close, link)

    def _reset_kept_state(self) -> None:
        """Clear what was true only for the last daemon: its lease, its count of refusals, and its lists of meters."""
        self.shared.lease_until_ns = 0
        self.shared.refused = 0
        terms = self.maps["terms"]
        for place, _ in terms.items():
            terms.remove(place)

    def close(self) -> None:
        self._descriptors.close()

    def set_flag(self, flag: Flag, on: bool) -> None:
        if on:
            self.shared.flags |= flag.value
        else:
            self.shared.flags &= ~flag.value

    def attach(self, fd: int, found: Points | None = None, pid: int = 0) -> tuple[list[int], int]:
        """Probe an open libcuda, in one process or in all.

        Return the links, which the caller closes in that order to detach, and the number of functions that are probed.
        """
        points = found or find_points(fd)
        path = b"/proc/self/fd/%d" % fd
        # The count is kept in the map, since the last daemon's probes may still be attached.
        with self._attachments_lock:
            self.shared.attachments += 1
            cookies = with_cookies(points.ops, points.exit, self.shared.attachments)
        entries = list(cookies.items())
        returns = [(offset, cookie) for offset, cookie in entries if points.ops[offset] not in ENTRY_ONLY | QUESTIONS]
        answers = [(offset, cookie) for offset, cookie in entries if points.ops[offset] in QUESTIONS]
        # Return probes come first and go last, so that no call is seen to begin and never seen to return.
        wanted = {"on_return": returns, "on_answer": answers, "on_enter": entries}
        if self.shared.flags & Flag.NO_RETURNS:
            wanted = {"on_enter": entries}

        links = []
        with contextlib.ExitStack() as undo:
            for program, places in wanted.items():
                for link in self.programs.attach_points(program, path, places, pid):
                    undo.callback(os.close, link)
                    links.append(link)
            undo.pop_all()
        return links[::-1], len(entries)

    def drain_events(self) -> list[Hold]:
        return [Hold(*HOLD.unpack(record)) for record in self.events.drain()]

    def accounts(self) -> dict[int, Account]:
        """Read every process's account, by PID."""
        accounts = {}
        for key, value in self.maps["processes"].items():
            pid = _pid_in(key)
            accounts[pid] = _read_account(pid, value)
        return accounts

    def account(self, pid: int) -> Account | None:
        value = self.maps["processes"].get(ID.pack(pid))
        if value is None:
            return None
        return _read_account(pid, value)

    def latest_call(self, tid: int) -> layout.Call | None:
        """Read a thread's latest call."""
        return layout.read_call(self.maps["calls"], tid)

    def is_in_flight(self, call: Hold) -> bool:
        """Tell whether the call has yet to return."""
        return layout.turn_of(self.maps["calls"], call) is not None

    def is_held(self, call: Hold) -> bool:
        """Tell whether the gate still keeps the call from the driver."""
        turn = layout.turn_of(self.maps["calls"], call)
        return turn is not None and turn != Turn.RUNNING

    def forget(self, pid: int, account_id: int) -> None:
        """Remove an ended process's account and rules, unless its PID has a newer account by now."""
        account = self.account(pid)
        if account is None or account.id == account_id:
            self.maps["processes"].remove(ID.pack(pid))
            self.maps["rules"].remove(ID.pack(pid))

    def command(self, command: Command, pid: int, tid: int = 0, first: int = 0, second: int = 0) -> None:
        """Have the probes make an update. `Command` says what the two arguments are."""
        layout.run_command(self.programs.fds["on_command"], command, pid, tid, first, second)

    def command_call(self, command: Command, call: Hold, until_ns: int = 0) -> None:
        """Send a command about one call. It does nothing if that call has returned."""
        self.command(command, call.pid, call.tid, call.time_ns, until_ns)

    def member(self, pid: int) -> tuple[int, int]:
        """Return the scope and the budget that a process inherited, or zeroes."""
        value = self.maps["members"].get(ID.pack(pid))
        if value is None:
            return 0, 0
        scope, budget = MEMBER.unpack(value)
        return scope, budget

    def set_member(self, pid: int, scope: int, budget: int) -> None:
        self.maps["members"].put(ID.pack(pid), MEMBER.pack(scope, budget))

    def mark(self, pid: int, mark: int) -> None:
        """Give a process a number that all its later descendants inherit, however they are reparented."""
        scope, budget = self.member(pid)
        unmarked_scope = scope % MARK_UNIT
        self.set_member(pid, unmarked_scope + mark * MARK_UNIT, budget)

    def marked(self, mark: int) -> list[int]:
        """List the PIDs that have this mark."""
        pids = []
        for key, value in self.maps["members"].items():
            scope, _ = MEMBER.unpack(value)
            if scope // MARK_UNIT == mark:
                pids.append(_pid_in(key))
        return pids

    def sweep_entries(self) -> None:
        """Remove the entries that ended processes left behind. This is too slow for the daemon's loop.

        Slots need no sweep, since the probes take over those of an ended process.
        """
        newest_id = self.shared.next_id  # a process that starts during the sweep gets a higher one
        live_ids = {account.id for account in self.accounts().values()}
        entries = self.maps["entries"]
        for key, _ in entries.items():
            owner, _, _ = KEY.unpack(key)
            if owner <= newest_id and owner not in live_ids:
                entries.remove(key)

    def sweep_members(self) -> None:
        """Remove the members that have ended."""
        members = self.maps["members"]
        for key, _ in members.items():
            if not os.path.exists(f"/proc/{_pid_in(key)}"):
                members.remove(key)

    def has_exports(self) -> bool:
        return any(self.maps["exports"].items(_PEEK_BATCH))

    def sweep_exports(self) -> None:
        """Tell the probes which exported descriptors have been closed. Until then, each keeps its block counted."""
        exports = list(self.maps["exports"].items())
        earlier_targets = self._export_targets
        self._export_targets = {}
        if not exports:
            return
        pids = {account.id: pid for pid, account in self.accounts().items()}
        for key, value in exports:
            owner, _, fd = KEY.unpack(key)
            if owner not in pids:
                self.maps["exports"].remove(key)
                continue
            export = key + value
            target = _descriptor_target(pids[owner], fd)
            # The number may have been reused, even before the first sweep saw it.
            is_open = _EXPORT_TARGET.search(target) and target == earlier_targets.get(export, target)
            if is_open:
                self._export_targets[export] = target
            else:
                (block,) = layout.BLOCK_ID.unpack(value)
                self.command(Command.CLOSE_EXPORT, pids[owner], first=fd, second=block)


def _pid_in(key: bytes) -> int:
    return int.from_bytes(key, "little")


def _descriptor_target(pid: int, fd: int) -> str:
    """Return what a process's descriptor is open on, or "" if it is closed."""
    try:
        return os.readlink(f"/proc/{proc.live_thread(pid)}/fd/{fd}")
    except OSError:
        return ""
