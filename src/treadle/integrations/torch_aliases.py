"""Finds which of a call's arguments share memory."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from treadle.errors import InputError
from treadle.frontends.torch.tensors import outline
from treadle.runtime.arguments import overlap


class OverlapError(InputError):
    """It is raised before anything is written."""


def check_apart(arguments: Sequence[Any], changed: Sequence[int]) -> None:
    """A functional graph would not see its write to one argument in another."""
    spans = {n: _span(x) for n, x in enumerate(arguments) if isinstance(x, torch.Tensor)}
    for written in changed:
        start, end = spans[written]
        near = [
            n for n, (low, high) in spans.items() if low < end and start < high and n != written
        ]
        if any(overlap(outline(arguments[written]), outline(arguments[n])) for n in near):
            raise OverlapError(
                "the model writes to a tensor that shares memory with another, but PyTorch does "
                "not know that they do. Make both as views of one tensor, or clone one."
            )


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def arrangement(arguments: Sequence[Any]) -> Hashable:
    """All that a trace with fixed sizes depends on."""
    storages: dict[int, int] = {}

    def layout(x: torch.Tensor) -> Hashable:
        storage = storages.setdefault(x.untyped_storage()._cdata, len(storages))
        return storage, x.shape, x.stride(), x.storage_offset()

    return tuple(
        (layout(x), x._base is not None and layout(x._base)) if isinstance(x, torch.Tensor) else x
        for x in arguments
    )
