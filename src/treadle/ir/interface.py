"""Inputs and outputs that are not plain tensors, and the tensors that compiled code has for them.

| The caller's | Its tensors |
|---|---|
| Strings | i64 codes, which are positions in `Interface.strings`. Other strings have later codes |
| A type narrower than a dtype | u8, with an element in the lowest bits of each |
| An optional | A bool `PRESENT`, and those of its element |
| A sequence | One for each position; or else `DATA`, stacked and padded, and i64 `SHAPES` |
| A map | `KEYS` and `VALUES`, with integer keys ascending |
| A sequence of maps with the same keys | A matrix, with a column for each of `Port.keys` |
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, TypeAlias

from treadle.frozen import frozen
from treadle.ir.dtypes import DType

PRESENT, DATA, SHAPES, KEYS, VALUES = "present", "data", "shapes", "keys", "values"
STRING = "string"
#: The elements that need no converting.
DTYPES = {each.value: each for each in DType}

#: For the inputs that `may_vary`, the rank of each of their tensors. None is an empty optional.
#: Code that was compiled for these has no `PRESENT`, and a tensor for each position.
Forms: TypeAlias = Mapping[str, tuple[int, ...] | None]


def named(whole: str, part: str | int) -> str:
    return f"{whole}[{part}]"


@frozen
class Port:
    """An input or output, as the caller has it."""

    name: str
    #: `STRING`, or the name of a dtype of NumPy or ml_dtypes.
    element: str
    container: Literal["tensor", "sequence", "map", "maps"] = "tensor"
    is_optional: bool = False
    #: Of an input's tensors, if their rank is known. None is an open size.
    shape: tuple[int | None, ...] | None = None
    #: Of an output sequence that has a tensor for each position.
    length: int | None = None
    #: The type of a map's keys, like `element`.
    key: str = ""
    keys: tuple[int | str, ...] = ()

    @property
    def is_plain(self) -> bool:
        return self.container == "tensor" and not self.is_optional and self.element in DTYPES

    @property
    def may_vary(self) -> bool:
        """Whether calls may differ in the number or the ranks of this input's tensors."""
        return self.is_optional or self.container == "sequence" or self.shape is None


@frozen
class Interface:
    """All of a model's inputs and outputs, in order. A model of plain tensors has none."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    strings: tuple[str, ...] = ()
