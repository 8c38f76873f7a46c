"""The record of how a family of targets is planned for: its templates, passes and choices."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import field
from typing import TypeAlias

from treadle.frozen import frozen
from treadle.graph.nodes import Graph, Node, Value
from treadle.ir import abi
from treadle.ir.dtypes import DType
from treadle.kernels.frame import ChooseLayout, Frame, Machine
from treadle.kernels.group import Group
from treadle.plan.layout import KeepsLayout

Template: TypeAlias = Callable[[Frame], None]
#: The name of a kernel, and the template that builds it.
Choice: TypeAlias = tuple[str, Template]


@frozen
class Planning:
    #: The template for a group. None leaves it to `generic`, which builds any.
    choose: Callable[[Group, Machine], Choice | None]
    generic: Template
    #: For `views`, which has no graph to choose by.
    matmul: Template
    matmul_dtypes: Collection[DType] = (DType.f32,)
    #: Comes before `choose`: kernels that run in turn, though the sizes may give some no tasks.
    several: Callable[[Group], Sequence[Choice]] = lambda _: ()
    #: Picks the nodes whose template adds up 16-bit floats in f32 by itself. A family that has
    #: none keeps its tensors in f32 from one such node to the next.
    widens_itself: Callable[[Node], bool] | None = None
    #: By their names, in order. They come after the passes that every family has.
    passes: Mapping[str, Callable[[Machine, Graph], Graph]] = field(default_factory=dict)
    #: For packed weights. None, or a choice of None, leaves them in `layouts.Planes`.
    block_layout: ChooseLayout | None = None
    #: Picks the softmaxes, normalizations and scans whose result has their operand's layout.
    rows_keep_layout: KeepsLayout | None = None
    #: Picks the convolutions that do so too. Both are given that contiguous axis.
    conv_keeps_layout: KeepsLayout | None = None
    #: Finds the values that are made again wherever they are read, however often that is.
    recomputed: Callable[[Graph], Collection[Value]] = lambda _: ()
    joins_chains: bool = False
    removes_concats: bool = False
    #: Whether `generic` builds an `Overwrite`.
    overwrites: bool = False
    #: Between slots, so that equal tensors do not fall on the same cache sets.
    stagger_bytes: int = 5 * abi.ALIGNMENT
    #: What plans code without vectors, if these templates cannot.
    scalar: Planning | None = None


def has_template(node: Node, dtypes: Collection[DType] = (DType.f32,)) -> bool:
    """Templates are for tensors that are not known to be empty."""
    tensors = (*node.inputs, *node.outputs)
    return node.outputs[0].dtype in dtypes and all(0 not in x.shape for x in tensors)
