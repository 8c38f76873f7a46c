"""The rarer inputs and outputs of ONNX Runtime's attention operators."""

import numpy as np
import pytest

from tests.frontends.onnx.engines import onnx_runtime
from tests.frontends.onnx.texts import compare_node, giving, one_node, parse
from tests.support.graphs import normal
from treadle import ModelError
from treadle.frontends.onnx.importer import import_model

ANGLES = np.arange(20, dtype=np.float32)[:, None] * 0.5 ** np.arange(8, dtype=np.float32)
GROUPED = "com.microsoft.GroupQueryAttention"


def expected(node, *inputs, outputs):
    run = onnx_runtime(parse(one_node(node, *inputs, outputs=outputs)))
    return list(run(dict(zip("abcdefghijkl", inputs, strict=False))).values())


@pytest.mark.parametrize("causal", [0, 1])
def test_the_scores_of_multi_head_attention(causal):
    node = f"""y, keys, values, scores = com.microsoft.MultiHeadAttention
        <num_heads=2, unidirectional={causal}>(a, b, b, "", c, d, e, e)"""
    mask = np.int32([[1, 1, 0, 1, 1], [1, 0, 1, 1, 1]])
    inputs = normal(2, 3, 8), normal(2, 3, 8, seed=1), mask, normal(1, 2, 3, 5), normal(2, 2, 2, 4)
    compare_node(node, *inputs, outputs="y, keys, values, float[] scores")


def test_beams_over_a_cache_that_keeps_its_size():
    node = """y, keys, values = com.microsoft.MultiHeadAttention<num_heads=2>
        (a, b, b, "", "", "", c, d, e, f)"""
    beams = np.random.default_rng(0).integers(0, 2, (2, 2, 6), np.int32)
    caches = normal(4, 2, 6, 4), normal(4, 2, 6, 4, seed=2)
    inputs = normal(4, 1, 8), normal(4, 1, 8, seed=1), *caches, np.int32([3]), beams
    compare_node(node, *inputs, outputs="y, keys, values")


def test_rotary_self_attention_over_a_cache_that_keeps_its_size():
    """ONNX Runtime has both only on GPUs, so it is given their parts."""
    x, weights, cache = normal(2, 3, 16), normal(16, 48) / 4, normal(2, 2, 2, 7, 8)
    angles = np.arange(7)[:, None] * 10000.0 ** -(np.arange(2) / 2)
    parts = """q = com.microsoft.RotaryEmbedding<num_heads=2, rotary_embedding_dim=4>(a, d, e, f)
        k = com.microsoft.RotaryEmbedding<num_heads=2, rotary_embedding_dim=4>(b, d, e, f)
        y, keys, values = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>
            (q, k, c, "", "", "", g, h)"""
    tables = np.array([2]), np.float32(np.cos(angles)), np.float32(np.sin(angles))
    operands = *np.split(x @ weights, 3, axis=2), *tables, *cache[:, :, :, :2]
    y, *rows = expected(parts, *operands, outputs="y, keys, values")
    present = np.concatenate([rows, cache[:, :, :, 5:]], axis=3)
    node = """y, present = com.microsoft.Attention<num_heads=2, unidirectional=1, do_rotary=1,
        rotary_embedding_dim=4, past_present_share_buffer=1>(a, b, "", "", c, "", d)"""
    inputs = x, weights, cache, np.int32([2])
    compare_node(node, *inputs, outputs="y, present", oracle=giving(y, present))


def grouped_inputs(length, past):
    rows = normal(1, length, 64), normal(1, length, 32, seed=1), normal(1, 2, past, 16)
    tables = np.cos(ANGLES), np.sin(ANGLES)
    return *rows, np.int32([past + length - 1]), np.int32(past + length), *tables


@pytest.mark.parametrize(
    ("attributes", "past"),
    [
        ("softcap=2.0, local_window_size=3, qk_output=1", 4),
        ("qk_output=2", 0),
        ("causal=0, qk_output=2", 2),
    ],
)
def test_grouped_attention_with_positions_a_bias_and_sinks(attributes, past):
    node = f"""y, keys, values, scores = {GROUPED}<num_heads=4, kv_num_heads=2, do_rotary=1,
        {attributes}>(a, b, b, c, c, d, e, f, g, h, i, j)"""
    extras = np.array([[5, 9, 2]]), normal(1, 4, 3, past + 3), normal(4)
    compare_node(node, *grouped_inputs(3, past), *extras, outputs="y, keys, values, scores")


def test_a_smooth_softmax_over_a_padded_chunk():
    node = f"""whole, keys, values = {GROUPED}<num_heads=4, kv_num_heads=2, smooth_softmax=1>
        (a, b, b, c, c, d, e, "", "", "", "", "", "", "", "", "", f)
        zero = Constant<value_ints=[0]>() two = Constant<value_ints=[2]>()
        one = Constant<value_ints=[1]>() y = Slice(whole, zero, two, one)"""
    counts = np.int32([4]), np.int32(8), np.int32([2])
    compare_node(node, *grouped_inputs(3, 8)[:3], *counts)


def test_the_scale_of_a_rotary_embedding_changes_nothing():
    node = "y = com.microsoft.RotaryEmbedding<scale=2.0>(a, b, c, d)"
    compare_node(node, normal(1, 3, 32), np.array([2]), np.cos(ANGLES), np.sin(ANGLES))


def test_a_refusal_says_what_the_reader_can_do():
    node = f"""y = {GROUPED}<num_heads=4, kv_num_heads=2, k_quant_type="PER_TENSOR">
        (a, b, b, c, c, d, e)"""
    with pytest.raises(ModelError, match=r"quantized cache is not supported\s+If the model's pub"):
        import_model(parse(one_node(node, *grouped_inputs(1, 2))))
