"""How PyTorch is to rewrite the operators that have no function in the table."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from treadle.frontends.torch.operators.layers import for_each_axis
from treadle.frontends.torch.registry import find_operator

aten = torch.ops.aten

#: PyTorch has rules for these, though not among those that lead to its core set.
_ALSO_DECOMPOSED = (
    "_adaptive_avg_pool2d",
    "_addmm_activation",
    "_batch_norm_no_update",
    "_batch_norm_with_update",
    "_batch_norm_with_update_functional",
    "_fused_dropout",
    "_fused_rms_norm",
    "_native_batch_norm_legit",
    "_native_batch_norm_legit_functional",
    "_weight_norm_interface",
    "addmv",
    "as_strided_copy",
    "batch_norm_backward",
    "cauchy",
    "cudnn_batch_norm",
    "dist",
    "geometric",
    "grid_sampler_2d",
    "ldexp",
    "linalg_vector_norm",
    "miopen_batch_norm",
    "narrow_copy",
    "native_batch_norm",
    "permute_copy",
    "reflection_pad1d",
    "reflection_pad2d",
    "replication_pad1d",
    "replication_pad2d",
    "rrelu_with_noise_backward",
    "tril_indices",
    "triu_indices",
    "unbind_copy",
    "upsample_bicubic2d",
    "upsample_bilinear2d",
    "upsample_linear1d",
    "upsample_nearest1d",
    "upsample_nearest2d",
    "upsample_nearest3d",
    "upsample_trilinear3d",
    "view_copy",
)


@functools.cache
def decompositions() -> dict[Any, Any]:
    from torch._decomp import core_aten_decompositions, get_decompositions

    more = get_decompositions([getattr(aten, name) for name in _ALSO_DECOMPOSED])
    table = {**dict(core_aten_decompositions().items()), **more}
    for target, check in _CHECKS.items():
        table[target] = functools.partial(_after_check, check, table[target])
    return {target: rule for target, rule in table.items() if not find_operator(target)} | _OWN


def _after_check(
    check: Callable[..., None], rule: Callable[..., Any], *arguments: Any, **named: Any
) -> Any:
    check(*arguments)
    return rule(*arguments, **named)


def _check_indices(x: Tensor, dim: int, indices: Tensor, *rest: Any) -> None:
    aten._assert_async.msg((indices >= 0).all(), "a negative index is out of bounds")


def _check_chances(x: Tensor, target: Tensor, *rest: Any) -> None:
    holds = (x >= 0) & (x <= 1) & (target >= 0) & (target <= 1)
    aten._assert_async.msg(holds.all(), "the input and the target should be between 0 and 1")


def _fix_window(x: Tensor, weights: Tensor, bias: Tensor | None, *settings: Any) -> Any:
    """A kernel is compiled for one window. PyTorch guards the sizes that are read here."""
    for size in tree_leaves([list(weights.shape[2:]), settings]):
        int(size)
    return NotImplemented


def _addbmm(x: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return torch.addmm(x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


def _trilinear(a: Tensor, b: Tensor, c: Tensor, *settings: Any) -> Tensor:
    """Each operand lacks some axes, and some are summed."""
    lacking, summed = settings[:3], settings[3]
    axes = range(a.ndim + len(lacking[0]))

    def without(these: Sequence[int]) -> list[int]:
        return sorted({*axes} - {axis % len(axes) for axis in these})

    operands = [
        each for pair in zip((a, b, c), map(without, lacking), strict=True) for each in pair
    ]
    return torch.einsum(*operands, without(summed))


def _resize(x: Tensor, size: Sequence[int], *, memory_format: Any = None) -> Any:
    if not x.is_contiguous() or memory_format not in (None, torch.contiguous_format):
        return NotImplemented
    return functional.pad(x.flatten(), [0, torch.Size(size).numel() - x.numel()]).view(size)


def _unique_consecutive(
    x: Tensor, inverse: bool = False, counts: bool = False, dim: int | None = None
) -> Any:
    return _along_first_axis(lambda x: aten.unique_consecutive(x, inverse, counts, 0), x, dim)


def _unique_dim(x: Tensor, dim: int, *wanted: bool, **named: bool) -> Any:
    return _along_first_axis(lambda x: aten.unique_dim(x, 0, *wanted, **named), x, dim)


def _along_first_axis(unique: Callable[[Tensor], Any], x: Tensor, dim: int | None) -> Any:
    """As eager mode computes it. For another axis, PyTorch infers wrong strides or a wrong rank."""
    if not dim or not x.ndim:
        return NotImplemented
    slices, *others = unique(x.movedim(dim, 0))
    return slices.movedim(0, dim), *others


def _assert_async(holds: Tensor) -> Any:
    """PyTorch removes an assertion that has no message, as dead code."""
    return aten._assert_async.msg(holds, "Expected Tensor with single nonzero value, but got zero")


def _embedding_renorm(table: Tensor, indices: Tensor, most: float, p: float) -> Tensor:
    rows = table[indices.flatten()]
    norms = torch.linalg.vector_norm(rows, p, 1, keepdim=True)
    rows = torch.where(norms > most, rows * (most / (norms + 1e-7)), rows)
    return table.index_put([indices.flatten()], rows)


def _rrelu(
    x: Tensor,
    noise: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: Any = None,
) -> Any:
    if generator is not None:
        return NotImplemented
    if not training:
        return functional.leaky_relu(x, (lower + upper) / 2), noise.clone()
    slopes = torch.where(x <= 0, aten.uniform(x, lower, upper), 1)
    return x * slopes, slopes


def _max_pool_backward(gradient: Tensor, x: Tensor, *settings: Any) -> Tensor:
    planes, places = torch.zeros_like(x).flatten(-2), settings[-1].flatten(-2)
    return planes.scatter_add(-1, places, gradient.flatten(-2)).view(x.shape)


def _average_pool_backward(
    gradient: Tensor, x: Tensor, taps: Any, stride: Any, padding: Any, ceil_mode: bool, *rest: Any
) -> Tensor:
    """Each window spreads its gradient, divided as its sum was, over its taps."""
    taps, stride, padding = (for_each_axis(each, 2) for each in (taps, stride or taps, padding))
    pool = functools.partial(aten.avg_pool2d, x.new_ones(1, *x.shape[-2:]), taps, stride, padding)
    shares = gradient * (pool(ceil_mode, *rest) / pool(ceil_mode, True, 1))
    planes = shares.reshape(-1, 1, *shares.shape[-2:])
    spread = functional.conv_transpose2d(planes, x.new_ones(1, 1, *taps), stride=stride)
    return _cropped(spread, padding, x.shape[-2:]).reshape(x.shape)


def _cropped(x: Tensor, starts: Sequence[int], sizes: Sequence[int]) -> Tensor:
    """Of the last axes, with zeros outside."""
    spans = zip(starts, sizes, x.shape[-len(sizes) :], strict=True)
    pads = [(-start, start + size - old) for start, size, old in spans]
    return functional.pad(x, [each for pair in reversed(pads) for each in pair])


def _convolution_backward(
    gradient: Tensor, x: Tensor, weights: Tensor, bias_sizes: Any, *settings: Any
) -> list[Tensor | None]:
    (*steps, is_transposed, _, groups, wanted), rank = settings, x.ndim - 2
    stride, padding, dilation = (for_each_axis(each, rank) for each in steps)
    none, space = [0] * rank, list(range(3, 3 + rank))

    def of_input() -> Tensor:
        pads, starts = (padding, none) if is_transposed else (none, padding)
        window = stride, pads, dilation, not is_transposed, none, groups
        return _cropped(aten.convolution(gradient, weights, None, *window), starts, x.shape[2:])

    def of_weights() -> Tensor:
        coarse, fine = (x, gradient) if is_transposed else (gradient, x)
        reach = [(n - 1) * step + 1 for n, step in zip(weights.shape[2:], dilation, strict=True)]
        ends = [(n - 1) * s + r for n, s, r in zip(coarse.shape[2:], stride, reach, strict=True)]
        fine = _cropped(fine, [-each for each in padding], ends)
        for axis in range(rank):
            fine = fine.unfold(2 + axis, reach[axis], stride[axis])[..., :: dilation[axis]]
        coarse, fine = (each.unflatten(1, (groups, -1)) for each in (coarse, fine))
        row, column, tap = 2, 3 + rank, ...
        operands = coarse, [0, 1, row, *space], fine, [0, 1, column, *space, tap]
        return torch.einsum(*operands, [1, row, column, tap]).flatten(0, 1)

    def of_bias() -> Tensor:
        return gradient.sum([0, *range(2, x.ndim)])

    makers = of_input, of_weights, of_bias
    return [make() if is_wanted else None for make, is_wanted in zip(makers, wanted, strict=True)]


#: Eager mode makes these, and PyTorch's rules leave them out.
_CHECKS: dict[Any, Callable[..., None]] = {
    aten.binary_cross_entropy.default: _check_chances,
    aten.index_add.default: _check_indices,
    aten.index_copy.default: _check_indices,
}
_OWN = {
    aten._assert_async.default: _assert_async,
    aten._trilinear.default: _trilinear,
    aten.addbmm.default: _addbmm,
    aten.avg_pool2d_backward.default: _average_pool_backward,
    aten.convolution.default: _fix_window,
    aten.convolution_backward.default: _convolution_backward,
    aten.embedding_renorm.default: _embedding_renorm,
    aten.max_pool2d_with_indices_backward.default: _max_pool_backward,
    aten.resize.default: _resize,
    aten.resize_as.default: lambda x, like, **named: _resize(x, like.shape, **named),
    aten.rrelu_with_noise_functional.default: _rrelu,
    aten.unique_consecutive.default: _unique_consecutive,
    aten.unique_dim.default: _unique_dim,
}
