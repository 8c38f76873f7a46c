"""The operators of programs more than of models, with no fallback, against eager PyTorch.

Each group is one graph, since a trace and a compile have a fixed cost.
"""

import pytest
import torch
from torch import linalg, special
from torch.nn import functional as F

from treadle.frontends.torch.decomposed import decompositions
from treadle.frontends.torch.registry import find_operator

EDGES = torch.tensor(
    [0.0, -0.0, 1, -1, 2, 0.3, -2.5, 1e-40, 3e38, torch.inf, -torch.inf, torch.nan]
)


def check(function, *calls, dynamic=False, rtol=2e-5, atol=2e-5):
    torch.compiler.reset()
    options = {"fallback": False}
    compiled = torch.compile(
        function, backend="treadle", fullgraph=True, dynamic=dynamic, options=options
    )
    for inputs in calls:
        actual, expected = compiled(*inputs), function(*inputs)
        torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def indexing(x):
    places, rows, line = x.argsort(1) // 2, torch.tensor([3, 0, 3, 1, 2]), x[0, 0]
    starts, columns = torch.tensor([0, 2, 2]), x.clone()
    columns[:, x[0] > 0] = 7
    columns.diagonal(-1).mul_(2)
    return {
        "one_hot": F.one_hot(x.argmax(1), 6),
        "assigned": columns,
        "reduced": [
            x.scatter_reduce(1, places, x, how, include_self=how == "prod")
            for how in ("amax", "mean", "prod")
        ],
        "rows": x.index_reduce(0, rows[:4], x, "amin", include_self=False),
        "masked": x.masked_scatter(x > 0, x.t()),
        "put": x.put(rows, x[0, :5], accumulate=True),
        "views": (x.unfold(1, 3, 2) + 1, x.diagonal(1) + 1, x.diagonal_scatter(x[0, :3], 1, 1, 0)),
        "bags": [
            F.embedding_bag(rows, x, starts, mode=mode, padding_idx=1) for mode in ("mean", "max")
        ],
        "scalars": (line.softmax(0), line.sort()[0], line.gather(0, rows[1]), line.flip(0)),
    }


def ordering(x):
    gaps, whole = x.masked_fill(x > 1, torch.nan), x.round()
    return {
        "median": (x.median(), *whole.median(1), *gaps.median(0), *gaps.nanmedian(1)),
        "others": (*x.kthvalue(2), whole.mode()[0], x.histc(4), x.histc(3, -1, 1)),
        "running": (*whole.cummax(1), *gaps.cummin(1), x.logcumsumexp(1)),
        "buckets": torch.bucketize(whole, torch.tensor([-1, 0, 0, 2]), right=True),
        "search": torch.searchsorted(x.sort()[0], gaps),
        "distances": (torch.cdist(x, x[:3]), torch.cdist(x, x, torch.inf), F.pdist(x, 1.5)),
    }


def layers(x):
    cube, image = x.repeat(3, 2).cumsum(0).view(1, 4, 6, 6), x.repeat(3, 2)[None, None]
    return {
        "peaks": F.max_pool3d(cube, 2, 1, 1, return_indices=True),
        "means": (F.avg_pool3d(cube, 3, 2, 1), F.avg_pool2d(cube, 2, divisor_override=3)),
        "regions": (F.adaptive_avg_pool3d(cube, (3, 4, 2)), *F.adaptive_max_pool2d(cube, 4, True)),
        "smaller": F.interpolate(image, (5, 17), mode="bilinear", antialias=True),
        "cubic": F.interpolate(image, None, 0.4, "bicubic", antialias=True),
        "sampled": [
            F.grid_sample(cube[None], x.view(1, 2, 2, 2, 3), padding_mode=how, align_corners=False)
            for how in ("zeros", "reflection")
        ],
        "statistics": torch.native_layer_norm(x, [6], None, None, 0.1),
        "batch": F.batch_norm(x, x[0].clone(), x[1].exp(), training=True),
    }


def counting(x):
    whole, lengths = x.round(), torch.tensor([3, 0, 1])
    return {
        "unique": whole.unique(return_inverse=True, return_counts=True),
        "gaps": whole.masked_fill(x > 1, torch.nan).unique(),
        "runs": whole.sign().unique_consecutive(return_counts=True, dim=-1),
        "bins": (whole.long().abs().flatten().bincount(x.flatten()), *x.histogram(3, density=True)),
        "segments": torch.segment_reduce(x, "mean", lengths=lengths, initial=1),
        "gamma": torch.igammac(x.abs().relu() * 9, (x.flip(0) * 9).relu()),
    }


