"""How GPUs are planned for."""

from __future__ import annotations

from treadle.graph import nodes as g
from treadle.graph.nodes import Graph, Node
from treadle.graph.projections import find_projections
from treadle.graph.quantized import Operands, narrow_products
from treadle.ir.dtypes import DType
from treadle.kernels.frame import Machine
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
from treadle.kernels.group import Group
from treadle.kernels.sorting import sort_whole_rows
from treadle.plan.late_checks import check_late
from treadle.plan.planning import Choice, Planning, has_template
from treadle.plan.reductions import divide_long_reductions
from treadle.plan.scans import divide_long_scans


def _choose_for_gpu(group: Group, machine: Machine) -> Choice | None:
    return products.choose(group, machine) or _gpu_rows_or_window(group.root)


def _gpu_rows_or_window(node: Node) -> Choice | None:
    """These take halves too."""
    if has_template(node, (DType.f32, DType.f16, DType.bf16)):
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


def _quantize_for_gpu(machine: Machine, graph: Graph) -> Graph:
    return narrow_products(graph, Operands(DType.i8), is_exact=machine.math == "strict")


def _project(machine: Machine, graph: Graph) -> Graph:
    """Rows that are not yet normalized might not fit in f16."""
    return find_projections(graph, takes_normalization=machine.precision != "f16")


def _divide(machine: Machine, graph: Graph) -> Graph:
    graph = divide_long_reductions(divide_deep_products(graph, machine.target))
    return divide_scatters(divide_long_scans(graph))


GPU = Planning(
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
    rows_keep_layout=lambda *_: True,
    stagger_bytes=0,
)
