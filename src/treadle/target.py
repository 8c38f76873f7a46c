"""A target as an object, as programs for TVM make one."""

from __future__ import annotations

from types import SimpleNamespace

from treadle.runtime.families import LAUNCHERS
from treadle.targets import parse_target

__all__ = ["Target"]


class Target(str):
    """The target's text, which is checked at once. The host is always this machine."""

    __slots__ = ()

    def __new__(cls, target: str, host: object = None) -> Target:
        parse_target(target)
        return super().__new__(cls, target)

    @property
    def kind(self) -> SimpleNamespace:
        """Its `name` is "llvm", "cuda" or "rocm"."""
        launcher = LAUNCHERS[parse_target(self).family]
        return SimpleNamespace(name=launcher.devices[0] if launcher.driver else "llvm")

    @property
    def mcpu(self) -> str:
        """The processor or the chip."""
        return parse_target(self).cpu
