"""The effects of x86-64's common integer instructions on an abstract state. Opcodes are those of Intel's manual.

The daemon follows libcuda's short functions with these, to learn where behind them a probe can go.
"""

from watchdogd.kernel.placement.abstract import (
    FILE,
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
)

# Registers and arithmetic operations, in the order of their encodings
_RAX, _RCX, _RDX, _RBX, _RSP, _RBP, _RSI, _RDI = range(8)
_ADD, _OR, _ADC, _SBB, _AND, _SUB, _XOR, _CMP = range(8)
_REX_B = 1
_REX_X = 2
_REX_R = 4
_REX_W = 8
_REX_PREFIXES = range(0x40, 0x50)
_TWO_BYTE_ESCAPE = 0x0F
_OPERAND_SIZE = 0x66
_FS = 0x64
_PREFIXES = (_OPERAND_SIZE, _FS, 0x2E, 0x3E, 0xF2, 0xF3)  # the rest are padding and hints to these instructions
_EQUAL = 4  # the low four bits of je
_NOT_EQUAL = 5
_REGISTER_MODE = 3  # the ModRM mode that names a register, and no memory
_DISPLACEMENT_BYTES = (0, 1, 4)  # by the other modes
# The ModRM extensions of opcode 0xFF
_INDIRECT_CALL = 2
_INDIRECT_JUMP = 4

# A register's number, or an address in memory.
Operand = int | Value | None


class _Instruction:
    """Decodes one instruction field by field, and reads and writes its operands."""

    def __init__(self, state: State, code: bytes) -> None:
        self.state = state
        self._code = code
        self._start = state.address
        self._prefixes = set()
        opcode = self._byte()
        while opcode in _PREFIXES:
            self._prefixes.add(opcode)
            opcode = self._byte()
        self._rex = 0
        if opcode in _REX_PREFIXES:
            self._rex = opcode
            opcode = self._byte()
        if opcode == _TWO_BYTE_ESCAPE:
            opcode = (opcode << 8) | self._byte()
        self.opcode = opcode
        self.width = 4
        if self._rex & _REX_W:
            self.width = WORD_BYTES
        elif _OPERAND_SIZE in self._prefixes:
            self.width = 2

    @property
    def immediate_bytes(self) -> int:
        return min(self.width, 4)

    @property
    def register_in_opcode(self) -> int:
        return self._extend(self.opcode, _REX_B)

    def take(self, size: int) -> int:
        """Consume a signed field."""
        position = self.state.address - self._start
        if position + size > len(self._code):
            raise Unsupported
        self.state.address += size
        return int.from_bytes(self._code[position : position + size], "little", signed=True)

    def target(self, size: int) -> Value:
        """Consume a distance from the next instruction, and return the address that it leads to."""
        distance = self.take(size)
        return Value(FILE, self.state.address + distance)

    def operands(self, immediate_bytes: int = 0) -> tuple[int, Operand]:
        """Consume a ModRM byte and its address. The immediate's size is needed for an address relative to %rip."""
        modrm = self._byte()
        mode = modrm >> 6
        register = self._extend(modrm >> 3, _REX_R)
        if mode == _REGISTER_MODE:
            return register, self._extend(modrm, _REX_B)
        return register, self._memory_address(modrm, immediate_bytes)

    def _memory_address(self, modrm: int, immediate_bytes: int) -> Value | None:
        """Consume the rest of a memory operand. Its address is unknown if it has an index or is thread-local."""
        mode = modrm >> 6
        if mode == 0 and (modrm & 7) == _RBP:  # relative to %rip
            return add(self.target(4), number(immediate_bytes))
        base_field = modrm
        is_known = _FS not in self._prefixes
        if (modrm & 7) == _RSP:  # a SIB byte follows
            base_field = self._byte()
            index = self._extend(base_field >> 3, _REX_X)
            if index != _RSP:  # which stands for no index
                self.state.read(index)
                is_known = False
            if mode == 0 and (base_field & 7) == _RBP:  # no base
                self.take(4)
                return None
        base = self.state.read(self._extend(base_field, _REX_B))
        displacement = self.take(_DISPLACEMENT_BYTES[mode])
        if not is_known:
            return None
        return add(base, number(displacement))

    def extension(self) -> int:
        """Look ahead at the ModRM field that picks one of a group of instructions."""
        modrm = self._byte()
        self.state.address -= 1
        return (modrm >> 3) & 7

    def read(self, operand: Operand) -> Value | None:
        if isinstance(operand, int):
            return self.state.read(operand, self.width)
        return self.state.load(operand, self.width)

    def write(self, operand: Operand, value: Value | None) -> None:
        if not isinstance(operand, int):
            self.state.store(operand, value, self.width)
        elif self.width == 1 and not self._rex:
            self.state.write(operand & 3, None)  # 4 to 7 are %ah to %bh
        else:
            self.state.write(operand, value, self.width)

    def _byte(self) -> int:
        return self.take(1) & 0xFF

    def _extend(self, field: int, rex_bit: int) -> int:
        """Make a register's number of the low three bits of a field, and one bit of the REX prefix."""
        if self._rex & rex_bit:
            return (field & 7) | 8
        return field & 7


