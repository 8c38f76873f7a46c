"""PyTorch's tensors as arrays and back. Both show the same memory."""

from __future__ import annotations

import functools
from types import SimpleNamespace

import numpy as np
import torch

from treadle.errors import InputError, ModelError
from treadle.ir.dtypes import Array, DType

_DTYPES = {getattr(torch, dtype.value): dtype for dtype in DType}
_DTYPES |= {torch.complex32: DType.f16, torch.complex64: DType.f32, torch.complex128: DType.f64}


def element_type(dtype: torch.dtype) -> DType:
    """Of a complex type, that of each part."""
    if dtype not in _DTYPES:
        raise ModelError(
            f"{dtype} is not supported; the types that are: {', '.join(map(str, DType))}"
        )
    return _DTYPES[dtype]


def unsupported_kind(tensor: torch.Tensor) -> str | None:
    """What about a tensor Treadle cannot hold, if anything."""
    if tensor.dtype not in _DTYPES:
        return str(tensor.dtype)
    if tensor.layout is not torch.strided:
        return str(tensor.layout)
    return None if tensor.is_cpu or tensor.is_cuda else tensor.device.type


def to_array(tensor: torch.Tensor) -> Array:
    """That of a GPU's tensor is a copy. A complex one has its parts along a further axis."""
    if not (tensor.is_cpu or tensor.is_cuda) or tensor.layout is not torch.strided:
        raise InputError(
            f"a tensor is on {tensor.device} with the layout {tensor.layout}, but Treadle takes "
            "dense tensors on the CPU or a GPU. Convert them with .cpu(), .cuda() or .to_dense()."
        )
    tensor = tensor.detach().resolve_neg().cpu()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    # NumPy's DLPack has no bfloat16, so that crosses as integers.
    if element_type(tensor.dtype) is DType.bf16:
        return np.from_dlpack(tensor.view(torch.int16)).view(DType.bf16.numpy)
    return np.from_dlpack(tensor)


def borrow(tensor: torch.Tensor, order: tuple[int, ...]) -> Array | torch.Tensor:
    """A transposed array that is valid only while the tensor keeps its memory.

    A model has hundreds of weights, and DLPack takes ten times as long for each.
    """
    if tensor.is_complex():
        parts = torch.view_as_real(tensor.resolve_conj().resolve_neg()).permute(*order, len(order))
        return parts.detach().contiguous() if parts.is_cuda else to_array(parts)
    if tensor.is_cuda and tensor.layout is torch.strided:
        is_ready = order == tuple(sorted(order)) and tensor.is_contiguous() and not tensor.is_neg()
        # Only DLPack's C interface takes a parameter as it is.
        if is_ready and hasattr(tensor, "__dlpack_c_exchange_api__"):
            return tensor
        return tensor.detach().resolve_neg().permute(order).contiguous()
    is_plain = tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_neg()
    if not (is_plain and (address := tensor.data_ptr())):
        return to_array(tensor).transpose(order)
    return _array_at(address, tensor.dtype, tensor.shape, tensor.stride(), order)


def outline(tensor: torch.Tensor) -> Array:
    """An array with a tensor's addresses, on any device. Its elements must not be touched."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)
    if tensor.is_cpu or not tensor.numel():
        return to_array(tensor)
    order = tuple(range(tensor.ndim))
    return _array_at(tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), order)


@functools.lru_cache(maxsize=4096)
def _array_at(
    address: int,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    order: tuple[int, ...],
) -> Array:
    interface = {"version": 3, "data": (address, True), "typestr": f"u{dtype.itemsize}"}
    interface |= {"shape": tuple(shape), "strides": tuple(n * dtype.itemsize for n in strides)}
    words = np.asarray(SimpleNamespace(__array_interface__=interface))
    return words.view(element_type(dtype).numpy).transpose(order)


def _typical(size: int | torch.SymInt) -> int:
    """The example's value. A size that depends on data has none, and counts as large."""
    if isinstance(size, int):
        return size
    node = size.node
    if node.hint is not None:
        return int(node.hint)
    return int(node.expr.subs(dict.fromkeys(node.expr.free_symbols, 1 << 20)))


def memory_order(example: torch.Tensor) -> tuple[int, ...]:
    """The axes from the longest stride to the shortest. Those that take no steps stay in place."""
    sizes, strides = ([*map(_typical, each)] for each in (example.shape, example.stride()))
    moving = [axis for axis, size in enumerate(sizes) if size > 1 and strides[axis]]
    ordered = iter(sorted(moving, key=lambda axis: -strides[axis]))
    return tuple(next(ordered) if axis in moving else axis for axis in range(len(sizes)))


def to_tensor(array: Array) -> torch.Tensor:
    if array.dtype.kind == "V":
        return torch.from_dlpack(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_dlpack(array)
