"""Teams of any size and stride, in the simulator with its checks on."""

import numpy as np
import pytest

from tests.support.graphs import kernel_of
from tests.support.loops import pointer
from treadle.ir import expr as ex
from treadle.ir.builder import Builder
from treadle.ir.device import Span
from treadle.ir.dtypes import DType
from treadle.ir.index import Symbol
from treadle.ir.nodes import Function
from treadle.schedule.workgroup import Team
from treadle.sim import Simulator
from treadle.targets import parse_target

#: The chip, the workgroup's threads, and a team's size and stride.
LAYOUTS = [
    ("gfx906", 64, 64, 1),
    ("sm_80", 192, 48, 1),
    ("gfx906", 74, 37, 1),
    ("gfx1100", 128, 16, 4),
    ("sm_80", 96, 32, 3),
]


def run(layout, body, x, result):
    """Runs `body(team, x, result)` on one workgroup, and gives the result."""
    chip, threads, size, stride = layout
    target, b, thread = parse_target(chip), Builder("test"), Symbol("thread", 0, threads - 1)
    pointers = pointer("x", DType.of(x)), pointer("result", DType.of(result))
    body(Team(b, thread, threads, target.gpu.wave_size, size, stride), *pointers)
    parameters = Symbol("task"), thread, *pointers
    kernel = Function("team", parameters, b.finish(), is_kernel=True, workgroup=threads)
    device = Simulator(target, checks=True)
    device.load([kernel_of(kernel, target)])
    spans = [Span("array", device.allocate(array.nbytes), array.nbytes) for array in (x, result)]
    device.upload(spans[0].address, x.ctypes.data, x.nbytes)
    device.launch("team", 1, spans)
    device.download(result.ctypes.data, spans[1].address, result.nbytes)
    device.close()
    return result


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_every_member_gets_an_argmax_of_any_extent_in_a_loop(layout):
    _, threads, size, _ = layout
    extents, teams = (5, 150), threads // size
    x = np.random.default_rng(0).integers(-90, -1, (teams, max(extents))).astype(np.float32)

    def first_largest(left, right):
        is_tie = ex.both(ex.apply("eq", left[0], right[0]), ex.apply("lt", right[1], left[1]))
        is_better = ex.apply("or", ex.apply("lt", left[0], right[0]), is_tie)
        return [ex.select(is_better, new, old) for old, new in zip(left, right, strict=True)]

    def argmax(team, values, result):
        def step(position):
            term = ex.load(values, team.number * max(extents) + position), ex.as_expr(position)
            better = [team.b.let(each) for each in first_largest(best, term)]
            for variable, value in zip(best, better, strict=True):
                team.b.assign(variable, value)

        with team.b.loop("run", 2) as run:
            extent = extents[0] + run * (extents[1] - extents[0])
            best = [team.b.variable(x) for x in (ex.as_expr(-np.inf, DType.f32), ex.as_expr(-1))]
            team.share_out(extent, step)
            _, position = team.reduce(best, first_largest)
            team.b.store(result, (run * teams + team.number) * size + team.member, position)

    found = run(layout, argmax, x, np.empty((2, teams, size), np.int64))
    expected = np.array([x[:, :extent].argmax(1) for extent in extents])
    np.testing.assert_array_equal(found, np.broadcast_to(expected[..., None], found.shape))


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_scan(layout):
    _, threads, size, _ = layout
    x = np.random.default_rng(0).integers(-9, 9, (threads // size, size), np.int32)

    def scan(team, values, result):
        position = team.number * size + team.member
        for half, value in enumerate(team.scan("add", ex.load(values, position))):
            team.b.store(result, half * threads + position, value)

    running, totals = run(layout, scan, x, np.empty((2, *x.shape), np.int32))
    np.testing.assert_array_equal(running, x.cumsum(1))
    np.testing.assert_array_equal(totals, np.broadcast_to(x.sum(1, keepdims=True), x.shape))
