"""What one call says of a model's inputs, where the graph itself depends on that."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from treadle.errors import ModelError
from treadle.ir.dtypes import Array
from treadle.ir.program import TensorInfo

#: A model is compiled for the value of an input only if that has at most this many elements.
MAX_BOUND_ELEMENTS = 128


@dataclass(frozen=True)
class Binding:
    #: Inputs that are taken to have these values. They stay inputs, but nothing reads them.
    values: Mapping[str, Array] = field(default_factory=dict)
    #: Inputs that the caller gives although they have an initializer.
    overridden: frozenset[str] = frozenset()
    #: Past inputs and present outputs become state.
    keeps_state: bool = False

    def fingerprint(self) -> str:
        values = [(name, x.shape, x.tobytes()) for name, x in sorted(self.values.items())]
        return repr((values, sorted(self.overridden), self.keeps_state))


UNBOUND = Binding()


class UnboundInputError(ModelError):
    """The model has no graph until the values of some of its inputs are known."""

    def __init__(
        self, message: str, needed: tuple[str, ...], inputs: tuple[TensorInfo, ...]
    ) -> None:
        super().__init__(message)
        self.needed = needed
        #: All of the model's inputs.
        self.inputs = inputs
