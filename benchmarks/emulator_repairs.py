"""Where tinygrad's emulator departs from AMD's manuals, these wrap or supply an instruction.

A wrapper takes the addresses of a wave's scalar registers, of its vector registers, of global
memory, of shared memory, and two more.
"""

import ctypes
from types import SimpleNamespace

import numpy as np

#: The scalar registers that hold the mask of active lanes.
EXEC = 126
M0 = 124
#: In place of a scalar register, for an address that vector registers hold whole.
OFF = 127


def repair(emu):
    decode = emu._decode_at

    def repaired(address, architecture):
        instruction = emu.decode_inst(ctypes.string_at(address, 16), architecture)
        if emu._op_name(instruction) == "GLOBAL_LOAD_LDS_DWORDX4":
            return _as_runner(_direct_load(instruction, emu.PC_LO_IDX)), instruction
        (program, runtime), instruction = decode(address, architecture)
        name, lanes = emu._op_name(instruction), emu._wave_size(architecture)

        def run(*memories):
            runtime.fxn(*(memories[n] for n in program.arg.globals))

        if not name.startswith(("DS_LOAD", "DS_READ")):
            return (program, runtime), instruction
        return _as_runner(_shared_load(run, instruction, name, lanes)), instruction

    emu._decode_at = repaired


def _as_runner(wrapper):
    return SimpleNamespace(arg=SimpleNamespace(globals=range(6))), SimpleNamespace(fxn=wrapper)


def _active(scalars, lanes):
    mask = _words(scalars, EXEC, lanes // 32).view(np.uint8)
    return np.unpackbits(mask, bitorder="little").view(bool)


def _words(memory, first, count):
    words = (ctypes.c_uint32 * count).from_address(memory.value + 4 * first)
    return np.frombuffer(words, np.uint32)


def _shared_load(run, instruction, name, lanes):
    """Inactive lanes read nothing, and a load of half a register keeps the other half."""
    numbers = [operand.offset % 256 for operand in (instruction.addr, instruction.vdst)]

    def wrapper(scalars, vectors, *rest):
        is_active = _active(scalars, lanes)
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


def _direct_load(instruction, counter):
    """Each active lane's 16 bytes go to shared memory, in the lanes' order from M0 on."""
    register, base = instruction.addr.offset % 256, instruction.saddr.offset
    offset = (instruction.offset ^ 0x1000) - 0x1000

    def wrapper(scalars, vectors, _, shared, *rest):
        low, high = (_words(vectors, (register + n) * 64, 64).astype(np.uint64) for n in (0, 1))
        sources = low + (high << 32 if base == OFF else _words(scalars, base, 2).view(np.uint64))
        start = shared.value + int(_words(scalars, M0, 1)[0]) + offset
        for lane in np.flatnonzero(_active(scalars, 64)).tolist():
            ctypes.memmove(start + 16 * lane, int(sources[lane]) + offset, 16)
        _words(scalars, counter, 2).view(np.uint64)[0] += instruction.size()

    return wrapper
