"""Makes `import onnxruntime` give Treadle."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from treadle.errors import Error, InputError, ModelError, TargetError
from treadle.integrations import providers
from treadle.integrations.io_binding import IOBinding, OrtValue
from treadle.integrations.session import InferenceSession
from treadle.integrations.session_models import ModelMetadata, NodeArg
from treadle.integrations.session_options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)

_NAME = "onnxruntime"
#: The release whose interface this is. Libraries compare it with the oldest that they accept.
_VERSION = "1.32.0"
_SEVERITIES = (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL)
#: What a program that catches one of ONNX Runtime's errors must catch of Treadle's.
_ERRORS = {
    **dict.fromkeys(("EngineError", "Fail", "RuntimeException"), Error),
    **dict.fromkeys(
        ("InvalidGraph", "InvalidProtobuf", "NoSuchFile", "NotImplemented"), ModelError
    ),
    "EPFail": TargetError,
    "InvalidArgument": InputError,
}
#: The modules of `onnxruntime.capi` from which programs import errors and classes.
_INNER = ("_pybind_state", "onnxruntime_inference_collection", "onnxruntime_pybind11_state")


def set_default_logger_severity(severity: int) -> None:
    """Sets the level of the logger `treadle`: from 0, for everything, to 4."""
    if severity not in range(len(_SEVERITIES)):
        raise InputError(f"the severity is {severity!r}. Give 0, for everything, up to 4.")
    logging.getLogger("treadle").setLevel(_SEVERITIES[severity])


def set_default_logger_verbosity(verbosity: int) -> None:
    """Severity 0 shows all that there is."""


def disable_telemetry_events() -> None:
    """Treadle sends none."""


def enable_telemetry_events() -> None:
    """Treadle sends none."""


def preload_dlls(*arguments: object, **keywords: object) -> None:
    """A GPU needs only its driver."""


_INTERFACE: tuple[Any, ...] = (
    *(ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions),
    *(InferenceSession, IOBinding, ModelMetadata, NodeArg, OrtValue),
    *(providers.get_all_providers, providers.get_available_providers, providers.get_device),
    *(set_default_logger_severity, set_default_logger_verbosity),
    *(disable_telemetry_events, enable_telemetry_events, preload_dlls),
)


def replace_onnxruntime() -> None:
    """Makes `import onnxruntime` give Treadle in this process. Call it before that is imported.

    ONNX Runtime need not be installed. If it is, its tools that are written in Python, such as
    `onnxruntime.quantization`, can still be imported, and their sessions are Treadle's.
    """
    if present := sys.modules.get(_NAME):
        if getattr(present, "InferenceSession", None) is InferenceSession:
            return
        raise Error(
            "cannot replace onnxruntime: it has been imported, and whatever did so would keep it.",
            "Call treadle.replace_onnxruntime() before you import the libraries that use it.",
        )
    installed = None if _NAME in sys.modules else importlib.util.find_spec(_NAME)
    folders = list(installed.submodule_search_locations or ()) if installed else []
    names = {each.__name__: each for each in _INTERFACE}
    _add_module(_NAME, {**names, "__version__": _VERSION}, folders)
    _add_module(f"{_NAME}.capi", {}, [])
    for inner in _INNER:
        _add_module(f"{_NAME}.capi.{inner}", names | _ERRORS, None)
    sys.meta_path.append(_Finder())


def _add_module(name: str, contents: Mapping[str, object], folders: list[str] | None) -> None:
    spec = ModuleSpec(name, None, origin=__file__)
    spec.submodule_search_locations = folders
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    vars(module).update(contents, __file__=__file__)
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        metadata = f"Metadata-Version: 2.1\nName: {_NAME}\nVersion: {_VERSION}\n"
        return metadata if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


class _Finder:
    """Libraries also ask whether the package is installed. This answers if no real one has."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterator[_Distribution]:
        if context and context.name == _NAME:
            yield _Distribution()
