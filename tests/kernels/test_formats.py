"""Weight formats: what each one means, and that a new one needs only its row."""

import numpy as np
import pytest

from tests.kernels.test_conv import window_of
from tests.support.graphs import artifact_of, assert_close, model_of, normal, runners
from treadle.graph import ops
from treadle.graph.evaluator import evaluate
from treadle.ir import expr as ex
from treadle.ir.dtypes import DType
from treadle.kernels import formats
from treadle.kernels.formats import FORMATS, WeightFormat


@pytest.mark.parametrize("depth", [1, 7, 8])
@pytest.mark.parametrize("row", FORMATS, ids=lambda row: row.name)
def test_the_decoder_undoes_the_packer(row, depth):
    """Every format holds a byte exactly. Packers get views, as `arrange` gives them."""
    weights = np.random.default_rng(0).integers(-128, 128, (5, 2, depth)).transpose(1, 2, 0)
    blocks = row.pack(weights.astype(np.float32))
    assert (blocks.dtype, blocks.shape) == (row.stored.numpy, (2, -(-depth // row.depth), 5))
    decoded = row.decode(blocks).astype(np.float64)
    np.testing.assert_array_equal(
        decoded, np.pad(weights, [(0, 0), (0, -depth % row.depth), (0, 0)])
    )
    assert not row.decode(np.zeros_like(blocks)).any()


@pytest.mark.parametrize(
    ("row", "weights", "word"),
    [(formats.INT8, [1, 2, -1], 0x00FF0201), (formats.BF16, [1.001, -2], 0xC0003F80)],
)
def test_the_first_weight_of_a_word_is_in_its_lowest_bits(row, weights, word):
    assert row.pack(np.array(weights)[:, None]).view(np.uint32).item() == word


EIGHTHS = WeightFormat(
    "eighths",
    DType.f32,
    depth=1,
    stored=DType.i8,
    pack=lambda weights: np.rint(weights * 8).astype(np.int8),
    decode=lambda blocks: blocks.astype(np.float32) / 8,
    load=lambda *place: ex.mul(ex.convert(ex.load(*place), DType.f32), 0.125),
)


@pytest.mark.parametrize(
    ("target", "operator"),
    [("cpu", "matmul"), ("cpu", "conv"), ("gfx90a", "matmul"), ("sm_80", "conv"), ("ve", "conv")],
)
def test_a_new_format_needs_only_its_row(target, operator, monkeypatch):
    """It rounds coarsely, so a kernel that did not use it would be far off."""
    monkeypatch.setattr(formats, "FORMATS", (EIGHTHS, *FORMATS))
    is_conv = operator == "conv"
    x = normal(1, 6, 7, 7) if is_conv else normal(9, 37)
    weights = normal(10, 3, 3, 2) if is_conv else normal(37, 21)

    def model(weights):
        def product(x):
            if is_conv:
                return ops.conv(x, ops.constant(weights), *window_of(x, (3, 2), pads=(1, 1)), 2)
            return ops.matmul(x, ops.constant(weights))

        return model_of(product, x)

    expected = evaluate(model(EIGHTHS.decode(EIGHTHS.pack(weights))), {"x0": x})
    (run,) = runners(artifact_of(model(weights), target), [2])
    assert_close(run({"x0": x})["y0"], expected["y0"])
