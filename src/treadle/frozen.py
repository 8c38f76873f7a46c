"""Frozen dataclasses that cost little to define.

`dataclass` compiles six methods for each class, which took a quarter of the time of Treadle's
imports. Here a method is compiled when it is first used, and most never are. `fields`, `replace`
and `match` work as they do on any dataclass.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import MISSING, FrozenInstanceError, dataclass, field, fields
from types import MemberDescriptorType
from typing import Any, NoReturn, TypeVar, dataclass_transform, overload

Class = TypeVar("Class", bound=type)
#: Gives a method's parameters and lines, and adds the names that they use to a dictionary.
_Spelling = Callable[[Any, dict[str, Any]], tuple[str, list[str]]]


@overload
def frozen(cls: Class, /) -> Class: ...
@overload
def frozen(
    *,
    eq: bool = ...,
    repr: bool = ...,
    kw_only: bool = ...,
    slots: bool = ...,
    weakref_slot: bool = ...,
) -> Callable[[Class], Class]: ...
@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def frozen(cls: Any = None, /, *, eq: bool = True, repr: bool = True, **options: bool) -> Any:
    """Like `dataclass(frozen=True)`. Its subclasses must be made by this too."""
    if cls is None:
        return lambda cls: frozen(cls, eq=eq, repr=repr, **options)  # type: ignore[call-overload]
    cls.__doc__ = cls.__doc__ or cls.__name__  # or one is made from the signature, slowly
    cls = dataclass(cls, init=False, repr=False, eq=False, **options)
    spellings: dict[str, _Spelling] = {"__init__": _init}
    if repr:
        spellings["__repr__"] = _repr
    if eq:
        spellings |= {"__eq__": _eq, "__hash__": _hash}
    if options.get("slots"):
        spellings |= {"__getstate__": _getstate, "__setstate__": _setstate}
    for name, spelling in spellings.items():
        if vars(cls).get(name) is None:
            setattr(cls, name, _Uncompiled(cls, name, spelling))
    cls.__setattr__ = cls.__delattr__ = _refuse
    return cls


class _Uncompiled:
    """Stands for a method until it is looked up."""

    def __init__(self, cls: type, name: str, spelling: _Spelling) -> None:
        self._cls, self._name, self._spelling = cls, name, spelling

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        names: dict[str, Any] = {}
        parameters, lines = self._spelling(self._cls, names)
        exec("\n ".join([f"def {self._name}({parameters}):", *(lines or ["pass"])]), names)
        method = names[self._name]
        method.__qualname__ = f"{self._cls.__qualname__}.{self._name}"
        if self._name == "__init__":
            method.__annotations__ = {each.name: each.type for each in fields(self._cls)}
        setattr(self._cls, self._name, method)
        return method.__get__(instance, owner)


def _refuse(self: object, name: str, *_: object) -> NoReturn:
    raise FrozenInstanceError(f"cannot change the field {name!r} of a {type(self).__name__}")


def _assignment(cls: Any, name: str, value: str, names: dict[str, Any]) -> str:
    if isinstance(slot := getattr(cls, name, None), MemberDescriptorType):
        names[f"_set_{name}"] = slot.__set__
        return f"_set_{name}(self, {value})"
    names["_set"] = object.__setattr__
    return f"_set(self, {name!r}, {value})"


def _init(cls: Any, names: dict[str, Any]) -> tuple[str, list[str]]:
    positional, keywords, lines = ["self"], list[str](), []
    for each in fields(cls):
        assert each.init, "every field is an argument"
        name = parameter = value = each.name
        if each.default_factory is not MISSING:
            names |= {"_missing": MISSING, f"_make_{name}": each.default_factory}
            parameter = f"{name}=_missing"
            value = f"_make_{name}() if {name} is _missing else {name}"
        elif each.default is not MISSING:
            names[f"_usual_{name}"], parameter = each.default, f"{name}=_usual_{name}"
        (keywords if each.kw_only else positional).append(parameter)
        lines.append(_assignment(cls, name, value, names))
    if hasattr(cls, "__post_init__"):
        lines.append("self.__post_init__()")
    return ", ".join([*positional, "*", *keywords] if keywords else positional), lines


def _repr(cls: Any, _: dict[str, Any]) -> tuple[str, list[str]]:
    shown = ", ".join(f"{each.name}={{self.{each.name}!r}}" for each in fields(cls) if each.repr)
    return "self", [f"return f'{{type(self).__qualname__}}({shown})'"]


def _compared(cls: Any, of: str) -> str:
    return f"({''.join(f'{of}.{each.name}, ' for each in fields(cls) if each.compare)})"


def _eq(cls: Any, _: dict[str, Any]) -> tuple[str, list[str]]:
    return "self, other", [
        "if self is other: return True",
        "if type(other) is not type(self): return NotImplemented",
        f"return {_compared(cls, 'self')} == {_compared(cls, 'other')}",
    ]


def _hash(cls: Any, _: dict[str, Any]) -> tuple[str, list[str]]:
    return "self", [f"return hash({_compared(cls, 'self')})"]


def _getstate(cls: Any, _: dict[str, Any]) -> tuple[str, list[str]]:
    return "self", [f"return [{', '.join(f'self.{each.name}' for each in fields(cls))}]"]


def _setstate(cls: Any, names: dict[str, Any]) -> tuple[str, list[str]]:
    numbered = enumerate(fields(cls))
    return "self, state", [_assignment(cls, x.name, f"state[{n}]", names) for n, x in numbered]
