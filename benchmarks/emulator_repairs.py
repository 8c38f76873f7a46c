"""Where tinygrad's emulator departs from AMD's manuals, these wrap its own code for an instruction.

A wrapper takes the addresses of a wave's scalar registers, of its vector registers, and four more.
"""

import ctypes
from types import SimpleNamespace

import numpy as np

#: The scalar registers that hold the mask of active lanes.
EXEC = 126


def repair(emu):
    decode = emu._decode_at

    def repaired(address, architecture):
        (program, runtime), instruction = decode(address, architecture)
        name, lanes = emu._op_name(instruction), emu._wave_size(architecture)

        def run(*memories):
            runtime.fxn(*(memories[n] for n in program.arg.globals))

        if not name.startswith(("DS_LOAD", "DS_READ")):
            return (program, runtime), instruction
        wrapper = _shared_load(run, instruction, name, lanes)
        every = SimpleNamespace(arg=SimpleNamespace(globals=range(6)))
        return (every, SimpleNamespace(fxn=wrapper)), instruction

    emu._decode_at = repaired


def _words(memory, first, count):
    words = (ctypes.c_uint32 * count).from_address(memory.value + 4 * first)
    return np.frombuffer(words, np.uint32)


def _shared_load(run, instruction, name, lanes):
    """Inactive lanes read nothing, and a load of half a register keeps the other half."""
    numbers = [operand.offset % 256 for operand in (instruction.addr, instruction.vdst)]

    def wrapper(scalars, vectors, *rest):
        mask = _words(scalars, EXEC, lanes // 32).view(np.uint8)
        is_active = np.unpackbits(mask, bitorder="little").view(bool)
        address, result = (_words(vectors, number * lanes, lanes) for number in numbers)
        given, old = address.copy(), result.copy()
        address *= is_active
        run(scalars, vectors, *rest)
        np.copyto(address, given, where=~is_active)
        if "D16" in name:
            half = result & 0xFFFF
            joined = half << 16 | old & 0xFFFF if name.endswith("HI") else old & 0xFFFF0000 | half
            np.copyto(result, joined, where=is_active)

    return wrapper
