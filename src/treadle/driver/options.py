"""The options of a compile, and their checking."""

from __future__ import annotations

import logging
import operator
from collections.abc import Mapping, Sequence
from dataclasses import field, replace
from typing import get_args

from treadle.artifact.files import StrPath
from treadle.artifact.records import Conditions, Records
from treadle.errors import InputError, TargetError
from treadle.frontends.binding import UNBOUND, Binding
from treadle.frozen import frozen
from treadle.ir.pass_runner import OPTIONAL, check_names
from treadle.targets import MathMode, Target, parse_target

WEIGHTS = "q8", "q4", "f16", "bf16"

_log = logging.getLogger(__name__)


@frozen
class Options:
    target: str = "cpu"
    input_shapes: Mapping[str, Sequence[int]] | None = None
    precision: str = "f32"
    math: str = "default"
    vectorize: bool = True
    debug: bool = False
    #: Of MLIR's loads, stores and views.
    bounds_checks: bool = True
    binding: Binding = UNBOUND
    #: One of `WEIGHTS`. None keeps the model's own.
    weights: str | None = None
    disabled_passes: Sequence[str] = ()
    #: Every tensor that a kernel stores becomes a further output.
    probed: bool = False
    #: From tuning records: the option of each choice, for each kernel.
    picks: Mapping[str, Mapping[str, str]] = field(default_factory=dict)


def target_of(options: Options) -> Target:
    target = replace(parse_target(options.target), debug=options.debug)
    if target.family.has_own_memory and (options.debug or not options.vectorize):
        raise TargetError(
            f"debug builds and scalar code are for CPUs, not for {target.name}. "
            "To check a GPU's kernels, run them on the device 'sim:check'."
        )
    # Kernels are planned for short vectors, because each lane becomes code of its own.
    scalar = replace(target, most_lanes=1, vector_bytes=16, lane_bytes=4)
    return target if options.vectorize else scalar


def checked(options: Options, target: Target) -> Options:
    """The options in the plain form that the cache is keyed by."""
    if options.math not in get_args(MathMode):
        raise InputError(f"math is {options.math!r}. Use 'strict', 'default' or 'fast'.")
    if options.weights not in (None, *WEIGHTS):
        raise InputError(
            f"weights is {options.weights!r}. Use 'q8', 'q4', 'f16' or 'bf16', "
            "or None for the model's own."
        )
    _check_precision(options.precision, target)
    check_names(options.disabled_passes, OPTIONAL, "that can be disabled")
    try:
        given = dict(options.input_shapes or {})
        shapes = {str(name): list(map(operator.index, shape)) for name, shape in given.items()}
    except (TypeError, ValueError):
        raise InputError(
            f"input_shapes is {options.input_shapes!r}. Give each input's name and a list of "
            "whole numbers, as in {'x': [1, 3, 224, 224]}."
        ) from None
    return replace(options, input_shapes=shapes, disabled_passes=sorted({*options.disabled_passes}))


def with_records(options: Options, path: StrPath | None) -> Options:
    """Records that were measured for something else could make a model slower, so are left out."""
    if path is None:
        return options
    records, target = Records.open(path), target_of(options)
    then = records.conditions
    now = Conditions(target.cpu, target.vector_bytes, options.precision, options.math, then.threads)
    if then == now:
        return replace(options, picks=records.picks)
    _log.warning("Ignoring %s, which was measured for %s.", path, then)
    return options


def _check_precision(precision: str, target: Target) -> None:
    lower = target.family.lower_precision
    if precision not in ("f32", "bf16", "f16"):
        raise InputError(f"precision is {precision!r}. Use 'f32' or {lower!r}.")
    if precision not in ("f32", lower):
        raise TargetError(
            f"cannot lower a model's precision to {precision} for {target.name}. "
            f"Use {lower!r}, or 'f32', which keeps the model's own dtypes."
        )
    if precision == "bf16":
        from treadle.kernels.cpu.dots import bf16_dot

        if bf16_dot(target) is None:
            _log.warning(
                "%s has no bf16 products, so the model stays in f32 and will not be faster.",
                target.cpu,
            )
