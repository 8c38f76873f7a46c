"""Random schedules of programs with awkward sizes, checked against NumPy.

python -m tests.schedule.random_schedules FIRST_SEED COUNT [gpu]
"""

import collections
import functools
import random
import sys

import numpy as np

from tests.support.processors import native_levels
from tests.support.schedules import gemm_intrin, quick_build, whole_numbers
from treadle import ScheduleError, te
from treadle.ir import index as ix

SIZES = 1, 2, 3, 5, 7, 8, 11, 13, 17, 19
FACTORS = 1, 2, 2, 3, 3, 4, 4, 5, 8, 16
THREADS = "blockIdx.x", "threadIdx.x", "vthread"
GPUS = "gfx906", "gfx1100", "sm_80"
GRID = *(f"{level}Idx.{x}" for level in ("block", "thread", "thread") for x in "xyz"), "vthread"
#: Elements on both sides of every array, which must be neither used nor changed.
FENCE = 64


def matmul(size):
    m, n, depth = size(), size(), size()
    A, B = te.placeholder((m, depth), name="A"), te.placeholder((depth, n), name="B")
    k = te.reduce_axis((0, depth), "k")
    C = te.compute((m, n), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), "matmul")
    D = te.compute((m, n), lambda i, j: te.max(C[i, j], -3.0) + A[i, 0], "D")
    return [A, B], D, lambda a, b: np.maximum(a @ b, -3) + a[:, :1]


