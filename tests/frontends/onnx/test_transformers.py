"""Attention, and the com.microsoft operators, against ONNX Runtime."""

import numpy as np
import pytest

from tests.frontends.onnx.engines import onnx_runtime, reference
from tests.frontends.onnx.texts import compare, compare_node, giving, one_node, parse
from tests.support.graphs import normal
from treadle.graph import nodes

X, Y, ROW = normal(2, 3, 8), normal(2, 3, 8, seed=1), normal(8)
KEPT = np.int32([[1, 1, 0], [1, 0, 0]])


def is_fused(model):
    return any(isinstance(node.op, nodes.Attention) for node in model.graph.nodes)


def test_grouped_attention_over_a_past_that_may_be_empty():
    graph = """(float[b, t, 16] q, float[b, t, 8] k, float[b, 2, p, 4] past) => (y, keys, values) {
        y, keys, values = Attention<is_causal=1, q_num_heads=4, kv_num_heads=2>
            (q, k, k, "", past, past) }"""
    runs = (
        [normal(2, t, 16), normal(2, t, 8), normal(2, 2, p, 4)] for t, p in [(3, 0), (1, 5), (2, 3)]
    )
    assert is_fused(compare(graph, *runs, opset=23, oracle=reference))


def test_a_masked_row_is_zero_but_nan_stays():
    q, mask = normal(1, 1, 3, 4), np.array([[0, 0, 0], [1, 1, 0], [1, 0, 1]], bool)
    q[0, 0, 1, 0] = np.nan
    compare_node(
        "y = Attention(a, b, b, c)", q, normal(1, 1, 3, 4), mask, opset=23, oracle=reference
    )


@pytest.mark.parametrize(
    ("node", "inputs"),
    [
        ("Gelu(a)", [X]),
        ("BiasGelu(a, b)", [X, ROW]),
        ("FastGelu(a, b)", [X, ROW]),
        ("QuickGelu(a)", [X]),
        ("FusedMatMul<alpha=0.5, transB=1>(a, b)", [X, Y]),
        ("FusedMatMul<transA=1, transBatchA=1, transBatchB=1>(a, b)", [X, Y]),
        ("SkipSimplifiedLayerNormalization<epsilon=0.1>(a, b, c)", [X, Y, ROW]),
        ("MultiHeadAttention<num_heads=2, unidirectional=1>(a, b, b, c)", [X, Y, normal(24)]),
        ('MultiHeadAttention<num_heads=2, scale=0.3>(a, b, b, "", c)', [X, Y, KEPT]),
        ('MultiHeadAttention<num_heads=2>(a, b, b, "", c)', [X, Y, np.int32([2, 3])]),
        ('MultiHeadAttention<num_heads=2>(a, b, b, "", "", c)', [X, Y, normal(1, 2, 3, 3)]),
        ("MultiHeadAttention<num_heads=2>(a, b, b, c)", [X, normal(2, 2, 5, 4), normal(24)]),
    ],
)
def test_fused_operator(node, inputs):
    compare_node(f"y = com.microsoft.{node}", *inputs, symbolic=[0, 1])


def test_simplified_layer_normalization():
    compare_node("y = SimplifiedLayerNormalization<epsilon=0.1>(a, b)", X, ROW, outputs="float[] y")


def test_skip_layer_normalization_gives_its_sum():
    node = 'y, "", "", sum = com.microsoft.SkipLayerNormalization(a, b, c, d, c)'
    compare_node(node, X, Y[0], ROW, normal(8, seed=1), outputs="y, sum")


def test_embedding():
    node = "y, count, sum = com.microsoft.EmbedLayerNormalization(a, b, c, d, e, f, f, b)"
    tables = normal(9, 8), normal(5, 8), normal(2, 8)
    tokens = np.int32([[8, 0, 3], [1, 1, 7]])
    compare_node(node, tokens, KEPT, *tables, ROW, outputs="y, count, sum", symbolic=True)


@pytest.mark.parametrize(
    "mask", [KEPT, np.int32([3, 1]), np.int32([3, 2, 1, 0]), np.int32(np.tri(3)[None].repeat(2, 0))]
)
def test_attention_with_each_kind_of_mask(mask):
    node = "y = com.microsoft.Attention<num_heads=2, qkv_hidden_sizes=[4, 4, 6]>(a, b, c, d)"
    assert is_fused(compare_node(node, X, normal(8, 14), normal(14), mask, symbolic=[0, 1]))


@pytest.mark.parametrize("mask", [np.int32([2, 1, 0, 3, 6, 0, 3, 6]), np.int32([[0], [1]])])
def test_attention_with_a_mask_that_says_less_than_it_seems_to(mask):
    node = "y = com.microsoft.Attention<num_heads=2, rotary_embedding_dim=0>(a, b, c, d)"
    compare_node(node, X, normal(8, 24), normal(24), mask, symbolic=[0, 1])


def test_a_mask_of_rank_4_is_cut_to_the_tokens():
    """ONNX Runtime has it only for GPUs."""
    node = "y, present = com.microsoft.Attention<num_heads=2>(a, b, c, d, e)"
    before, mask = [X, normal(8, 24), normal(24)], np.int32(normal(2, 1, 7, 7) > -0.5)
    cut = [*before, mask[:, 0, 2:5, :5].copy(), past := normal(2, 2, 2, 2, 4)]
    expected = onnx_runtime(parse(one_node(node, *cut)))(dict(zip("abcde", cut, strict=True)))
    compare_node(node, *before, mask, past, oracle=giving(expected["y"]))


def test_the_statistics_of_a_normalization():
    outputs = "float[] y, float[] mean, float[] inverse"
    node = "y, mean, inverse = LayerNormalization<epsilon=0.1>(a, b, b)"
    compare_node(node, X, ROW, outputs=outputs, opset=12)
    node = "y, inverse = SimplifiedLayerNormalization(a, b)"
    compare_node(node, X, ROW, outputs="float[] y, float[] inverse")
    node = "y, mean, inverse = com.microsoft.SkipLayerNormalization<epsilon=0.1>(a, b, c)"
    mean, inverse = (X + Y).mean(2, keepdims=True), ((X + Y).var(2, keepdims=True) + 0.1) ** -0.5
    oracle = giving((X + Y - mean) * inverse * ROW, mean, inverse)
    compare_node(node, X, Y, ROW, outputs=outputs, oracle=oracle)


def test_attention_with_a_past():
    node = 'y, present = com.microsoft.Attention<num_heads=2, unidirectional=1>(a, b, c, "", d)'
    compare_node(node, X, normal(8, 24), normal(24), normal(2, 2, 2, 5, 4), outputs="y, present")
    node = """y, k, v = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>
        (a, b, b, "", "", "", c, c)"""
    compare_node(node, X, Y, normal(2, 2, 5, 4), outputs="y, k, v")
