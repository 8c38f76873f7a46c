"""The settings of a model's file, each checked as it is read."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from treadle.errors import ModelError
from treadle.frontends.names import printable

T = TypeVar("T")


class Settings:
    """One that is null counts as absent. `prefix` comes before each name in messages."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self.values, self._prefix = values, prefix
        self._unread = dict.fromkeys(values)

    def __contains__(self, name: str) -> bool:
        return self.values.get(name) is not None

    def get(self, name: str, kind: type[T], default: T | None = None) -> T:
        """With no default, it must be there."""
        self._unread.pop(name, None)
        value = self.values[name] if name in self else default
        if value is None:
            raise ModelError(f"the setting {self._prefix}{name} is missing")
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind:
            raise self.refusal(name, f"It must be of type {kind.__name__}.")
        return value

    def count(self, name: str, default: int | None = None, least: int = 1) -> int:
        if not least <= (value := self.get(name, int, default)) < 1 << 31:
            raise self.refusal(name, f"It must be at least {least}, and below 2^31.")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        """It is positive, unless 0 is its default and so stands for none."""
        value = self.get(name, float, default)
        if not (0 < value < math.inf or value == default):
            raise self.refusal(name, "It must be a positive number.")
        return value

    def choice(self, name: str, known: Collection[str], default: str | None = None) -> str:
        if (value := self.get(name, str, default)) not in known:
            raise self.refusal(name, f"Treadle knows {', '.join(known)}.")
        return value

    def section(self, name: str) -> Settings:
        return Settings(self.get(name, dict, {}), f"{self._prefix}{name}.")

    def refuse(self, *names: str) -> None:
        """These must be absent, false or zero."""
        for name in names:
            if self.values.get(name):
                raise self.refusal(name, "It would change the model's results.")

    def refuse_unread(self, harmless: Collection[str] = ()) -> None:
        self.refuse(*(name for name in self._unread if name not in harmless))

    def refusal(self, name: str, cause: str) -> ModelError:
        setting = f"{self._prefix}{name} = {self.values.get(name)!r}"
        return ModelError(f"the setting {printable(setting)} is not supported", cause)
