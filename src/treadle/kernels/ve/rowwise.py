"""Softmax and normalization."""

from __future__ import annotations

from treadle.kernels import rowwise
from treadle.kernels.frame import Frame


def softmax(frame: Frame) -> None:
    rowwise.softmax(frame, _lanes(frame), _lanes(frame))


def normalize(frame: Frame) -> None:
    rowwise.normalize(frame, _lanes(frame), _lanes(frame))


def _lanes(frame: Frame) -> int:
    """A short row is one vector of its own length."""
    length = frame.result.shape[-1]
    return length if isinstance(length, int) and 1 < length < frame.lanes else frame.lanes