def _execute(state: State, code: bytes) -> Branch | None:
    instruction = _Instruction(state, code)
    branch = _branch(instruction)
    if branch:
        return branch
    # Each of these executes the instruction if it is of its kind, and returns whether it was.
    for try_to_execute in (_use_stack, _move, _compute, _clobber):
        if try_to_execute(instruction):
            return None
    raise Unsupported


def _branch(instruction: _Instruction) -> Branch | None:
    opcode = instruction.opcode
    zero_flag = instruction.state.zero_flag
    conditions = {_EQUAL: zero_flag, _NOT_EQUAL: negate(zero_flag)}
    taken = conditions.get(opcode & 0xF)
    if 0x70 <= opcode <= 0x7F:  # short jcc
        return Branch("jump", instruction.target(1), taken)
    if 0x0F80 <= opcode <= 0x0F8F:  # near jcc
        return Branch("jump", instruction.target(4), taken)
    if opcode == 0xEB:
        return Branch("jump", instruction.target(1))
    if opcode == 0xE9:
        return Branch("jump", instruction.target(4))
    if opcode == 0xE8:
        return Branch("call", instruction.target(4))
    if opcode == 0xC3:
        return Branch("return")
    if opcode != 0xFF:
        return None
    extension = instruction.extension()
    if extension not in (_INDIRECT_CALL, _INDIRECT_JUMP):
        return None
    instruction.width = WORD_BYTES
    _, operand = instruction.operands()
    target = instruction.read(operand)
    if extension == _INDIRECT_CALL:
        return Branch("call", target)
    return Branch("jump", target)


def _use_stack(instruction: _Instruction) -> bool:
    state = instruction.state
    if instruction.width == 2:
        return False
    if 0x50 <= instruction.opcode <= 0x57:  # push
        value = state.read(instruction.register_in_opcode)
        state.write(_RSP, add(state.read(_RSP), number(-WORD_BYTES)))
        state.store(state.read(_RSP), value, WORD_BYTES)
    elif 0x58 <= instruction.opcode <= 0x5F:  # pop
        _pop(state, instruction.register_in_opcode)
    elif instruction.opcode == 0xC9:  # leave
        state.write(_RSP, state.read(_RBP))
        _pop(state, _RBP)
    else:
        return False
    return True


def _pop(state: State, register: int) -> None:
    value = state.load(state.read(_RSP), WORD_BYTES)
    state.write(_RSP, add(state.read(_RSP), number(WORD_BYTES)))
    state.write(register, value)
    state.read(register)  # compilers pop into any free register just to move the stack pointer


def _move(instruction: _Instruction) -> bool:
    """Execute mov, lea or a nop. Return False for any other instruction."""
    opcode = instruction.opcode
    if opcode in (0x88, 0x8A, 0xC6):
        instruction.width = 1
    if opcode in (0x88, 0x89):  # mov from a register
        register, operand = instruction.operands()
        instruction.write(operand, instruction.read(register))
    elif opcode in (0x8A, 0x8B):  # mov to a register
        register, operand = instruction.operands()
        instruction.write(register, instruction.read(operand))
    elif opcode in (0xC6, 0xC7) and instruction.extension() == 0:  # mov of an immediate
        _, operand = instruction.operands(instruction.immediate_bytes)
        immediate = instruction.take(instruction.immediate_bytes)
        instruction.write(operand, number(immediate))
    elif 0xB8 <= opcode <= 0xBF:  # mov of an immediate to a register
        immediate = instruction.take(instruction.width)
        instruction.write(instruction.register_in_opcode, number(immediate))
    elif opcode == 0x8D:  # lea
        register, operand = instruction.operands()
        if isinstance(operand, int):
            return False  # a register has no address, so this is no valid instruction
        instruction.write(register, operand)
    elif opcode in (0x0F1E, 0x0F1F):  # endbr64, and the long nops
        instruction.operands()
    else:
        return opcode == 0x90 and instruction.register_in_opcode == _RAX  # nop. With REX.B it is an xchg.
    return True


