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
    from treadle import gemm, onnx_backend, te, tir, zoo
    from treadle.driver.compiler import compile
    from treadle.driver.scheduled import build, lower
    from treadle.integrations.io_binding import IOBinding, OrtValue
    from treadle.integrations.session import (
        ExecutionMode,
        GraphOptimizationLevel,
        InferenceSession,
        SessionOptions,
        get_available_providers,
    )
    from treadle.llm.model import LanguageModel
    from treadle.module import Module, State, load
    from treadle.runtime.device_array import DeviceArray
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
    "ScheduleError",
    "SessionOptions",
    "SimulationError",
    "State",
    "TargetError",
    "build",
    "compile",
    "gemm",
    "get_available_providers",
    "load",
    "lower",
    "onnx_backend",
    "te",
    "tir",
    "tune",
    "tune_schedule",
    "zoo",
]

#: Where each name lives. It is imported on first use, so that loading an artifact stays quick.
_HOMES = {
    "DeviceArray": "runtime.device_array",
    "IOBinding": "integrations.io_binding",
    "LanguageModel": "llm.model",
    "Module": "module",
    "OrtValue": "integrations.io_binding",
    "State": "module",
    "build": "driver.scheduled",
    "compile": "driver.compiler",
    "get_available_providers": "integrations.session",
    "load": "module",
    "lower": "driver.scheduled",
    "tune": "tuning",
    "tune_schedule": "tuning",
    **dict.fromkeys(
        ("ExecutionMode", "GraphOptimizationLevel", "InferenceSession", "SessionOptions"),
        "integrations.session",
    ),
    **{name: name for name in ("gemm", "onnx_backend", "te", "tir", "zoo")},
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'treadle' has no attribute {name!r}")
    home = importlib.import_module(f"treadle.{_HOMES[name]}")
    return home if name == _HOMES[name] else getattr(home, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
