"""The arguments that several commands share."""

from __future__ import annotations

from typing import Annotated, Literal

from typer import Argument, Option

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
Math = Annotated[
    Literal["strict", "default", "fast"] | None,
    Option(
        help="`strict` rules out Winograd and its like; `fast` allows cheaper approximations.",
        show_default="default",
    ),
]
NoVectorize = Annotated[bool, Option("--no-vectorize", help="Generate scalar code.")]
Debug = Annotated[
    bool,
    Option("--debug", help="Check bounds, trace the kernels, and give gdb and perf their names."),
]
NoBoundsChecks = Annotated[
    bool, Option("--no-bounds-checks", help="Take MLIR's loads and stores to be in bounds.")
]
DisabledPass = Annotated[
    list[str] | None,
    Option(metavar="PASSES", help="Leave out these optimizations, as in winograd,fold-affine."),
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
FillMode = Annotated[
    Literal["zeros", "ones", "random"],
    Option(help="How to fill the inputs that -i does not give."),
]
Threads = Annotated[
    int | None,
    Option(min=1, metavar="N", help="The most threads to run on.", show_default="every core"),
]
