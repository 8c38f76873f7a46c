"""How CPUs are planned for."""

from __future__ import annotations

from functools import partial

from treadle.graph import nodes as g
from treadle.graph.nodes import Graph
from treadle.graph.paging import divide_context
from treadle.graph.quantized import Operands, is_byte_product, narrow_products
from treadle.ir import index as ix
from treadle.ir.dtypes import DType
from treadle.kernels.cpu import (
    blas,
    chain,
    columns,
    conv,
    decoding,
    extremes,
    matmul,
    positions,
    relayout,
    rowwise,
    sorting,
    suppression,
    window,
    winograd,
)
from treadle.kernels.cpu import generic as cpu_generic
from treadle.kernels.cpu.attention import kernel as attention
from treadle.kernels.cpu.attention import spans
from treadle.kernels.cpu.blocks import matmul as block_matmul
from treadle.kernels.cpu.dots import integer_dot, paired_byte_dot
from treadle.kernels.cpu.halves import half_panels
from treadle.kernels.cpu.sliding import channels, pixels
from treadle.kernels.cpu.sparse import kernel as sparse
from treadle.kernels.cpu.sparse.choice import may_skip_zeros
from treadle.kernels.cpu.sparse.tile import STEP
from treadle.kernels.decoding import has_whole_blocks
from treadle.kernels.frame import Machine
from treadle.kernels.group import Chain, Group
from treadle.plan.decoders import find_cached_attentions
from treadle.plan.extremes import find_extremes
from treadle.plan.masks import add_spans, mask_formulas
from treadle.plan.planning import Choice, Planning, has_template
from treadle.plan.relayouts import add_relayouts
from treadle.plan.rows import across_rows
from treadle.plan.thin import respell_thin_products


def _choose_for_cpu(group: Group, machine: Machine) -> Choice | None:
    node, (result,) = group.root, group.root.outputs
    if isinstance(group, Chain):
        has_pool = any(map(window.is_pool, group.stages))
        return "pool_chain" if has_pool else "depthwise_chain", chain.build
    if isinstance(node.op, g.KeySpans):
        return "key_spans", spans.build
    if isinstance(node.op, g.Extremes):
        return "extremes", extremes.build
    if isinstance(node.op, g.TruePositions):
        return "true_positions", positions.build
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
        if is_turned and has_template(node, relayout.DTYPES):
            return "relayout", relayout.build
    if has_template(node) and block_matmul.suits(group, machine):
        return "matmul_blocks", block_matmul.build
    if machine.target.blas and blas.can_build(node):
        return "cblas", blas.build
    if isinstance(node.op, g.MatMul) and has_template(node, (DType.f32, DType.f64)):
        return "matmul", matmul.build
    if has_template(node):
        match node.op:
            case g.Attention():
                return "attention", attention.build
            case g.CachedAttention() if has_whole_blocks(node):
                return "cached_attention", decoding.build
            case g.Softmax() if columns.suits(node, group.minor[node.inputs[0]]):
                return "softmax_across_rows", columns.softmax
            case g.Softmax():
                return "softmax", rowwise.softmax
            case g.LogSoftmax():
                return "log_softmax", rowwise.log_softmax
            case g.Normalize():
                return "normalize", rowwise.normalize
            case g.Pool():
                return _window_for_cpu(group, machine)
            case g.Conv(shape) if not ix.symbols_of(*node.inputs[1].shape):
                return _window_for_cpu(group, machine) or _direct(group, machine, shape)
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


def _direct(group: Group, machine: Machine, shape: g.Window) -> Choice:
    name, count = "x".join(map(str, shape.taps)), ix.product(group.root.outputs[0].shape[2:])
    if may_skip_zeros(group, machine, count):
        # A shallower sum waits for its results' memory, which the register tile fetches better.
        is_deep = ix.at_most(2 * STEP, ix.product(group.root.inputs[1].shape[1:]))
        if machine.choices.pick("sparse", is_deep, (True, False)):
            return f"sparse_conv{name}", sparse.build
    return f"conv{name}", conv.build


def _quantize(machine: Machine, graph: Graph) -> Graph:
    target = machine.target
    dot = integer_dot(target)
    # Where the instruction takes fewer than four taps, a depthwise convolution is faster in f32.
    is_depthwise = window.is_depthwise if dot.group == 4 else None
    operands = Operands(
        dot.left, paired_byte_dot(target) is not None, is_depthwise, takes_volumes=True
    )
    return narrow_products(graph, operands, is_exact=machine.math == "strict")


CPU = Planning(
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
    rows_keep_layout=columns.suits,
    conv_keeps_layout=pixels.suits,
    recomputed=mask_formulas,
    joins_chains=True,
    removes_concats=True,
    overwrites=True,
)
