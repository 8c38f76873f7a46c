"""Sorting, selection, recurrent layers and transforms: what runs as a loop or is split in steps."""

import numpy as np
import pytest

from tests.frontends.onnx.texts import compare, compare_node, giving, ints, parse, refuses
from tests.support.graphs import artifact_of, normal, runners
from treadle.frontends.onnx.importer import import_model
from treadle.graph import nodes
from treadle.graph.passes import optimize


def with_ties(*shape):
    x = (3 * normal(*shape)).round()
    x.flat[::7], x.flat[::11], x.flat[::13] = np.nan, np.inf, -np.inf
    return x


def stable_top(largest):
    """NaN counts as the largest value."""

    def run(inputs):
        x, (k,) = inputs["a"], inputs["b"]
        ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
        order = np.argsort(-ranks if largest else ranks, 0, kind="stable")[:k]
        return {"y": np.take_along_axis(x, order, 0), "at": order}

    return lambda proto: run


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_of_any_length(largest):
    graph = f"""(float[n, 2] a, int64[1] b) => (y, at)
        {{ y, at = TopK<axis=0, largest={largest}>(a, b) }}"""
    sizes = [(0, 0), (1, 1), (5, 0), (33, 33), (100, 3), (1000, 7), (1025, 1000)]
    runs = [[with_ties(n, 2), ints(k)] for n, k in sizes]
    runs.append(
        [np.where(np.arange(200).reshape(100, 2) < 190, np.nan, np.inf).astype("f"), ints(2)]
    )
    model = compare(graph, *runs, oracle=stable_top(largest))
    refuses(model, "k is 3, but the axis has 2", a=normal(2, 2), b=ints(3))


@pytest.mark.parametrize(("length", "k"), [(32, 5), (300, 300), (5000, 9)])
def test_top_k_of_a_fixed_length(length, k):
    node = f"k = Constant<value_ints=[{k}]>() y, at = TopK(a, k)"
    compare_node(node, (50 * normal(3, length)).astype(np.int32), outputs="y, at")


@pytest.mark.parametrize("attributes", ["sorted=0", "sorted=1", "axis=0, sorted=0", "axis=-2"])
def test_unique(attributes):
    graph = f"(int64[n, 2] a) => (y, i, j, c) {{ y, i, j, c = Unique<{attributes}>(a) }}"
    compare(graph, *([normal(n, 2).astype(np.int64)] for n in (1, 2, 77)))


@pytest.mark.parametrize("centred", [0, 1])
def test_suppression_in_several_images_and_classes(centred):
    graph = f"""(float[2, n, 4] boxes, float[2, 3, n] scores, int64[1] most, float[1] floor) => (y)
        <float[1] iou = {{0.2}}>
        {{ y = NonMaxSuppression<center_point_box={centred}>(boxes, scores, most, iou, floor) }}"""
    runs = [(60, 100, -9), (60, 4, 1.5), (60, 0, 0), (60, 5, 9), (1, 5, 0), (0, 5, 0)]
    # The best few boxes are tried first: they are enough for the one, and not for the other.
    runs += [(400, 1, -9), (400, 25, -9)]
    compare(
        graph,
        *(
            [abs(normal(2, n, 4)), normal(2, 3, n), ints(most), np.float32([floor])]
            for n, most, floor in runs
        ),
    )


@pytest.mark.parametrize(
    ("kind", "gates", "attributes"),
    [
        (
            "RNN",
            1,
            'activations=["LeakyRelu", "Affine"], '
            "activation_alpha=[0.2, 0.5], activation_beta=[0.1]",
        ),
        ("GRU", 3, "linear_before_reset=0, clip=0.7"),
        ("GRU", 3, "linear_before_reset=1"),
        ("LSTM", 4, "input_forget=0"),
        ("LSTM", 4, "input_forget=1"),
    ],
)
def test_both_directions_with_sequences_of_different_lengths(kind, gates, attributes):
    inputs = [normal(5, 3, 2), normal(2, 4 * gates, 2), normal(2, 4 * gates, 4) / 2]
    inputs += [normal(2, 8 * gates), np.int32([5, 1, 3]), normal(2, 3, 4)]
    names, outputs = "a, b, c, d, e, f", "y, last"
    if kind == "LSTM":
        inputs += [normal(2, 3, 4, seed=1), normal(2, 12)]
        names, outputs = f"{names}, g, h", f"{outputs}, memory"
    node = f'{outputs} = {kind}<hidden_size=4, direction="bidirectional", {attributes}>({names})'
    model = compare_node(node, *inputs, outputs=outputs, symbolic=[0])
    for loop in (each.op for each in model.graph.nodes if isinstance(each.op, nodes.Loop)):
        products = [each for each in loop.body.nodes if isinstance(each.op, nodes.MatMul)]
        assert {each.inputs[0].shape for each in products} == {(3, 4)}
        assert loop.stacked == 1
    inputs[4] = np.int32([6, 1, 1])
    refuses(
        model, "sequence_lens must be from 0 to 5", **dict(zip("abcdefgh", inputs, strict=False))
    )


@pytest.mark.parametrize("length", [1, 67, 400, 2 * 509, 3 * 521, 8192])
def test_fourier_transforms(length):
    x = normal(2, length, 1)
    spectrum = np.fft.rfft(x[..., 0].astype(np.float64))
    expected = np.stack([spectrum.real, spectrum.imag], -1).astype(np.float32)
    node = f"""n = Constant<value_int={length}>()
        y = DFT<onesided=1>(a)  z = DFT<onesided=1, inverse=1>(y, n)"""
    compare_node(node, x, outputs="y, z", oracle=giving(expected, x), atol=2e-6 * length**0.5)


@pytest.mark.parametrize(("target", "longest"), [("cpu", 100003), ("gfx906", 32)])
def test_one_fourier_transform_serves_every_length(target, longest):
    model = optimize(import_model(parse("(float[b, n, 2] a) => (y) { y = DFT(a) }")), "default")
    run = runners(artifact_of(model, target))[-1]
    for batch, length in [(1, 1), (0, 5), (3, 2), (2, 61 * 6), (3, 67), (1, longest)]:
        x = normal(batch, length, 2)
        expected = np.fft.fft(x.astype(np.float64).view(np.complex128)[..., 0])
        actual = run({"a": x})["y"].view(np.complex64)[..., 0]
        np.testing.assert_allclose(actual, expected, rtol=0, atol=4e-6 * length**0.5)


def test_determinants_need_pivots():
    x = np.stack([normal(5, 5), np.eye(5, dtype="f")[[1, 2, 0, 4, 3]], np.ones((5, 5), "f")])
    compare_node("y = Det(a)", x, symbolic=True, oracle=giving(np.linalg.det(x)))


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("ij,kl,jk", [(2, 3), (4, 5), (3, 4)]),
        ("iji,Ak->Aj", [(3, 2, 3), (4, 5)]),
        ("...ij,...j->i...", [(2, 1, 3, 4), (5, 4)]),
        ("i,j,->ji", [(2,), (3,), ()]),
    ],
)
def test_einsum(equation, shapes):
    inputs = [normal(*shape) for shape in shapes]
    node = f'y = Einsum<equation="{equation}">({", ".join("abc"[: len(shapes)])})'
    compare_node(node, *inputs, symbolic=True, oracle=giving(np.einsum(equation, *inputs)))
