"""Prints as the libraries of `mlir-runner` do."""

from __future__ import annotations

import sys


def print_parts(*parts: str | float) -> None:
    sys.stdout.write("".join(each if isinstance(each, str) else _spelled(each) for each in parts))


def print_element(element: float, is_character: int, *numbers: int) -> None:
    rank = len(numbers) // 2
    indices, shape = numbers[:rank], numbers[rank:]
    moved = max((axis for axis, index in enumerate(indices) if index), default=-1)
    opened = rank - 1 - moved
    before = "[" * max(rank, 1)
    if moved >= 0:
        before = "]" * opened + ", " + "\n" * bool(opened) + " " * (moved + 1) + "[" * opened
    is_last = all(index == size - 1 for index, size in zip(indices, shape, strict=True))
    text = chr(int(element) % 256) if is_character else element
    print_parts(before, text, "]" * max(rank, 1) * is_last)


def _spelled(number: float) -> str:
    return f"{number:g}" if isinstance(number, float) else str(int(number))
