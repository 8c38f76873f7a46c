"""Winograd, against a direct convolution in f64, on inputs that its transforms would spread."""

from functools import cache

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from tests.kernels.test_conv import window_of
from tests.support.graphs import artifact_of, model_of, normal, runners
from tests.support.processors import LEVELS
from treadle.graph import ops
from treadle.kernels.cpu import outliers, winograd
from treadle.kernels.cpu.pieces import Pieces
from treadle.plan.program import plan
from treadle.targets import parse_target

SHAPE = 2, 37, 14, 17
WEIGHTS = normal(70, 37, 3, 3, seed=1)
#: Of docs/precision.md, for weights of mixed signs: times the size of an output's window.
BOUND = 2e-4


def convolve(x, weights, pads=(1, 1)):
    return ops.conv(x, ops.constant(weights), *window_of(x, weights.shape[2:], pads=pads))


def compiled(function, *shapes, **options):
    artifact = artifact_of(model_of(function, *shapes), **options)
    assert any(site.kernel.startswith("winograd") for site in artifact.manifest.sites)
    (run,) = runners(artifact, [2])
    return lambda *arrays: run({f"x{n}": x for n, x in enumerate(arrays)})["y0"]


@cache
def usual(target="cpu"):
    return compiled(lambda x: convolve(x, WEIGHTS), SHAPE, target=target)


def direct(x, weights, pads=(1, 1)):
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), pads, pads])
    windows = sliding_window_view(padded, weights.shape[2:], axis=(2, 3))
    with np.errstate(all="ignore"):
        return np.einsum("ncyxij,fcij->nfyx", windows, weights.astype(np.float64))


def assert_direct(actual, x, weights=WEIGHTS, pads=(1, 1), added=0, bound=BOUND):
    """Not finite in the same places and ways, and elsewhere within the bound."""
    with np.errstate(all="ignore"):
        expected = (direct(x, weights, pads) + added).astype(np.float32)
        squares = np.square(weights, dtype=np.float64).sum(axis=(2, 3))
        scales = squares.max(axis=0).reshape(1, -1, 1, 1)
        windows = direct(np.square(x, dtype=np.float64) * scales, np.ones_like(weights[:1]), pads)
        allowed = bound * np.sqrt(windows) + 1e-7 * np.abs(expected)
    is_finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~is_finite], expected[~is_finite])
    assert np.isfinite(actual[is_finite]).all()
    errors = np.abs(actual[is_finite] - expected[is_finite])
    assert not (errors > allowed[is_finite]).any(), errors.max()


def spotted(value, shape=SHAPE, channels=slice(None), seed=0):
    """A few pixels, among them the corners, have this value."""
    x, rng = normal(*shape), np.random.default_rng(seed)
    spots = [(0, 0, 0), (-1, -1, -1), *rng.integers(0, (shape[0], *shape[2:]), (6, 3))]
    for image, row, column in spots:
        x[image, channels, row, column] = value
    return x


@pytest.mark.parametrize("target", LEVELS)
@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan, 1e7, -9999, 1e25])
@pytest.mark.parametrize("channels", [3, 36, slice(None)])
def test_a_value_reaches_only_the_windows_that_hold_it(value, channels, target):
    x = spotted(value, channels=channels)
    assert_direct(usual(target)(x), x)


@pytest.mark.parametrize("channels", [5, slice(None)])
def test_the_bound_holds_on_both_sides_of_the_threshold(channels):
    for seed, value in enumerate(np.geomspace(10, 3000, 24)):
        x = spotted(value, channels=channels, seed=seed)
        assert_direct(usual()(x), x)


def test_the_wider_bound_holds_where_no_errors_cancel(monkeypatch):
    monkeypatch.setattr(winograd, "choose_patch", lambda *_: winograd.Patch(4, 4))
    weights, shape = np.abs(normal(16, 1024, 3, 3)), (1, 1024, 8, 9)
    run = compiled(lambda x: convolve(x, weights), shape)
    for seed, value in enumerate(np.geomspace(10, 100, 6)):
        x = np.abs(normal(*shape, seed=seed))
        x[:, :, seed, seed] = value
        assert_direct(run(x), x, weights, bound=BOUND * np.sqrt(1024))


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_regions_of_no_data_and_of_zeros(scale):
    x = normal(*SHAPE)
    x[0, :, 3:9, 5:], x[1, :, :, 2:13] = -9999, 0
    x[1, 4, 7, 7] = 1e7
    assert_direct(usual()(x * np.float32(scale)), x * np.float32(scale))


def test_only_a_sum_that_overflows_is_infinite():
    weights = np.abs(WEIGHTS) / 1000
    weights[0] *= 100
    x = np.full(SHAPE, 3e38, np.float32)
    y = compiled(lambda x: convolve(x, weights), SHAPE)(x)
    assert np.isposinf(y[:, 0]).all() and np.isfinite(y[:, 1:]).all()
    assert_direct(y, x, weights)


@pytest.mark.parametrize("value", [np.inf, np.nan, 1e38])
def test_a_weight_reaches_only_its_own_filter(value):
    weights, x = WEIGHTS.copy(), normal(*SHAPE).clip(-1, 1)
    weights[5, 7, 0, 2], x[1] = value, 0
    both = model_of(lambda x: (convolve(x, WEIGHTS), convolve(x, weights)), SHAPE)
    y = runners(artifact_of(both), [2])[0]({"x0": x})["y1"]
    assert_direct(y, x, weights)
    assert_direct(y[:, 6:], x, weights[6:])


