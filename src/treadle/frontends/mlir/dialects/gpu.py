"""The gpu dialect. A kernel is translated at each launch, for that launch's arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from treadle.frontends.mlir.dialects import memref
from treadle.frontends.mlir.dialects.cf import run_region
from treadle.frontends.mlir.families import LOWERINGS
from treadle.frontends.mlir.memrefs import Memref
from treadle.frontends.mlir.scalars import TRUE, combiner
from treadle.frontends.mlir.syntax import Operation
from treadle.frontends.mlir.translator import Item, Kernel, Translator, Vector, translates
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.index import MOST_ELEMENTS, Index, Shape
from treadle.ir.nodes import Expr

_AXES = "xyz"
#: Of the workgroups along an axis, as on a GPU, and of the threads in one.
_MOST = (1 << 31) - 1


@translates("gpu.launch")
def _launch(t: Translator, op: Operation, *operands: Item) -> None:
    run_kernel(t, op, *_sizes(t, op.segments(operands)), ())


@translates("gpu.launch_func")
def _launch_func(t: Translator, op: Operation, *operands: Item) -> None:
    function, groups = op.lookup("kernel"), op.segments(operands)
    if not function.regions or not function.regions[0]:
        raise t.error("its kernel has no body", "Define it in this file, as a gpu.func.")
    t.unit.launched.add(function)
    run_kernel(t, function, *_sizes(t, groups), groups[11])


def _sizes(t: Translator, groups: Sequence[Sequence[Any]]) -> tuple[Shape, Shape]:
    t.on_host()
    if groups[7]:
        raise t.error("clusters are not supported", "Launch plain workgroups.")
    sizes = tuple(ix.maximum(t.exact(t.index(size)), 0) for (size,) in groups[1:7])
    rooms = [_MOST - size for size in (*sizes, ix.product(sizes[3:]))]
    is_modest = t.unit.ranges.test([*rooms, MOST_ELEMENTS - ix.product(sizes[:3])])
    cause, remedy = "the launch is too large", f"Keep each size at most {_MOST}."
    if is_modest is ex.FALSE:
        raise t.error(cause, remedy)
    t.require(is_modest, f"{cause}. {remedy}")
    # This changes none, but shows that a thread's global id cannot overflow.
    sizes = tuple(x if t.unit.ranges.high(x) <= _MOST else ix.minimum(x, _MOST) for x in sizes)
    return sizes[:3], sizes[3:]


def run_kernel(
    t: Translator, op: Operation, grid: Shape, block: Shape, given: Sequence[Item]
) -> None:
    """A function takes what is `given`, and the body of a `gpu.launch` its ids and sizes."""
    is_inline = op.name == "gpu.launch"

    def body(kernel: Kernel) -> None:
        """The block's other arguments are the attributions."""
        arguments = [*kernel.block_ids, *kernel.thread_ids, *grid, *block] if is_inline else given
        shared, outer = op.attributes.get("workgroup_attributions", 0), t.operation
        t.operation = op
        buffers = [
            memref.in_device_memory(t, value, "shared" if n < shared else "private")
            for n, value in enumerate(op.body.arguments[len(arguments) :])
        ]
        run_region(t, op.regions[0], [*arguments, *buffers], [])
        t.operation = outer

    name = (t.function if is_inline else op)["sym_name"]
    LOWERINGS[t.unit.target.family].run_workgroups(t, name, grid, block, body)


_BY_AXIS: dict[str, Callable[[Kernel], Sequence[Index]]] = {
    "gpu.thread_id": lambda kernel: kernel.thread_ids,
    "gpu.block_id": lambda kernel: kernel.block_ids,
    "gpu.block_dim": lambda kernel: kernel.block,
    "gpu.grid_dim": lambda kernel: kernel.grid,
    "gpu.global_id": lambda kernel: [
        group * size + thread
        for group, size, thread in zip(
            kernel.block_ids, kernel.block, kernel.thread_ids, strict=True
        )
    ],
}
_OF_WAVES: dict[str, Callable[[Kernel], Index]] = {
    "gpu.lane_id": lambda kernel: kernel.thread % kernel.wave_size,
    "gpu.subgroup_id": lambda kernel: kernel.thread // kernel.wave_size,
    "gpu.subgroup_size": lambda kernel: kernel.wave_size,
    "gpu.num_subgroups": lambda kernel: ix.ceildiv(ix.product(kernel.block), kernel.wave_size),
}
DEVICE_ONLY = frozenset(
    {*_BY_AXIS, *_OF_WAVES, "gpu.barrier", "gpu.shuffle", "gpu.all_reduce", "gpu.subgroup_reduce"}
)


@translates(*_BY_AXIS)
def _by_axis(t: Translator, op: Operation) -> Index:
    return _BY_AXIS[op.name](t.in_kernel())[_AXES.index(op["dimension"])]


@translates(*_OF_WAVES)
def _of_waves(t: Translator, op: Operation) -> Index:
    return _OF_WAVES[op.name](t.in_kernel())


@translates("gpu.barrier")
def _barrier(t: Translator, op: Operation) -> None:
    t.in_kernel()
    t.b.barrier()


