"""What torch-mlir leaves in its own dialect, beside linalg."""

from __future__ import annotations

from treadle.errors import ModelError
from treadle.frontends.mlir.syntax import Operation
from treadle.frontends.mlir.tensors.importer import Scope, imports
from treadle.frontends.mlir.tensors.structured import REDUCERS
from treadle.graph import ops
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType


@imports("tm_tensor.scan")
def _scan(scope: Scope, op: Operation, x: Value, *outputs: Value) -> list[Value]:
    step, end = op.body.operations[0], op.body.operations[-1]
    reducer, axis = REDUCERS.get(step.name), op["dimension"]
    is_plain = {*step.operands} == {*op.body.arguments} and end.operands == step.results
    if not (reducer and is_plain and op["inclusive"]):
        cause = "the scan is not an inclusive sum, product, minimum or maximum"
        raise ModelError(cause, "Write it with scf.for.")
    return [ops.scan(x, reducer, axis), ops.squeeze(ops.reduce(x, reducer, [axis]), [axis])]


@imports("tm_tensor.attention")
def _attention(scope: Scope, op: Operation, *operands: Value) -> Value:
    (q, k, v, *masks), _ = op.segments(operands)
    scale, mask = op.attributes.get("scale"), masks[0] if masks else None
    if scale is None and isinstance(depth := q.shape[-1], int):
        scale = max(depth, 1) ** -0.5
    elif scale is None:
        q, scale = ops.div(q, ops.sqrt(ops.scalar(q.shape[-1], q.dtype))), 1.0
    bias, keep = (None, mask) if mask and mask.dtype is DType.bool_ else (mask, None)
    return ops.attention(q, ops.swap_axes(k, -1, -2), v, scale, bias, keep, zero_masked=True)
