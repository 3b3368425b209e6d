"""Repairs and links the bytecode that BCC's compiler emits."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

_INSTRUCTION = struct.Struct("<BBhi")
_CLASS_MASK = 0x07
_JUMP_CLASSES = (0x05, 0x06)  # BPF_JMP and BPF_JMP32
_GOTO = 0x05
_CALL = 0x85
_EXIT = 0x95
_LOAD_64_BITS = 0x18
_FUNCTION_ADDRESS = 4  # BPF_PSEUDO_FUNC, as the source register of a 64-bit load


class _Instruction(NamedTuple):
    opcode: int
    registers: int = 0  # the source in the high four bits, and the destination in the low four
    offset: int = 0  # of a jump's target, counted from the next instruction
    constant: int = 0

    @property
    def is_jump(self) -> bool:
        return (self.opcode & _CLASS_MASK) in _JUMP_CLASSES and self.opcode not in (_CALL, _EXIT)

    @property
    def loads_function_address(self) -> bool:
        return self.opcode == _LOAD_64_BITS and self.registers >> 4 == _FUNCTION_ADDRESS


def _decode(code: bytes) -> list[_Instruction]:
    return [_Instruction(*fields) for fields in _INSTRUCTION.iter_unpack(code)]


def _encode(instructions: Sequence[_Instruction]) -> bytes:
    return b"".join(_INSTRUCTION.pack(*instruction) for instruction in instructions)


def with_explicit_jumps(code: bytes) -> bytes:
    """Put `goto +0` wherever plain code falls into a jump's target. The program must make no BPF-to-BPF calls.

    Linux 6.1 accepts a loop only if a jump closes it, and clang 14 may lay one out to close by falling through.
    The verifier removes these jumps again.
    """
    old = _decode(code)
    targets = {index: index + 1 + jump.offset for index, jump in enumerate(old) if jump.is_jump}
    all_targets = set(targets.values())

    new: list[_Instruction] = []
    new_indices = []
    for index, instruction in enumerate(old):
        if index > 0 and index in all_targets:
            previous = old[index - 1]
            if not previous.is_jump and previous.opcode != _EXIT:
                new.append(_Instruction(_GOTO))
        new_indices.append(len(new))
        new.append(instruction)

    for index, target in targets.items():
        offset = new_indices[target] - new_indices[index] - 1
        new[new_indices[index]] = old[index]._replace(offset=offset)
    return _encode(new)


def with_callbacks(code: bytes, callbacks: Sequence[bytes]) -> tuple[bytes, list[int]]:
    """Append the callbacks that the code names by their index. Return the whole, and where each of them begins."""
    linked = _decode(code)
    starts: dict[int, int] = {}
    # The list grows as it is walked, since a callback may name another.
    for index, instruction in enumerate(linked):
        if not instruction.loads_function_address:
            continue
        callback = instruction.constant
        if callback not in starts:
            starts[callback] = len(linked)
            linked += _decode(callbacks[callback])
        linked[index] = instruction._replace(constant=starts[callback] - index - 1)
    return _encode(linked), list(starts.values())