@pytest.mark.parametrize("taps", [(3, 3), (5, 5), (1, 7), (6, 11)])
def test_zero_and_tiny_weights_meet_an_infinity_as_they_are(taps, monkeypatch):
    patch = winograd.Patch(*(1 if n == 1 else 7 - n for n in Pieces.of(taps).taps))
    monkeypatch.setattr(winograd, "choose_patch", lambda *_: patch)
    weights, x = normal(20, 32, *taps), normal(1, 32, 20, 30)
    weights[::3, :, :, 1::2] *= 1e-12
    weights[1::3, :, taps[0] // 2, 1:4] = 0
    x[0, 4, 9, 9], x[0, 31, 17, 25] = np.inf, 1e7
    assert_direct(compiled(lambda x: convolve(x, weights), x.shape)(x), x, weights)


def test_the_original_weights_are_not_stored(monkeypatch):
    monkeypatch.setattr(winograd, "choose_patch", lambda *_: winograd.Patch(2, 2))
    weights = normal(64, 64, 3, 3)
    model = model_of(lambda x: convolve(x, weights), (1, 64, 8, 8))
    assert plan(model, parse_target("cpu"), "default").weight_bytes < 1.9 * weights.nbytes


def test_a_large_channel_with_small_weights_hides_no_outlier():
    weights, x = WEIGHTS.copy(), spotted(-9999, channels=3)
    weights[:, 0] /= 1e6
    x[:, 0] *= 1e6
    assert_direct(compiled(lambda x: convolve(x, weights), SHAPE)(x), x, weights)


@pytest.mark.parametrize(
    ("patch", "taps", "pads"),
    [
        ((2, 3), (3, 3), (0, 0)),
        ((1, 4), (1, 3), (2, 1)),
        ((5, 5), (2, 2), (0, 1)),
        ((2, 2), (5, 4), (5, 2)),
    ],
)
def test_every_shape_of_patch_and_an_open_image(patch, taps, pads, monkeypatch):
    monkeypatch.setattr(winograd, "choose_patch", lambda *_: winograd.Patch(*patch))
    weights = normal(20, 16, *taps)
    run = compiled(lambda x: convolve(x, weights, pads), ("n", 16, "h", "w"))
    for size, value in (((1, 9, 13), np.nan), ((3, 22, 7), 1e7)):
        x = spotted(value, (size[0], 16, *size[1:]), 2)
        assert_direct(run(x), x, weights, pads)


def test_a_dilated_volume():
    weights, x = normal(20, 16, 2, 3, 3), normal(1, 16, 5, 19, 23)
    x[0, 3, 2, 9, 9], x[0, 5, 0, 18, 0], x[0, 1, 4, 2, 20] = np.nan, np.inf, 1e7

    def dilated(x):
        return ops.conv(x, ops.constant(weights), *window_of(x, (2, 3, 3), dilation=2))

    y = compiled(dilated, x.shape)(x)
    for plane, row, column in np.ndindex(3, 2, 2):
        own = np.concatenate([x[:, :, plane + 2 * tap, row::2, column::2] for tap in (0, 1)], 1)
        flat = np.concatenate([weights[:, :, tap] for tap in (0, 1)], 1)
        assert_direct(y[:, :, plane, row::2, column::2], own, flat, (0, 0))


def test_more_channels_than_one_chain_takes(monkeypatch):
    monkeypatch.setattr(winograd, "choose_patch", lambda *_: winograd.Patch(4, 4))
    weights, x = normal(8, 8200, 3, 3), spotted(1e7, (1, 8200, 8, 12), 8100)
    assert_direct(compiled(lambda x: convolve(x, weights), x.shape)(x), x, weights)


@pytest.mark.parametrize("precision", ["f32", "bf16"])
def test_a_residual_sum_in_place_is_added_once(precision, monkeypatch):
    monkeypatch.setattr(winograd, "choose_patch", lambda *_: winograd.Patch(4, 4))

    def block(x, skipped):
        # A pool's result has a place in the arena, which the sum then takes.
        skipped = ops.transpose(skipped, (0, 3, 1, 2))
        residual = ops.pool(skipped, "max", *window_of(skipped, (1, 2), pads=(0, 0)))
        total = ops.add(convolve(ops.neg(x), WEIGHTS), residual)
        return ops.concat([ops.pool(total, "add", *window_of(total, (1, 1), stride=1))] * 2, 0)

    x, skipped = spotted(np.inf, channels=3), normal(2, 14, 18, 70)
    x[1, :, 5:10] = 0
    residual = np.maximum(skipped[:, :, 1:], skipped[:, :, :-1]).transpose(0, 3, 1, 2)
    y = compiled(block, SHAPE, skipped.shape, precision=precision)(x, skipped)
    assert_direct(y[:2], -x, added=residual)


def test_ordinary_inputs_are_not_computed_directly(monkeypatch):
    """Signs of zero make 0 of every output that is."""
    signs = outliers.pack_signs
    monkeypatch.setattr(outliers, "pack_signs", lambda *given: signs(*given) * 0)
    run = compiled(lambda x: convolve(x, WEIGHTS), SHAPE)
    sparse = np.maximum(normal(*SHAPE) - 0.5, 0) ** 2
    flat, masked = sparse.copy(), sparse.copy()
    flat[:, :, 4:, 6:], masked[:, :, 4:, 6:] = sparse[:, :, :1, :1], 0
    for x in (normal(*SHAPE), sparse, flat, masked, np.zeros(SHAPE, np.float32)):
        assert_direct(run(x), x)
    assert (run(spotted(1e7)) == 0).any()
