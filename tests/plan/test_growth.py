"""A loop adds to its state in place, wherever in its body that happens."""

import numpy as np
import pytest

from tests.frontends.onnx.engines import onnx_runtime
from tests.frontends.onnx.texts import parse
from tests.support.graphs import artifact_of, normal, runners
from treadle.frontends.onnx.importer import import_model
from treadle.graph.passes import optimize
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
    proto, plans = model_with(BODIES[name]), {}
    passes = Passes(watch=lambda name, result, _: plans.update({name: result}))
    run = runners(artifact_of(optimize(import_model(proto), "default"), target, passes=passes))[-1]
    for n in (0, 1, 2, 23):
        inputs = {"x": normal(2, 3), "n": np.array(n)}
        (actual,), (expected,) = run(inputs).values(), onnx_runtime(proto)(inputs).values()
        np.testing.assert_allclose(actual, expected, atol=1e-4, strict=True)

    loop = next(step for step in plans["plan"].body.steps if isinstance(step, s.Loop))
    steps = list(steps_in(loop.body))
    growing = {x for step in (loop, *steps) if isinstance(step, s.Loop) for x in step.varying}
    made = (step.block for step in steps if isinstance(step, s.Allocate | s.Copy))
    assert not any(roots_of(block.size) & growing for block in made)
    assert any(isinstance(step, s.Grow) for step in steps)


def test_state_that_is_still_read_or_changes_places_stays_whole():
    proto = parse(
        """(float[1, 2] x, int64 n) => (float[?, 2] p, float[?, 2] q, float[?, 2] r) {
        p, q, r = Loop(n, "", x, x, x) <body = b (int64 i, bool c, float[?, 2] a, float[?, 2] b,
            float[?, 2] unread) => (bool d, float[?, 2] e, float[?, 2] f, float[?, 2] g) {
            d = Identity(c)  top = ReduceMean<axes=[0]>(a)  row = Cos(top)
            f = Concat<axis=0>(a, row)  g = Concat<axis=0>(a, b, a)  e = Identity(b) }> }""",
        13,
    )
    run = runners(artifact_of(import_model(proto), "cpu"))[0]
    for n in (0, 1, 6):
        inputs = {"x": normal(1, 2), "n": np.array(n)}
        pairs = zip(run(inputs).values(), onnx_runtime(proto)(inputs).values(), strict=True)
        for actual, expected in pairs:
            np.testing.assert_allclose(actual, expected, atol=1e-5, strict=True)
