"""`treadle.compile` of PyTorch's modules and exported programs."""

import numpy as np
import pytest
import torch
from torch import nn

import treadle
from treadle.frontends.torch.tensors import to_array, to_tensor


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_a_module_is_compiled_with_its_weights_as_they_are(tmp_path):
    model, x = nn.Linear(4, 3), torch.randn(2, 4)
    treadle.compile(model, example_inputs=x).save(tmp_path / "before.trd")
    before = model(x).detach()
    model.weight.data[1, 2] += 1
    after = treadle.compile(model, example_inputs={"input": x.numpy()})

    out = torch.empty(2, 3)
    after.run({"input": x}, out={"output_0": out})
    torch.testing.assert_close(out, model(x))
    actual = treadle.load(tmp_path / "before.trd").run({"input": x})["output_0"]
    np.testing.assert_allclose(actual, before, atol=1e-6)


def test_an_exported_program_keeps_its_open_dimensions_and_their_limits():
    model, rows = nn.Embedding(9, 4), torch.export.Dim("rows", max=6)
    example = (torch.zeros(3, dtype=torch.int64),)
    module = treadle.compile(torch.export.export(model, example, dynamic_shapes=[{0: rows}]))
    for ids in ([8], [1, 0, 5, 5, 2]):
        actual = module.run({"input": np.array(ids)})["output_0"]
        np.testing.assert_array_equal(actual, model.weight.detach()[ids])
    with pytest.raises(treadle.InputError, match=r"exported for sizes with .* <= 6"):
        module.run({"input": np.zeros(7, np.int64)})
    with pytest.raises(treadle.InputError, match="from 0 to 8"):
        module.run({"input": np.array([-1])})


class Unusual(nn.Module):
    def forward(self, x):
        return torch.special.airy_ai(torch.special.airy_ai(x)) + torch.linalg.eigvals(x.diag()).real


@pytest.mark.parametrize(
    ("model", "example", "message"),
    [
        (
            Unusual(),
            torch.ones(2),
            r"airy_ai.default: node 'special_airy_ai' and 1 more\n.*linalg_eig",
        ),
        (nn.Dropout(), torch.ones(2), r"model.eval\(\)"),
        (nn.BatchNorm1d(2), torch.ones(3, 2), r"model.eval\(\)"),
        (nn.Identity(), torch.ones(2, dtype=torch.complex64), "is complex, but a module"),
        (nn.Linear(4, 3), torch.ones(2, 5), "cannot export the Linear"),
        (nn.Linear(4, 3), None, "example_inputs must be given"),
        ("zoo:resnet18", torch.ones(2), "example_inputs is for an nn.Module"),
    ],
)
def test_refusals(model, example, message):
    with pytest.raises(treadle.Error, match=message):
        treadle.compile(model, example_inputs=example)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool])
def test_tensors_cross_without_a_copy(dtype):
    tensor = torch.ones(3, 4, dtype=dtype).t()
    back = to_tensor(to_array(tensor))
    assert (back.data_ptr(), back.stride(), back.dtype) == (tensor.data_ptr(), (1, 4), dtype)
