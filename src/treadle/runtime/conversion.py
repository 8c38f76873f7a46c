"""Turns a call's strings, sequences, optionals and maps into tensors, and its results back."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from itertools import repeat
from typing import Any, TypeAlias

import numpy as np

from treadle.errors import InputError
from treadle.ir.abi import RANDOM_INPUT
from treadle.ir.dtypes import Array, DType
from treadle.ir.interface import (
    DATA,
    DTYPES,
    KEYS,
    PRESENT,
    SHAPES,
    STRING,
    VALUES,
    Forms,
    Interface,
    Port,
    named,
)
from treadle.ir.program import TensorInfo

#: The strings of one call that the model does not have, with the codes that they were given.
Strangers: TypeAlias = dict[str, int]


class FormError(InputError):
    """An input's tensors do not have the shape that the model declares for them."""


class Converter:
    def __init__(self, interface: Interface) -> None:
        self.interface = interface
        self._inputs = [x for x in interface.inputs if x.may_vary or not x.is_plain]
        self.converts_inputs = bool(self._inputs)
        self._codes = {text: code for code, text in enumerate(interface.strings)}
        self._strings = np.array(interface.strings, object)
        self._readers = [(x.name, self._reader(x)) for x in interface.outputs if not x.is_plain]
        self._has_parts = any(
            x.is_optional or x.container in ("sequence", "map") for x in interface.outputs
        )

    def forms(self, given: Mapping[str, Any]) -> Forms:
        forms: dict[str, tuple[int, ...] | None] = {}
        for port in (each for each in self._inputs if each.may_vary):
            value = _value(port, given)
            items = value if port.container == "sequence" else [value]
            forms[port.name] = None if value is None else tuple(len(_shape(port, x)) for x in items)
        return forms

    def split(
        self, given: Mapping[str, Any], strangers: Strangers, by_forms: bool = False
    ) -> Mapping[str, Any]:
        """The inputs as tensors. This adds to `strangers`."""
        if not self.converts_inputs:
            return given
        values = [_value(port, given) for port in self._inputs]
        tensors = dict(given)
        for port, value in zip(self._inputs, values, strict=True):
            tensors.pop(port.name, None)
            if port.is_optional and not by_forms:
                tensors[named(port.name, PRESENT)] = np.array(value is not None)
                value = _nothing(port) if value is None else value
            if value is not None:
                tensors |= self._parts(port, value, strangers, by_forms)
        return tensors

    def join(self, tensors: dict[str, Any], strangers: Strangers) -> dict[str, Any]:
        """The outputs. This changes `tensors`."""
        for name, read in self._readers:
            tensors[name] = read(tensors, strangers)
        if self._has_parts:
            return {port.name: tensors[port.name] for port in self.interface.outputs}
        return tensors

    def with_codes(
        self, tensors: Mapping[str | int, Array], strangers: Strangers
    ) -> dict[str | int, Array]:
        """Converts only tensors of strings, which are given by name or by position."""
        ports = enumerate(self.interface.inputs)
        names = {key: x.name for n, x in ports if x.element == STRING for key in (n, x.name)}
        return {
            key: self._encoded(names[key], x, STRING, strangers) if key in names else x
            for key, x in tensors.items()
        }

    def with_strings(self, tensors: Mapping[str, Array], strangers: Strangers) -> dict[str, Array]:
        """Converts only those outputs, and to NumPy's own strings."""
        coded = (
            x for x in self.interface.outputs if (x.element, x.container) == (STRING, "tensor")
        )
        texts = {
            x.name: self._decoded(tensors[x.name], STRING, strangers).astype(str) for x in coded
        }
        return {**tensors, **texts}

    def check_destinations(self, out: object) -> None:
        for port in self.interface.outputs:
            if isinstance(out, Mapping) and port.name in out and not port.is_plain:
                raise InputError(
                    f"out has {port.name!r}, which is not a tensor of numbers that an array can "
                    "be given for. Leave it out, and take it from the result."
                )

    def _parts(
        self, port: Port, value: Any, strangers: Strangers, by_forms: bool
    ) -> dict[str, Any]:
        name = port.name
        if port.container == "map":
            keys = _of_map(port, [*value], port.key)
            values = _of_map(port, [*value.values()], port.element)
            order = slice(None) if port.key == STRING else np.argsort(keys)
            return {
                named(name, KEYS): self._encoded(name, keys[order], port.key, strangers),
                named(name, VALUES): self._encoded(name, values[order], port.element, strangers),
            }
        if port.container == "tensor":
            if port.is_optional and not by_forms:
                _check_form(port, _shape(port, value))
            return {name: self._encoded(name, value, port.element, strangers)}
        if by_forms:
            return {named(name, position): x for position, x in enumerate(value)}
        return dict(zip((named(name, DATA), named(name, SHAPES)), _stack(port, value), strict=True))

    def _encoded(self, name: str, value: Any, element: str, strangers: Strangers) -> Any:
        if element in DTYPES:
            return value
        if element != STRING:
            if not isinstance(value, np.ndarray | np.generic) or value.dtype.name != element:
                raise InputError(f"input {name!r} must be an array of ml_dtypes.{element}.")
            return np.asarray(value).view(np.uint8)
        array = np.asarray(value, None if hasattr(value, "dtype") else object)
        if array.dtype.kind not in "OSTU":
            raise InputError(f"input {name!r} has dtype {array.dtype}. Give an array of strings.")
        codes = self._codes
        try:
            found = [codes.get(x) or self._code(x, strangers) for x in array.ravel().tolist()]
        except TypeError as error:
            raise InputError(f"input {name!r} is not an array of strings: {error}") from error
        return np.array(found, np.int64).reshape(array.shape)

    def _code(self, item: object, strangers: Strangers) -> int:
        """As in ONNX Runtime, any object stands for its `str`, so a missing value is "nan"."""
        text = item.decode(errors="surrogateescape") if isinstance(item, bytes) else str(item)
        if text in self._codes:
            return self._codes[text]
        return strangers.setdefault(text, len(self._codes) + len(strangers))

    def _decoded(self, tensor: Any, element: str, strangers: Strangers) -> Any:
        if element != STRING:
            return tensor if element in DTYPES else np.asarray(tensor).view(numpy_dtype(element))
        strings = self._strings
        if strangers:
            strings = np.concatenate([strings, np.array([*strangers], object)])
        return strings[np.asarray(tensor), ...]

    def _reader(self, port: Port) -> Callable[[dict[str, Any], Strangers], Any]:
        if port.container == "maps":
            return functools.partial(_maps, port.name, port.keys)
        return functools.partial(self._read, port)

    def _read(self, port: Port, tensors: dict[str, Any], strangers: Strangers) -> Any:
        name = port.name
        if port.is_optional and not np.asarray(tensors[named(name, PRESENT)]):
            return None
        if port.container == "tensor":
            return self._decoded(tensors[name], port.element, strangers)
        if port.container == "map":
            keys = self._decoded(tensors[named(name, KEYS)], port.key, strangers)
            values = self._decoded(tensors[named(name, VALUES)], port.element, strangers)
            return dict(zip(np.asarray(keys).tolist(), np.asarray(values).tolist(), strict=True))
        if port.length is not None:
            return [tensors[named(name, position)] for position in range(port.length)]
        rows = zip(*(np.asarray(tensors[named(name, x)]) for x in (DATA, SHAPES)), strict=True)
        return [np.array(row[*map(slice, shape)]) for row, shape in rows]


