"""Repairs and links what BCC's compiler emits."""

import struct
from collections.abc import Sequence

_INSTRUCTION = struct.Struct("<BBhi")
_JUMP_CLASSES, _GOTO, _CALL, _EXIT = (5, 6), 0x05, 0x85, 0x95
_LOAD_64_BITS = 0x18
_FUNCTION_ADDRESS = 4  # as that instruction's source register


def _jumps(opcode: int) -> bool:
    return opcode & 7 in _JUMP_CLASSES and opcode not in (_CALL, _EXIT)


def with_explicit_jumps(code: bytes) -> bytes:
    """Puts `goto +0` wherever plain code falls into a jump's target. The program must make no BPF-to-BPF calls.

    Linux 6.1 accepts a loop only if a jump closes it, and clang 14 may lay one out to close by falling through.
    The verifier removes these jumps again.
    """
    old = list(_INSTRUCTION.iter_unpack(code))
    targets = {index + 1 + offset for index, (opcode, _, offset, _) in enumerate(old) if _jumps(opcode)}
    padded = {index for index in targets if index and not _jumps(old[index - 1][0]) and old[index - 1][0] != _EXIT}
    places, added = [], 0
    for index in range(len(old)):
        added += index in padded
        places.append(index + added)
    new = bytearray()
    for index, (opcode, registers, offset, constant) in enumerate(old):
        if index in padded:
            new += _INSTRUCTION.pack(_GOTO, 0, 0, 0)
        moved = places[index + 1 + offset] - places[index] - 1 if _jumps(opcode) else offset
        new += _INSTRUCTION.pack(opcode, registers, moved, constant)
    return bytes(new)


def with_callbacks(code: bytes, callbacks: Sequence[bytes]) -> tuple[bytes, list[int]]:
    """Append the callbacks that the code names by their index. Return the whole, and where each of them begins."""
    linked = list(_INSTRUCTION.iter_unpack(code))
    starts: dict[int, int] = {}
    # The list grows as it is walked, since a callback may name another.
    for place, (opcode, registers, offset, number) in enumerate(linked):
        if opcode != _LOAD_64_BITS or registers >> 4 != _FUNCTION_ADDRESS:
            continue
        if number not in starts:
            starts[number] = len(linked)
            linked += _INSTRUCTION.iter_unpack(callbacks[number])
        linked[place] = (opcode, registers, offset, starts[number] - place - 1)
    return b"".join(_INSTRUCTION.pack(*instruction) for instruction in linked), list(starts.values())