def gradients(x):
    image, weights = x.repeat(6, 1).cumsum(0).view(1, 4, 6, 6).sin(), x.view(4, 2, 3, 1)

    def loss(image, weights):
        y = F.conv2d(image, weights, weights[:, 0, 0, 0], (2, 1), 1, (1, 2), groups=2)
        y = F.max_pool2d(F.conv_transpose2d(y, weights, None, 2, (1, 0), 1), 2, 1)
        return F.adaptive_avg_pool2d(F.avg_pool2d(y, 3, 2, 1, True, False), (2, 3)).square().sum()

    shifts = x.view(-1)[:8].view(1, 4, 2).sigmoid()
    pooled = torch.ops.aten.fractional_max_pool2d(image, (2, 3), (4, 3), shifts)
    return torch.func.grad(loss, (0, 1))(image, weights), pooled


def test_core_aten_is_covered():
    """The importer reads sizes, numbers and strides itself, and no graph writes in place."""
    known = decompositions()
    names = (
        n[6:].partition(".") for n in torch._C._dispatch_get_all_op_names() if n[:6] == "aten::"
    )
    every = (getattr(getattr(torch.ops.aten, name), form or "default") for name, _, form in names)
    lacking = {
        op.overloadpacket.__name__
        for op in every
        if torch.Tag.core in op.tags
        and op not in known
        and not (find_operator(op) or find_operator(op, is_complex=True))
    }
    assert lacking == {
        "_local_scalar_dense",
        "as_strided",
        "resize_",
        "sym_numel",
        "sym_storage_offset",
    }


def test_complex_numbers_and_fourier_transforms():
    def function(x, z, long):
        spectrum = torch.fft.rfft2(x, norm="ortho")
        changed = torch.zeros_like(spectrum)
        changed[:, :2] = torch.einsum("ij,ik->kj", spectrum[:, :2], z.conj()) * 2j
        return {
            "filtered": torch.fft.irfft2(changed, (4, 6)),
            "polar": (spectrum.abs(), torch.fft.rfft(x).angle(), torch.polar(x, x).t().exp()),
            "arithmetic": (z / z.flip(0) - x[0, :4] + z**2, z.log().sum(0), z.conj().imag + 1),
            "views": (z.mH, (z + 1).real, torch.cat([z, x], 1), z.to(torch.bool)),
            "prime": torch.fft.ifft(long),
        }

    z = torch.view_as_complex(normal(4, 4, 2))
    check(function, [normal(4, 6), z.mH, normal(521)])


