import struct

from watchdogd.kernel.bytecode import with_explicit_jumps

MOVE, ADD, GOTO, IF_BELOW, EXIT = 0xB7, 0x07, 0x05, 0xA5, 0x95


def program(*instructions):
    return b"".join(struct.pack("<BBhi", opcode, 0, offset, constant) for opcode, offset, constant in instructions)


def test_a_loop_that_closes_by_falling_through_is_closed_by_a_jump():
    before = program((MOVE, 0, 0), (GOTO, 1, 0), (ADD, 0, 1), (IF_BELOW, -2, 9), (EXIT, 0, 0))
    after = program((MOVE, 0, 0), (GOTO, 2, 0), (ADD, 0, 1), (GOTO, 0, 0), (IF_BELOW, -3, 9), (EXIT, 0, 0))
    assert with_explicit_jumps(before) == after


def test_no_unreachable_jump_is_put_after_an_exit():
    code = program((IF_BELOW, 1, 9), (EXIT, 0, 0), (MOVE, 0, 0), (EXIT, 0, 0))
    assert with_explicit_jumps(code) == code
