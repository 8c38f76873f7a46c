"""Arguments for a named function, from a file's arrays or made up."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from treadle.artifact import formula
from treadle.artifact.formula import Formula
from treadle.data.given import Given, fit
from treadle.data.inputs import FillMode, Inputs, example_inputs
from treadle.errors import InputError
from treadle.ir.dtypes import Array
from treadle.ir.program import FunctionInfo, Parameter, TensorInfo

#: For every open dimension alike, since a function seldom says which of them must be equal.
_OPEN_SIZE = 64


def choose_function(
    functions: Sequence[FunctionInfo[Formula]], name: str | None
) -> FunctionInfo[Formula]:
    """With no name, the only one, or else `main`."""
    by_name = {each.name: each for each in functions}
    if not functions:
        raise InputError("--entry names a function, but this is a model", "Leave --entry out.")
    if name is None and len(functions) == 1:
        return functions[0]
    if (wanted := "main" if name is None else name.removeprefix("@")) not in by_name:
        cause = "there are several functions" if name is None else f"there is no function {name!r}"
        raise InputError(cause, f"Give --entry one of: {', '.join(by_name)}")
    return by_name[wanted]


def signature(function: FunctionInfo[Formula]) -> str:
    def typed(parameter: Parameter[Formula]) -> str:
        sizes = ",".join(str(x) if isinstance(x, int) else "?" for x in parameter.shape or ())
        return f"{parameter.name}: {parameter.dtype}" + f"[{sizes}]" * (parameter.shape is not None)

    results = f" -> {', '.join(map(str, function.results))}" if function.results else ""
    return f"@{function.name}({', '.join(map(typed, function.parameters))}){results}"


def _tensor(parameter: Parameter[Formula]) -> TensorInfo:
    shape = tuple("?" if isinstance(each, list) else each for each in parameter.shape or ())
    return TensorInfo(parameter.name, parameter.dtype, shape)


def example_arguments(
    function: FunctionInfo[Formula],
    given: Given,
    shapes: Mapping[str, Sequence[int]],
    fill_mode: FillMode,
) -> tuple[list[Any], Inputs, list[str]]:
    """Also gives the arrays by name, and a notice of each one that was converted."""
    infos = list(map(_tensor, function.parameters))
    fitted, notices = fit(given, infos)
    inputs = example_inputs(infos, fitted, shapes, fill_mode, _OPEN_SIZE)
    arguments = [_argument(each, inputs.arrays[each.name]) for each in function.parameters]
    named = zip(function.parameters, arguments, strict=True)
    inputs = replace(inputs, arrays={x.name: np.asarray(array) for x, array in named})
    return arguments, inputs, notices


def _argument(parameter: Parameter[Formula], array: Array) -> Any:
    """A number, or the array with the strides that the function has fixed."""
    if parameter.shape is None:
        return array.item() if array.ndim == 0 else array
    if array.ndim != len(parameter.shape) or not array.size:
        return array
    sizes = {x: n for x, n in zip(parameter.shape, array.shape, strict=True) if isinstance(x, str)}
    strides, span = [0] * array.ndim, 1
    # An open stride steps over all that the others reach.
    is_open = [isinstance(each, str) and each not in sizes for each in parameter.strides]
    for axis in sorted(range(array.ndim), key=lambda axis: (is_open[axis], -axis)):
        strides[axis] = span if is_open[axis] else formula.evaluate(parameter.strides[axis], sizes)
        span += abs(strides[axis]) * (array.shape[axis] - 1)
    if min(strides, default=0) < 0:
        return array
    steps = [stride * array.itemsize for stride in strides]
    laid_out = as_strided(np.zeros(span, array.dtype), array.shape, steps)
    laid_out[...] = array
    return laid_out