@translates("gpu.shuffle")
def _shuffle(t: Translator, op: Operation, value: Expr, amount: Expr, lanes: Expr) -> list[Expr]:
    """A wave is cut into runs of the given width, so that 32 means the same on every chip."""
    kernel, width = t.in_kernel(), ix.maximum(t.index(lanes, "width"), 1)
    if ix.at_most(kernel.wave_size + 1, width):
        cause = f"the shuffle is {width} wide, but a wave of {t.unit.target.name} has"
        raise t.error(f"{cause} {kernel.wave_size} lanes", "Use 32, or gpu.subgroup_size.")
    lane = kernel.thread % kernel.wave_size
    own, step = lane % width, t.index(amount, "offset")
    if op["mode"] == "xor":
        other = t.index(ex.apply("xor", own, step), "other")
    else:
        other = {"down": own + step, "up": own - step, "idx": step}[op["mode"]]
    exists = ex.less(kernel.thread - own + other, ix.product(kernel.block))
    is_in_wave = ex.less(lane - own + other, kernel.wave_size)
    is_valid = t.b.let(ex.both(ex.within(other, width), exists, is_in_wave) or TRUE, "is_valid")
    source = ex.select(is_valid, ex.as_expr(lane - own + other), lane)
    return [t.b.exchange(value, t.b.symbol(source, "lane", 0, kernel.wave_size - 1)), is_valid]


@translates("gpu.all_reduce")
def _all_reduce(t: Translator, op: Operation, value: Expr) -> Expr:
    """A tree in shared memory, in the same order on every target."""
    kernel, b, dtype = t.in_kernel(), t.b, value.type.dtype
    kernel.relies_on_capacity = True
    thread, threads = kernel.thread, ix.product(kernel.block)
    terms = kernel.allocations.allocate(dtype, [kernel.capacity], "terms", "shared")
    b.write(terms, [thread], value)
    b.barrier()
    for level in reversed(range((kernel.capacity - 1).bit_length())):
        distance = 1 << level
        with b.if_(ex.less(thread, ix.minimum(distance, threads - distance))):
            pair = [b.let(terms.load(at), "term") for at in (thread, thread + distance)]
            b.write(terms, [thread], _combine(t, op, *pair))
        b.barrier()
    total = b.let(terms.load(0), "total")
    # In a loop, the next pass must not store before everyone has read.
    b.barrier()
    return total


@translates("gpu.subgroup_reduce")
def _subgroup_reduce(t: Translator, op: Operation, value: Expr | Vector) -> Expr | Vector:
    """A tree towards the first lane of each cluster, from which the others then take the total."""
    if isinstance(value, Vector):
        return Vector.of(
            (_subgroup_reduce(t, op, x) for x in value.elements.flat), value.elements.shape
        )
    kernel, b = t.in_kernel(), t.b
    stride, lanes = op.attributes.get("cluster_stride", 1), kernel.wave_size
    size = op.attributes.get("cluster_size", lanes)
    if size * stride > lanes:
        cause = f"a cluster spans {size * stride} lanes, but a wave of {t.unit.target.name} has"
        raise t.error(f"{cause} {lanes}", "Use a smaller one.")
    lane = kernel.thread % lanes
    member = lane // stride % size
    for level in range((size - 1).bit_length()):
        distance = stride << level
        exists = ex.less(kernel.thread + distance, ix.product(kernel.block))
        is_member = ex.both(ex.less(member + (1 << level), size), exists)
        source = ex.select(is_member, ex.as_expr(lane + distance), lane)
        other = b.exchange(value, b.symbol(source, "lane", 0, lanes - 1))
        value = b.let(ex.select(is_member, _combine(t, op, value, other), value), "total")
    return b.exchange(value, b.symbol(lane - member * stride, "lane", 0, lanes - 1))


def _combine(t: Translator, op: Operation, left: Expr, right: Expr) -> Expr:
    if op.regions and op.regions[0]:
        combined: Expr = run_region(t, op.regions[0], [left, right], op.results)[0]
        return combined
    return combiner(op["op"])(left, right)


@translates("gpu.alloc")
def _alloc(t: Translator, op: Operation, *operands: Item) -> Memref:
    t.on_host()
    return memref.allocated(t, op.results[0], op.segments(operands)[1])


@translates("gpu.dealloc")
def _dealloc(t: Translator, op: Operation, *operands: Any) -> None:
    memref.dealloc(t, op, operands[-1])


@translates("gpu.memcpy")
def _memcpy(t: Translator, op: Operation, *operands: Any) -> None:
    memref.copy(t, op, operands[-1], operands[-2])


@translates("gpu.memset")
def _memset(t: Translator, op: Operation, *operands: Any) -> None:
    destination: Memref = operands[-2]
    with t.loops(destination.shape) as indices:
        t.store(destination, indices, operands[-1])


@translates("gpu.wait", "gpu.host_register", "gpu.host_unregister")
def _nothing(t: Translator, op: Operation, *operands: Item) -> None:
    """Every memref can be used on both sides."""