def test_factorizations():
    def function(a, b):
        positive, (factors, pivots) = a @ a.mT + torch.eye(4), linalg.lu_factor(a)
        lower = linalg.cholesky(positive)
        hollow = torch.cat([a, a.mT * (1 - torch.eye(4)), a.flip(1), a.flip(2)])
        return {
            "lu": (pivots, linalg.lu_solve(factors, pivots, b.mT, left=False), *linalg.slogdet(a)),
            "failures": linalg.cholesky_ex(positive - 3 * torch.eye(4)).info,
            "cholesky": torch.cholesky_solve(b, lower),
            "ldl": (*linalg.ldl_factor(hollow), linalg.ldl_solve(*linalg.ldl_factor(hollow), b)),
            "qr": tuple(linalg.qr(b)),
            "values": (linalg.eigvalsh(a), linalg.pinv(b[:, [0, 1, 0]]), linalg.matrix_exp(a)),
        }

    check(function, [normal(2, 4, 4).double(), normal(4, 3).double()], rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("function", [indexing, ordering, layers, counting, gradients])
def test_operators_match_eager(function):
    check(function, [normal(4, 6)])


def test_bits_and_edges():
    def function(x, y, whole):
        return {
            "pairs": [f(x, y) for f in (torch.atan2, torch.hypot, torch.fmax, torch.copysign)],
            "next": torch.nextafter(x, y).nan_to_num().view(torch.int32),
            "parts": (*x.frexp(), x.signbit(), x.round(decimals=1), x.exp2(), x.angle()),
            "widths": (x.view(torch.uint8) + 1, x.view(torch.int64) + 1),
            "whole": (whole >> 2, whole << whole, whole.gcd(whole.flip(0)), whole.lcm(whole + 6)),
        }

    check(function, [EDGES, EDGES[:, None].clone(), torch.arange(-12, 40, 3)], atol=0)


def test_special_functions():
    """Eager PyTorch computes in f64 here, since in f32 it loses digits that Treadle keeps."""
    names = "gammaln digamma erfc erfcx i0 i1e bessel_j1 bessel_y0 scaled_modified_bessel_k1"

    def function(x, shares):
        return {
            **{name: getattr(special, name)(x) for name in names.split()},
            "inverses": (special.erfinv(shares), special.ndtri(shares)),
            "zeta": (special.polygamma(2, x), special.zeta(x.abs(), x.abs().flip(0) + 1)),
            "polynomials": (special.legendre_polynomial_p(3 + shares, x.clamp(max=9))),
        }

    x = torch.cat([torch.linspace(-8.9, 25.3, 37), torch.tensor([0, 1, 2, -3, 1e-3])])
    shares = torch.cat([torch.linspace(-1, 1, 39), torch.tensor([1e-30, 0.9999999, 2])])
    compiled = torch.compile(function, backend="treadle", options={"fallback": False})
    expected = function(x.double(), shares.double())
    expected = torch.utils._pytree.tree_map(torch.Tensor.float, expected)
    torch.testing.assert_close(compiled(x, shares), expected, rtol=1e-5, atol=1e-6, equal_nan=True)


def test_sizes_from_data():
    def function(x):
        y, count = x.clone(), (x > 0).sum().item()
        y[x < 0] = x[x < 0].cumsum(0)
        repeated = x[0].repeat_interleave((x[1] > 0) * 2)
        y = y + x.view(-1)[count - 9 : -count : 2].sum() + x[count % 4 - 2]
        return y, x.nonzero(), x[x[:, 0] > 0] * count, x.masked_select(x > 1), repeated, count + 1

    check(function, [normal(4, 6).relu() - normal(6, 4).t().relu()], [torch.zeros(4, 6)])


def test_branches_loops_and_open_filters():
    def function(x, weights):
        y = F.conv1d(x, weights).mean(2)
        y = torch.cond(y.sum() > 0, lambda y: y.sin(), lambda y: y * x.shape[0], [y])
        (y,) = torch.while_loop(lambda y: y.abs().max() < 50, lambda y: (y * 2,), (y,))
        return y, torch.bucketize(y, x[0, 0].sort()[0])

    x, weights = normal(2, 3, 9).abs(), normal(5, 3, 4).abs()
    check(function, [x, weights], [-x[..., :7].contiguous(), weights], dynamic=True, atol=1e-3)


def test_random_numbers_have_their_distributions_and_follow_the_seed():
    def function(x, weights):
        continuous = torch.rand_like(x), torch.rand(x.shape), torch.randn_like(x)
        drawn = torch.randint(-2, 3, x.shape), torch.multinomial(weights.expand(len(x), 3), 1)[:, 0]
        drawn += (torch.multinomial(weights, len(x), replacement=True),)
        drawn += x.clone().uniform_(2, 5), torch.normal(x, 3), x.clone().log_normal_(0, 0.3)
        drawn += x.clone().bernoulli_(0.3), torch.randint_like(x, 2, 9), x.clone().normal_(4)
        others = F.dropout(x, 0.2), x.clone().exponential_(4), torch.randperm(len(x))
        return torch.stack([*continuous, *drawn, *others]).double()

    compiled = torch.compile(function, backend="treadle", options={"fallback": False})
    inputs, draws = (torch.ones(20_000), torch.tensor([1.0, 0, 3])), []
    for each in (compiled, compiled, function):
        torch.manual_seed(0)
        draws.append(each(*inputs))
    ours, again, theirs = draws
    assert ours.equal(again)
    assert ours[-1].sort()[0].equal(torch.arange(20_000.0).double())
    # Kolmogorov and Smirnov's distance, which chance takes past 0.025 once in 100,000 times.
    below = [torch.searchsorted(x.sort()[0], theirs, right=True) for x in (ours, theirs)]
    assert (below[0] - below[1]).abs().max() < 0.025 * 20_000
    rows = torch.cat([ours, compiled(*inputs), ours[:1].roll(1)])
    assert (rows.corrcoef() - torch.eye(len(rows))).abs().max() < 0.04
