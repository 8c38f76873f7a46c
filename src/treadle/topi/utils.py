"""Shapes as plain numbers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any


def get_const_tuple(in_tuple: Iterable[Any]) -> tuple[Any, ...]:
    """Each fixed size as an `int`. A variable stays as it is."""
    return tuple(int(each) if isinstance(each, int) else each for each in in_tuple)
