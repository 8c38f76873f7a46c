import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from treadle.data.given import fit, read_given
from treadle.errors import InputError
from treadle.ir.dtypes import DType
from treadle.ir.program import TensorInfo

X = np.arange(6, dtype=np.float32).reshape(2, 3)
TWO = [TensorInfo(name, DType.f32, (2, 3)) for name in ("a=b:0", "c")]


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("данные = 1.npy", np.asfortranarray(X.astype(">f4")))
    np.savez_compressed("c.npz", c=-X)
    np.savez("both.npz", **{"a=b:0": X, "c": -X})
    onnx.save_tensor(numpy_helper.from_array(X), "input_0.pb")
    onnx.save_tensor(numpy_helper.from_array(-X, "c"), "input_1.pb")


@pytest.mark.parametrize(
    "arguments",
    [
        ["both.npz"],
        ["c.npz", "a=b:0=данные = 1.npy"],
        ["данные = 1.npy", "c.npz"],
        ["input_0.pb", "input_1.pb"],
        ["input_1.pb", "a=b:0=input_0.pb"],
    ],
)
def test_every_kind_of_file_gives_the_same_arrays(arguments):
    arrays, notices = fit(read_given(arguments), TWO)
    np.testing.assert_array_equal([arrays["a=b:0"], arrays["c"]], [X, -X])
    assert not notices


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["input_0.pb"], "Write -i NAME=FILE"),
        (["c.npz", "input_0.pb"], "Write -i NAME=FILE"),
        (["both.npz", "input_1.pb"], "'c' is given twice"),
        (["c=both.npz"], "holds 2 arrays"),
        (["c=absent.npy"], "cannot read absent.npy: No such"),
    ],
)
def test_files_that_do_not_say_which_input_they_are(arguments, message):
    with pytest.raises(InputError, match=message):
        fit(read_given(arguments), TWO)


@pytest.mark.parametrize("name", ["данные = 1.npy", "input_1.pb", "c.npz"])
def test_a_file_that_is_cut_is_refused(tmp_path, name):
    data = (tmp_path / name).read_bytes()
    for length in range(len(data)):
        (tmp_path / "cut").write_bytes(data[:length])
        with pytest.raises(InputError, match="cannot read cut"):
            read_given(["cut"])


def test_a_tensor_cannot_name_another_file():
    tensor = numpy_helper.from_array(X)
    onnx.external_data_helper.set_external_data(tensor, "c.npz")
    onnx.save_tensor(tensor, "external.pb")
    with pytest.raises(InputError, match="in another file"):
        read_given(["external.pb"])


@pytest.mark.parametrize(
    ("array", "dtype"),
    [
        (np.array([0.1, np.inf, np.nan]), DType.f32),
        (np.array([-7], ">i4"), DType.i64),
        (np.array(255), DType.u8),
        (np.array([3.0]), DType.i32),
        (np.array([0, 1]), DType.bool_),
        (np.array([200], np.uint8), DType.bf16),
    ],
)
def test_a_conversion_comes_with_a_notice(array, dtype):
    arrays, (notice,) = fit({"x": array}, [TensorInfo("x", dtype, array.shape)])
    np.testing.assert_array_equal(arrays["x"], array.astype(dtype.numpy), strict=True)
    assert notice == f"Converted input 'x' from {array.dtype.name} to {dtype.numpy.name}."


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (2**31, DType.i32),
        (-1, DType.u64),
        (2**24 + 1, DType.f32),
        (2, DType.bool_),
        (0.5, DType.i64),
        (np.nan, DType.i64),
        (1e300, DType.f32),
        ("7", DType.i64),
        (1j, DType.f32),
    ],
)
def test_a_conversion_that_changes_a_value_is_refused(value, dtype):
    with pytest.raises(InputError, match=r"input 'x' is .* but the model takes"):
        fit({"x": np.array(value)}, [TensorInfo("x", dtype, ())])
