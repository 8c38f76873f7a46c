"""`InferenceSession`, as ONNX Runtime's Python package has it."""

from __future__ import annotations

import functools
import os
import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from treadle.errors import InputError, TargetError
from treadle.frontends.source import OnnxLike
from treadle.integrations.foreign_options import refuse_adapters
from treadle.integrations.io_binding import IOBinding, OrtValue, run_in_place
from treadle.integrations.providers import CPU, Providers, gpus_before_cpu
from treadle.integrations.session_models import ModelMetadata, NodeArg, is_compiled, open_model
from treadle.integrations.session_options import (
    NO_CPU_FALLBACK,
    RunOptions,
    SessionOptions,
    stop_of,
)
from treadle.integrations.session_trace import Trace
from treadle.ir.dtypes import Array
from treadle.runtime.oversight import Oversight
from treadle.targets import host


class InferenceSession:
    """Stands in for ONNX Runtime's. Several threads may run it at once.

    The first of `providers` that can run the model chooses the target, and otherwise the CPU does.
    The model may also be the path of a .trd file, and the options ONNX Runtime's own.
    """

    def __init__(
        self,
        path_or_bytes: OnnxLike,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        enable_fallback: bool = True,
        disabled_optimizers: Iterable[str] | None = None,
        read_config_from_model: bool = False,
        **unknown: object,
    ) -> None:
        """The last three cannot change a result. ONNX Runtime too passes over `unknown`."""
        is_path = isinstance(path_or_bytes, str | os.PathLike)
        # Private in ONNX Runtime, but libraries read it.
        self._model_path = os.fspath(path_or_bytes) if is_path else None  # type: ignore[arg-type]
        self._model = open_model(path_or_bytes, sess_options)
        options = self._model.options
        self._options, self._falls_back = sess_options or options, bool(int(enable_fallback))
        saved = os.fspath(options.optimized_model_filepath)
        if saved.lower().endswith(".ort"):
            raise InputError(
                f"cannot write {saved}: that format is ONNX Runtime's own. "
                "End optimized_model_filepath in .onnx, or in .trd for the compiled model."
            )
        trace = Trace(options.profile_file_prefix) if options.enable_profiling else None
        with trace.span("session_initialization", Oversight()) if trace else nullcontext():
            self._choose(providers, provider_options)
        if is_compiled(saved):
            self.module.save(saved)
        elif saved:
            self._model.save_as_onnx(saved)
        self._trace, self._trace_start = trace, trace.start_ns if trace else 0
        self._write_trace = trace and weakref.finalize(self, trace.write)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Array]:
        """The named outputs, or all in the model's order. An input may be a nested list."""
        try:
            if run_options is None and self._trace is None:
                outputs = self.module.run(input_feed)
            else:
                with self._overseen(run_options):
                    outputs = self.module.run(input_feed)
        except InputError:
            # Lists are looked for only now, to keep the usual call short.
            if not isinstance(input_feed, Mapping) or not (arrays := self._from_lists(input_feed)):
                raise
            return self.run(output_names, {**input_feed, **arrays}, run_options)
        return _named(outputs, output_names) if output_names else [*outputs.values()]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Array], Any, str], object],
        user_data: object,
        run_options: RunOptions | None = None,
    ) -> None:
        """Another thread calls `callback(outputs, user_data, error)`. No error is ""."""
        feed = dict(input_feed)

        def run() -> None:
            try:
                outputs, message = self.run(output_names, feed, run_options), ""
            except Exception as error:
                outputs, message = [], str(error) or repr(error)
            callback(outputs, user_data, message)

        # What the callback raises is logged, when `result` raises it again.
        _background(os.getpid()).submit(run).add_done_callback(Future.result)

    def io_binding(self) -> IOBinding:
        """Says where the tensors of `run_with_iobinding` are, so that they can stay on a GPU."""
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        """As `run`, with the binding's inputs and outputs."""
        if iobinding._module is not self.module:
            raise InputError("the binding is another session's. Use this one's io_binding().")
        if run_options is None and self._trace is None:
            return iobinding._run()
        with self._overseen(run_options):
            return iobinding._run()

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """As `run`. The outputs stay on the session's device."""
        inputs = {name: value._value for name, value in input_dict_ort_values.items()}
        with self._overseen(run_options):
            outputs = run_in_place(self.module, inputs, {})
        types = self._types
        values = {name: OrtValue(x, types[name]) for name, x in outputs.items()}
        return _named(values, output_names)

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that a run must give."""
        return self._model.inputs()

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that the model has a value for."""
        return self._model.inputs(initialized=True)

    def get_outputs(self) -> list[NodeArg]:
        """The outputs, in the model's order."""
        return self._model.outputs()

    def get_modelmeta(self) -> ModelMetadata:
        """The producer, the version and the other metadata in the model's file."""
        return self._model.metadata()

    def get_providers(self) -> list[str]:
        """The provider whose hardware runs the model."""
        return [self._provider]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """Those that take effect."""
        return {self._provider: {} if self._provider == CPU else {"device_id": str(self._gpu)}}

    def set_providers(
        self,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Chooses again. If that fails, the session stays as it was."""
        self._choose(providers, provider_options)

    def disable_fallback(self) -> None:
        """From now on, a GPU that cannot take the model is an error, and is not passed over."""
        self._falls_back = False

    def enable_fallback(self) -> None:
        """Undoes `disable_fallback`."""
        self._falls_back = True

    def get_session_options(self) -> SessionOptions:
        """The options that the session was made with."""
        return self._options

    def end_profiling(self) -> str:
        """Writes the profile, and gives its path. With no profile in progress, that is ""."""
        self._trace = None
        return (self._write_trace() if self._write_trace else None) or ""

    def get_profiling_start_time_ns(self) -> int:
        """Since the epoch, or 0 without profiling."""
        return self._trace_start

    def _choose(
        self, providers: Providers | None, options: Sequence[Mapping[str, Any]] | None
    ) -> None:
        gpus = gpus_before_cpu(providers or (), options or ())
        provider, module = self._model.module(gpus, falls_back=self._falls_back)
        if provider == CPU and self._model.options._entries.get(NO_CPU_FALLBACK) == "1":
            raise TargetError(
                f"the model would run on the CPU, which the entry {NO_CPU_FALLBACK!r} forbids. "
                "Name a GPU's provider that is available, or leave the entry out."
            )
        self._provider, self._gpu = provider, gpus.get(provider) or 0
        #: The compiled model, which can be saved or profiled.
        self.module = module

    @contextmanager
    def _overseen(self, run_options: object) -> Iterator[None]:
        refuse_adapters(run_options)
        trace = self._trace
        oversight = Oversight(stop_of(run_options), is_timed=trace is not None)
        span = trace.span("model_run", oversight, self._provider) if trace else nullcontext()
        with oversight.of_this_thread(), span:
            yield

    @functools.cached_property
    def _types(self) -> dict[str, str]:
        return {each.name: each.type for each in self.get_outputs()}

    @functools.cached_property
    def _tensors(self) -> frozenset[str]:
        """The inputs for which a list stands for an array of numbers."""
        declared = *self.get_inputs(), *self.get_overridable_initializers()
        is_other = re.compile(r"seq\(|string").search
        return frozenset(each.name for each in declared if not is_other(each.type))

    def _from_lists(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        dtypes, arrays = {each.name: each.dtype.numpy for each in self.module.inputs}, {}
        for name, value in feed.items():
            try:
                if type(value) is list and name in self._tensors:
                    arrays[name] = np.array(value, dtypes.get(name))
            except (OverflowError, TypeError, ValueError) as error:
                raise InputError(f"input {name!r} is not an array: {error}") from error
        return arrays


@functools.cache
def _background(process: int) -> ThreadPoolExecutor:
    """A forked process has none of its parent's threads, and so gets its own."""
    return ThreadPoolExecutor(host.default_threads(), "treadle-run")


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
