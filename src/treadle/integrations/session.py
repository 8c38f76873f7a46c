"""`InferenceSession` and its companions, as ONNX Runtime's Python package has them."""

from __future__ import annotations

import enum
import functools
import itertools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.driver.compiler import compile
from treadle.errors import Error, InputError, InternalError, ModelError
from treadle.frontends.source import OnnxLike, open_onnx
from treadle.integrations.io_binding import IOBinding, OrtValue, run_in_place, type_name
from treadle.ir.dtypes import Array
from treadle.module import Module
from treadle.targets import installed

if TYPE_CHECKING:
    from onnx import ModelProto, ValueInfoProto


_CPU = "CPUExecutionProvider"
#: Each provider's target and vendor.
_GPUS = {
    "CUDAExecutionProvider": ("cuda", "nvidia"),
    "ROCMExecutionProvider": ("rocm", "amd"),
    "MIGraphXExecutionProvider": ("rocm", "amd"),
}


class GraphOptimizationLevel(enum.IntEnum):
    """Treadle always optimizes, whichever is chosen."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    """Kernels always run one after another, each on all of the threads."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass(slots=True)
class SessionOptions:
    """The thread counts and the fixed dimensions take effect. The rest cannot change a result."""

    #: The most threads that a run uses. 0 stands for all that the process may use.
    intra_op_num_threads: int = 0
    #: With `ORT_PARALLEL`, a run uses the larger of the two counts.
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _dimensions: dict[str, int] = field(default_factory=dict, init=False, repr=False)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Fixes a named dimension."""
        self._dimensions[name] = size

    def add_session_config_entry(self, key: str, value: str) -> None:
        """These tune ONNX Runtime's own internals, and have no effect here."""


@dataclass(frozen=True)
class NodeArg:
    """An input or output, as the model declares it. An open dimension is its name, or None."""

    name: str
    #: As in "tensor(float)".
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    """What the model's file says of itself."""

    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


def get_available_providers() -> list[str]:
    """The names of ONNX Runtime's providers whose hardware and driver this machine has."""
    return list(filter(_is_available, (*_GPUS, _CPU)))


