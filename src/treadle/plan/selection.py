"""Chooses the template for each group, and builds equal groups once."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from treadle.graph import nodes as g
from treadle.graph.nodes import Node, Value
from treadle.graph.quantized import is_byte_product, weight_range
from treadle.ir import index as ix
from treadle.ir.dtypes import DType
from treadle.ir.index import Index
from treadle.ir.nodes import Function
from treadle.ir.sizes import spelled
from treadle.kernels import generic
from treadle.kernels.choices import Tuning
from treadle.kernels.cpu import (
    attention,
    blas,
    chain,
    conv,
    matmul,
    relayout,
    rowwise,
    window,
    winograd,
)
from treadle.kernels.frame import Frame, Machine
from treadle.kernels.gpu import generic as gpu_generic
from treadle.kernels.gpu import products
from treadle.kernels.gpu import rowwise as gpu_rowwise
from treadle.kernels.gpu import window as gpu_window
from treadle.kernels.group import Chain, Group, Kernel, constant_of
from treadle.kernels.ve import attention as ve_attention
from treadle.kernels.ve import linear as ve_linear
from treadle.kernels.ve import rowwise as ve_rowwise
from treadle.plan.layout import row_major
from treadle.targets.target import Target

#: The name of a kernel, and the template that builds it.
Choice: TypeAlias = tuple[str, Callable[[Frame], None]]


def has_template(node: Node) -> bool:
    """Templates are for f32 tensors that are not known to be empty."""
    tensors = (*node.inputs, *node.outputs)
    return node.outputs[0].dtype is DType.f32 and all(0 not in x.shape for x in tensors)


def can_keep_whole(node: Node, machine: Machine) -> bool:
    """Whether a softmax, a normalization or an attention has a template. No other kernel can."""
    minor = {value: row_major(value.shape) for value in (*node.inputs, *node.outputs)}
    alone = Group(node, (), (), node.inputs, node.outputs, minor)
    choose, _ = _family(machine.target)
    return choose(alone, machine) is not None


class Kernels:
    """The kernels of one model."""

    def __init__(self, machine: Machine, tuning: Tuning) -> None:
        self._machine, self._tuning = machine, tuning
        self._built: dict[Hashable, Kernel] = {}

    def kernel_for(self, group: Group) -> Kernel:
        signature = _signature(group)
        if signature not in self._built:
            description = _describe(group)
            machine = replace(self._machine, choices=self._tuning.choices_for(description))
            kind, template = _choose(group, machine)
            frame, name = Frame(group, machine), f"{kind}_{len(self._built)}"
            try:
                template(frame)
            except Exception as error:
                error.add_note(f"while building {name} (from {', '.join(group.sources)})")
                raise
            self._built[signature], self._tuning.description_of[name] = (
                frame.finish(name),
                description,
            )
        return self._built[signature]

    def functions(self) -> list[Function]:
        kernels = self._built.values()
        shared = {callee.name: callee for kernel in kernels for callee in kernel.callees}
        return [*(kernel.function for kernel in kernels), *shared.values()]


def _choose(group: Group, machine: Machine) -> Choice:
    choose, build_any = _family(machine.target)
    name = f"generic_{type(group.root.op).__name__.lower()}"
    return choose(group, machine) or (name, build_any)


def _family(
    target: Target,
) -> tuple[Callable[[Group, Machine], Choice | None], Callable[[Frame], None]]:
    """How a kind of machine chooses among its templates, and what builds any other group."""
    if target.gpu:
        return _choose_for_gpu, gpu_generic.build
    return _choose_for_cpu if target.takes_cpu_templates else _choose_for_ve, generic.build


def _choose_for_gpu(group: Group, machine: Machine) -> Choice | None:
    if product := products.choose(group, machine):
        return product
    if has_template(group.root):
        match group.root.op:
            case g.Softmax():
                return "softmax", gpu_rowwise.softmax
            case g.Normalize():
                return "normalize", gpu_rowwise.normalize
            case g.Pool() if gpu_window.suits(group.root):
                return "pool", gpu_window.build
            case g.Conv() if gpu_window.suits(group.root):
                return "depthwise", gpu_window.build
    return None


def _choose_for_ve(group: Group, machine: Machine) -> Choice | None:
    """Pools and depthwise convolutions are generic kernels, with vectors along the channels."""
    node = group.root
    if machine.target.blas and blas.can_build(node):
        return "cblas", blas.build
    if has_template(node):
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
    if is_byte_product(node):
        if isinstance(node.op, g.MatMul):
            return "matmul_i8", matmul.build
        return _winograd(group, machine, "_i8") or ("conv_i8", conv.build)
    if machine.target.blas and blas.can_build(node):
        return "cblas", blas.build
    if has_template(node):
        is_image = len(result.shape) == 4
        match node.op:
            case g.MatMul():
                return "matmul", matmul.build
            case g.Attention():
                return "attention", attention.build
            case g.Concat() if len(node.inputs) == 1:
                if group.minor[node.inputs[0]] != group.minor[result]:
                    return "relayout", relayout.build
            case g.Softmax():
                return "softmax", rowwise.softmax
            case g.Normalize():
                return "normalize", rowwise.normalize
            case g.Pool() if window.is_pool(group):
                return "pool", window.build
            case g.Conv(shape) if is_image and not ix.symbols_of(*node.inputs[1].shape):
                if window.is_depthwise(node):
                    return "depthwise", window.build
                direct = f"conv{shape.taps[0]}x{shape.taps[1]}", conv.build
                return _winograd(group, machine) or direct
    return None


def _winograd(group: Group, machine: Machine, suffix: str = "") -> Choice | None:
    if "winograd" in machine.disabled or not (patch := winograd.choose_patch(group, machine)):
        return None
    return f"winograd{patch}{suffix}", partial(winograd.build, patch=patch)


def _describe(group: Group) -> str:
    """What a kernel's best choices depend on. Tuning records name kernels so, across releases."""

    def stage(node: Node) -> str:
        shapes = (f"{x.dtype}[{','.join(map(spelled, x.shape))}]" for x in node.inputs)
        text = f"{type(node.op).__name__} {' '.join(shapes)}"
        if isinstance(node.op, g.Conv | g.Pool):
            window = node.op.window
            text += f" taps{list(window.taps)} strides{list(window.strides)}".replace(", ", ",")
        return text

    stages = group.stages if isinstance(group, Chain) else (group,)
    return " + ".join(stage(each.root) for each in stages)


