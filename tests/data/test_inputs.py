"""Input shapes, example inputs, array files and the measure of error."""

import math

import ml_dtypes
import numpy as np
import pytest

from treadle.cli.run import _print_top
from treadle.data.arrays import read_arrays, write_arrays
from treadle.data.inputs import example_inputs
from treadle.data.shapes import parse_input_shapes
from treadle.debug.check import relative_error
from treadle.errors import Error, InputError
from treadle.ir.dtypes import DType
from treadle.ir.program import TensorInfo

TEXT = [
    TensorInfo(name, DType.i64, ("batch", "tokens"))
    for name in ("input_ids", "attention_mask", "token_type_ids", "position_ids")
]


@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        ("", {}),
        ("a:[1,3,224,224] b:[1,10]", {"a": (1, 3, 224, 224), "b": (1, 10)}),
        (" a : [ 1, 2 ],b:[] ", {"a": (1, 2), "b": ()}),
        ("gpu_0/data.1:0:[4] x:0:1x3x8", {"gpu_0/data.1:0": (4,), "x:0": (1, 3, 8)}),
        ("'my input':[2] \"b[0]\":3", {"my input": (2,), "b[0]": (3,)}),
    ],
)
def test_input_shapes(text, shapes):
    assert parse_input_shapes(text) == shapes


@pytest.mark.parametrize(
    "text",
    ["a", "[1,2]", "a:[1] b", "b a:[1]", "a:[1,2", "a:[1,,2]", "a:[-1]", "a:[1] a:[2]", "a:1,2"],
)
def test_no_part_of_the_input_shapes_is_dropped(text):
    with pytest.raises(InputError):
        parse_input_shapes(text)


def test_random_integers_are_valid_for_a_text_model():
    inputs = example_inputs(TEXT)
    ids, mask, types, positions = inputs.arrays.values()
    assert inputs.assumed == {"batch": 1, "tokens": 128}
    assert ids.shape == (1, 128) and ids.min() >= 0 and len(np.unique(ids)) > 20
    assert mask.all()
    assert set(types.flat) <= {0, 1}
    assert positions.tolist() == [list(range(128))]


def test_a_given_array_or_shape_sizes_the_other_inputs():
    ids = np.zeros((3, 7), np.int64)
    for known in ({"given": {"input_ids": ids}}, {"shapes": {"input_ids": (3, 7)}}):
        inputs = example_inputs(TEXT, **known)
        assert {array.shape for array in inputs.arrays.values()} == {(3, 7)}
        assert not inputs.assumed
    with pytest.raises(InputError, match=r"has shape \[3,7\], but \[1,7\]"):
        example_inputs(TEXT, {"input_ids": ids}, {"input_ids": (1, 7)})
    with pytest.raises(InputError, match=r"no input named 'ids'\n.*'input_ids'"):
        example_inputs(TEXT, {"ids": ids})


def test_an_open_image_gets_the_usual_size():
    image = TensorInfo("x", DType.f32, ("n", "c", "h", "w"))
    assert example_inputs([image]).arrays["x"].shape == (1, 3, 224, 224)


@pytest.mark.parametrize("dtype", DType)
@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_fill_modes(dtype, shape):
    zeros, ones, random = (
        example_inputs([TensorInfo("x", dtype, shape)], fill_mode=mode).arrays["x"]
        for mode in ("zeros", "ones", "random")
    )
    assert (zeros == 0).all() and (ones == 1).all()
    assert {(a.dtype, a.shape) for a in (zeros, ones, random)} == {(dtype.numpy, shape)}


def test_arrays_round_trip_under_any_name(tmp_path):
    arrays = {"file": np.arange(3), "a/b:0": np.eye(2), "half": np.ones(2, ml_dtypes.bfloat16)}
    write_arrays(path := tmp_path / "arrays", arrays)
    for read in (read_arrays(path), dict(np.load(path))):
        np.testing.assert_equal(read, arrays | {"half": np.ones(2, np.float32)})


def test_bad_array_files(tmp_path):
    np.savez(tmp_path / "pickle.npz", x=np.array([{}]))
    (tmp_path / "text.npz").write_text("1 2 3")
    for name, message in [
        ("pickle", "not an array of numbers"),
        ("text", "not an .npz"),
        ("absent", "No such"),
    ]:
        with pytest.raises(InputError, match=message):
            read_arrays(tmp_path / f"{name}.npz")
    with pytest.raises(Error, match="cannot write"):
        write_arrays(tmp_path / "absent/out.npz", {})


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([1.0, 3.0], [2.0, 4.0], 0.25),
        ([math.nan, math.inf, 1.0], [math.nan, math.inf, 2.0], 0.5),
        ([math.nan], [1.0], math.inf),
        ([1.0], [math.nan], math.inf),
        ([-math.inf], [math.inf], math.inf),
        ([1.0], [1.0, 1.0], math.inf),
        ([1], [1.0], math.inf),
        ([0.5], [0.0], 0.5),
        ([], [], 0.0),
        ([2**62 + 1], [2**62], 2.0**-62),
        ([True], [False], 1.0),
    ],
)
def test_relative_error(actual, expected, error):
    assert relative_error(np.array(actual), np.array(expected)) == error


def test_top_values_are_of_the_first_item(capsys):
    _print_top(np.array([[1, 5, math.nan, 3], [9, 9, 9, 9]]), 2)
    assert capsys.readouterr().out.split() == ["Index", "Value", "1", "5", "3", "3"]
