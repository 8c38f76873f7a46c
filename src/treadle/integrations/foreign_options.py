"""Reads ONNX Runtime's own `SessionOptions` and `RunOptions` objects.

They have no way to ask for the initializers, dimensions and adapters that were added to them. So
they are applied to a model with no operators, whose inputs and outputs then show those.
"""

from __future__ import annotations

import dataclasses
import functools
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.errors import InputError
from treadle.integrations.session_options import (
    NO_ADAPTERS,
    NO_CPU_FALLBACK,
    UNSUPPORTED_ENTRIES,
    RunOptions,
    SessionOptions,
)

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto, TensorProto

#: The settings with which that model would write files, which are off meanwhile.
_QUIET = {"optimized_model_filepath": "", "enable_profiling": False, "log_severity_level": 4}
_reading = threading.Lock()


def adopt(given: object, proto: Callable[[], ModelProto] | None) -> SessionOptions:
    """`proto` gives the model that the options are for, unless that is compiled already."""
    if given is None or isinstance(given, SessionOptions):
        return given or SessionOptions()
    theirs = sys.modules.get("onnxruntime")
    if not theirs or not isinstance(given, theirs.SessionOptions):
        raise InputError(
            f"sess_options is a {type(given).__name__}. "
            "Give a SessionOptions, and give providers by keyword."
        )
    with _reading:
        options = _plain_settings(given)
        if proto:
            _read_overrides(theirs, given, proto(), options)
    return options


def refuse_adapters(given: object) -> None:
    """An active adapter's weights are further inputs of a run, which a model without them refuses.

    One may be added at any time, so each run asks.
    """
    theirs = sys.modules.get("onnxruntime")
    if not theirs or isinstance(given, RunOptions) or not isinstance(given, theirs.RunOptions):
        return
    try:
        _session_without_inputs(theirs).run(None, {}, given)
    except Exception as error:  # Its errors have no base of their own.
        if re.search("invalid (feed )?input name", str(error), re.IGNORECASE):
            raise InputError(NO_ADAPTERS) from None


@functools.cache
def _session_without_inputs(theirs: Any) -> Any:
    from onnx import ModelProto

    options = theirs.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, _QUIET["log_severity_level"]
    probe = _probe_for(ModelProto()).SerializeToString()
    return theirs.InferenceSession(probe, options, ["CPUExecutionProvider"], enable_fallback=0)


def initializers_of(graph: GraphProto) -> Iterator[TensorProto]:
    """With those of its branches and loops, which options can replace too."""
    yield from graph.initializer
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from initializers_of(attribute.g)


def _plain_settings(given: Any) -> SessionOptions:
    options = SessionOptions()
    for each in dataclasses.fields(options):
        if each.init and hasattr(given, each.name):
            kind, value = type(getattr(options, each.name)), getattr(given, each.name)
            setattr(options, each.name, kind(getattr(value, "value", value)))
    for key in (*UNSUPPORTED_ENTRIES, NO_CPU_FALLBACK):
        with suppress(RuntimeError):  # It is not set.
            options.add_session_config_entry(key, given.get_session_config_entry(key))
    return options


def _read_overrides(theirs: Any, given: Any, model: ModelProto, options: SessionOptions) -> None:
    probe = _probe_for(model).SerializeToString()
    before = {name: getattr(given, name) for name in _QUIET}
    try:
        for name, value in _QUIET.items():
            setattr(given, name, value)
        session = theirs.InferenceSession(probe, given, ["CPUExecutionProvider"], enable_fallback=0)
        sizes = {each.name: each.shape[0] for each in session.get_inputs()}
        empties = {
            name: np.empty((n if type(n) is int else 0, 0), "f4") for name, n in sizes.items()
        }
        feed = {name: theirs.OrtValue.ortvalue_from_numpy(x) for name, x in empties.items()}
        values = zip(session.get_outputs(), session.run_with_ort_values(None, feed), strict=True)
        options._initializers = {
            each.name: x.numpy().copy() for each, x in values if x.shape() != [0]
        }
    except Exception as error:  # Its errors have no base of their own.
        raise InputError(
            f"cannot read ONNX Runtime's SessionOptions: {error}",
            "They may have external initializers or custom operators, which Treadle does not "
            "take. Give a treadle.SessionOptions.",
        ) from error
    finally:
        for name, value in before.items():
            setattr(given, name, value)
    for name, size in sizes.items():
        kind, _, key = name.partition("\n")
        if type(size) is int and kind == "name":
            options.add_free_dimension_override_by_name(key, size)
        elif type(size) is int:
            options.add_free_dimension_override_by_denotation(key, size)


def _probe_for(model: ModelProto) -> ModelProto:
    """Each open dimension has an input. Each initializer is empty, and is an output."""
    from onnx import TensorProto, helper

    axes = [axis for each in model.graph.input for axis in each.type.tensor_type.shape.dim]
    inputs = [
        helper.make_tensor_value_info(f"name\n{name}", TensorProto.FLOAT, [name, 0])
        for name in sorted({axis.dim_param for axis in axes} - {""})
    ]
    inputs += [
        helper.make_tensor_value_info(
            f"meaning\n{key}", TensorProto.FLOAT, [None, 0], "", [key, ""]
        )
        for key in sorted({axis.denotation for axis in axes} - {""})
    ]
    types = {each.name: each.data_type for each in initializers_of(model.graph)}
    types["\n"] = TensorProto.FLOAT  # A model needs an output.
    outputs = [helper.make_tensor_value_info(name, kind, None) for name, kind in types.items()]
    empties = [TensorProto(name=name, data_type=kind, dims=[0]) for name, kind in types.items()]
    graph = helper.make_graph([], "probe", inputs, outputs, empties)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
