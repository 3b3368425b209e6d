"""The effects of aarch64's integer instructions on an abstract state. Field names are those of Arm's manual."""

from watchdogd.kernel.placement.abstract import (
    FILE,
    NUMBER,
    WORD_BYTES,
    Architecture,
    Branch,
    State,
    Unsupported,
    Value,
    add,
    is_zero,
    negate,
    number,
    signed,
)

_LR = 30
_SP = 31  # also the zero register, by the instruction
_EQUAL = 0
_NOT_EQUAL = 1
_POST_INDEX = 1
_PRE_INDEX = 3
_UNSCALED = 0b0110  # `option` and `S` of an offset register that is neither extended nor shifted
_PAGE_BITS = 12  # of adrp
_INSTRUCTION_BYTES = 4


class _Instruction:
    """Decodes the fields of one instruction, and reads and writes its registers."""

    def __init__(self, state: State, word: int) -> None:
        self.state = state
        self.word = word
        self.address = state.address
        self.rd = self.bits(0, 5)
        self.rn = self.bits(5, 5)
        self.rm = self.bits(16, 5)
        self.width = WORD_BYTES if self.bits(31, 1) else 4

    def bits(self, first: int, count: int) -> int:
        mask = (1 << count) - 1
        return (self.word >> first) & mask

    def matches(self, mask: int, pattern: int) -> bool:
        return (self.word & mask) == pattern

    def target(self, first: int, count: int) -> Value:
        """Return the address that a field leads to, as a signed count of instructions from this one."""
        distance = signed(self.bits(first, count), count)
        return Value(FILE, self.address + _INSTRUCTION_BYTES * distance)

    def read(self, register: int) -> Value | None:
        """Return an operand, or None if it is unknown, and note that it was used. Here _SP's number means zero."""
        if register == _SP:
            return number(0)
        return self.state.read(register, self.width)

    def write(self, register: int, value: Value | None) -> None:
        if register != _SP:
            self.state.write(register, value, self.width)


def _execute(state: State, code: bytes) -> Branch | None:
    if len(code) < _INSTRUCTION_BYTES or state.address % _INSTRUCTION_BYTES:
        raise Unsupported
    instruction = _Instruction(state, int.from_bytes(code[:_INSTRUCTION_BYTES], "little"))
    state.address += _INSTRUCTION_BYTES
    if instruction.matches(0xFFFFFF1F, 0xD503231F):  # paciasp, autiasp and the like
        state.write(_LR, None)
    elif instruction.word == 0xD503201F or instruction.matches(0xFFFFFF3F, 0xD503241F):  # nop, bti
        pass
    elif instruction.matches(0x1C000000, 0x14000000):
        return _branch(instruction)
    elif instruction.matches(0x1C000000, 0x10000000):
        _compute_with_immediate(instruction)
    elif instruction.matches(0x0E000000, 0x0A000000):
        _compute_with_registers(instruction)
    elif instruction.matches(0x0E000000, 0x08000000):
        _load_or_store(instruction)
    else:
        raise Unsupported
    return None


def _branch(instruction: _Instruction) -> Branch:
    state = instruction.state
    if instruction.matches(0xFC000000, 0x14000000):  # b
        return Branch("jump", instruction.target(0, 26))
    if instruction.matches(0xFC000000, 0x94000000):  # bl
        return Branch("call", instruction.target(0, 26))
    if instruction.matches(0xFF000000, 0x54000000):  # b.cond
        conditions = {_EQUAL: state.zero_flag, _NOT_EQUAL: negate(state.zero_flag)}
        taken = conditions.get(instruction.bits(0, 4))
        return Branch("jump", instruction.target(5, 19), taken)
    if instruction.matches(0x7E000000, 0x34000000):  # cbz, cbnz
        taken = is_zero(instruction.read(instruction.rd), instruction.width)
        if instruction.bits(24, 1):  # cbnz
            taken = negate(taken)
        return Branch("jump", instruction.target(5, 19), taken)
    if instruction.matches(0x7E000000, 0x36000000):  # tbz, tbnz
        instruction.read(instruction.rd)
        return Branch("jump", instruction.target(5, 14), None)
    if instruction.matches(0xFFFFFC1F, 0xD61F0000):  # br
        return Branch("jump", instruction.read(instruction.rn))
    if instruction.matches(0xFFFFFC1F, 0xD63F0000):  # blr
        return Branch("call", instruction.read(instruction.rn))
    if instruction.word in (0xD65F03C0, 0xD65F0BFF, 0xD65F0FFF):  # ret, retaa, retab
        return Branch("return")
    raise Unsupported


