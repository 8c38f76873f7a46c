"""Modules that compile their model again when a call's inputs change its graph.

That happens where an input decides a rank or an axis, and where a caller gives an input that has
an initializer, which is otherwise a constant. It also happens when a call breaks what is assumed
of open dimensions, such as that one name is one size.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, SupportsIndex, TypeAlias, TypeVar

import numpy as np

from treadle.errors import InputError, ModelError
from treadle.frontends.binding import (
    FOR_THESE_SHAPES,
    MAX_BOUND_ELEMENTS,
    UNBOUND,
    Axis,
    Binding,
    UnboundInputError,
)
from treadle.ir.abi import RANDOM_INPUT
from treadle.ir.interface import Forms
from treadle.ir.program import TensorInfo
from treadle.module import KernelProfile, Module, State, resolve_threads
from treadle.runtime import Signature
from treadle.runtime.conversion import Converter, FormError, Strangers, described
from treadle.runtime.device_array import DeviceArray
from treadle.runtime.families import Loaded
from treadle.runtime.inputs import DimensionError
from treadle.targets import Target

Compile: TypeAlias = Callable[[Binding], Module]
_Shapes: TypeAlias = tuple[tuple[str, tuple[int, ...]], ...]
T = TypeVar("T")

#: A variant that is dropped comes back from the compile cache.
_MAX_VARIANTS = 32
_MAX_EXCEPTIONS = 1024


def specialize(
    build: Compile, initialized: frozenset[str], target: Target, threads: int | None
) -> Module:
    """The module of a model. It is a plain one unless some call could need another graph."""
    plain = _attempt(build, UNBOUND)
    is_open = any(isinstance(size, str) for info in plain.inputs for size in info.shape)
    if isinstance(plain, Module) and not (
        initialized or plain._converter or (is_open and not plain.state_tensors)
    ):
        return plain
    return _SpecializingModule(build, plain, initialized, target, threads)


def _attempt(build: Compile, binding: Binding) -> Module | UnboundInputError:
    try:
        return build(binding)
    except UnboundInputError as error:
        # Its traceback would keep the whole graph alive.
        return UnboundInputError(str(error), error.lack, error.inputs, error.interface)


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
        #: The shapes of calls that broke an assumption, and the sizes that then served them.
        self._exceptions: dict[_Shapes, Mapping[Axis, int | None]] = {}
        if isinstance(plain, Module):
            self._converter, self._needs_forms = plain._converter, False
        else:
            self._converter = Converter(plain.interface) if plain.interface else None
            self._needs_forms = plain.lack.forms
        #: What serves most calls, and for a small model in half the time that choosing takes.
        self._usual: Callable[..., dict[str, Any]] | None = None
        if isinstance(plain, Module) and not initialized:
            self._usual = plain._run_converted if plain._converter else plain.run
        self._lock = threading.Lock()

    def __getattr__(self, name: str) -> Any:
        """The fields that `Module` has."""
        if name.startswith("__") or not name.startswith("_"):
            raise AttributeError(f"'Module' object has no attribute {name!r}")
        return getattr(self._unbound(), name)

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        tensors = self._plain.inputs
        return described(self._converter.interface.inputs, tensors) if self._converter else tensors

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        tensors = self._unbound().outputs
        return described(self._converter.interface.outputs, tensors) if self._converter else tensors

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
        if self._usual and not self._exceptions:
            try:
                return self._usual(inputs, out, state, stream)
            except InputError as error:
                may_retry = state is None and is_wrong_guess(error)
                if not (may_retry or isinstance(error, FormError)):
                    raise
        return self._run_variant(inputs, out, state, stream)

    def _run_variant(
        self,
        inputs: Mapping[str, Any],
        out: Mapping[str, Any] | None,
        state: State | None,
        stream: Any,
    ) -> dict[str, Any]:
        strangers = Strangers()

        def run(variant: Module, tensors: Mapping[str, Any]) -> dict[str, Any]:
            if not (converter := variant._converter):
                return variant.run(tensors, out, state, stream)
            if out is not None:
                converter.check_destinations(out)
            return converter.join(variant.run(tensors, out, state, stream), strangers)

        return self._with_variant(inputs, strangers, run, state is None)

    def to_device(self, array: Any) -> DeviceArray:
        return self._unbound().to_device(array)

    def profile(
        self, inputs: Mapping[str, Any], repeat: int = 10, state: State | None = None
    ) -> list[KernelProfile]:
        return self._with_variant(
            inputs, {}, lambda m, x: m.profile(x, repeat, state), state is None
        )

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return self._unbound().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        if isinstance(self._plain, Module):
            return repr(self._plain)
        return f"<treadle.Module {[info.name for info in self.inputs]}, compiled as it is called>"

    def _unbound(self) -> Module:
        if isinstance(self._plain, UnboundInputError):
            raise ModelError(str(self._plain))
        return self._plain

    def _loaded(self) -> Loaded:
        return self._unbound()._loaded()

    def _with_variant(
        self,
        inputs: Mapping[str, Any],
        strangers: Strangers,
        call: Callable[[Module, Mapping[str, Any]], T],
        may_retry: bool,
    ) -> T:
        overridden = self._initialized.intersection(inputs if isinstance(inputs, Mapping) else ())
        binding = Binding({}, overridden) if overridden else UNBOUND
        if self._converter:
            inputs, forms = self._split(self._converter, inputs, strangers)
            binding = binding if forms is None else replace(binding, forms=forms)
        if self._exceptions and (known := self._exceptions.get(_shapes_of(inputs))):
            return call(self._variant_for(replace(binding, sizes=known), inputs), inputs)
        variant = self._variant_for(binding, inputs)
        try:
            return call(variant, inputs)
        except InputError as error:
            if not (may_retry and is_wrong_guess(error)):
                raise
            first = error
        shapes = _shapes_of(inputs)
        for sizes in _narrowings(variant.inputs, dict(shapes)):
            try:
                result = call(self._variant_for(replace(binding, sizes=sizes), inputs), inputs)
            except (InputError, ModelError) as error:
                if is_wrong_guess(error):
                    continue
                raise (
                    first if isinstance(first, DimensionError) else InputError(str(error))
                ) from None
            if len(self._exceptions) >= _MAX_EXCEPTIONS:
                self._exceptions.clear()
            self._exceptions[shapes] = sizes
            return result
        raise first

    def _split(
        self, converter: Converter, inputs: Mapping[str, Any], strangers: Strangers
    ) -> tuple[Mapping[str, Any], Forms | None]:
        """ONNX Runtime does not hold a sequence's tensors to their declared shape."""
        if not self._needs_forms:
            try:
                return converter.split(inputs, strangers), None
            except FormError:
                pass
        return converter.split(inputs, strangers, by_forms=True), converter.forms(inputs)

    def _variant_for(self, binding: Binding, inputs: Mapping[str, Any]) -> Module:
        variant = self._plain if binding is UNBOUND else self._variant(binding)
        # An import stops at the first node that lacks something, so a later one may lack more.
        while isinstance(variant, UnboundInputError):
            binding = refined(binding, variant, inputs, self._run_part)
            variant = self._variant(binding)
        return variant

    def _run_part(self, binding: Binding, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        return self._variant_for(binding, inputs).run(inputs)

    def _variant(self, binding: Binding) -> Module | UnboundInputError:
        key = binding.fingerprint()
        with self._lock:
            variant = self._variants.pop(key, None) or _attempt(self._build, binding)
            self._variants[key] = variant
            if len(self._variants) > _MAX_VARIANTS:
                del self._variants[next(iter(self._variants))]
        return variant


def refined(
    binding: Binding,
    error: UnboundInputError,
    inputs: Mapping[str, Any],
    run: Callable[[Binding, Mapping[str, Any]], Mapping[str, Any]],
) -> Binding:
    """With what the import lacked. `run` runs the model under some binding."""
    lack = error.lack
    # Whether dimensions of one name agree is for the variant to say.
    apart = [replace(info, shape=_apart(info)) for info in error.inputs]
    given = (
        {name: x for name, x in inputs.items() if name != RANDOM_INPUT}
        if isinstance(inputs, Mapping)
        else inputs
    )
    arrays = dict(zip((info.name for info in apart), Signature(apart).bind(given)[0], strict=True))
    values = {name: arrays[name] for name in lack.values}
    if lack.tensor:
        values[lack.tensor] = run(replace(binding, until=lack.tensor), given)[lack.tensor]
    for name, array in values.items():
        if array.size > MAX_BOUND_ELEMENTS:
            raise InputError(
                f"{name!r} decides a rank or an axis, so it may have at most "
                f"{MAX_BOUND_ELEMENTS} elements, not {array.size}."
            )
    return replace(
        binding,
        values={**binding.values, **{name: array.copy() for name, array in values.items()}},
        sizes={**binding.sizes, **{(n, axis): arrays[n].shape[axis] for n, axis in lack.axes}},
    )


def _apart(info: TensorInfo) -> tuple[int | str, ...]:
    sizes = enumerate(info.shape)
    return tuple(n if isinstance(n, int) else f"{info.name}[{axis}]" for axis, n in sizes)


def is_wrong_guess(error: Exception) -> bool:
    """Whether the model may still take these inputs, once it is compiled for their shapes."""
    return isinstance(error, DimensionError) or FOR_THESE_SHAPES in str(error)


def _shapes_of(inputs: Mapping[str, Any]) -> _Shapes:
    """Nothing for inputs that a run will refuse."""
    try:
        return tuple((name, tuple(np.shape(x))) for name, x in inputs.items())
    except (AttributeError, TypeError, ValueError):
        return ()


def _narrowings(
    infos: Sequence[TensorInfo], shapes: Mapping[str, tuple[int, ...]]
) -> Iterator[dict[Axis, int | None]]:
    """Ever more of what a call says of the open dimensions, so that a variant serves many calls."""
    open_axes = {
        (info.name, axis): (name, size)
        for info in infos
        for axis, (name, size) in enumerate(
            zip(info.shape, shapes.get(info.name, ()), strict=False)
        )
        if isinstance(name, str)
    }
    meanings = Counter(name for name, _ in {*open_axes.values()})
    sizes: dict[Axis, int | None] = {}
    steps: tuple[Mapping[Axis, int | None], ...] = (
        {axis: None for axis, (name, _) in open_axes.items() if meanings[name] > 1},
        {axis: size for axis, (_, size) in open_axes.items() if size <= 1},
        {axis: size for axis, (_, size) in open_axes.items()},
    )
    for step in steps:
        if (narrower := {**sizes, **step}) != sizes:
            yield (sizes := narrower)
