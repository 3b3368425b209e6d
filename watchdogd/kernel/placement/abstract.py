"""What is known of a thread's registers and stack while a function is executed symbolically."""

import dataclasses
from collections.abc import Callable
from typing import Literal, NamedTuple

# The bases of a Value that are no register's number
NUMBER = -1
FILE = -2

WORD_BYTES = 8
_MIN_KNOWN_BYTES = 4  # no argument or result of libcuda's is narrower
# The longest chain that a compiler makes: the GOT, a pointer to a table, and the table's slot.
_MAX_POINTERS = 3
_MAX_STACK_SLOTS = 32  # each step copies them


class Unsupported(ValueError):
    """The code does something that is not modelled, so nothing can be proved of it."""


class Value(NamedTuple):
    """An offset from zero (NUMBER), from the library's load address (FILE) or from a register's value at entry."""

    base: int
    offset: int = 0
    width: int = WORD_BYTES  # only this many low bytes are known
    pointers: tuple[int, ...] = ()  # the offsets at which pointers were loaded, starting from the base


class Branch(NamedTuple):
    kind: Literal["jump", "call", "return"]
    target: Value | None = None
    taken: bool | None = True  # None if it may go either way


def number(value: int) -> Value:
    return Value(NUMBER, value)


def signed(value: int, bits: int) -> int:
    """Read the low bits of a value as two's complement."""
    modulus = 1 << bits
    value %= modulus
    if value >= modulus // 2:
        return value - modulus
    return value


def truncate(value: Value | None, width: int) -> Value | None:
    """Keep only the low `width` bytes of a value."""
    if value is None or width < _MIN_KNOWN_BYTES:
        return None
    if value.base == NUMBER:
        return number(value.offset % (1 << (8 * width)))
    if value.width <= width:
        return value
    return value._replace(width=width)


def add(value: Value | None, amount: Value | None, sign: int = 1) -> Value | None:
    """Add a plain number to a value, or subtract it if `sign` is -1. Any other sum is unknown."""
    if value is None or amount is None or amount.base != NUMBER:
        return None
    return value._replace(offset=value.offset + sign * signed(amount.offset, 64))


def is_zero(value: Value | None, width: int) -> bool | None:
    """Tell whether the low `width` bytes are zero, or return None if that is not known."""
    value = truncate(value, width)
    if value is None or value.base != NUMBER:
        return None
    return value.offset == 0


def negate(condition: bool | None) -> bool | None:
    if condition is None:
        return None
    return not condition


@dataclasses.dataclass
class State:
    """One path through a function. None stands for a value that is not known."""

    address: int
    stack_pointer: int  # the register's number
    registers: list[Value | None]
    stack: dict[int, tuple[int, Value | None]] = dataclasses.field(default_factory=dict)  # width and value, by offset
    zero_flag: bool | None = None
    has_side_effects: bool = False  # it has called a function, or written outside its own frame
    unread: frozenset[int] = frozenset()  # registers that were written, and not read since

    def copy(self) -> "State":
        # Each step makes a copy, and dataclasses.replace() takes several times as long.
        registers = list(self.registers)
        stack = dict(self.stack)
        return State(
            self.address, self.stack_pointer, registers, stack, self.zero_flag, self.has_side_effects, self.unread
        )

    def read(self, register: int, width: int = WORD_BYTES) -> Value | None:
        self.unread -= {register}
        return truncate(self.registers[register], width)

    def write(self, register: int, value: Value | None, width: int = WORD_BYTES) -> None:
        self.unread |= {register}
        self.registers[register] = truncate(value, width)

    def holds_entry_value(self, register: int, width: int = WORD_BYTES) -> bool:
        return truncate(self.registers[register], width) == Value(register, width=width)

    def load(self, address: Value | None, width: int) -> Value | None:
        """Read memory. Only the stack, and pointers in the library's own data, are known."""
        if address is None or address.width < WORD_BYTES:
            return None
        if address.base == self.stack_pointer:
            stored_width, value = self.stack.get(address.offset, (0, None))
            if width <= stored_width:
                return truncate(value, width)
        elif address.base == FILE and width == WORD_BYTES and len(address.pointers) < _MAX_POINTERS:
            return Value(FILE, pointers=(*address.pointers, address.offset))
        return None

    def store(self, address: Value | None, value: Value | None, width: int) -> None:
        """Write memory. A write anywhere but in the function's own frame is a side effect."""
        if address is None or address.base != self.stack_pointer or address.offset + width > 0:
            self.has_side_effects = True
            return
        for offset, (stored_width, _) in list(self.stack.items()):
            overlaps = address.offset - stored_width < offset < address.offset + width
            if overlaps:
                del self.stack[offset]
        if len(self.stack) >= _MAX_STACK_SLOTS:
            raise Unsupported
        self.stack[address.offset] = (width, truncate(value, width))

    def widen(self, other: "State") -> None:
        """Forget whatever differs from another state, so that a loop settles."""
        for register, value in enumerate(other.registers):
            if self.registers[register] != value:
                self.registers[register] = None
        self.stack = dict(self.stack.items() & other.stack.items())
        self.unread |= other.unread
        if self.zero_flag != other.zero_flag:
            self.zero_flag = None


class Architecture(NamedTuple):
    """An instruction set and its calling convention. Registers are given by their numbers."""

    # Executes the instruction at the start of the bytes, and moves the state's address past it.
    execute: Callable[[State, bytes], Branch | None]
    register_count: int
    arguments: tuple[int, ...]
    result: int
    callee_saved: tuple[int, ...]
    frame: tuple[int, ...]  # the stack pointer, and the register with the return address if there is one
    patch_bytes: int  # the longest jump that UCX or funchook writes over a function's start
    breakpoint_bytes: int
