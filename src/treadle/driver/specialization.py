"""Modules that compile their model again when a call's inputs change its graph.

That happens where an input decides a rank or an axis, and where a caller gives an input that has
an initializer, which is otherwise a constant.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, SupportsIndex, TypeAlias

from treadle.artifact import Artifact
from treadle.errors import InputError, ModelError
from treadle.frontends.binding import MAX_BOUND_ELEMENTS, UNBOUND, Binding, UnboundInputError
from treadle.ir.dtypes import Array
from treadle.ir.program import TensorInfo
from treadle.module import KernelProfile, Module, State, resolve_threads
from treadle.runtime import Signature
from treadle.runtime.device_array import DeviceArray
from treadle.runtime.families import Loaded
from treadle.targets import Target

Compile: TypeAlias = Callable[[Binding], Module]

#: A variant that is dropped comes back from the compile cache.
_MAX_VARIANTS = 32


def specialize(
    build: Compile, initialized: frozenset[str], target: Target, threads: int | None
) -> Module:
    """The module of a model. It is a plain one unless some call could need another graph."""
    plain = _attempt(build, UNBOUND)
    if isinstance(plain, Module) and not initialized:
        return plain
    return _SpecializingModule(build, plain, initialized, target, threads)


def _attempt(build: Compile, binding: Binding) -> Module | UnboundInputError:
    try:
        return build(binding)
    except UnboundInputError as error:
        # Its traceback would keep the whole graph alive.
        return UnboundInputError(str(error), error.needed, error.inputs)


class _SpecializingModule(Module):
    """Runs the variant that suits each call. In all else, it is the model with nothing bound."""

    def __init__(
        self,
        build: Compile,
        plain: Module | UnboundInputError,
        initialized: frozenset[str],
        target: Target,
        threads: int | None,
    ) -> None:
        self._build, self._plain, self._initialized = build, plain, initialized
        self._target, self._threads = target, resolve_threads(threads, target)
        #: From the least to the most recently used.
        self._variants: dict[str, Module | UnboundInputError] = {}
        self._lock = threading.Lock()

    @property
    def _artifact(self) -> Artifact:  # type: ignore[override]
        return self._unbound()._artifact

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return self._plain.inputs

    @property
    def target(self) -> Target:
        return self._target

    def run(
        self,
        inputs: Mapping[str, Any],
        out: Mapping[str, Any] | None = None,
        state: State | None = None,
        stream: Any = None,
    ) -> dict[str, Any]:
        return self._variant_for(inputs).run(inputs, out, state, stream)

    def to_device(self, array: Any) -> DeviceArray:
        return self._unbound().to_device(array)

    def profile(
        self, inputs: Mapping[str, Any], repeat: int = 10, state: State | None = None
    ) -> list[KernelProfile]:
        return self._variant_for(inputs).profile(inputs, repeat, state)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return self._unbound().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        if isinstance(self._plain, Module):
            return repr(self._plain)
        return f"<treadle.Module, compiled for each value of {list(self._plain.needed)}>"

    def _unbound(self) -> Module:
        if isinstance(self._plain, UnboundInputError):
            raise ModelError(str(self._plain))
        return self._plain

    def _loaded(self) -> Loaded:
        return self._unbound()._loaded()

    def _variant_for(self, inputs: Mapping[str, Any]) -> Module:
        overridden = self._initialized.intersection(inputs if isinstance(inputs, Mapping) else ())
        binding = Binding({}, overridden)
        variant = self._variant(binding) if overridden else self._plain
        # An import stops at the first node that needs a value, so a later one may need another.
        while isinstance(variant, UnboundInputError):
            binding = replace(binding, values={**binding.values, **needed_values(variant, inputs)})
            variant = self._variant(binding)
        return variant

    def _variant(self, binding: Binding) -> Module | UnboundInputError:
        key = binding.fingerprint()
        with self._lock:
            variant = self._variants.pop(key, None) or _attempt(self._build, binding)
            self._variants[key] = variant
            if len(self._variants) > _MAX_VARIANTS:
                del self._variants[next(iter(self._variants))]
        return variant


def needed_values(lack: UnboundInputError, inputs: Mapping[str, Any]) -> dict[str, Array]:
    arrays = zip(lack.inputs, Signature(lack.inputs).bind(inputs)[0], strict=True)
    values = {info.name: array for info, array in arrays if info.name in lack.needed}
    for name, array in values.items():
        if array.size > MAX_BOUND_ELEMENTS:
            raise InputError(
                f"input {name!r} decides a rank or an axis, so it may have at most "
                f"{MAX_BOUND_ELEMENTS} elements, not {array.size}."
            )
    return {name: array.copy() for name, array in values.items()}
