"""A call's sequences, optionals and very narrow tensors, as the plain tensors that code takes."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from treadle.errors import InputError

#: Parts of an output: a bool scalar, and a sequence as one padded tensor with its tensors' shapes.
PRESENT, DATA, SHAPES = "present", "data", "shapes"

#: For some inputs, the rank of each of their tensors. None is an empty optional.
Forms: TypeAlias = Mapping[str, tuple[int, ...] | None]


def named(whole: str, part: str | int) -> str:
    return f"{whole}[{part}]"


@dataclass(frozen=True)
class Declared:
    is_sequence: bool = False
    is_optional: bool = False
    #: Its tensors have this type of ml_dtypes, and travel as bytes.
    narrow: np.dtype[Any] | None = None


@dataclass(frozen=True)
class Interface:
    """Those of a model's inputs and outputs that need converting."""

    inputs: Mapping[str, Declared]
    outputs: Mapping[str, Declared]

    def split(self, given: Mapping[str, Any]) -> tuple[dict[str, Any], Forms]:
        if not isinstance(given, Mapping):
            raise InputError(f"inputs must be a dict by name, not {type(given).__name__}.")
        tensors = {name: x for name, x in given.items() if name not in self.inputs}
        forms: dict[str, tuple[int, ...] | None] = {}
        for name, declared in self.inputs.items():
            if (value := given.get(name)) is None:
                if not declared.is_optional:
                    raise InputError(f"no value was given for {name!r}.")
                forms[name] = None
                continue
            if not declared.is_sequence:
                own = {name: _as_bytes(name, value, declared.narrow) if declared.narrow else value}
            elif isinstance(value, list | tuple):
                own = {named(name, position): x for position, x in enumerate(value)}
            else:
                raise InputError(f"input {name!r} is a sequence. Give a list of arrays.")
            try:
                forms[name] = tuple(len(np.shape(x)) for x in own.values())
            except (TypeError, ValueError) as error:
                raise InputError(f"input {name!r} is not an array: {error}") from error
            tensors |= own
        return tensors, forms

    def join(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """An output's first part says whether it is present, so the order stays."""
        wholes = {named(name, PRESENT): name for name in self.outputs}
        rest, results = dict(tensors), {}
        for name, tensor in tensors.items():
            if whole := wholes.get(name):
                value = self._taken(whole, rest)
                results[whole] = value if tensor else None
            elif name in rest:
                results[name] = tensor
        return results

    def _taken(self, name: str, rest: dict[str, Any]) -> Any:
        if (tensor := rest.pop(name, None)) is not None:
            return tensor.view(narrow) if (narrow := self.outputs[name].narrow) else tensor
        if named(name, DATA) in rest:
            rows = zip(rest.pop(named(name, DATA)), rest.pop(named(name, SHAPES)), strict=True)
            return [np.array(row[*map(slice, shape)]) for row, shape in rows]
        names = itertools.takewhile(rest.__contains__, (named(name, n) for n in itertools.count()))
        return list(map(rest.pop, names))


def _as_bytes(name: str, value: Any, dtype: np.dtype[Any]) -> Any:
    if not isinstance(value, np.ndarray | np.generic) or value.dtype != dtype:
        raise InputError(f"input {name!r} must be an array of ml_dtypes.{dtype.name}.")
    return np.asarray(value).view(np.uint8)
