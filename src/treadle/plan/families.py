"""How each family of targets is planned for: its templates, its graph passes and its choices."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import field
from functools import partial
from typing import TypeAlias

from treadle.frozen import frozen
from treadle.graph import nodes as g
from treadle.graph.nodes import Graph, Node, Value
from treadle.graph.paging import divide_context
from treadle.graph.projections import find_projections
from treadle.graph.quantized import Operands, is_byte_product, narrow_products
from treadle.ir import abi
from treadle.ir import index as ix
from treadle.ir.dtypes import DType
from treadle.kernels import generic
from treadle.kernels.cpu import (
    attention,
    blas,
    chain,
    conv,
    decoding,
    extremes,
    matmul,
    relayout,
    rowwise,
    sorting,
    spans,
    suppression,
    window,
    winograd,
)
from treadle.kernels.cpu import generic as cpu_generic
from treadle.kernels.cpu.blocks import matmul as block_matmul
from treadle.kernels.cpu.dots import integer_dot, paired_byte_dot
from treadle.kernels.cpu.halves import half_panels
from treadle.kernels.cpu.sliding import channels, pixels
from treadle.kernels.decoding import has_whole_blocks
from treadle.kernels.frame import ChooseLayout, Frame, Machine
from treadle.kernels.gpu import blocks as gpu_blocks
from treadle.kernels.gpu import decoding as gpu_decoding
from treadle.kernels.gpu import generic as gpu_generic
from treadle.kernels.gpu import matmul as gpu_matmul
from treadle.kernels.gpu import products
from treadle.kernels.gpu import rowwise as gpu_rowwise
from treadle.kernels.gpu import window as gpu_window
from treadle.kernels.gpu.blocks.layout import Panels
from treadle.kernels.gpu.deep import divide_deep_products
from treadle.kernels.gpu.scatter import divide_scatters
from treadle.kernels.gpu.sorting import divide_sorts
from treadle.kernels.group import Chain, Group
from treadle.kernels.sorting import sort_whole_rows
from treadle.kernels.ve import attention as ve_attention
from treadle.kernels.ve import linear as ve_linear
from treadle.kernels.ve import rowwise as ve_rowwise
from treadle.plan.decoders import find_cached_attentions
from treadle.plan.extremes import find_extremes
from treadle.plan.late_checks import check_late
from treadle.plan.layout import KeepsLayout
from treadle.plan.masks import add_spans, mask_formulas
from treadle.plan.reductions import divide_long_reductions
from treadle.plan.relayouts import add_relayouts
from treadle.plan.rows import across_rows
from treadle.plan.scans import divide_long_scans
from treadle.plan.thin import respell_thin_products
from treadle.targets import families
from treadle.targets.target import Target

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
    #: Whether a softmax, a normalization or a scan stores its result in its operand's layout.
    rows_keep_layout: bool = False
    #: Picks the convolutions that do so too, given their input's contiguous axis.
    conv_keeps_layout: KeepsLayout | None = None
    #: Finds the values that are made again wherever they are read, however often that is.
    recomputed: Callable[[Graph], Collection[Value]] = lambda _: ()
    joins_chains: bool = False
    removes_concats: bool = False
    #: Between slots, so that equal tensors do not fall on the same cache sets.
    stagger_bytes: int = 5 * abi.ALIGNMENT
    #: What plans code without vectors, if these templates cannot.
    scalar: Planning | None = None


def planning_for(target: Target) -> Planning:
    planning = _PLANNINGS[target.family]
    return planning.scalar if planning.scalar and target.most_lanes == 1 else planning


def _has_template(node: Node, dtypes: Collection[DType] = (DType.f32,)) -> bool:
    """Templates are for tensors that are not known to be empty."""
    tensors = (*node.inputs, *node.outputs)
    return node.outputs[0].dtype in dtypes and all(0 not in x.shape for x in tensors)


def _choose_for_gpu(group: Group, machine: Machine) -> Choice | None:
    return products.choose(group, machine) or _gpu_rows_or_window(group.root)


def _gpu_rows_or_window(node: Node) -> Choice | None:
    """These take halves too."""
    if _has_template(node, (DType.f32, DType.f16, DType.bf16)):
        match node.op:
            case g.Softmax():
                return "softmax", gpu_rowwise.softmax
            case g.Normalize():
                return "normalize", gpu_rowwise.normalize
            case g.Pool() if gpu_window.suits(node):
                return "pool", gpu_window.build
            case g.Conv() if gpu_window.suits(node):
                return "depthwise", gpu_window.build
    return None


def _choose_for_ve(group: Group, machine: Machine) -> Choice | None:
    """Pools and depthwise convolutions are generic kernels, with vectors along the channels."""
    node = group.root
    if machine.target.blas and blas.can_build(node):
        return "cblas", blas.build
    if _has_template(node):
        match node.op:
            case g.MatMul():
                return "matmul", ve_linear.matmul
            case g.Conv(_, groups) if groups == 1 or node.inputs[1].shape[1] != 1:
                return "conv", ve_linear.conv
            case g.Attention() if ve_attention.suits(node):
                return "attention", ve_attention.build
            case g.Softmax():
                return "softmax", ve_rowwise.softmax
            case g.Normalize():
                return "normalize", ve_rowwise.normalize
    return None


def _choose_for_cpu(group: Group, machine: Machine) -> Choice | None:
    node, (result,) = group.root, group.root.outputs
    if isinstance(group, Chain):
        has_pool = any(map(window.is_pool, group.stages))
        return "pool_chain" if has_pool else "depthwise_chain", chain.build
    if isinstance(node.op, g.KeySpans):
        return "key_spans", spans.build
    if isinstance(node.op, g.Extremes):
        return "extremes", extremes.build
    if isinstance(node.op, g.Sort):
        return "sort", sorting.build
    if isinstance(node.op, g.Suppress) and node.inputs[0].dtype is DType.f32:
        return "suppress", suppression.build
    if is_byte_product(node):
        if isinstance(node.op, g.MatMul):
            return "matmul_i8", matmul.build
        name, template = _window_for_cpu(group, machine) or ("conv", conv.build)
        return f"{name}_i8", template
    if isinstance(node.op, g.Concat) and len(node.inputs) == 1:
        is_turned = group.minor[node.inputs[0]] != group.minor[result]
        if is_turned and _has_template(node, relayout.DTYPES):
            return "relayout", relayout.build
    if _has_template(node) and block_matmul.suits(group, machine):
        return "matmul_blocks", block_matmul.build
    if machine.target.blas and blas.can_build(node):
        return "cblas", blas.build
    if isinstance(node.op, g.MatMul) and _has_template(node, (DType.f32, DType.f64)):
        return "matmul", matmul.build
    if _has_template(node):
        match node.op:
            case g.Attention():
                return "attention", attention.build
            case g.CachedAttention() if has_whole_blocks(node):
                return "cached_attention", decoding.build
            case g.Softmax():
                return "softmax", rowwise.softmax
            case g.LogSoftmax():
                return "log_softmax", rowwise.log_softmax
            case g.Normalize():
                return "normalize", rowwise.normalize
            case g.Pool():
                return _window_for_cpu(group, machine)
            case g.Conv(shape) if not ix.symbols_of(*node.inputs[1].shape):
                direct = f"conv{'x'.join(map(str, shape.taps))}", conv.build
                return _window_for_cpu(group, machine) or direct
    return None


def _window_for_cpu(group: Group, machine: Machine) -> Choice | None:
    """For a pool, or for a convolution that is better not computed as one plain product."""
    node, is_pool = group.root, isinstance(group.root.op, g.Pool)
    kind = "pool" if is_pool else "conv"
    if pixels.suits(node, group.minor[node.inputs[0]]):
        return f"{kind}_across_pixels", pixels.build
    may_transform = not is_pool and "winograd" not in machine.disabled
    if may_transform and (patch := winograd.choose_patch(group, machine)):
        return f"winograd{patch}", partial(winograd.build, patch=patch)
    can_slide = channels.suits(group, machine)
    if chain.is_window(group) and (window.is_small(node) or not can_slide):
        return "pool" if is_pool else "depthwise", window.build
    return (f"{kind}_across_channels", channels.build) if can_slide else None


def _quantize(machine: Machine, graph: Graph) -> Graph:
    target = machine.target
    dot = integer_dot(target)
    # Where the instruction takes fewer than four taps, a depthwise convolution is faster in f32.
    is_depthwise = window.is_depthwise if dot.group == 4 else None
    operands = Operands(
        dot.left, paired_byte_dot(target) is not None, is_depthwise, takes_volumes=True
    )
    return narrow_products(graph, operands, is_exact=machine.math == "strict")


def _quantize_for_gpu(machine: Machine, graph: Graph) -> Graph:
    return narrow_products(graph, Operands(DType.i8), is_exact=machine.math == "strict")


def _project(machine: Machine, graph: Graph) -> Graph:
    """Rows that are not yet normalized might not fit in f16."""
    return find_projections(graph, takes_normalization=machine.precision != "f16")


def _divide(machine: Machine, graph: Graph) -> Graph:
    graph = divide_long_reductions(divide_deep_products(graph, machine.target))
    return divide_scatters(divide_long_scans(graph))


_CPU = Planning(
    _choose_for_cpu,
    cpu_generic.build,
    matmul.build,
    block_layout=lambda *matrix: half_panels(*matrix) or block_matmul.choose_layout(*matrix),
    passes={
        "decoders": lambda machine, graph: (
            graph if machine.math == "strict" else find_cached_attentions(graph)
        ),
        "masks": lambda machine, graph: graph if machine.math == "strict" else add_spans(graph),
        "quantize": _quantize,
        "thin": lambda machine, graph: (
            graph if machine.target.blas else respell_thin_products(graph)
        ),
        "divide": lambda _, graph: divide_context(find_extremes(graph), decoding.parts_of),
        "rows": lambda machine, graph: across_rows(graph, machine.math),
        "relayout": lambda _, graph: add_relayouts(graph),
    },
    conv_keeps_layout=pixels.suits,
    recomputed=mask_formulas,
    joins_chains=True,
    removes_concats=True,
)
_GPU = Planning(
    _choose_for_gpu,
    gpu_generic.build,
    gpu_matmul.build,
    matmul_dtypes=[dtype for dtype in DType if dtype.is_float],
    widens_itself=lambda node: products.suits(node) or bool(_gpu_rows_or_window(node)),
    passes={
        "quantize": _quantize_for_gpu,
        "divide": _divide,
        "sort": lambda _, graph: divide_sorts(sort_whole_rows(graph)),
        "late-checks": lambda _, graph: check_late(graph),
        "project": _project,
    },
    several=lambda group: gpu_blocks.kernels_for(group) or gpu_decoding.kernels_for(group),
    block_layout=lambda _, form, shape: Panels(form, shape),
    # Threads that read side by side then write side by side.
    rows_keep_layout=True,
    stagger_bytes=0,
)
_PLANNINGS = {
    families.CPU: _CPU,
    families.AMD: _GPU,
    families.NVIDIA: _GPU,
    families.VECTOR_ENGINE: Planning(
        _choose_for_ve,
        generic.build,
        ve_linear.matmul,
        passes={"sort": lambda _, graph: sort_whole_rows(graph)},
        scalar=_CPU,
    ),
}
