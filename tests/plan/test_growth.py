"""A loop changes its state in place, wherever in its body that happens."""

from functools import partial

import numpy as np
import pytest

from tests.frontends.onnx.engines import onnx_runtime
from tests.frontends.onnx.texts import parse
from tests.support.graphs import artifact_of, check, normal, runners
from treadle.frontends.onnx.importer import import_model
from treadle.graph import ops
from treadle.graph.passes import optimize
from treadle.ir.dtypes import DType
from treadle.ir.pass_runner import Passes
from treadle.ir.sizes import roots_of
from treadle.plan import steps as s

#: Each makes the sequence `new` from `old`. `piece` is the first 0 to 3 columns of x.
BODIES = {
    "pieces of any size": "new = SequenceInsert(old, piece)",
    "after reading the last": """last = SequenceAt(old, back)  top = ReduceSum(last)
        made = Add(piece, top)  tame = Sin(made)  new = SequenceInsert(old, tame)""",
    "of one shape, and read": """last = SequenceAt(old, back)  made = Sin(last)
        new = SequenceInsert(old, made)""",
    "in a branch": """is_wide = Less(one, width)  new = If(is_wide) <
        then_branch = t () => (seq(float[]) u) { u = SequenceInsert(old, piece) },
        else_branch = e () => (seq(float[]) v) { v = Identity(old) }>""",
    "in an inner loop": """count = Squeeze(width)
        new = Loop(count, "", old) <body = inner (int64 j, bool go, seq(float[]) a)
            => (bool on, seq(float[]) z) {
            on = Identity(go)  first = SequenceAt(a, front)  top = ReduceSum(first)
            made = Mul(piece, top)  z = SequenceInsert(a, made) }>""",
}


def model_with(body):
    return parse(f"""(float[2, 3] x, int64 n) => (float[2, ?] y)
        <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] four = {{4}},
            int64 back = {{-1}}, int64 front = {{0}}> {{
        start = SequenceConstruct(x)
        s = Loop(n, "", start) <body = b (int64 i, bool c, seq(float[]) old)
            => (bool d, seq(float[]) new) {{
            d = Identity(c)  width = Mod(i, four)  piece = Slice(x, zero, width, one)  {body} }}>
        y = ConcatFromSequence<axis=1>(s) }}""")


def planned(proto, target):
    """What runs it, and its plan's first loop."""
    results = {}
    passes = Passes(watch=lambda name, result, _: results.update({name: result}))
    run = runners(artifact_of(optimize(import_model(proto), "default"), target, passes=passes))[-1]
    return run, next(step for step in results["plan"].body.steps if isinstance(step, s.Loop))


def agree(run, proto, **inputs):
    pairs = zip(run(inputs).values(), onnx_runtime(proto)(inputs).values(), strict=True)
    for actual, expected in pairs:
        np.testing.assert_allclose(actual, expected, atol=1e-4, strict=True)


def steps_in(body):
    for step in body.steps:
        yield step
        if isinstance(step, s.Loop):
            yield from steps_in(step.body)
        elif isinstance(step, s.If):
            yield from (*steps_in(step.then.body), *steps_in(step.otherwise.body))


@pytest.mark.parametrize(
    ("name", "target"), [*((name, "cpu") for name in BODIES), ("in a branch", "gfx906")]
)
def test_a_sequence_is_not_copied_in_each_step(name, target):
    proto = model_with(BODIES[name])
    run, loop = planned(proto, target)
    for n in (0, 1, 2, 23):
        agree(run, proto, x=normal(2, 3), n=np.array(n))
    steps = list(steps_in(loop.body))
    growing = {x for step in (loop, *steps) if isinstance(step, s.Loop) for x in step.varying}
    made = (step.block for step in steps if isinstance(step, s.Allocate | s.Copy))
    assert not any(roots_of(block.size) & growing for block in made)
    assert any(isinstance(step, s.Grow) for step in steps)


def random_changes(random, step, tensors, depth):
    """Some of these tensors, with others made from them, in any order. Each has rows of 3."""
    count, tensors = len(tensors), list(tensors)

    def pick():
        return tensors[random.integers(len(tensors))]

    def inside(values, own_step=step):
        return random_changes(np.random.default_rng(seeds.copy()), own_step, values, depth - 1)

    for _ in range(3):
        place, kind = random.integers(count), random.integers(6 if depth else 4)
        x, row = tensors[place], ops.elementwise("sin", ops.reduce(pick(), "max", [0]))
        seeds, pair = random.integers(1 << 30, size=1), [x, pick()]
        if kind == 0:
            x = ops.concat([x, row], 0)
        elif kind == 1:
            x = ops.scatter(x, ops.full((1,), 0, DType.i64), row, "add")
        elif kind == 2:
            x = pick()
        elif kind == 3:
            x = ops.add(x, row)
        elif kind == 4:
            x = ops.branch(ops.less(step, 2), partial(inside, pair), partial(list, pair))[0]
        else:
            x = ops.repeat(2, pair, lambda n, state: inside(state, n))[0]
        tensors.append(tensors[place])
        tensors[place] = x
    return tensors[:count]


@pytest.mark.parametrize(("seed", "target"), list(enumerate(["cpu"] * 7 + ["gfx906"])))
def test_any_changes_to_state_leave_what_is_still_read_whole(seed, target):
    def looped(x, y):
        def body(step, state):
            return random_changes(np.random.default_rng(seed), step, state, depth=2)

        return tuple(ops.repeat(x.shape[0] - 1, [x, ops.neg(y), y], body))

    check(looped, ("n", 3), (2, 3), sizes=[{"n": 1}, {"n": 5}], target=target)


@pytest.mark.parametrize("is_branched", [False, True])
def test_a_loop_fills_a_tensor_in_place(is_branched):
    write = "w = ScatterND(old, at, row)"
    if is_branched:
        write = """is_late = Less(one, i)  w = If(is_late) <
            then_branch = t () => (float[?, 2, 3] u) { u = ScatterND(old, at, row) },
            else_branch = e () => (float[?, 2, 3] v) { v = Identity(old) }>"""
    proto = parse(f"""(float[n, 2, 3] x, int64 trips) => (float[n, 2, 3] y)
        <int64[1] one = {{1}}, int64[1, 1] zero = {{0}}> {{
        y = Loop(trips, "", x) <body = b (int64 i, bool c, float[?, 2, 3] old)
            => (bool d, float[?, 2, 3] new) {{
            d = Identity(c)  at = Add(zero, i)  before = Sub(i, one)  last = Gather(old, before)
            row = Cos(last)  {write}  new = ScatterND<reduction="add">(w, zero, row) }}> }}""")
    run, loop = planned(proto, "cpu")
    for trips in (0, 1, 5):
        agree(run, proto, x=normal(5, 2, 3), trips=np.array(trips))
    made = [step.block for step in steps_in(loop.body) if isinstance(step, s.Allocate | s.Copy)]
    assert all(len(block.shape) < 3 or block.shape[0] == 1 for block in made)
