"""Times a few operators beside PyTorch, which calls the vendor's libraries for them.

Both take tensors that lie on the device already. Each sample is some calls in a row and a wait for
the device, by the host's clock, and the two take turns.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from treadle.debug.check import compare
from treadle.frozen import frozen
from treadle.graph import ops
from treadle.graph.formulas import windows
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType
from treadle.runtime.timing import seconds_of
from treadle.selftest.tensors import Tensors, model_of
from treadle.selftest.trials import Bench, Outcome
from treadle.targets import Target, parse_target

#: The first sample only warms up.
_SAMPLES, _CALLS = 6, 10


@frozen
class Race:
    name: str
    dtype: DType
    shapes: tuple[tuple[int, ...], ...]
    ours: Callable[..., Value]
    #: Takes the module `torch`, and the inputs.
    theirs: Callable[..., Any]


def races(target: Target) -> Iterator[Race]:
    """A GPU gets f16, and enough work to fill it."""
    dtype, scale = (DType.f16, 4) if target.family.has_own_memory else (DType.f32, 1)
    side, rows = 1024 * scale, 1024 * scale**2
    for each in dict.fromkeys((dtype, DType.f32)):
        shapes = (side, side), (side, side)
        yield Race(f"product {side}", each, shapes, ops.matmul, lambda _, a, b: a @ b)
    yield Race(
        "convolution 3x3",
        dtype,
        ((2 * scale**2, 128, 28, 28), (128, 128, 3, 3)),
        partial(windows.conv, pads=[1] * 4),
        lambda torch, x, w: torch.nn.functional.conv2d(x, w, padding=1),
    )
    yield Race(
        "attention 1024",
        dtype,
        ((scale**2, 8, 1024, 64),) * 3,
        lambda q, k, v: ops.attention(q, ops.swap_axes(k, 2, 3), v, 1 / 8, None, None),
        lambda torch, *qkv: torch.nn.functional.scaled_dot_product_attention(*qkv),
    )
    yield Race("softmax", dtype, ((rows, 2048),), ops.softmax, lambda _, x: x.softmax(-1))
    yield Race(
        "normalization",
        dtype,
        ((rows, 2048),),
        lambda x: ops.normalize(x, 1, 1e-5, centered=True),
        lambda torch, x: torch.nn.functional.layer_norm(x, [2048]),
    )


def try_race(bench: Bench, race: Race) -> Outcome:
    import torch

    def recipe(tensors: Tensors) -> Value:
        return race.ours(*(tensors.floats(*shape) for shape in race.shapes))

    # PyTorch for ROCm calls its device "cuda" too.
    place = "cuda" if parse_target(bench.target).family.has_own_memory else "cpu"
    if not getattr(torch, place).is_available():
        return Outcome(("-", "-", "this PyTorch has no GPU"))
    model, arrays = model_of(recipe, race.dtype)
    inputs = {name: torch.from_numpy(array).to(place) for name, array in arrays.items()}
    calls = partial(bench.load(model)[0].run, inputs), partial(race.theirs, torch, *inputs.values())

    def batch(call: Callable[[], object]) -> None:
        for _ in range(_CALLS):
            call()
        getattr(torch, place).synchronize()

    results = torch.from_dlpack(calls[0]()["y0"]), calls[1]()
    found, expected = ({"y0": each.cpu().numpy()} for each in results)
    (output,) = compare(found, expected, None)
    _, *samples = [[seconds_of(partial(batch, x)) for x in calls] for _ in range(_SAMPLES)]
    ours, theirs = np.median(samples, axis=0) / _CALLS
    figures = f"{ours * 1e3:.3f}", f"{theirs * 1e3:.3f}", f"{theirs / ours:.2f}"
    return Outcome(figures, "" if output.passed else f"It is {output.error:.1e} from PyTorch's.")
