"""Finds where a model turns rounding errors into results, so that right engines disagree on it.

Engines sum in different orders. So beside each sum, the evaluator carries a twin with noise of that
size in it, through the nodes that follow as far as the next sum. A node whose twin leaves the
tolerance is a suspect. The model is then evaluated with that one twin, to see if an output follows.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from treadle.debug.check import Comparison, Difference, compare, difference
from treadle.errors import InputError
from treadle.frozen import frozen
from treadle.graph import nodes as g
from treadle.graph.evaluator import Bindings, compute, evaluate
from treadle.graph.nodes import Model, Value
from treadle.ir.dtypes import Array, DType

#: Each costs one more evaluation.
_MOST_SUSPECTS = 3
_ROUNDING = {DType.f64: 2.0**-53, DType.f32: 2.0**-24, DType.f16: 2.0**-11, DType.bf16: 2.0**-8}


@frozen
class Fragility:
    sources: tuple[str, ...]
    #: What rounding errors do to the node's own result.
    difference: Difference
    #: The output that this moves the farthest.
    output: Comparison


@dataclass(frozen=True, order=True)
class _Suspect:
    #: The root mean square of the change, as a share of that of the result.
    change: float
    value: Value = field(compare=False)
    twin: Array = field(compare=False)
    difference: Difference = field(compare=False)


class Evaluation:
    """A model's outputs by the evaluator, and what they owe to rounding."""

    def __init__(self, model: Model, inputs: Mapping[str, Array], tolerance: float | None) -> None:
        self._model, self._inputs, self._tolerance = model, inputs, tolerance
        self._random, self._suspects = np.random.default_rng(0), list[_Suspect]()
        self._last_reader = {x: node for node in model.graph.nodes for x in node.inputs}
        given = zip(model.graph.inputs, model.input_names, strict=True)
        #: The tensors that are still to be read, and which of them are twins.
        self._arrays = {value: inputs[name] for value, name in given if name in inputs}
        self._noisy: set[Value] = set()
        #: By the source of each suspect, the largest error that rounding gave it.
        self.magnified: dict[str, float] = {}
        self.outputs = evaluate(model, inputs, self._inspect)

    def fragilities(self) -> list[Fragility]:
        """The worst first."""
        found = filter(None, map(self._confirmed, self._suspects))
        return sorted(found, key=lambda each: -each.output.error)

    def _inspect(self, value: Value, result: Array, sizes: Bindings) -> Array:
        assert value.node
        twin = self._twin(value, value.node, result, sizes)
        if twin is not result and (found := difference(twin, result, self._tolerance)):
            keep = heapq.heappush if len(self._suspects) < _MOST_SUSPECTS else heapq.heappushpop
            keep(self._suspects, _Suspect(_change(twin, result), value, twin, found))
            for source in value.node.sources:
                self.magnified[source] = max(found.error, self.magnified.get(source, 0))
            twin = result
        # Integers go on only as they are, since they may be indices.
        is_noisy = twin is not result and value.dtype.is_float
        self._arrays[value] = twin if is_noisy else result
        self._noisy.update([value] * is_noisy)
        for operand in value.node.inputs:
            if self._last_reader[operand] is value.node:
                self._arrays.pop(operand, None)
        return result

    def _twin(self, value: Value, node: g.Node, result: Array, sizes: Bindings) -> Array:
        if isinstance(node.op, g.If | g.Loop) or not result.size:
            return result
        if value.dtype.is_float and (size := _size_of_errors(node.op, result)) is not None:
            noise = self._random.standard_normal(result.shape, np.float32)
            return np.asarray(result + _ROUNDING[value.dtype] * size * noise, result.dtype)
        if self._noisy.isdisjoint(node.inputs):
            return result
        operands = [self._arrays[each] for each in node.inputs]
        return compute(node.op, operands, value.dtype, result.shape, sizes)

    def _confirmed(self, suspect: _Suspect) -> Fragility | None:
        def substitute(value: Value, result: Array, _: Bindings) -> Array:
            return suspect.twin if value is suspect.value else result

        try:
            moved = evaluate(self._model, self._inputs, substitute)
        except InputError:
            return None
        changed = [x for x in compare(moved, self.outputs, self._tolerance) if not x.passed]
        if not changed:
            return None
        assert suspect.value.node
        worst = max(changed, key=lambda each: each.error)
        return Fragility(suspect.value.node.sources, suspect.difference, worst)


def _size_of_errors(op: g.Op, result: Array) -> Array | None:
    """What the errors of a sum are in proportion to. None for other nodes."""
    is_product = isinstance(op, g.MatMul | g.Conv | g.Attention)
    is_sum = isinstance(op, g.Reduce | g.Scan) and op.reducer == "add"
    if not (is_product or is_sum or isinstance(op, g.RowWise)):
        return None
    finite = np.nan_to_num(result.astype(np.float64), posinf=0, neginf=0)
    if (finite == np.rint(finite)).all():  # Counts are exact in any order.
        return np.zeros(())
    if not is_product:
        return np.asarray(abs(finite))
    # A fast method, such as an FFT, spreads errors over all the results from the same operands.
    axis = 1 if isinstance(op, g.Conv) else -1
    return np.asarray(np.sqrt(np.square(finite).mean(axis, keepdims=True)))


def _change(twin: Array, result: Array) -> float:
    a, b = (np.nan_to_num(each.astype(np.float64), posinf=0, neginf=0) for each in (twin, result))
    with np.errstate(over="ignore"):
        moved, size = (float(np.linalg.norm(each)) for each in (a - b, b))
    return moved / size if 0 < size < math.inf else math.inf
