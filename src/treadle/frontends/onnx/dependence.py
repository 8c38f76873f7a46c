"""Finds what a call must tell, for a tensor that has to be constant to become so."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from treadle.errors import ModelError
from treadle.frontends.binding import MAX_BOUND_ELEMENTS, Lack, UnboundInputError
from treadle.frontends.names import printable
from treadle.frontends.onnx.arguments import OTHER_FILES
from treadle.graph.builder import current
from treadle.graph.liveness import used_symbols
from treadle.graph.nodes import Value
from treadle.graph.ops import NotConstantError
from treadle.ir.index import Symbol, at_most, product
from treadle.ir.program import TensorInfo

_FIX_SIZES = "It may be, if you fix the open sizes with input_shapes."


def explain(
    error: NotConstantError,
    inputs: Mapping[str, Value],
    bound: Collection[str],
    operands: Mapping[str, Value],
) -> ModelError:
    """An `UnboundInputError` if a call could make it constant.

    `operands` are those of the main graph's node that failed, or that holds the one which did.
    """
    sources, symbols = _sources_of(error.value)
    needed = tuple(name for name, x in inputs.items() if x in sources and name not in bound)
    sizes = {
        (name, axis): size
        for name, x in inputs.items()
        for axis, size in enumerate(x.shape)
        if isinstance(size, Symbol)
    }
    deciding = [
        name
        for name, x in operands.items()
        if x in sources and x.node and not x.dtype.is_float and _may_be_small(x)
        if name not in bound and not _sources_of(x)[0].isdisjoint(inputs.values())
    ]
    are_small = needed and all(_may_be_small(inputs[name]) for name in needed)
    # Floats seldom repeat, while what they decide does.
    if are_small and not (deciding and any(inputs[name].dtype.is_float for name in needed)):
        lack, cause = Lack(values=needed), f"the input {_listed(needed)}"
    elif sizes and not needed:
        # A size that was found in mid-run may follow from any dimension.
        is_known = symbols and symbols <= {*sizes.values()}
        axes = tuple(axis for axis, size in sizes.items() if size in symbols or not is_known)
        lack, cause = Lack(axes=axes), f"the shape of {_listed({name for name, _ in axes})}"
    elif needed and deciding:
        lack, cause = Lack(tensor=deciding[-1]), f"the data of {_listed(needed)}"
    else:
        return ModelError(str(error), _FIX_SIZES if sizes else OTHER_FILES)
    infos = tuple(
        TensorInfo(name, x.dtype, tuple(n if isinstance(n, int) else str(n) for n in x.shape))
        for name, x in inputs.items()
    )
    remedy = "For one, give input_shapes." if lack.axes else "Keep the ONNX file, and run that."
    return UnboundInputError(
        f"{error}, but depends on {cause}\n"
        "  treadle.compile(model).run(inputs) compiles such a model anew for each case, so there "
        f"is no one artifact to save. {remedy}",
        lack,
        infos,
    )


def _listed(names: Collection[str]) -> str:
    return ", ".join(f"'{printable(name)}'" for name in sorted(names))


def _may_be_small(x: Value) -> bool:
    count = product(x.shape)
    is_list = len(x.shape) == 1 and not isinstance(count, int)
    return is_list or at_most(count, MAX_BOUND_ELEMENTS)


def _sources_of(value: Value) -> tuple[set[Value], set[Symbol]]:
    """The tensors that it is computed from, also by way of a size, and the symbols among them."""
    read_from = {symbol: x for x, symbol in current().symbols.items()}
    seen, symbols, pending = {value}, set[Symbol](), [value]
    while pending:
        if node := pending.pop().node:
            used = used_symbols(node)
            found = {*node.inputs, *(read_from[each] for each in used if each in read_from)} - seen
            seen |= found
            symbols |= used
            pending += found
    return seen, symbols
