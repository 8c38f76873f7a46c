"""Results of `torch.compile` lie in memory as eager PyTorch's do, and the same writes happen."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import treadle

pytestmark = pytest.mark.filterwarnings("error:Treadle leaves to PyTorch")


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


def layouts(tensors):
    """With the first tensor that shares each one's storage, and the first that is the same."""
    storages, identities = [x.untyped_storage().data_ptr() for x in tensors], [*map(id, tensors)]
    return [
        (x.shape, x.stride(), x.storage_offset(), storages.index(own), identities.index(id(x)))
        for x, own in zip(tensors, storages, strict=True)
    ]


def check(function, *makers, dynamic=False):
    """Each maker gives the arguments of one call."""
    compiled = torch.compile(function, backend="treadle", dynamic=dynamic, fullgraph=True)
    for make in makers:
        sides = []
        for each in (compiled, function):
            torch.manual_seed(0)
            arguments = make()
            sides.append([*arguments, *each(*arguments)])
        torch.testing.assert_close(*sides, rtol=1e-4, atol=1e-5)
        assert layouts(sides[0]) == layouts(sides[1])


def test_sizes_follow_pythons_arithmetic():
    def function(x, y):
        n, m = len(x), len(y)
        numbers = n // -4, n % -4, n // (n - m), n % (n - m), n % -m, abs(n - m), round(n / 2)
        return *(x * each for each in numbers), F.pad(x, (0, -(n % -4))), x[: -(n // -4)] + 1

    sizes = (7, 3), (9, 14), (10, 6)
    makers = (lambda n=n, m=m: (torch.randn(n), torch.randn(m)) for n, m in sizes)
    check(function, *makers, dynamic=True)


def test_a_chain_of_pixel_shuffles_with_open_sizes():
    def function(x):
        for _ in range(3):
            deep = F.pixel_unshuffle(x, 2).flip(1)
            x = F.pixel_shuffle(deep, 2).roll(1, 3)
        return x, deep

    shapes = (2, 3, 4, 6), (4, 5, 10, 8)
    makers = (lambda n=n: (torch.randn(n),) for n in shapes)
    check(function, *makers, dynamic=True)


def test_a_stride_may_come_from_a_rounded_size():
    makers = (lambda n=n: (torch.randn(1, 3, n, n + 1),) for n in (8, 13))
    check(lambda x: [F.interpolate(x, scale_factor=0.7, mode="bilinear")], *makers, dynamic=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_results_have_eager_strides(dynamic):
    filters = torch.nn.Parameter(torch.randn(4, 3, 2, 2), requires_grad=False)

    def function(x, image):
        mapped, changed = F.conv2d(image, filters), (x.t() + 1).cumsum_(0)
        return [
            *(x.t().sin(), (x * 2).t(), x.sum(0).expand(3, -1), (x + 1)[1:, ::2], x.t()[None] + 1),
            *(x.t().contiguous(), x.t().clone(), torch.ones_like(x.t()), (x * 3).diagonal()),
            *(mapped.relu(), F.max_pool2d(image, 2), mapped.mean((2, 3), keepdim=True)),
            *(image.contiguous().cos(), torch.cat([image, image]), image.double()),
            *(torch.empty_strided((2, 3), (8, 2)).fill_(4), changed, changed[1:].expand(2, -1, -1)),
        ]

    def arguments(size):
        image = torch.randn(2, 3, size, 5).contiguous(memory_format=torch.channels_last)
        return torch.randn(size, 6), image

    check(function, lambda: arguments(7), lambda: arguments(9), dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [False, True])
def test_results_share_memory_as_in_eager(dynamic):
    def function(x):
        y, z = x.t() * 2, x + 1
        views = x, x.t(), x[1:, 2], y, y, y.t().view(-1), y[0], *z.chunk(2, 1), y.detach()
        return [
            *views,
            y.reshape(-1),
            x.clone(),
            x * 1,
            x - 1,
            x - 1,
            *[x.new_zeros(2) for _ in "ab"],
        ]

    check(function, lambda: [torch.randn(4, 6)], lambda: [torch.randn(8, 6)[3:]], dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [False, True])
def test_inputs_are_written(dynamic):
    def function(a, b, c, d):
        old = a.clone()
        a.copy_(b.t())
        b.copy_(old.t())
        c[1:, ::2].mul_(2)
        torch.add(a[0], 1, out=d)
        return [c, c[1], a + 1, d[1:]]

    def arguments(skipped):
        c = torch.randn(9, 12)[skipped : skipped + 5, ::2]
        return torch.randn(4, 3), torch.randn(4, 3).t(), c, torch.randn(9)[skipped : skipped + 3]

    check(function, lambda: arguments(1), lambda: arguments(2), dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("starts", [(4, 1, 2), (1, 4)])
def test_a_write_to_one_input_shows_in_another(starts, dynamic):
    def function(a, b):
        a.add_(1)
        return [b * 2]

    def arguments(start):
        whole = torch.randn(8, 3)
        return whole[:4], whole[start : start + 4]

    check(function, *(lambda n=n: arguments(n) for n in starts), dynamic=dynamic)


def test_as_strided_follows_an_input_that_starts_elsewhere():
    def function(x):
        y = x.t() * 2
        y.as_strided((2,), (4,), 1).add_(1)
        return [x.as_strided((2, 2), (1, 2), 4) + 1, y]

    check(function, *(lambda n=n: [torch.randn(5, 3)[n : n + 3]] for n in (0, 1)))


def test_a_write_to_memory_that_is_shared_behind_pytorchs_back_is_refused():
    array = np.zeros(4, np.float32)
    compiled = torch.compile(
        lambda a, b: a.add_(1) + b, backend="treadle", options={"fallback": False}
    )
    with pytest.raises(treadle.InputError, match="shares memory with another"):
        compiled(torch.from_numpy(array), torch.from_numpy(array))
    assert not array.any()


def test_distinct_slices_have_eager_modes_strides():
    def function(x):
        return x.unique_consecutive(dim=-1), x.unique_consecutive(dim=1), x.unique(dim=1) + 1

    x, options = torch.arange(24).view(2, 3, 4) // 2, {"fallback": False}
    compiled = torch.compile(function, backend="treadle", fullgraph=True, options=options)
    torch.testing.assert_close(compiled(x), function(x), check_stride=True)
