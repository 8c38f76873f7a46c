"""`call_packed`: a call of a function that is found by its name when the kernel runs."""

from __future__ import annotations

from treadle.ir import packed
from treadle.ir.index import Shape
from treadle.ir.packed import Argument
from treadle.schedule.language.buffers import DeclaredBuffer
from treadle.schedule.language.functions import Call
from treadle.schedule.language.tensor import Tensor
from treadle.schedule.refusals import refusal
from treadle.schedule.terms import I32, INDEX_TYPES, Term, as_term, index_term


class PackedCall(Call):
    """The operands are the words of `ir.packed`."""


def call_packed(name: str, *args: object) -> Term:
    """Calls what `treadle.register_func` has under a name, on buffers, numbers and strings."""
    if not isinstance(name, str) or not name:
        remedy = 'Give the name first, as in call_packed("f", ins[0], outs[0]).'
        raise refusal(f"call {name!r}", "That is not the name of a function.", remedy)
    arguments, words = list[Argument](), list[Term]()
    for each in args:
        if isinstance(each, str):
            arguments.append(Argument("text", each))
        elif isinstance(each, DeclaredBuffer):
            shape, strides = each.layout
            dtype, rank = each.item.dtype.value, len(shape)
            arguments.append(Argument("input" if each.is_input else "buffer", dtype, rank))
            words += each.access_ptr("rw"), *_terms(shape), *_terms(strides)
        elif isinstance(each, Tensor) and each.ndim:
            remedy = "Pass its buffer, from the ins or outs of a te.extern."
            raise refusal(f"call {name}", f"{each.name} is a tensor.", remedy)
        elif (term := as_term(each)).type.lanes > 1:
            raise refusal(f"call {name}", f"{term} is a vector.", "Store it, and pass the buffer.")
        else:
            arguments.append(Argument("address" if term.type.scope else "number", term.dtype))
            words.append(term)
    return PackedCall(I32, tuple(words), packed.symbol_of(name, arguments))


def _terms(indices: Shape) -> list[Term]:
    return [index_term(each, INDEX_TYPES[1]) for each in indices]
