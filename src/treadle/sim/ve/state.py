"""The records that simulated code shares with Python, and the host functions that use them."""

from __future__ import annotations

import enum

from treadle.codegen.objects import LlvmText
from treadle.codegen.support.words import WordBuilder, lt, ne, routine
from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir.abi import Context
from treadle.ir.index import Index
from treadle.targets import host

STATE = "treadle_sim_ve_state"
#: The size of the buffer that starts at address 0, and stands for one that is not known.
UNBOUNDED = 1 << 62
_TURNS_PER_POLL = 256


class State(enum.IntEnum):
    """Of one loaded module."""

    #: The `Tally` of the function that had the first fault, or 0.
    FAULTED = 0
    SITE = 1
    #: Of the bad access, and of its buffer.
    ADDRESS = 2
    BASE = 3
    SIZE = 4
    #: The caller's arrays: their number, and the address of a base and a size for each.
    ARRAY_COUNT = 5
    ARRAYS = 6
    #: Of the call, or 0.
    CONTEXT = 7
    WORDS = 8


class Tally(enum.IntEnum):
    """Of one function."""

    FUNCTION = 0
    INSTRUCTIONS = 1
    LANES = 2
    VECTOR_FLOPS = 3
    SCALAR_FLOPS = 4
    WORDS = 5


def state_module() -> LlvmText:
    record = f"@{STATE} = global [{State.WORDS.value} x i64] zeroinitializer"
    return LlvmText(STATE, f'target triple = "{host.target().triple}"\n{record}\n')


def _state(b: WordBuilder) -> Index:
    return b.word(ir.FunctionAddress(ir.I64, STATE))


@routine("treadle_sim_ve_fail")
def fail(
    b: WordBuilder, tally: Index, site: Index, address: Index, base: Index, size: Index
) -> None:
    state = _state(b)
    b.return_if(ne(b.atomic("compare_exchange", state, State.FAULTED, 0, tally), 0))
    for field, word in enumerate((site, address, base, size), State.SITE):
        b.set(state, field, word)


@routine("treadle_sim_ve_must_stop")
def must_stop(b: WordBuilder, turn: Index) -> None:
    """It looks only at turn 0, and at every so many after that."""
    b.return_if(ne(turn % _TURNS_PER_POLL, 0))
    b.return_if(ne(b.atomic("load", _state(b), State.FAULTED), 0), 1)
    context = b.get(_state(b), State.CONTEXT)
    with b.if_(ne(context, 0)):
        b.return_(b.result(ex.as_expr(b.get(context, Context.POLL)), context))


@routine("treadle_sim_ve_buffer")
def buffer_of(b: WordBuilder, address: Index, extent: Index, wants_size: Index) -> None:
    """The base or the size of a pointer's buffer. An extent that is not known is negative."""

    def give_if(condition: ir.Expr, base: Index, size: Index) -> None:
        b.return_if(condition, base + wants_size * (size - base))

    give_if(lt(-1, extent), address, extent)
    arrays = b.get(_state(b), State.ARRAYS)
    with b.loop("array", b.get(_state(b), State.ARRAY_COUNT)) as array:
        base, size = b.get(arrays, 2 * array), b.get(arrays, 2 * array + 1)
        give_if(ex.apply("and", lt(base - 1, address), lt(address, base + size)), base, size)
    b.return_(wants_size * UNBOUNDED)


ROUTINES = (fail, must_stop, buffer_of)
