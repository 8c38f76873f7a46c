"""The options of a session and of a run. One that would change a result is obeyed or refused."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from treadle.errors import Error, InputError
from treadle.ir.dtypes import Array
from treadle.runtime.oversight import Stop

#: The entries that change what a session gives or writes, each with the value that does not.
#: The others tune ONNX Runtime's own internals, or allow it to approximate.
UNSUPPORTED_ENTRIES = {
    "ep.context_enable": "0",
    "session.compile_only": "0",
    "session.gqa_value_layout": "BNSH",
    "session.load_model_format": "ONNX",
    "session.save_model_format": "ONNX",
}
NO_CPU_FALLBACK = "session.disable_cpu_ep_fallback"
NO_ADAPTERS = (
    "the run's options have a LoRA adapter, which Treadle does not take. "
    "Give the adapter's parameters as inputs of the run, by their names."
)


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


class ExecutionOrder(enum.IntEnum):
    """The planner chooses the order, whichever is chosen."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class UnknownEntryError(Error, RuntimeError):
    """Programs learn that an entry is not set by catching ONNX Runtime's `RuntimeError`."""


@dataclass(slots=True)
class SessionOptions:
    """Those without a comment cannot change a result, and have no effect."""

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
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    #: Times each run's kernels, until `end_profiling`.
    enable_profiling: bool = False
    #: How the name of that file starts.
    profile_file_prefix: str = "onnxruntime_profile_"
    #: Where the session writes its model: compiled if the name ends in .trd, or else as ONNX.
    optimized_model_filepath: str = ""
    _dimensions: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _denotations: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _initializers: dict[str, Array] = field(default_factory=dict, init=False, repr=False)
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Fixes a named dimension."""
        self._dimensions[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """Fixes the open dimensions that have a denotation, such as "DATA_BATCH"."""
        self._denotations[denotation.lower()] = size

    def add_initializer(self, name: str, ort_value: Any) -> None:
        """Takes the place of the model's initializer of that name."""
        self._initializers[name] = ort_value.numpy()

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Most tune ONNX Runtime's internals. One that changes a result is refused."""
        if UNSUPPORTED_ENTRIES.get(key, value) != value:
            raise InputError(
                f"the session entry {key!r} is {value!r}, which changes what a session reads, "
                "gives or writes, and Treadle does not have it. Leave the entry out."
            )
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        """Raises a `RuntimeError` if it was not added."""
        return _entry(self._entries, key)

    def has_providers(self) -> bool:
        """Never: providers are given to the session."""
        return False

    def register_custom_ops_library(self, path: str) -> NoReturn:
        """Refused: there are no custom operators."""
        raise InputError(
            f"cannot register {path}: Treadle has no custom operators. "
            "Run the model that needs them with ONNX Runtime."
        )

    def add_external_initializers(self, names: Sequence[str], *values: object) -> NoReturn:
        """Refused: external data come from files."""
        raise InputError(
            "Treadle reads external data only from files. Put them beside the model and give its "
            "path, or load them into it with onnx.load."
        )

    add_external_initializers_from_files_in_memory = add_external_initializers


@dataclass(slots=True)
class RunOptions:
    """Only `terminate` has an effect. The others cannot change a result."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    _stop: Stop = field(default_factory=Stop, init=False, repr=False)
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    @property
    def terminate(self) -> bool:
        """While this is set, runs with these options raise, and so do those in progress."""
        return self._stop.is_set

    @terminate.setter
    def terminate(self, value: bool) -> None:
        self._stop.set(bool(value))

    def add_run_config_entry(self, key: str, value: str) -> None:
        """These tune ONNX Runtime's internals, and have no effect."""
        self._entries[key] = value

    def add_active_adapter(self, adapter: object) -> NoReturn:
        """Refused: an adapter's parameters can be given as inputs."""
        raise InputError(NO_ADAPTERS)

    def get_run_config_entry(self, key: str) -> str:
        """Raises a `RuntimeError` if it was not added."""
        return _entry(self._entries, key)


def stop_of(options: Any) -> Stop | None:
    """ONNX Runtime's own object cannot tell of a change, so it is read only before the run."""
    if options is None or isinstance(options, RunOptions):
        return options._stop if options else None
    if not isinstance(terminate := getattr(options, "terminate", None), bool):
        raise InputError(f"run_options is a {type(options).__name__}. Give a RunOptions, or None.")
    stop = Stop()
    stop.set(terminate)
    return stop


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise UnknownEntryError(f"the options have no entry {key!r}. Add it first.")
    return entries[key]