def _compute_with_immediate(instruction: _Instruction) -> None:
    state = instruction.state
    if instruction.matches(0x1F000000, 0x10000000):  # adr, adrp
        immhi = instruction.bits(5, 19)
        immlo = instruction.bits(29, 2)
        distance = signed((immhi << 2) | immlo, 21)
        address = instruction.address + distance
        if instruction.bits(31, 1):  # adrp counts in pages
            page = instruction.address >> _PAGE_BITS
            address = (page + distance) << _PAGE_BITS
        instruction.width = WORD_BYTES
        instruction.write(instruction.rd, Value(FILE, address))
    elif instruction.matches(0x1F800000, 0x11000000):  # add, sub, cmp
        imm12 = instruction.bits(10, 12)
        if instruction.bits(22, 1):  # lsl #12
            imm12 <<= 12
        _add_or_subtract(instruction, state.read(instruction.rn), number(imm12))
    elif instruction.matches(0x1F800000, 0x12800000):
        _move_wide(instruction)
    else:  # logic and bit fields
        instruction.read(instruction.rn)
        if instruction.matches(0x7F800000, 0x72000000):  # ands, tst
            state.zero_flag = None
            instruction.write(instruction.rd, None)
        else:
            state.write(instruction.rd, None)


def _move_wide(instruction: _Instruction) -> None:
    shift = 16 * instruction.bits(21, 2)
    part = instruction.bits(5, 16) << shift
    value = None
    if not instruction.bits(30, 1):  # movn
        value = number(~part)
    elif not instruction.bits(29, 1):  # movz
        value = number(part)
    else:  # movk
        old = instruction.read(instruction.rd)
        if old is not None and old.base == NUMBER:
            kept_bits = old.offset & ~(0xFFFF << shift)
            value = number(kept_bits | part)
    instruction.write(instruction.rd, value)


def _add_or_subtract(instruction: _Instruction, left: Value | None, right: Value | None) -> None:
    sign = -1 if instruction.bits(30, 1) else 1
    result = add(left, right, sign)
    sets_flags = instruction.bits(29, 1)
    if sets_flags:
        instruction.state.zero_flag = is_zero(result, instruction.width)
        instruction.write(instruction.rd, result)
    else:
        instruction.state.write(instruction.rd, result, instruction.width)


def _compute_with_registers(instruction: _Instruction) -> None:
    left = instruction.read(instruction.rn)
    right = instruction.read(instruction.rm)
    if instruction.matches(0x7FE0FFE0, 0x2A0003E0):  # mov
        instruction.write(instruction.rd, right)
    elif instruction.matches(0x1F20FC00, 0x0B000000):  # add, sub, cmp
        _add_or_subtract(instruction, left, right)
    elif instruction.matches(0x1F200000, 0x0B200000):  # the same with an extension, which may write sp
        _add_or_subtract(instruction, None, None)
    else:
        instruction.state.zero_flag = None
        if not instruction.matches(0x1FE00000, 0x1A400000):  # ccmp, which has no destination
            instruction.write(instruction.rd, None)


def _load_or_store(instruction: _Instruction) -> None:
    state = instruction.state
    registers = [instruction.rd]
    size = 1 << instruction.bits(30, 2)
    loads = instruction.bits(22, 2) != 0
    extends_sign = instruction.bits(23, 1) != 0
    indexing = 0
    offset: Value | None
    if instruction.matches(0x7E000000, 0x28000000):  # ldp, stp
        registers.append(instruction.bits(10, 5))
        size = instruction.width
        loads = instruction.bits(22, 1) != 0
        extends_sign = False
        indexing = instruction.bits(23, 2)
        offset = number(size * signed(instruction.bits(15, 7), 7))
    elif instruction.matches(0x3F000000, 0x39000000):  # an unsigned offset
        offset = number(size * instruction.bits(10, 12))
    elif instruction.matches(0x3F200000, 0x38000000):  # a signed offset
        indexing = instruction.bits(10, 2)
        offset = number(signed(instruction.bits(12, 9), 9))
    elif instruction.matches(0x3F200C00, 0x38200800):  # an offset in a register
        instruction.width = WORD_BYTES
        offset = instruction.read(instruction.rm)
        if instruction.bits(12, 4) != _UNSCALED:
            offset = None
    elif instruction.matches(0x3FFFFC00, 0x08DFFC00) or instruction.matches(0x3FFFFC00, 0x38BFC000):  # ldar, ldapr
        extends_sign = False
        offset = number(0)
    elif instruction.matches(0xBF000000, 0x18000000):  # ldr of a literal
        size = 4 << instruction.bits(30, 1)
        instruction.width = size
        instruction.write(instruction.rd, state.load(instruction.target(5, 19), size))
        return
    else:
        raise Unsupported

    base = state.read(instruction.rn)
    address = base if indexing == _POST_INDEX else add(base, offset)
    instruction.width = size
    for register in registers:
        if not loads:
            state.store(address, instruction.read(register), size)
        elif extends_sign:
            instruction.write(register, None)
        else:
            instruction.write(register, state.load(address, size))
        address = add(address, number(size))
    if indexing in (_POST_INDEX, _PRE_INDEX):
        state.write(instruction.rn, add(base, offset))


AARCH64 = Architecture(
    execute=_execute,
    register_count=32,
    arguments=tuple(range(8)),
    result=0,
    callee_saved=tuple(range(19, 30)),
    frame=(_SP, _LR),
    patch_bytes=16,
    breakpoint_bytes=_INSTRUCTION_BYTES,
)
