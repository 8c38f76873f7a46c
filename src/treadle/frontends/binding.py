"""What one call says of a model's inputs, where the graph itself depends on that."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field
from typing import TypeAlias

from treadle.errors import ModelError
from treadle.frozen import frozen
from treadle.ir.dtypes import Array
from treadle.ir.interface import Forms, Interface
from treadle.ir.program import TensorInfo

#: A model is compiled for the value of an input only if that has at most this many elements.
MAX_BOUND_ELEMENTS = 128

#: In the message of a check that stands for a guess about sizes, and not for a fault.
FOR_THESE_SHAPES = "Compile it with these input_shapes."

#: An input's name, and one of its axes.
Axis: TypeAlias = tuple[str, int]


@frozen
class Binding:
    #: Inputs, and tensors of the main graph, that are taken to have these values. Such inputs
    #: stay inputs, but nothing reads them.
    values: Mapping[str, Array] = field(default_factory=dict)
    #: Inputs that the caller gives although they have an initializer.
    overridden: frozenset[str] = frozenset()
    #: Past inputs and present outputs become state.
    keeps_state: bool = False
    #: Open dimensions that have these sizes. With None, one is parted from others of its name.
    sizes: Mapping[Axis, int | None] = field(default_factory=dict)
    #: The model ends at this tensor, which is its only output.
    until: str | None = None
    #: Without these, sequences and optionals have the tensors that serve every call.
    forms: Forms | None = None

    def fingerprint(self) -> str:
        values = [(name, x.shape, x.tobytes()) for name, x in sorted(self.values.items())]
        sizes = sorted(self.sizes.items())
        rest = self.keeps_state, sizes, self.until, self.forms
        return repr((values, sorted(self.overridden), *rest))


UNBOUND = Binding()


@frozen
class Lack:
    """What a call must tell: some inputs' values, some of their sizes, or a tensor's value."""

    values: tuple[str, ...] = ()
    axes: tuple[Axis, ...] = ()
    tensor: str | None = None
    #: Or its `Forms`. No other lack comes before this one.
    forms: bool = False


class UnboundInputError(ModelError):
    """The model has no graph until more is known of its inputs."""

    def __init__(
        self,
        message: str,
        lack: Lack,
        inputs: tuple[TensorInfo, ...],
        interface: Interface | None = None,
    ) -> None:
        super().__init__(message)
        self.lack = lack
        #: All of the model's inputs.
        self.inputs = inputs
        #: It has no outputs yet.
        self.interface = interface
