"""The arguments that several commands share."""

import inspect
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import wraps
from typing import Annotated, Any, Literal

from typer import Argument, Option

from treadle.data.shapes import parse_input_shapes
from treadle.frozen import frozen

ModelOrLoops = Annotated[
    str,
    Argument(metavar="MODEL", help="An ONNX, MLIR or .tir file, hf://ORG/REPO/FILE or zoo:NAME."),
]
Model = Annotated[
    str,
    Argument(metavar="MODEL", help="An ONNX file, hf://ORG/REPO/FILE or zoo:NAME."),
]
ModelOrArtifact = Annotated[
    str,
    Argument(
        metavar="MODEL", help="An artifact, an ONNX or MLIR file, hf://ORG/REPO/FILE or zoo:NAME."
    ),
]
Device = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="Where to run. `sim` simulates a GPU, and `sim:check` adds the costly checks.",
        show_default="the target's own",
    ),
]
Target = Annotated[
    str | None,
    Option(metavar="NAME", help="What to compile for: see `treadle targets`.", show_default="cpu"),
]
InputShapes = Annotated[
    list[str] | None,
    Option(metavar="SHAPES", help='Fix the shapes of inputs, as in "a:[1,3,224,224] b:[1,10]".'),
]
Precision = Annotated[
    Literal["f32", "bf16", "f16"] | None,
    Option(help="The precision of matrix products and convolutions.", show_default="f32"),
]
Weights = Annotated[
    Literal["q8", "q4", "f16", "bf16"] | None,
    Option(help="Round matrices and embeddings to this format.", show_default="the file's own"),
]
Math = Annotated[
    Literal["strict", "default", "fast"] | None,
    Option(
        help="`strict` rules out Winograd and its like; `fast` allows cheaper approximations.",
        show_default="default",
    ),
]
Tolerance = Annotated[
    float | None,
    Option(
        min=0,
        metavar="SHARE",
        help="The largest error allowed, as a share of the largest output.",
        show_default="1e-4 for f32",
    ),
]
Inputs = Annotated[
    list[str] | None,
    Option(
        "--inputs",
        "-i",
        metavar="[NAME=]FILE",
        help="Input arrays, in an .npz, .npy or .pb file. May be repeated.",
    ),
]
Threads = Annotated[
    int | None,
    Option(min=1, metavar="N", help="The most threads to run on.", show_default="every core"),
]


@frozen
class Flags:
    """Those that say how to compile. Each is None or False unless it was given."""

    target: Target = None
    input_shapes: InputShapes = None
    precision: Precision = None
    weights: Weights = None
    math: Math = None
    no_vectorize: Annotated[bool, Option("--no-vectorize", help="Generate scalar code.")] = False
    debug: Annotated[
        bool,
        Option(
            "--debug", help="Check bounds, trace the kernels, and give gdb and perf their names."
        ),
    ] = False
    no_bounds_checks: Annotated[
        bool, Option("--no-bounds-checks", help="Take MLIR's loads and stores to be in bounds.")
    ] = False
    disabled_pass: Annotated[
        list[str] | None,
        Option(metavar="PASSES", help="Leave out these optimizations, as in winograd,fold-affine."),
    ] = None

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return parse_input_shapes(" ".join(self.input_shapes or ()))


@frozen
class Running:
    """Those that say where to run, and on what."""

    device: Device = None
    threads: Threads = None
    inputs: Inputs = None
    fill_mode: Annotated[
        Literal["zeros", "ones", "random"],
        Option(help="How to fill the inputs that -i does not give."),
    ] = "random"


def _parameters_of(group: Any) -> list[inspect.Parameter]:
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    hints = inspect.get_annotations(group, eval_str=True)
    return [
        inspect.Parameter(each.name, kind, default=each.default, annotation=hints[each.name])
        for each in fields(group)
    ]


def spread(command: Callable[..., None]) -> Callable[..., None]:
    """Typer wants a parameter for each option, so each group of them is spread into its fields."""
    groups: dict[str, Any] = {}
    parameters: list[inspect.Parameter] = []
    for name, each in inspect.signature(command, eval_str=True).parameters.items():
        if is_dataclass(each.annotation):
            groups[name] = each.annotation
        parameters += _parameters_of(groups[name]) if name in groups else [each]

    @wraps(command)
    def gathered(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{each.name: given.pop(each.name) for each in fields(group)})
        command(**given)

    gathered.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return gathered
