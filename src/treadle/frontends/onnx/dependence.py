"""Finds the inputs on which a tensor that has to be constant depends."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from treadle.errors import ModelError
from treadle.frontends.binding import MAX_BOUND_ELEMENTS, UnboundInputError
from treadle.graph.builder import current
from treadle.graph.liveness import used_symbols
from treadle.graph.nodes import Value
from treadle.graph.ops import NotConstantError
from treadle.ir.index import at_most, product
from treadle.ir.program import TensorInfo


def explain(
    error: NotConstantError, inputs: Mapping[str, Value], bound: Collection[str]
) -> ModelError:
    """An `UnboundInputError` if the values of a few small inputs could make it constant."""
    sources = _sources_of(error.value)
    needed = tuple(name for name, x in inputs.items() if x in sources and name not in bound)
    if not needed or not all(_may_be_small(inputs[name]) for name in needed):
        return ModelError(
            str(error), "Store it in the model as an initializer, or give the inputs fixed shapes."
        )
    infos = tuple(
        TensorInfo(name, x.dtype, tuple(n if isinstance(n, int) else str(n) for n in x.shape))
        for name, x in inputs.items()
    )
    return UnboundInputError(
        f"{error}, but depends on the input {', '.join(map(repr, needed))}\n"
        "  treadle.compile(model).run(inputs) compiles such a model anew for each value, so there "
        "is no one artifact to save. For that, store the input in the model as an initializer.",
        needed,
        infos,
    )


def _may_be_small(x: Value) -> bool:
    count = product(x.shape)
    return at_most(count, MAX_BOUND_ELEMENTS) or (len(x.shape) == 1 and not isinstance(count, int))


def _sources_of(value: Value) -> set[Value]:
    """Everything that it is computed from, as a tensor or as a size that was read from one."""
    read_from = {symbol: x for x, symbol in current().symbols.items()}
    seen, pending = {value}, [value]
    while pending:
        if node := pending.pop().node:
            sizes = (read_from[symbol] for symbol in used_symbols(node) if symbol in read_from)
            found = {*node.inputs, *sizes} - seen
            seen |= found
            pending += found
    return seen
