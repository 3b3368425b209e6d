"""Finds a place past an export's first instructions that serves as its entry, by executing the export symbolically.

Every path is followed, with the arguments as symbols. An instruction that is not modelled ends the proof, as does a
function that takes too many steps, since the file may be anyone's.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from watchdogd.kernel.elf import Elf, Function
from watchdogd.kernel.placement.aarch64 import AARCH64
from watchdogd.kernel.placement.abstract import (
    FILE,
    WORD_BYTES,
    Branch,
    State,
    Unsupported,
    Value,
    is_zero,
    number,
    truncate,
)
from watchdogd.kernel.placement.x86_64 import X86_64

ARCHITECTURES = {"x86_64": X86_64, "aarch64": AARCH64}
_MAX_STEPS = 1000  # ten times what the longest of NVIDIA's stubs takes
_MAX_CALLEES = 4
_VISITS_BEFORE_WIDENING = 2
_LONGEST_INSTRUCTION_BYTES = 15

# A CUresult
_RESULT_BYTES = 4
_SUCCESS = 0
_OUT_OF_MEMORY = 2


class Route(NamedTuple):
    """Where an export leads, as offsets in the file."""

    target: int | None  # the function behind it, if it is a stub
    callees: set[int]  # the first few functions that it calls, stub or not


def follow_stub(library: Elf, export: Function, argument_widths: tuple[int, ...]) -> Route:
    """Find the function behind an export.

    A stub does nothing but hand its arguments untouched to one function, and return that function's result. It may
    return early instead, and it may report an error on its way out.
    """
    walk = _Export(library, export, argument_widths)
    target = None
    with contextlib.suppress(ValueError):
        target = walk.find_target()
    offsets = {callee: walk.resolve(callee) for callee in walk.callees[:_MAX_CALLEES]}
    known_offsets = {offset for offset in offsets.values() if offset is not None}
    return Route(offsets.get(target), known_offsets)


def find_late_prologue(library: Elf, export: Function, argument_widths: tuple[int, ...]) -> int | None:
    """Return the offset at which an export starts its frame, if no patch reaches it and the call is still intact.

    Compilers put a test that may return at once, such as libcuda's for a driver that has shut down, before the frame.
    """
    with contextlib.suppress(ValueError):
        return _Export(library, export, argument_widths).find_prologue()
    return None


class _Paths:
    """The states that are still to be executed. The caller adds to `pending` while it iterates.

    A state that was seen before is dropped. One that keeps coming back to an address is widened, which forgets what
    has changed since the last visit, so that a loop comes to an end.
    """

    def __init__(self, first: State) -> None:
        self.pending = [first]
        self._seen: dict[tuple[int, bool], list[State]] = {}

    def __iter__(self) -> Iterator[State]:
        while self.pending:
            state = self.pending.pop()
            earlier = self._seen.setdefault((state.address, state.has_side_effects), [])
            if len(earlier) >= _VISITS_BEFORE_WIDENING:
                state.widen(earlier[-1])
            if state not in earlier:
                earlier.append(state.copy())
                yield state


class _Export:
    """One export, with the analyses that run on it. They share one budget of steps."""

    def __init__(self, library: Elf, export: Function, argument_widths: tuple[int, ...]) -> None:
        self._library = library
        self._machine = ARCHITECTURES[library.machine]
        self._argument_widths = argument_widths
        self._start = library.address_of(export.offset)
        self._size = export.size
        self._steps = 0
        self.callees: list[Value | None] = []

    def find_target(self) -> Value | None:
        """Return the one function to which the export hands its call, or None if the export is no stub."""
        targets = set()
        paths = _Paths(self._entry_state())
        for state in paths:
            branch = self._step(state, paths)
            if branch is None:
                continue
            is_tail_call = self._is_tail_call(state, branch)
            if (is_tail_call or branch.kind == "call") and branch.target not in self.callees:
                self.callees.append(branch.target)
            if branch.kind == "return":
                is_error = is_zero(state.registers[self._machine.result], _RESULT_BYTES) is False
                if state.has_side_effects and not is_error:
                    return None
            elif is_tail_call:
                if not self._hands_on_arguments(state):
                    return None
                targets.add(branch.target)
            elif branch.kind == "call" and self._hands_on_arguments(state) and self._returns_result(state):
                targets.add(branch.target)
            else:
                self._follow_branch(state, branch, paths)
        if len(targets) != 1:
            return None
        return targets.pop()

    def find_prologue(self) -> int | None:
        """Return the offset of the one instruction that starts the frame, if a probe there sees the call as made."""
        machine = self._machine
        prologues = set()
        paths = _Paths(self._entry_state())
        for state in paths:
            before = state.copy()
            branch = self._step(state, paths)
            if state.has_side_effects or (branch and branch.kind == "call"):
                return None
            starts_frame = not _are_untouched(state, machine.frame)
            if starts_frame:
                if not self._has_arguments(before) or not _are_untouched(before, machine.callee_saved):
                    return None
                prologues.add(before.address)
                paths.pending.remove(state)
            elif branch and branch.kind == "jump":
                self._follow_branch(state, branch, paths)
        if len(prologues) != 1:
            return None
        address = prologues.pop()
        if not machine.patch_bytes <= address - self._start < self._size:
            return None
        return self._library.code_offset(address)

    def resolve(self, target: Value | None) -> int | None:
        """Return the offset of the code that a value points to, if that is in the file and outside the export."""
        if target is None or target.base != FILE or target.width < WORD_BYTES:
            return None
        address = 0
        try:
            for offset in target.pointers:
                address = self._library.pointer_at(address + offset)
        except ValueError:
            return None
        address += target.offset
        if 0 <= address - self._start < self._size:
            return None
        return self._library.code_offset(address)

    def _entry_state(self) -> State:
        registers: list[Value | None] = [Value(register) for register in range(self._machine.register_count)]
        return State(self._start, self._machine.frame[0], registers)

    def _step(self, state: State, paths: _Paths) -> Branch | None:
        """Execute one instruction, and queue the next if it may follow. Return the branch if it may be taken."""
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise Unsupported
        branch = self._machine.execute(state, self._library.code_at(state.address, _LONGEST_INSTRUCTION_BYTES))
        if branch is None or branch.taken is False:
            paths.pending.append(state)
            return None
        if branch.taken is None:
            paths.pending.append(state.copy())
        return branch

    def _follow_branch(self, state: State, branch: Branch, paths: _Paths) -> None:
        """Queue the state that follows a jump, or a call of some other function."""
        if branch.kind == "call":
            self._return_from_call(state)
            state.has_side_effects = True
        else:
            address = _direct_address(branch.target)
            if address is None:
                raise Unsupported
            state.address = address
        paths.pending.append(state)

    def _return_from_call(self, state: State) -> None:
        """Forget what a called function may have changed: the stack too, if it was given a pointer into it."""
        machine = self._machine
        arguments = [state.registers[register] for register in machine.arguments]
        if any(value and value.base == state.stack_pointer for value in arguments):
            state.stack.clear()
        for register in range(machine.register_count):
            if register != state.stack_pointer and register not in machine.callee_saved:
                state.registers[register] = None
        state.zero_flag = None

    def _is_tail_call(self, state: State, branch: Branch) -> bool:
        address = _direct_address(branch.target)
        stays_inside = address is not None and 0 <= address - self._start < self._size
        return branch.kind == "jump" and not stays_inside and state.holds_entry_value(state.stack_pointer)

    def _has_arguments(self, state: State) -> bool:
        """Tell whether every argument is still in the register in which it came."""
        arguments = zip(self._machine.arguments, self._argument_widths, strict=False)
        return all(state.holds_entry_value(register, width) for register, width in arguments)

    def _hands_on_arguments(self, state: State) -> bool:
        """Tell whether a call made now would get the export's own arguments and no more, with nothing done before."""
        # A value that the export made and never used must be one more argument.
        spare = self._machine.arguments[len(self._argument_widths)]
        adds_argument = spare in state.unread and not state.holds_entry_value(spare)
        return self._has_arguments(state) and not adds_argument and not state.has_side_effects

    def _returns_result(self, call: State) -> bool:
        """Check that the two results that the probes rely on reach the caller, and that success needs no more work."""
        successes = self._run_after_call(call, _SUCCESS)
        if not successes or all(state.has_side_effects for state in successes):
            return False
        return bool(self._run_after_call(call, _OUT_OF_MEMORY))

    def _run_after_call(self, call: State, result: int) -> list[State]:
        """Run on from a call that gave `result`. Return the final states, or none if any returns something else."""
        first = call.copy()
        self._return_from_call(first)
        first.write(self._machine.result, number(result))
        finals = []
        paths = _Paths(first)
        for state in paths:
            branch = self._step(state, paths)
            if branch is None:
                continue
            if branch.kind != "return":
                self._follow_branch(state, branch, paths)
            elif truncate(state.registers[self._machine.result], _RESULT_BYTES) == number(result):
                finals.append(state)
            else:
                return []
        return finals


def _are_untouched(state: State, registers: tuple[int, ...]) -> bool:
    return all(state.holds_entry_value(register) for register in registers)


def _direct_address(target: Value | None) -> int | None:
    """Return the address of a branch's target, unless it goes through a pointer or is unknown."""
    if target is None or target != Value(FILE, target.offset):
        return None
    return target.offset
