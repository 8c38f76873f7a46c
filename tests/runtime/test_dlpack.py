import numpy as np
import pytest

import treadle
from tests.support.programs import TABLE, artifact, lookup
from treadle import te
from treadle.errors import InputError
from treadle.module import Module


class Unversioned:
    """A tensor of a library from before DLPack 1."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, stream=None):
        return self._array.__dlpack__()


class Versioned:
    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__


def capsule(array):
    return array.__dlpack__()


@pytest.fixture(scope="module")
def double():
    a = te.placeholder((4,), name="A")
    b = te.compute((4,), lambda i: a[i] * 2, name="B")
    return treadle.build(te.create_schedule(b.op), [a, b])


@pytest.mark.parametrize("tensor", [Unversioned, Versioned, capsule])
def test_tensors_are_read_and_written_in_place(tensor, double):
    rows = np.zeros((4, 2), np.float32).T
    inputs = {"ids": tensor(np.array([3, 1])), "values": tensor(np.ones((2, 4), np.float32))}
    Module(artifact(lookup)).run(inputs, out={"rows": tensor(rows)})
    assert np.array_equal(rows, TABLE[[3, 1]] + 1)

    result = np.zeros(4, np.float32)
    double(tensor(TABLE[1]), tensor(result))
    assert np.array_equal(result, 2 * TABLE[1])


@pytest.mark.parametrize("tensor", [Unversioned, Versioned])
def test_a_read_only_tensor_is_not_written(tensor, double):
    result = np.zeros(4, np.float32)
    result.flags.writeable = False
    with pytest.raises(InputError, match=r"read-?only"):
        double(TABLE[1], tensor(result))
    assert not result.any()
