"""Each refusal gives this file and a line in it, the cause and the remedy."""

import re

import pytest

import treadle
from tests.support.schedules import matmul
from treadle import ScheduleError, te


class Product:
    def __init__(self):
        self.s, self.A, self.B, self.C = matmul(8, 8, 8)
        self.c, (self.i, self.j), (self.k,) = self.s[self.C], self.C.op.axis, self.C.op.reduce_axis

    def cache(self):
        return self.s[self.s.cache_read(self.A, "local", [self.C])]


def refused(message, steps):
    with pytest.raises(ScheduleError, match=message) as caught:
        steps()
    assert re.fullmatch(r"cannot .* \(test_refusals.py:\d+\)\n  .+\n  .+", str(caught.value))


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (lambda p: p.c.parallel(p.k), "s.rfactor"),
        (lambda p: p.c.vectorize(p.c.split(p.k, 2)[1]), "s.rfactor"),
        (
            lambda p: (p.c.split(p.i, 2), p.c.unroll(p.i)),
            "stale: it was split into i.outer, i.inner",
        ),
        (lambda p: (p.c.fuse(p.i, p.j), p.c.reorder(p.j, p.k)), "stale: it was fused"),
        (lambda p: p.c.split(p.cache().op.axis[0], 2), "belongs to another stage"),
        (lambda p: (p.cache().compute_at(p.c, p.j), p.c.split(p.j, 2)), "stale"),
        (
            lambda p: p.s[p.s.cache_write(p.C, "local")].compute_at(p.c, p.k),
            "cache_write or rfactor",
        ),
        (lambda p: p.c.split(p.i, 0), "positive"),
        (lambda p: p.c.split(p.i), "either a factor or nparts"),
        (lambda p: p.c.fuse(p.i, p.k), "not adjacent"),
        (lambda p: p.c.fuse(p.j, p.k), "Only some of them are reduced"),
        (lambda p: p.c.reorder(p.i, p.i), "named twice"),
        (lambda p: (p.c.unroll(p.i), p.c.split(p.i, 2)), "given to unroll"),
        (lambda p: p.c.compute_inline(), "It is a reduction"),
        (lambda p: p.c.compute_at(c := p.cache(), c.op.axis[0]), "It is a result"),
        (lambda p: (p.cache().compute_at(p.c, p.k), p.c.vectorize(p.j)), "j is vectorized"),
        (lambda p: p.s.rfactor(p.C, p.i), "not a reduction axis"),
        (lambda p: p.s.cache_read(p.C, "local", [p.C]), "does not read it"),
        (lambda p: p.s.cache_write(p.C, "texture"), "no scope"),
        (lambda p: p.s[te.placeholder((1,))], "not part of this schedule"),
        (lambda p: p.c.pragma(p.i, "debug_skip_region"), "no such pragma"),
        (lambda p: p.c.set_store_predicate(p.i < 3), "unwritten"),
        (lambda p: treadle.lower(p.s, [p.A, p.C]), "reads B .* not an argument"),
        (lambda p: treadle.lower(p.s, [p.A, p.A, p.B, p.C]), "twice"),
        (lambda p: treadle.lower(p.s, [p.A, p.B, p.C], name="a/b"), "not a function's name"),
    ],
)
def test_a_bad_step(steps, message):
    p = Product()
    refused(message, lambda: (steps(p), treadle.lower(p.s, [p.A, p.B, p.C])))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda X, i, k: X[i + 1], r"reads X\[i \+ 1\] where i is 7, but X has shape \[8\]"),
        (lambda X, i, k: te.sum(X[i - k], axis=k), "where i is 0 and k is 1"),
        (lambda X, i, k: te.if_then_else(i > 0, X[i * 2], 0.0), "where i is 7"),
        (lambda X, i, k: X[i, i], "Give it 1 indices"),
        (lambda X, i, k: X[i / 2], "rounding is ambiguous"),
        (lambda X, i, k: X[i] if i < 3 else 0.0, "te.if_then_else"),
        (lambda X, i, k: X[k], "uses the axis k"),
        (lambda X, i, k: te.sum(X[k], axis=k) + 1, "a compute of its own"),
        (lambda X, i, k: X[i] * te.var("n"), "Nothing gives the variable n a value"),
        (lambda X, i, k: X[i].astype("float31"), "no such dtype"),
    ],
)
def test_a_bad_expression(body, message):
    def steps():
        X, k = te.placeholder((8,), name="X"), te.reduce_axis((0, 2), "k")
        Y = te.compute((8,), lambda i: body(X, i, k))
        treadle.lower(te.create_schedule(Y.op), [X, Y])

    refused(message, steps)


def test_a_stage_must_be_computed_around_both_its_consumers():
    X = te.placeholder((8,))
    T = te.compute((8,), lambda i: X[i] + 1, "T")
    U = te.compute((8,), lambda i: T[7 - i], "U")
    Y = te.compute((8,), lambda i: T[i] + U[i], "Y")
    s = te.create_schedule(Y.op)
    s[T].compute_at(s[Y], Y.op.axis[0])
    refused("U reads it too", lambda: treadle.lower(s, [X, Y]))


def test_a_scan_keeps_its_steps_in_order():
    state, init = te.placeholder((8,)), te.compute((1,), lambda t: 0.0)
    refused("may not be ready", lambda: te.scan(init, te.compute((8,), lambda t: state[t]), state))
    Y = te.scan(init, te.compute((8,), lambda t: state[t - 1] + 1), state)
    refused("steps before it", lambda: te.create_schedule(Y.op)[Y].parallel(Y.op.scan_axis))
