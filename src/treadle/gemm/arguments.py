"""The arguments of generated kernels, and the second kernels of GlobalSplitU, by convention.

Tensile's are those that its host library, in `ContractionSolution.cpp`, passes to a kernel that
it counts as compiled from source. Whatever its fields, a kernel takes them as 64-bit words.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping
from dataclasses import asdict
from typing import NamedTuple

from treadle.gemm.problem import SIZE_NAMES, Problem, ProblemType
from treadle.ir.device import Span
from treadle.ir.dtypes import DType

MATRICES = "d", "c", "a", "b"
STEPS = "ldd", "stride_d", "ldc", "stride_c", "lda", "stride_a", "ldb", "stride_b"
#: Of the kernel that adds up the parts of a split K.
SUM_THREADS = 256


class Field(NamedTuple):
    name: str
    #: None for a pointer.
    dtype: DType | None

    @property
    def size(self) -> int:
        return self.dtype.size if self.dtype else 8


def fields_of(kind: ProblemType, *, is_second: bool = False) -> list[Field]:
    """The second kernel has the workspace as `a`, and the number of parts as `k`."""
    scalars = ["alpha", "alpha_im", "beta", "beta_im"][:: 1 if kind.is_complex else 2]
    seed = ["seed"] * (kind.mode == "StochasticRounding")
    if kind.convention == "treadle":
        scalar = DType.f64 if kind.dtype.is_float else DType.i64
        groups = [
            (MATRICES, None),
            (("alpha", "beta"), scalar),
            ((*STEPS, *SIZE_NAMES), DType.i64),
            (("alpha_im", "beta_im") * kind.is_complex, scalar),
            (seed, DType.i64),
        ]
    else:
        has_offsets = kind.has_tables or kind.convention == "rocblas5"
        order = "dac" if is_second else "dcab"
        steps = [name for matrix in order for name in (f"ld{matrix}", f"stride_{matrix}")]
        unused = ["stagger", "tiles_m", "tiles_n"] * (not is_second)
        groups = [
            (tuple(order), None),
            (
                [f"offset_{each}" for each in ("dc" if is_second else order) * has_offsets],
                DType.i64,
            ),
            (scalars, kind.scalar.part),
            ((*steps, *SIZE_NAMES, *unused, *seed), DType.u32),
        ]
    return [Field(name, dtype) for names, dtype in groups for name in names]


def in_words(fields: list[Field]) -> list[list[Field]]:
    """No field needs padding. Half a word at the end is unused, and is left out."""
    words: list[list[Field]] = [[]]
    for field in fields:
        words[-1].append(field)
        if sum(each.size for each in words[-1]) == 8:
            words.append([])
    return words[:-1]


def parameters_of(kind: ProblemType, *, is_second: bool = False) -> tuple[tuple[str, bool], ...]:
    """As a `DeviceKernel` has them."""
    words = in_words(fields_of(kind, is_second=is_second))
    return tuple(("_".join(each.name for each in word), not word[0].dtype) for word in words)


def pack(
    kind: ProblemType, problem: Problem, spans: Mapping[str, Span], *, is_second: bool = False
) -> list[Span | int]:
    values = asdict(problem) | dict.fromkeys(("stagger", "tiles_m", "tiles_n"), 0)
    values |= {f"offset_{each}": n for each, n in zip(MATRICES, problem.offsets, strict=True)}
    for name in ("alpha", "beta"):
        values |= {name: values[name].real, f"{name}_im": values[name].imag}

    def bits(name: str, dtype: DType | None) -> bytes:
        assert dtype
        number: bytes = dtype.numpy.type(values[name]).tobytes()
        return number

    return [
        struct.unpack("<q", b"".join(bits(*field) for field in word))[0]
        if word[0].dtype
        else spans[word[0].name]
        for word in in_words(fields_of(kind, is_second=is_second))
    ]


def can_split(kind: ProblemType) -> bool:
    """Tensile names a second kernel after D's type, so these would get one for other arguments."""
    is_ambiguous = kind.types == "HHH" or kind.mode == "StochasticRounding"
    return kind.convention == "treadle" or not is_ambiguous


def second_kernels(kind: ProblemType, parts: int) -> dict[str, int]:
    """Those that may be asked for, the usual one first, and the elements of each's workgroups."""
    if parts == 1:
        return {}
    if kind.convention == "treadle":
        return {f"{kind.name}_PostGSU": SUM_THREADS}
    stem = f"Cijk_{kind.element('d').letter}{'_GB' * kind.has_tables}_PostGSU"
    if kind.convention == "rocblas5" or kind.scalar.letter not in ("S", "D"):
        return {stem: SUM_THREADS}
    # By the size of D, Tensile gives each thread two elements, or each element several threads.
    sharings = [n for n in (1, 2, 4) if n == 1 or (parts.bit_count() == 1 and 32 * n <= parts)]
    kernels = {}
    for sharing in sharings:
        unrolled = 16 * sharing
        count = f"{parts % unrolled or unrolled}" + f"_mod{unrolled}" * (parts > unrolled)
        for width in (1, 2):
            name = stem + count + f"_VW{width}" * (width > 1) + f"_R{sharing}" * (sharing > 1)
            kernels[name] = SUM_THREADS * width // sharing
    return kernels