def numpy_dtype(element: str) -> np.dtype[Any]:
    if element in DTYPES:
        return DTYPES[element].numpy
    import ml_dtypes  # It takes long, and few models need it.

    return np.dtype(object if element == STRING else getattr(ml_dtypes, element))


def described(ports: Sequence[Port], tensors: Sequence[TensorInfo]) -> tuple[TensorInfo, ...]:
    """Under the caller's names. Each has the dtype and shape of the tensor with its elements."""
    by_name, infos = {each.name: each for each in tensors}, []
    for port in ports:
        names = port.name, *(named(port.name, part) for part in (DATA, VALUES, 0))
        found = next((by_name[name] for name in names if name in by_name), None)
        dtype = DTYPES.get(port.element, DType.i64 if port.element == STRING else DType.u8)
        infos.append(TensorInfo(port.name, dtype, found.shape if found else ()))
    return *infos, *(each for each in tensors if each.name == RANDOM_INPUT)


def _maps(name: str, keys: Sequence[int | str], tensors: dict[str, Any], _: object) -> list[Any]:
    # A list for each row would keep the garbage collector busy.
    scores = iter(np.asarray(tensors[name]).ravel().tolist())
    if len(keys) == 2:  # A display is several times as fast as `dict`.
        return [{keys[0]: score, keys[1]: next(scores)} for score in scores]
    rows = zip(*[scores] * len(keys), strict=True)
    return [*map(dict, map(zip, repeat(keys), rows))]