class InferenceSession:
    """Stands in for ONNX Runtime's. Several threads may run it at once.

    The first of `providers` that can run the model chooses the target, and otherwise the CPU does.
    """

    def __init__(
        self,
        path_or_bytes: OnnxLike,
        sess_options: SessionOptions | None = None,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        if not isinstance(sess_options, SessionOptions | None):
            raise InputError(
                f"sess_options is a {type(sess_options).__module__}.{type(sess_options).__name__}. "
                "Give a treadle.SessionOptions, and give providers by keyword."
            )
        self._options = options = sess_options or SessionOptions()
        self._source = open_onnx(path_or_bytes)
        gpus = _gpus_before_cpu(providers or (), provider_options or ())
        self._dimensions, threads = dict(options._dimensions), options.intra_op_num_threads
        if threads and options.execution_mode == ExecutionMode.ORT_PARALLEL:
            threads = max(threads, options.inter_op_num_threads)
        self._provider, module = self._compile(gpus, threads or None)
        #: The compiled model, which can be saved or profiled.
        self.module = module
        self._dtypes = {info.name: info.dtype.numpy for info in self.module.inputs}

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: object = None,
    ) -> list[Array]:
        """The named outputs, or all in the model's order. An input may be a nested list."""
        try:
            outputs = self.module.run(input_feed)
        except InputError:
            # Lists are looked for only now, to keep the usual call short.
            if not isinstance(input_feed, Mapping) or list not in map(type, input_feed.values()):
                raise
            return self.run(output_names, {n: self._converted(n, x) for n, x in input_feed.items()})
        return _named(outputs, output_names)

    def io_binding(self) -> IOBinding:
        """Says where the tensors of `run_with_iobinding` are, so that they can stay on a GPU."""
        return IOBinding(self.module)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: object = None) -> None:
        if iobinding._module is not self.module:
            raise InputError("the binding is another session's. Use this one's io_binding().")
        iobinding._run()

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: object = None,
    ) -> list[OrtValue]:
        """As `run`. The outputs stay on the session's device."""
        inputs = {name: value._array for name, value in input_dict_ort_values.items()}
        return [*map(OrtValue, _named(run_in_place(self.module, inputs, {}), output_names))]

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that a run must give."""
        optional = self._source.initialized_inputs()
        return [self._describe(x) for x in self._proto.graph.input if x.name not in optional]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that the model has a value for."""
        optional = self._source.initialized_inputs()
        return [self._describe(x) for x in self._proto.graph.input if x.name in optional]

    def get_outputs(self) -> list[NodeArg]:
        """The outputs, in the model's order."""
        return [self._describe(each) for each in self._proto.graph.output]

    def get_modelmeta(self) -> ModelMetadata:
        """The producer, the version and the other metadata in the model's file."""
        proto, graph = self._proto, self._proto.graph
        return ModelMetadata(
            proto.producer_name,
            graph.name,
            graph.doc_string,
            proto.domain,
            proto.doc_string,
            proto.model_version,
            {entry.key: entry.value for entry in proto.metadata_props},
        )

    def get_providers(self) -> list[str]:
        """The provider whose hardware runs the model."""
        return [self._provider]

    def get_session_options(self) -> SessionOptions:
        """The options that the session was made with."""
        return self._options

    def _compile(self, gpus: Mapping[str, int | None], threads: int | None) -> tuple[str, Module]:
        """A GPU is tried at once: its driver may refuse the code, or lack room for the weights."""
        build = functools.partial(
            compile, self._source, input_shapes=self._fixed_shapes(), threads=threads
        )
        for provider, following in zip(gpus, [*gpus, _CPU][1:], strict=False):
            try:
                kind, number = _GPUS[provider][0], gpus[provider]
                module = build(kind, device=None if number is None else f"{kind}:{number}")
                _ = module.device
                return provider, module
            except (InputError, InternalError, ModelError):
                raise
            except Error as error:
                message = f"Failed to create {provider}: {error}\nFalling back to {following}."
                warnings.warn(message, stacklevel=3)
        return _CPU, build("cpu")

    @functools.cached_property
    def _proto(self) -> ModelProto:
        return self._source.proto

    def _describe(self, info: ValueInfoProto) -> NodeArg:
        tensor = info.type.tensor_type
        shape = [
            each.dim_value
            if each.HasField("dim_value") and each.dim_value >= 0
            else self._dimensions.get(each.dim_param, each.dim_param or None)
            for each in tensor.shape.dim
        ]
        return NodeArg(info.name, type_name(tensor.elem_type), shape)

    def _fixed_shapes(self) -> dict[str, Any]:
        """An input with a dimension that is still open stays as it is."""
        declared = self.get_inputs() if self._dimensions else []
        return {x.name: x.shape for x in declared if x.shape and {*map(type, x.shape)} == {int}}

    def _converted(self, name: str, value: Any) -> Any:
        try:
            return np.array(value, self._dtypes.get(name)) if type(value) is list else value
        except (OverflowError, TypeError, ValueError) as error:
            raise InputError(f"input {name!r} is not an array: {error}") from error


def _named(outputs: Mapping[str, Any], output_names: Sequence[str] | None) -> list[Any]:
    if not output_names:
        return [*outputs.values()]
    try:
        return [outputs[name] for name in output_names]
    except KeyError as error:
        raise InputError(
            f"the model has no output {error.args[0]!r}. Give a list of names from "
            f"{list(outputs)}, or None for all."
        ) from None


def _is_available(provider: str) -> bool:
    if provider in _GPUS:
        return bool(installed.usable_chips(_GPUS[provider][1]))
    return provider == _CPU


def _gpus_before_cpu(
    providers: Sequence[Any], options: Sequence[Mapping[str, Any]]
) -> dict[str, int | None]:
    """Those that are available, in the order given, each with any `device_id`."""
    if isinstance(providers, str):
        raise InputError(f"providers is a string. Give a list, as in [{providers!r}].")
    available: dict[str, Mapping[str, Any]] = {}
    for position, provider in enumerate(providers):
        given = options[position] if position < len(options) else {}
        name, settings = (provider, given) if isinstance(provider, str) else provider
        if _is_available(name):
            available.setdefault(name, settings)
        else:
            # ONNX Runtime's text, to the missing space, since programs filter warnings by it.
            warnings.warn(
                f"Specified provider '{name}' is not in available provider names."
                f"Available providers: '{', '.join(get_available_providers())}'",
                stacklevel=3,
            )
    gpus = itertools.takewhile(_GPUS.__contains__, available)
    numbers = {name: available[name].get("device_id") for name in gpus}
    return {name: None if number is None else int(number) for name, number in numbers.items()}
