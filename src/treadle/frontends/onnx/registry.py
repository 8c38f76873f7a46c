"""The table of ONNX operators.

An operator is a function over `graph.ops`. Its positional parameters are the node's inputs, with
None for one that is left out. Its keyword-only parameters are the attributes that it understands,
and `outputs` is the number of results that the node asks for. A result that is None is refused.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from treadle.frontends.onnx.codes import Codes
from treadle.frontends.onnx.items import Item, Small, Strings
from treadle.frozen import frozen
from treadle.graph import ops
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType

#: Each operator has been compared with all its versions up to this one, and no later one is run.
NEWEST_OPSET = 29

#: These are built from the function bodies that the standard defines them by.
BY_FUNCTION_BODY = frozenset(
    {
        "BlackmanWindow",
        "CausalConvWithState",
        "GroupedMatMul",
        "HammingWindow",
        "HannWindow",
        "LinearAttention",
        "LogCumSumExp",
        "NegativeLogLikelihoodLoss",
        "Pack",
        "SoftmaxCrossEntropyLoss",
        "Unpack",
        "ai.onnx.preview.FlexAttention",
    }
)

#: These only move the elements of their first input, which may therefore have any type.
MOVERS = frozenset(
    {"Expand", "Flatten", "Gather", "Reshape", "Slice", "Squeeze", "Tile", "Transpose", "Unsqueeze"}
)

Results: TypeAlias = Item | Sequence[Item | None]

#: An attribute that is a graph: it maps the graph's inputs to its outputs.
Subgraph: TypeAlias = Callable[[Sequence[Item]], Sequence[Item]]

Function = TypeVar("Function", bound=Callable[..., Results])

_HALVES = DType.f16, DType.bf16


@frozen
class Operator:
    function: Callable[..., Results]
    since: int
    #: The function is a formula of several steps, so f16 and bf16 go through it as f32.
    in_f32: bool = False
    #: Its inputs may be sequences and optionals.
    containers: bool = False
    #: A function that several operators pass their `**keywords` on to.
    shares: Callable[..., object] | None = None
    #: The positions of the inputs that may be constants of 2 or 4 bits.
    narrow: tuple[int, ...] = ()
    #: Its inputs may be any tensors of 2 or 4 bits, and floats of 8.
    small: bool = False
    #: Its inputs and attributes may be tensors of strings.
    strings: bool = False

    @functools.cached_property
    def keywords(self) -> frozenset[str]:
        signatures = map(inspect.signature, filter(None, (self.function, self.shares)))
        parameters = (each for signature in signatures for each in signature.parameters.values())
        return frozenset(each.name for each in parameters if each.kind is each.KEYWORD_ONLY)

    def takes(self, position: int, item: Item) -> bool:
        """Whether that input may be this, without being made a plain tensor."""
        if isinstance(item, Codes | Small):
            return self.small or (isinstance(item, Codes) and position in self.narrow)
        return self.strings if isinstance(item, Strings) else self.containers

    def build(self, inputs: Sequence[Item | None], keywords: dict[str, Any]) -> list[Item | None]:
        first = inputs[0] if self.in_f32 else None
        if isinstance(first, Value) and first.dtype in _HALVES:
            results = self.build([_recast(x, _HALVES, DType.f32) for x in inputs], keywords)
            return [_recast(result, [DType.f32], first.dtype) for result in results]
        built = self.function(*inputs, **keywords)
        return list(built) if isinstance(built, Sequence) else [built]


def _recast(x: Item | None, dtypes: Sequence[DType], dtype: DType) -> Item | None:
    return ops.cast(x, dtype) if isinstance(x, Value) and x.dtype in dtypes else x


#: By name, which outside the standard domain is "DOMAIN.NAME".
OPERATORS: dict[str, list[Operator]] = {}


def operator(
    name: str,
    *,
    since: int,
    in_f32: bool = False,
    containers: bool = False,
    shares: Callable[..., object] | None = None,
    narrow: tuple[int, ...] = (),
    small: bool = False,
    strings: bool = False,
) -> Callable[[Function], Function]:
    """Makes a function the meaning of an operator, from opset `since` until its next meaning."""

    def register(function: Function) -> Function:
        meaning = Operator(function, since, in_f32, containers, shares, narrow, small, strings)
        OPERATORS.setdefault(name, []).append(meaning)
        return function

    return register


def find_operator(name: str, opset: int) -> Operator | None:
    meanings = [each for each in OPERATORS.get(name, ()) if each.since <= opset]
    return max(meanings, key=lambda each: each.since, default=None)
