"""The arguments of Tensile's assembly kernels, which hand-written kernels take."""

from __future__ import annotations

import struct
from collections.abc import Mapping

from treadle.gemm.arguments import MATRICES, STEPS
from treadle.gemm.index import Custom, Entry
from treadle.gemm.problem import Problem, ProblemType
from treadle.ir.device import Span
from treadle.ir.dtypes import DType


def custom_layout(kind: ProblemType, stagger: int, mapping: int) -> list[tuple[str, str]]:
    """What Tensile passes, in order: each name in a kernel's metadata, with its `struct` format."""
    scalar = {DType.f64: "d", DType.i8: "i"}.get(kind.dtype, "f")
    numbers = [f"stride{matrix}{axis}" for matrix in "DCAB" for axis in (0, 1)]
    numbers += ["SizesFree0", "SizesFree1", "SizesFree2", "SizesSum0"]
    numbers += ["OrigStaggerUIter"] * (stagger > 0) + ["NumWorkGroups0", "NumWorkGroups1"]
    numbers += ["NumFullBlocks", "WgmRemainder1", "MagicNumberWgmRemainder1"] * (abs(mapping) > 1)
    return [
        *[(name, "Q") for name in ("sizeA", "sizeB", "D", "C", "A", "B")],
        *[(name, scalar) for name in ("alpha", "beta")],
        *[(name, "I") for name in numbers],
    ]


def pack_custom(
    kind: ProblemType, entry: Entry, problem: Problem, spans: Mapping[str, Span]
) -> bytes:
    custom, tiles = entry.custom, entry.count_tiles(problem)
    assert custom
    shapes, number = kind.stored_shapes(problem.size), float if kind.dtype.is_float else int
    values = [
        *[shapes[matrix][1] * problem.steps(matrix)[0] for matrix in "ab"],
        *[spans[matrix].address for matrix in MATRICES],
        number(problem.alpha.real),
        number(problem.beta.real),
        *[getattr(problem, name) for name in STEPS],
        *problem.size,
        *[_stagger_mask(custom, problem.k // entry.tile[2])] * (custom.stagger > 0),
        *tiles,
    ]
    if (height := abs(custom.mapping)) > 1:
        boxes, rest = divmod(tiles[custom.mapping > 0], height)
        # Dividing by the last box's height is multiplying by this, and shifting by 31.
        values += [boxes, rest or height, (1 << 31) // (rest or height) + 1]
    formats = [each for _, each in custom_layout(kind, custom.stagger, custom.mapping)]
    return struct.pack("<" + "".join(formats), *values).ljust(custom.argument_bytes, b"\0")


def _stagger_mask(custom: Custom, steps: int) -> int:
    """A short K has room for fewer starting places."""
    places = custom.stagger
    while places > 1 and steps < places * custom.stagger_steps:
        places //= 2
    return places - 1
