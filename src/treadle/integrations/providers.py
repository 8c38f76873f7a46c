"""ONNX Runtime's execution providers, and the targets that they stand for."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from treadle.errors import Error, InputError, InternalError, ModelError
from treadle.module import Module
from treadle.runtime.drivers import Driver
from treadle.targets import installed

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[str, Any]]]

CPU = "CPUExecutionProvider"
#: Each provider's target and vendor.
_GPUS = {
    "CUDAExecutionProvider": ("cuda", "nvidia"),
    "ROCMExecutionProvider": ("rocm", "amd"),
    "MIGraphXExecutionProvider": ("rocm", "amd"),
}


def get_all_providers() -> list[str]:
    """The names of ONNX Runtime's providers that Treadle has a target for."""
    return [*_GPUS, CPU]


def get_available_providers() -> list[str]:
    """The names of ONNX Runtime's providers whose hardware and driver this machine has."""
    return list(filter(_is_available, get_all_providers()))


def get_device() -> str:
    """Gives "GPU" if this machine has one that Treadle can use, or else "CPU"."""
    return "GPU" if any(map(_is_available, _GPUS)) else "CPU"


def gpus_before_cpu(
    providers: Providers, options: Sequence[Mapping[str, Any]]
) -> dict[str, int | None]:
    """Those that are available, in the order given, each with any `device_id`."""
    if isinstance(providers, str):
        raise InputError(f"providers is a string. Give a list, as in [{providers!r}].")
    available: dict[str, Mapping[str, Any]] = {}
    for position, provider in enumerate(providers):
        given = options[position] if position < len(options) else {}
        name, settings = (provider, given) if isinstance(provider, str) else provider
        if _is_available(name):
            available.setdefault(name, settings or {})
        else:
            # ONNX Runtime's text, to the missing space, since programs filter warnings by it.
            warnings.warn(
                f"Specified provider '{name}' is not in available provider names."
                f"Available providers: '{', '.join(get_available_providers())}'",
                stacklevel=4,
            )
    gpus = itertools.takewhile(_GPUS.__contains__, available)
    return {name: _device_number(name, available[name]) for name in gpus}


def compile_for_first(
    gpus: Mapping[str, int | None], build: Callable[..., Module], *, falls_back: bool
) -> tuple[str, Module]:
    """A GPU is tried at once: its driver may refuse the code, or lack room for the weights."""
    for provider, following in zip(gpus, [*gpus, CPU][1:], strict=False):
        try:
            module = build(_GPUS[provider][0], device=_device(provider, gpus[provider]))
            _ = module.device
            return provider, module
        except (InputError, InternalError, ModelError):
            raise
        except Error as error:
            if not falls_back:
                raise
            message = f"Failed to create {provider}: {error}\nFalling back to {following}."
            warnings.warn(message, stacklevel=5)
    return CPU, build("cpu")


def first_device(gpus: Mapping[str, int | None]) -> str | None:
    return next(itertools.starmap(_device, gpus.items()), None)


def provider_of(module: Module) -> str:
    """That of a module which was compiled already. This loads it."""
    device = module.device
    kind = device.name.partition(":")[0] if isinstance(device, Driver) else None
    return next((name for name, (target, _) in _GPUS.items() if target == kind), CPU)


def _device(provider: str, number: int | None) -> str | None:
    return None if number is None else f"{_GPUS[provider][0]}:{number}"


def _device_number(provider: str, settings: Mapping[str, Any]) -> int | None:
    if str(settings.get("user_compute_stream") or 0) != "0":
        raise InputError(
            f"{provider} has a user_compute_stream, but a session runs on the default stream. "
            "Leave the option out and synchronize before each run, or give Module.run the stream."
        )
    return None if settings.get("device_id") is None else int(settings["device_id"])


def _is_available(provider: str) -> bool:
    if provider in _GPUS:
        return bool(installed.usable_chips(_GPUS[provider][1]))
    return provider == CPU