def _value(port: Port, given: Mapping[str, Any]) -> Any:
    if not isinstance(given, Mapping):
        raise InputError(f"inputs must be a dict by name, not {type(given).__name__}.")
    if (value := given.get(port.name)) is None:
        if not port.is_optional:
            raise InputError(f"no value was given for {port.name!r}.")
    elif port.container == "sequence" and not isinstance(value, list | tuple):
        raise InputError(f"input {port.name!r} is a sequence. Give a list of arrays.")
    elif port.container == "map" and not isinstance(value, Mapping):
        raise InputError(f"input {port.name!r} is a map. Give a dict.")
    return value


def _shape(port: Port, value: Any) -> tuple[int, ...]:
    try:
        return tuple(np.shape(value))
    except (TypeError, ValueError) as error:
        raise InputError(f"input {port.name!r} is not an array: {error}") from error


def _nothing(port: Port) -> Any:
    """What stands in the place of an empty optional's element."""
    shape = [size or 0 for size in port.shape or ()]
    return [] if port.container == "sequence" else np.zeros(shape, numpy_dtype(port.element))


def _check_form(port: Port, shape: tuple[int, ...]) -> None:
    declared = port.shape or ()
    pairs = zip(declared, shape, strict=False)
    if len(shape) != len(declared) or any(want not in (None, size) for want, size in pairs):
        wanted = ", ".join("?" if size is None else str(size) for size in declared)
        raise FormError(
            f"input {port.name!r} has a tensor of shape {list(shape)}, but the model takes "
            f"[{wanted}]. Give tensors of that shape."
        )


def _stack(port: Port, items: Sequence[Any]) -> tuple[Array, Array]:
    declared = port.shape or ()
    for item in items:
        _check_form(port, _shape(port, item))
    arrays = [*map(np.asarray, items)]
    shapes = np.array([x.shape for x in arrays], np.int64).reshape(len(arrays), len(declared))
    sizes = np.maximum(shapes.max(0, initial=0), np.array([n or 0 for n in declared], int))
    data = np.zeros((len(arrays), *sizes), numpy_dtype(port.element))
    for position, array in enumerate(arrays):
        if array.dtype.name != port.element:
            raise InputError(
                f"input {port.name!r} has a tensor of {array.dtype.name}, but the model takes "
                f"{port.element}. Convert it with np.asarray(..., dtype={port.element!r})."
            )
        data[position, ...][tuple(map(slice, array.shape))] = array
    return data, shapes


def _of_map(port: Port, items: list[Any], element: str) -> Array:
    if element == STRING:
        return np.fromiter(items, object, len(items))
    try:
        array = np.array(items, None if items else element).reshape(len(items))
        return array.astype(element, casting="same_kind")
    except (TypeError, ValueError) as error:
        raise InputError(
            f"input {port.name!r} must map {port.key} to {port.element}: {error}"
        ) from error
