"""The fused operators that ONNX Runtime's optimizers put into transformer exports.

The onnx package has no schemas for them, so these signatures are their schemas.
"""

from collections.abc import Sequence

from treadle.errors import ModelError
from treadle.frontends.onnx.arguments import as_float
from treadle.frontends.onnx.operators import normalization
from treadle.frontends.onnx.registry import operator
from treadle.frontends.onnx.standard import TensorProto
from treadle.graph import ops
from treadle.graph.formulas import activations
from treadle.graph.formulas.normalization import affine
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType

EPSILON = 1e-12


def plus(x: Value, bias: Value | None) -> Value:
    return ops.add(x, ops.broadcast_to(bias, x.shape)) if bias else x


@operator("com.microsoft.Gelu", since=1)
def gelu(x: Value) -> Value:
    return activations.gelu(x)


@operator("com.microsoft.BiasGelu", since=1, in_f32=True)
def bias_gelu(x: Value, bias: Value) -> Value:
    return activations.gelu(plus(x, bias))


@operator("com.microsoft.FastGelu", since=1, in_f32=True)
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return activations.gelu(plus(x, bias), approximate="tanh")


@operator("com.microsoft.QuickGelu", since=1, in_f32=True)
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return activations.swish(x, alpha=alpha)


@operator("SimplifiedLayerNormalization", since=1)
def simplified_layer_normalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Sequence[Value]:
    """ONNX Runtime puts this one in the standard domain."""
    y = normalization.rms_normalization(x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
    return y, normalization.statistics(x, axis, epsilon, stash_type, centered=False)[1]


def _normalized(x: Value, scale: Value, shift: Value | None, epsilon: float) -> Value:
    return normalization.layer_normalization(x, scale, shift, epsilon=epsilon, outputs=1)[0]


def _skip(inputs: Sequence[Value | None], epsilon: float, centered: bool) -> Sequence[Value]:
    """The result, the mean, the inverse of the deviation, and the sum that was normalized."""
    x, skip, scale, shift, bias = (each and as_float(each) for each in inputs)
    assert x and scale and inputs[0]
    x = plus(plus(x, bias), skip)
    y = affine(ops.normalize(x, -1, epsilon, centered=centered), scale, shift)
    statistics = normalization.statistics(x, -1, epsilon, TensorProto.FLOAT, centered=centered)
    return ops.cast(y, inputs[0].dtype), *statistics, ops.cast(x, inputs[0].dtype)


@operator("com.microsoft.SkipLayerNormalization", since=1)
def skip_layer_normalization(
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = EPSILON,
) -> Sequence[Value]:
    return _skip([x, skip, scale, shift, bias], epsilon, centered=True)


@operator("com.microsoft.SkipSimplifiedLayerNormalization", since=1)
def skip_simplified_layer_normalization(
    x: Value, skip: Value, scale: Value, bias: Value | None = None, *, epsilon: float = EPSILON
) -> Sequence[Value]:
    return _skip([x, skip, scale, None, bias], epsilon, centered=False)


@operator("com.microsoft.EmbedLayerNormalization", since=1)
def embed_layer_normalization(
    tokens: Value,
    segments: Value | None,
    token_table: Value,
    position_table: Value,
    segment_table: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    positions: Value | None = None,
    *,
    epsilon: float = EPSILON,
    mask_index_type: int = 1,
) -> Sequence[Value]:
    """`mask_index_type` only tells shape inference whether the second output is wanted."""
    ops.check_rank(tokens, "input_ids", 2, 2)
    batch, length = tokens.shape
    x = ops.gather(token_table, tokens, 0)
    x = plus(x, ops.gather(position_table, positions or ops.iota(length), 0))
    if segments and segment_table:
        x = plus(x, ops.gather(segment_table, segments, 0))
    elif segments or segment_table:
        raise ModelError("it has only one of segment_ids and segment_embedding")
    is_token = ops.equal(mask, 1) if mask else ops.full((batch, 1), False, DType.bool_)
    counts = ops.reshape(ops.reduce(ops.cast(is_token, DType.i32), "add", [1]), [batch])
    return _normalized(x, scale, shift, epsilon), counts, x
