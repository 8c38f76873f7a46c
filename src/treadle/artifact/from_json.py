"""Reads dataclasses back from JSON data, as their annotations describe them."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from types import NoneType
from typing import Any, get_args, get_origin, get_type_hints

from treadle.ir.dtypes import DType


@cache
def reader(annotation: Any) -> Callable[[Any], Any]:
    """Its result raises `AttributeError`, `TypeError` or `ValueError` for data of another form.

    A field that the data lacks has its default, so older files open.
    """
    kind: Any = get_origin(annotation) or annotation
    parts = get_args(annotation)
    if hasattr(kind, "__dataclass_fields__"):
        return partial(_record, kind)
    if hasattr(kind, "_fields"):
        return lambda data: kind(*data)
    if parts[1:] == (NoneType,):
        read = reader(parts[0])
        return lambda data: None if data is None else read(data)
    if kind in (list, frozenset) or parts[1:] == (...,):
        read = reader(parts[0])
        return lambda data: kind(map(read, data))
    if kind is dict:
        read = reader(parts[1])
        return lambda data: {name: read(each) for name, each in data.items()}
    convert: Callable[[Any], Any] = kind if kind in (tuple, str, float, DType) else lambda x: x
    return convert


def _record(kind: Any, data: Any) -> Any:
    hints = _hints(kind)
    return kind(**{name: reader(hints[name])(each) for name, each in data.items() if name in hints})


#: They are slow to evaluate, and most artifacts have only some kinds of record.
_hints = cache(get_type_hints)