def _signature(group: Group) -> Hashable:
    """Everything that a kernel's code depends on."""
    numbers: dict[Value, int] = {}

    def describe(value: Value) -> Hashable:
        number = numbers.setdefault(value, len(numbers))
        layout = group.minor[value], group.wholes.get(value)
        return number, value.dtype, value.shape, layout, constant_of(value) is None

    def operator(node: Node) -> Hashable:
        return node.op.array.tobytes() if isinstance(node.op, g.Constant) else node.op

    nodes = tuple((operator(n), *map(describe, (*n.inputs, *n.outputs))) for n in group.nodes)
    counts, tensors = (len(group.inlined), len(group.inputs)), tuple(map(describe, group.tensors))
    return nodes, counts, tensors, weight_range(group.root)


def count_flops(group: Group) -> Index:
    """By the operators' definitions, so Winograd can seem to pass the machine's peak."""
    return ix.total(map(_flops, group.nodes))


def _flops(node: Node) -> Index:
    (result,) = node.outputs
    is_arithmetic = result.dtype.is_float or isinstance(node.op, g.MatMul | g.Conv)
    elements = ix.product(result.shape) if is_arithmetic else 0
    match node.op:
        case g.MatMul():
            return 2 * elements * node.inputs[0].shape[-1]
        case g.Conv():
            return 2 * elements * ix.product(node.inputs[1].shape[1:])
        case g.Attention():
            q, _, v, *_ = node.inputs
            return 2 * (ix.product(q.shape) + elements) * v.shape[-2]
        case g.Pool(_, shape):
            return elements * ix.product(shape.taps)
        case g.Reduce() if result.dtype.is_float:
            return ix.product(node.inputs[0].shape)
        case g.Softmax() | g.Normalize():
            return 5 * elements
        case g.Elementwise() | g.Scan():
            return elements
    return 0
