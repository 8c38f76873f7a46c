"""The steps that the commands share."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from treadle.artifact import Artifact
from treadle.artifact.reader import is_artifact
from treadle.cli.options import Flags
from treadle.cli.terminal import progress_bar, say
from treadle.data.given import Given, fit
from treadle.data.inputs import example_inputs
from treadle.data.shapes import format_shape
from treadle.errors import InputError, ModelError
from treadle.frontends.binding import Binding, UnboundInputError
from treadle.frontends.language.source import is_language_model
from treadle.frontends.mlir.text import is_mlir
from treadle.frontends.source import is_loop_ir, open_source
from treadle.ir.abi import RANDOM_INPUT
from treadle.runtime import check_device
from treadle.targets import parse_target

if TYPE_CHECKING:
    from treadle.data.inputs import FillMode, Inputs
    from treadle.driver.compilation import Build
    from treadle.driver.options import Options
    from treadle.frontends.source import Source
    from treadle.ir.dtypes import Array
    from treadle.ir.pass_runner import Watch
    from treadle.module import Module


Shapes: TypeAlias = Mapping[str, tuple[int, ...]]

#: Of the formats that the commands read and write.
_ENDINGS = frozenset((".onnx", ".mlir", ".tir", ".ir", ".trd", ".npz", ".npy", ".pb", ".json"))


def read_names(flags: list[str] | None) -> list[str]:
    """Of a flag that may be repeated, and may have several names between commas."""
    return list(dict.fromkeys(" ".join(flags or ()).replace(",", " ").split()))


def options_of(flags: Flags, device: str | None = None) -> Options:
    """`device` is to run what is compiled."""
    # Running an artifact needs no compiler.
    from treadle.driver.options import Options

    target = "cpu" if flags.target is None else flags.target
    if device is not None:
        check_device(device, parse_target(target))
    return Options(
        target=target,
        input_shapes=flags.shapes,
        precision=flags.precision or "f32",
        weights=flags.weights,
        math=flags.math or "default",
        vectorize=not flags.no_vectorize,
        debug=flags.debug,
        bounds_checks=not flags.no_bounds_checks,
        disabled_passes=read_names(flags.disabled_pass),
    )


def compile_source(
    source: Source, options: Options, dump: Collection[str] = (), watch: Watch | None = None
) -> Build:
    from treadle.driver.compiler import build

    with progress_bar() as progress:
        return build(source, options, progress=progress, dump=dump, watch=watch)


def compile_for_inputs(source: Source, options: Options, given: Given) -> tuple[Build, Options]:
    """Compiles for the inputs that change the graph, as `treadle.compile` does at each run."""
    from treadle.driver.specialization import refined
    from treadle.module import Module

    def run_part(binding: Binding, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        on_cpu = replace(options, target="cpu", precision="f32", binding=binding)
        return Module(compile_source(source, on_cpu).artifact).run(inputs)

    binding = Binding({}, source.initialized_inputs().intersection(given))
    while True:
        options = replace(options, binding=binding)
        try:
            return compile_source(source, options), options
        except UnboundInputError as error:
            arrays = fit(given, error.inputs)[0]
            if error.lack.forms:
                shapes = {**_shapes_of(arrays), **(options.input_shapes or {})}
                if shapes == (options.input_shapes or {}):
                    raise
                options = replace(options, input_shapes=shapes)
                continue
            if absent := [name for name in error.lack.values if name not in arrays]:
                raise InputError(
                    f"input {absent[0]!r} decides a rank or an axis, so it cannot be made up",
                    f"Give its value, as in -i {absent[0]}=FILE.npy",
                ) from None
            arrays = example_inputs(error.inputs, arrays, options.input_shapes).arrays
            binding = refined(binding, error, arrays, run_part)


def first_run(
    module: Module, arrays: Mapping[str, Array], remake: Callable[[Shapes], Module] | None
) -> tuple[Module, dict[str, Array]]:
    """The module that took these inputs, and its results.

    If they break what was assumed of open dimensions, `remake` compiles for their shapes.
    """
    try:
        return module, module.run(arrays)
    except InputError as error:
        from treadle.driver.specialization import is_wrong_guess

        if not (remake and is_wrong_guess(error)):
            raise
        try:
            module = remake(_shapes_of(arrays))
        except ModelError:
            raise error from None
    return module, module.run(arrays)


def _shapes_of(arrays: Mapping[str, Array]) -> Shapes:
    return {name: array.shape for name, array in arrays.items() if name != RANDOM_INPUT}


def open_or_compile(
    model: str, flags: Flags, device: str | None, given: Given, shapes: Shapes | None = None
) -> Artifact:
    if not is_artifact(model):
        # An MLIR file's types fix its shapes, so there the flag only sizes made-up arrays.
        options = options_of(replace(flags, input_shapes=None) if is_mlir(model) else flags, device)
        options = replace(options, input_shapes=shapes) if shapes else options
        return compile_for_inputs(open_source(model), options, given)[0].artifact
    for name, value in vars(flags).items():
        if value not in (None, False, []) and name != "input_shapes":
            flag = name.replace("_", "-")
            raise InputError(
                f"{model} is compiled already, so --{flag} cannot change it",
                f"Leave --{flag} out, or give it to `treadle compile`.",
            )
    return Artifact.open(model)


def complete_inputs(
    module: Module,
    given: Given,
    flags: Flags,
    fill_mode: FillMode,
    strangers: dict[str, int] | None = None,
) -> dict[str, Array]:
    """Converts the given inputs and makes up the others, and says so."""
    interface = module._converter.interface if module._converter else None
    arrays, notices = fit(given, module.inputs, interface, strangers)
    say(*notices)
    inputs = example_inputs(module.inputs, arrays, flags.shapes, fill_mode)
    report_inputs(inputs, fill_mode)
    return inputs.arrays


def report_inputs(inputs: Inputs, fill_mode: FillMode) -> None:
    if inputs.filled:
        entries = (f"{name}:{format_shape(inputs.arrays[name].shape)}" for name in inputs.filled)
        say(f"Inputs ({fill_mode}): {' '.join(entries)}")
    if inputs.assumed:
        sizes = ", ".join(f"{name}={size}" for name, size in inputs.assumed.items())
        say(f"  Assuming {sizes}. Choose other sizes with --input-shapes or -i.")


def refuse_to_overwrite(output: Path, model: str, flag: str = "-o") -> None:
    if not (os.path.exists(output) and os.path.isfile(model)):
        return
    files = [Path(model)]
    if not (any(kind(model) for kind in (is_artifact, is_loop_ir, is_mlir, is_language_model))):
        from treadle.frontends.onnx.files import OnnxFile

        files += map(files[0].parent.joinpath, OnnxFile.open(files[0], model).external_locations)
    if any(file.exists() and output.samefile(file) for file in files):
        raise InputError(f"{flag} {output} would overwrite the model", "Choose another name.")


def refuse_other_ending(output: Path, endings: Collection[str], remedy: str) -> None:
    """A file under the name of another format would fail much later, in whatever reads that."""
    if output.suffix.lower() in _ENDINGS.difference(endings):
        raise InputError(
            f"this command does not write the kind of file that {output} names", remedy
        )


def label(model: str) -> str:
    """For a file that may be passed on, which should say nothing of this machine's folders."""
    return Path(model).name if os.path.exists(model) else model