def _compute(instruction: _Instruction) -> bool:
    """Execute add, or, adc, sbb, and, sub, xor, cmp or test, in any of their forms."""
    opcode = instruction.opcode
    is_test = opcode in (0x84, 0x85, 0xA8, 0xA9) or (opcode in (0xF6, 0xF7) and instruction.extension() == 0)
    is_basic_form = opcode < 0x40 and (opcode & 7) < 6
    if not (is_test or is_basic_form or opcode in (0x80, 0x81, 0x83)):
        return False
    if not opcode & 1:  # even opcodes work on bytes
        instruction.width = 1
    operation = opcode >> 3
    destination: Operand
    same_operands = False
    if opcode in (0x80, 0x81, 0x83, 0xF6, 0xF7):  # with an immediate
        size = 1 if opcode == 0x83 else instruction.immediate_bytes
        operation = instruction.extension()
        _, destination = instruction.operands(size)
        right: Value | None = number(instruction.take(size))
    elif opcode in (0xA8, 0xA9) or (is_basic_form and opcode & 4):  # %rax with an immediate
        destination = _RAX
        right = number(instruction.take(instruction.immediate_bytes))
    else:
        source: Operand
        if opcode & 2:  # the direction bit
            destination, source = instruction.operands()
        else:
            source, destination = instruction.operands()
        same_operands = source == destination
        right = instruction.read(source)
    left = instruction.read(destination)

    result = None
    if is_test:
        result = left if same_operands else None
    elif operation == _ADD:
        result = add(left, right)
    elif operation in (_SUB, _CMP):
        result = add(left, right, -1)
    elif operation == _XOR and same_operands:
        result = number(0)
    instruction.state.zero_flag = is_zero(result, instruction.width)
    if not is_test and operation != _CMP:
        instruction.write(destination, result)
        if operation in (_AND, _OR):
            instruction.read(destination)  # usually made only to set the flags
    return True


def _clobber(instruction: _Instruction) -> bool:
    """Execute an instruction whose result does not matter, by forgetting what it overwrites."""
    opcode = instruction.opcode
    destination: Operand
    if opcode == 0x0FA3 or (opcode == 0x0FBA and instruction.extension() == 4):  # bt, which leaves the zero flag
        size = {0x0FA3: 0, 0x0FBA: 1}[opcode]
        _, operand = instruction.operands(size)
        instruction.read(operand)
        instruction.take(size)
        return True
    if opcode in (0xC0, 0xD0, 0xD2, 0xF6, 0xFE) or 0x0F90 <= opcode <= 0x0F9F:  # the forms that work on bytes
        instruction.width = 1
    if opcode in (0x63, 0x69, 0x6B, 0x0FAF, 0x0FB6, 0x0FB7, 0x0FBE, 0x0FBF) or 0x0F40 <= opcode <= 0x0F4F:
        size = {0x69: instruction.immediate_bytes, 0x6B: 1}.get(opcode, 0)  # movsx, movzx, imul, cmov
        destination, source = instruction.operands(size)
        instruction.take(size)
        instruction.read(source)
    elif opcode in (0xC0, 0xC1):  # shifts by an immediate
        _, destination = instruction.operands(1)
        instruction.take(1)
    elif (
        0xD0 <= opcode <= 0xD3  # other shifts
        or 0x0F90 <= opcode <= 0x0F9F  # setcc
        or (opcode in (0xF6, 0xF7) and instruction.extension() in (2, 3))  # not, neg
        or (opcode in (0xFE, 0xFF) and instruction.extension() in (0, 1))  # inc, dec
    ):
        _, destination = instruction.operands()
    elif opcode == 0x98:  # cltq
        destination = _RAX
    else:
        return False
    instruction.write(destination, None)
    instruction.state.zero_flag = None
    return True


X86_64 = Architecture(
    execute=_execute,
    register_count=16,
    arguments=(_RDI, _RSI, _RDX, _RCX, 8, 9),
    result=_RAX,
    callee_saved=(_RBX, _RBP, 12, 13, 14, 15),
    frame=(_RSP,),
    patch_bytes=12,
    breakpoint_bytes=1,
)
