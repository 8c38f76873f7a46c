"""What Treadle cannot compile stays with PyTorch. `airy_ai` stands for any such operator."""

import copy
import logging

import numpy as np
import pytest
import torch
from torch import nn
from torch.special import airy_ai


@pytest.fixture(autouse=True)
def _fresh(caplog):
    torch.compiler.reset()
    torch.manual_seed(0)
    caplog.set_level(logging.INFO, "treadle")


def compiles(caplog):
    return sum(each.message.startswith(("Compiled", "Found")) for each in caplog.records)


def ours(caught):
    return [str(each.message) for each in caught if "Treadle" in str(each.message)]


def test_the_rest_is_compiled_and_one_warning_names_the_operators(recwarn, caplog):
    def function(x, total):
        y = airy_ai(x.sin().t()[1:])
        spectrum = torch.fft.rfft(y * x.shape[0])
        total += (spectrum / 99).sinh().abs().sum()
        values = torch.linalg.svd(y + 1).U.square().sum(0)
        return values * 2, y[1], y, spectrum, x[1:], x.shape[1] + 1

    compiled = torch.compile(function, backend="treadle", dynamic=True, fullgraph=True)
    for shape in ((6, 4), (9, 5)):
        x, first, second = torch.randn(shape), torch.ones(()), torch.ones(())
        actual, expected = compiled(x, first), function(x, second)
        torch.testing.assert_close((actual, first), (expected, second), check_stride=True)
        assert actual[1].data_ptr() == actual[2][1].data_ptr()
    (message,) = ours(recwarn)
    assert all(
        name in message
        for name in ("airy_ai", "sinh.default of complex", "svd", "lengths that vary")
    )
    assert "aten.sin.default" not in message
    assert compiles(caplog) == 5


def test_sizes_from_data_cross_between_the_parts(recwarn):
    def function(x):
        kept = airy_ai(x[x > 0]) + 1
        return kept, airy_ai(torch.unique(kept.round())) * 2

    compiled = torch.compile(function, backend="treadle", fullgraph=True)
    for x in (torch.randn(9), -torch.ones(9)):
        torch.testing.assert_close(compiled(x), function(x))
    (message,) = ours(recwarn)
    assert "whole graph" not in message


def test_one_form_of_an_operator_and_a_users_own_with_frozen_weights(recwarn):
    @torch.library.custom_op("treadle_tests::triple", mutates_args=["x"])
    def triple(x: torch.Tensor) -> None:
        x.numpy()[:] *= 3

    class Model(nn.Linear):
        def forward(self, x):
            triple(y := super().forward(x))
            return torch.special.bessel_j0(y.double()) + self.bias

    x = torch.randn(2, 4)
    for model in (Model(4, 3), Model(4, 3)):
        compiled = torch.compile(model, backend="treadle", options={"freezing": True})
        with torch.no_grad():
            torch.testing.assert_close(compiled(x), model(x), rtol=1e-5, atol=1e-5)
    (message,) = ours(recwarn)
    assert "bessel_j0.default (f64 is not supported)" in message
    assert "triple" in message


def test_large_factorizations_stay_with_lapack_and_keep_their_checks(recwarn):
    def function(x, total):
        total += 1
        inverse = torch.linalg.inv(x)
        return inverse[0].expand(3, 40), inverse

    x, first, second = torch.randn(40, 40), torch.ones(2), torch.ones(2)
    compiled = torch.compile(function, backend="treadle", dynamic=False)
    actual, expected = compiled(x, first), function(x, second)
    torch.testing.assert_close((actual, first), (expected, second), check_stride=True)
    (message,) = ours(recwarn)
    assert "aten.linalg_inv_ex.default (it is faster there" in message
    with pytest.raises(torch.linalg.LinAlgError):
        compiled(x * 0, first)


def test_an_operator_with_effects_moves_no_input_or_result(recwarn):
    def function(x, total):
        total += 1
        torch.ops.aten._print("")
        return x + 1, x[0].sin().expand(3, 3)

    x, first, second = torch.randn(3, 3), torch.ones(2), torch.ones(2)
    actual, expected = torch.compile(function, backend="treadle")(x, first), function(x, second)
    torch.testing.assert_close((actual, first), (expected, second), check_stride=True)
    (message,) = ours(recwarn)
    assert "aten._print" in message
    assert "whole graph" not in message


def test_training_stays_with_pytorch_whole(recwarn):
    model, x = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Tanh()), torch.randn(5, 4)
    twin = copy.deepcopy(model)
    for each in (torch.compile(model, backend="treadle"), twin):
        for _ in range(2):
            each(x).square().sum().backward()
    torch.testing.assert_close(model[0].weight.grad, twin[0].weight.grad)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    (message,) = ours(recwarn)
    assert "need gradients" in message


@pytest.mark.filterwarnings("ignore:Treadle leaves")
def test_memory_that_is_shared_behind_pytorchs_back():
    array = np.zeros(4, np.float32)
    compiled = torch.compile(lambda a, b: a.add_(1) + b, backend="treadle")
    assert compiled(torch.from_numpy(array), torch.from_numpy(array)).tolist() == [2] * 4


def test_a_mistake_is_still_an_error(recwarn):
    x = torch.randn(3)
    with pytest.raises(IndexError):
        torch.compile(lambda x, i: x[i], backend="treadle")(x, torch.tensor([3]))
    with pytest.raises(torch.linalg.LinAlgError):
        torch.compile(lambda x: torch.linalg.inv(x.diag() * 0), backend="treadle")(x)
    with pytest.raises(Exception, match="no-such-chip"):
        torch.compile(lambda x: x + 1, backend="treadle", options={"target": "no-such-chip"})(x)
    assert not ours(recwarn)


def test_values_that_eager_mode_refuses_are_refused(recwarn):
    def function(x, a, b, c, d, e, f, g, h, i, j):
        torch._assert_async(a > -1)
        quotients = x // (b + 1), x % (c + 1), x.fmod(d + 1), x[:0] // a, x // -2
        updated = x.index_add(0, h, a), x.index_copy(0, i, a)
        loss = nn.functional.binary_cross_entropy(j + 0.5, a + 0.5)
        return (
            loss,
            updated,
            quotients,
            x.gather(0, e),
            x.scatter(0, f, 1),
            x.div(g + 1, rounding_mode="trunc"),
        )

    compiled = torch.compile(function, backend="treadle", fullgraph=True)
    x, fine = torch.tensor([7, -7, 0]), list(torch.zeros(10, 1, dtype=torch.int64))
    torch.testing.assert_close(compiled(x, *fine), function(x, *fine))
    for n in range(len(fine)):
        for each in (function, compiled):
            with pytest.raises((RuntimeError, IndexError), match=r"Zero|out of|nonzero|between"):
                each(x, *fine[:n], fine[n] - 1, *fine[n + 1 :])
    with pytest.raises(RuntimeError, match="nonzero"):
        torch.compile(lambda x: torch._assert_async(x.all()), backend="treadle")(x)
    assert not ours(recwarn)