def convolution(size):
    h, w, channels = size(), size(), size(3)
    stride = size(2, fixed=True)
    X, W = te.placeholder((h, w, channels), name="X"), te.placeholder((3, 2, channels), name="W")

    def pad(y, x, c):
        return te.if_then_else(te.all(y >= 1, y <= h, x >= 1), X[y - 1, x - 1, c], 0.0)

    P = te.compute((h + 2, w + 1, channels), pad, "P")
    r, q, c = (te.reduce_axis((0, n), name) for n, name in zip(W.shape, "rqc", strict=True))
    Y = te.compute(
        ((h - 1) // stride + 1, w),
        lambda y, x: te.sum(P[y * stride + r, x + q, c] * W[r, q, c], axis=[r, q, c]),
        "Y",
    )

    def reference(x, weights):
        padded = np.pad(x, [(1, 1), (1, 0), (0, 0)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 2), axis=(0, 1))
        return np.einsum("yxcrq,rqc->yx", windows[::stride], weights)

    return [X, W], Y, reference


def stencil(size):
    """Its first stage has two consumers, and its last reads backwards and through // and %."""
    h, w = size(), size()
    X = te.placeholder((h + 2, w + 2), name="X")
    S = te.compute(X.shape, lambda y, x: X[y, x] * 2 + x, "S")
    H = te.compute((h + 2, w), lambda y, x: S[y, x] + S[y, x + 2], "H")
    V = te.compute((h, w), lambda y, x: H[y, x] - H[y + 2, x] + S[y + 1, x + 1], "V")
    Z = te.compute((h, w), lambda y, x: V[h - 1 - y, x // 2] * (x % 3) + V[y, x // 4], "Z")

    def reference(x):
        s = x * 2 + np.arange(x.shape[1])
        across = s[:, :-2] + s[:, 2:]
        v, n = across[:-2] - across[2:] + s[1:-1, 1:-1], np.arange(x.shape[1] - 2)
        return v[::-1, n // 2] * (n % 3) + v[:, n // 4]

    return [X], Z, reference


def reduction(size):
    """Every term of its maximum is negative, unlike an idle lane; its sum is triangular."""
    m, n, depth = size(), size(), size(5)
    X = te.placeholder((m, n, depth), name="X")
    T = te.compute(X.shape, lambda i, j, k: X[i, j, k] - 9, "T")
    k, r = te.reduce_axis((0, depth), "k"), te.reduce_axis((0, n), "r")
    M = te.compute((m,), lambda i: te.max(T[i, r, k], axis=[r, k]), "M")

    def prefix(i, j):
        before = te.reduce_axis((0, j + 1), "before")
        return te.sum(T[i, before, 0] - M[i], axis=before, where=X[i, before, 0] < 3)

    def reference(x):
        terms = x[..., 0] - x.max(axis=(1, 2))[:, None]
        return np.cumsum(terms * (x[..., 0] < 3), axis=1)

    return [X], te.compute((m, n), prefix, "R"), reference


def add_stages(rng, s):
    for _ in range(rng.randrange(3)):
        stage = rng.choice([each for each in s.stages if isinstance(each.op, te.ComputeOp)])
        tensor, scope = stage.tensors[0], rng.choice(["local", "shared", "global"])
        step = rng.choice(["read", "write", "factor"])
        if step == "read":
            s.cache_read(rng.choice(stage.op.input_tensors), scope, [tensor])
            continue
        for _ in range(rng.randrange(3)):
            change_loops(rng, stage)
        reduced = [axis for axis in stage.leaf_iter_vars if axis.is_reduction]
        if step == "factor" and reduced:
            s.rfactor(tensor, rng.choice(reduced), rng.randint(0, tensor.ndim))
        else:
            s.cache_write(tensor, scope)


def change_loops(rng, stage):
    loops, step = stage.leaf_iter_vars, rng.choice(["split", "split", "nparts", "fuse", "reorder"])
    if step == "reorder":
        stage.reorder(*rng.sample(loops, len(loops)))
    elif step == "fuse":
        first = rng.randrange(len(loops))
        if len({axis.is_reduction for axis in loops[first : first + 2]}) == 1:
            stage.fuse(*loops[first : first + 2])
    else:
        stage.split(
            rng.choice(loops), **{"factor" if step == "split" else step: rng.choice(FACTORS)}
        )


def tensorize(rng, stage):
    extents = [rng.randint(1, 4) for _ in range(3)]
    outer, inner = zip(*map(stage.split, stage.leaf_iter_vars, extents), strict=True)
    inner = rng.sample(inner, 3)
    stage.reorder(*rng.sample(outer, 3), *inner)
    stage.tensorize(inner[0], gemm_intrin(*extents))


def bind_loops(rng, stage):
    """Mostly as a GPU allows: each axis once, no reduction over blocks, and threads few."""
    tags = set()
    for axis in stage.leaf_iter_vars[: 3 if stage.intrinsic else None]:
        tag, extent = rng.choice([*GRID, "vthread"]), axis.dom.extent
        is_small = isinstance(extent, int) and extent <= (8 if tags else 19)
        fits = not axis.is_reduction if tag.startswith("block") else is_small
        is_split = stage.intrinsic and axis.is_reduction
        if fits and not is_split and tag not in tags and rng.random() < 0.7:
            stage.bind(axis, te.thread_axis(tag))
            tags |= {tag} - {"vthread"}
    if not stage.is_output and rng.random() < 0.5:
        stage.set_scope(rng.choice(["shared", "shared", "local"]))
    if rng.random() < 0.4:
        stage.double_buffer()


def mark_loops(rng, stage, on_gpu):
    loops, copies = stage.leaf_iter_vars, 1
    for axis in (each for each in loops if each not in stage.marks):
        step, extent = rng.random(), axis.dom.extent
        if not axis.is_reduction and step < (0.5 if axis is loops[-1] else 0.04):
            stage.vectorize(axis)
        elif not axis.is_reduction and step < 0.2:
            stage.parallel(axis)
        elif 0.5 < step < 0.7 and isinstance(extent, int) and copies * extent <= 6:
            stage.unroll(axis)
            copies *= extent
        elif step > 0.94 and not on_gpu:
            stage.bind(axis, te.thread_axis(rng.choice(THREADS)))
        elif step > 0.91:
            stage.prefetch(rng.choice(stage.op.input_tensors), axis, 1)


def place(rng, s, stage):
    readers = [each for each in s.stages if stage.tensors[0] in each.op.input_tensors]
    step, parent = rng.random(), readers[-1]
    if step < 0.2 and not stage.op.reduce_axis:
        stage.compute_inline()
    elif step < 0.75 and (len(readers) == 1 or step < 0.45):
        if parent.attachment and rng.random() < 0.3:
            stage.compute_at(parent.attachment.what, parent.attachment.axis)
        elif not parent.inlined_by:
            loops = parent.leaf_iter_vars
            stage.compute_at(
                parent, rng.choice(loops[:3] if parent.intrinsic else loops[:-1] or loops)
            )
    if rng.random() < 0.1:
        stage.storage_align(rng.choice(stage.op.axis), 8, 3)


def random_schedule(rng, result, on_gpu):
    s = te.create_schedule(result.op)
    add_stages(rng, s)
    for stage in reversed([each for each in s.stages if isinstance(each.op, te.ComputeOp)]):
        is_matmul = stage.name == "matmul" and len(stage.op.input_tensors) == 2
        if is_matmul and len(stage.leaf_iter_vars) == 3 and rng.random() < 0.5:
            tensorize(rng, stage)
        else:
            for _ in range(rng.randrange(5)):
                change_loops(rng, stage)
        if on_gpu and rng.random() < 0.8:
            bind_loops(rng, stage)
        if not stage.intrinsic:
            mark_loops(rng, stage, on_gpu)
        if not stage.is_output:
            place(rng, s, stage)
    return s


def fenced(array):
    memory = np.full(array.size + 2 * FENCE, np.nan, np.float32)
    memory[FENCE:-FENCE] = array.ravel()
    return memory, memory[FENCE:-FENCE].reshape(array.shape)


def check(seed, on_gpu=False):
    """Whether the schedule was accepted. Fails if it was, and changed the result."""
    rng = random.Random(seed)
    is_symbolic, values = rng.random() < 0.25, {}

    def size(most=SIZES[-1], fixed=False):
        value = rng.choice([each for each in SIZES if each <= most])
        if fixed or not is_symbolic or rng.random() < 0.3:
            return value
        values[variable := te.size_var(f"n{len(values)}")] = value
        return variable

    inputs, result, reference = (matmul, convolution, stencil, reduction)[seed % 4](size)
    try:
        s = random_schedule(rng, result, on_gpu)
        target = rng.choice(GPUS if on_gpu else native_levels())
        f = quick_build(s, [*values, *inputs, result], target)
    except ScheduleError:
        return False
    known = {variable.index: value for variable, value in values.items()}
    arrays = [whole_numbers(*(ix.evaluate(n, known) for n in x.extents), seed=seed) for x in inputs]
    expected = reference(*arrays)
    memory, found = fenced(np.full(expected.shape, np.nan))
    f(*values.values(), *(fenced(each)[1] for each in arrays), found)
    np.testing.assert_array_equal(memory, fenced(expected)[0], f"seed {seed}")
    return True


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:3])
    run = functools.partial(check, on_gpu=sys.argv[3:] == ["gpu"])
    outcomes = collections.Counter(map(run, range(first, first + count)))
    print(f"{outcomes[True]} accepted and right, {outcomes[False]} refused")
