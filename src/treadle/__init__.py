"""Treadle compiles trained models to native code.

module = treadle.compile("model.onnx")
outputs = module.run({"x": x})
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from treadle.errors import (
    ArtifactError,
    Error,
    InputError,
    InternalError,
    ModelError,
    ScheduleError,
    SimulationError,
    TargetError,
)

if TYPE_CHECKING:
    from treadle import gemm, nd, onnx_backend, target, te, testing, tir, transform, zoo
    from treadle.driver.compiler import compile
    from treadle.driver.scheduled import build, lower
    from treadle.integrations.io_binding import IOBinding, OrtValue
    from treadle.integrations.providers import get_available_providers, get_device
    from treadle.integrations.replacement import (
        disable_telemetry_events,
        replace_onnxruntime,
        set_default_logger_severity,
    )
    from treadle.integrations.session import InferenceSession
    from treadle.integrations.session_options import (
        ExecutionMode,
        GraphOptimizationLevel,
        RunOptions,
        SessionOptions,
    )
    from treadle.llm.model import LanguageModel
    from treadle.module import Module, State, load
    from treadle.nd import cpu, cuda, device, rocm
    from treadle.runtime.device_array import DeviceArray
    from treadle.runtime.registry import get_global_func, register_func
    from treadle.tuning import tune, tune_schedule

__all__ = [
    "ArtifactError",
    "DeviceArray",
    "Error",
    "ExecutionMode",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InputError",
    "InternalError",
    "LanguageModel",
    "ModelError",
    "Module",
    "OrtValue",
    "RunOptions",
    "ScheduleError",
    "SessionOptions",
    "SimulationError",
    "State",
    "TargetError",
    "build",
    "compile",
    "cpu",
    "cuda",
    "device",
    "disable_telemetry_events",
    "gemm",
    "get_available_providers",
    "get_device",
    "get_global_func",
    "load",
    "lower",
    "nd",
    "onnx_backend",
    "register_func",
    "replace_onnxruntime",
    "rocm",
    "set_default_logger_severity",
    "target",
    "te",
    "testing",
    "tir",
    "transform",
    "tune",
    "tune_schedule",
    "zoo",
]

#: Where each name lives. It is imported on first use, so that loading an artifact stays quick.
_HOMES = {
    "DeviceArray": "runtime.device_array",
    "IOBinding": "integrations.io_binding",
    "InferenceSession": "integrations.session",
    "LanguageModel": "llm.model",
    "Module": "module",
    "OrtValue": "integrations.io_binding",
    "State": "module",
    "build": "driver.scheduled",
    "compile": "driver.compiler",
    "load": "module",
    "lower": "driver.scheduled",
    "tune": "tuning",
    "tune_schedule": "tuning",
    **dict.fromkeys(
        ("ExecutionMode", "GraphOptimizationLevel", "RunOptions", "SessionOptions"),
        "integrations.session_options",
    ),
    **dict.fromkeys(("get_available_providers", "get_device"), "integrations.providers"),
    **dict.fromkeys(
        ("disable_telemetry_events", "replace_onnxruntime", "set_default_logger_severity"),
        "integrations.replacement",
    ),
    **dict.fromkeys(("cpu", "cuda", "device", "rocm"), "nd"),
    **dict.fromkeys(("get_global_func", "register_func"), "runtime.registry"),
    **{name: name for name in ("gemm", "onnx_backend", "te", "tir", "zoo")},
    **{name: name for name in ("nd", "target", "testing", "transform")},
}


def __getattr__(name: str) -> object:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("treadle")
    if name not in _HOMES:
        raise AttributeError(f"module 'treadle' has no attribute {name!r}")
    home = importlib.import_module(f"treadle.{_HOMES[name]}")
    return home if name == _HOMES[name] else getattr(home, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
