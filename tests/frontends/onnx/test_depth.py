"""Models whose sizes and indices would overflow, or grow without bound, if written out."""

import math

import numpy as np
import pytest
from onnx import numpy_helper

from benchmarks.chains import CHAINS
from tests.frontends.onnx.texts import compare, giving, ints, parse, refuses
from tests.support.graphs import artifact_of, assert_close, engines, normal
from treadle.errors import InputError, ModelError
from treadle.frontends.onnx.importer import import_model
from treadle.graph import nodes
from treadle.graph.passes import optimize
from treadle.ir import text
from treadle.module import Module
from treadle.plan.program import plan
from treadle.reports.describe import describe
from treadle.targets import parse_target


def optimized(proto):
    return optimize(import_model(proto), "default")


@pytest.mark.parametrize("target", ["cpu", "rocm -mcpu=gfx90a", "ve"])
@pytest.mark.parametrize("name", CHAINS)
def test_a_deep_chain_is_right(name, target):
    chain = CHAINS[name]
    inputs, expected = chain.case(chain.depth)
    (found,) = engines(optimized(chain.model(chain.depth)), target)[1](inputs).values()
    assert_close(found, expected, 1e-4)


@pytest.mark.parametrize("name", CHAINS)
def test_code_grows_no_faster_than_the_chain(name):
    def length(count):
        program = plan(optimized(CHAINS[name].model(count)), parse_target("cpu"), "default")
        return len(text.show(program.functions))

    assert length(5 * CHAINS[name].depth) < 6 * length(CHAINS[name].depth)


def test_reports_can_work_out_sizes_that_have_names():
    steps = " ".join(
        f"t{n + 1} = MaxPool<kernel_shape = [{2 + n % 2}], strides = [2]>(p{n}) "
        f"p{n + 1} = Resize(t{n + 1}, , scales)"
        for n in range(8)
    )
    graph = f"(float[1, 4, n] p0) => (p8) <float[3] scales = {{1, 1, 2.5}}> {{ {steps} }}"
    built = artifact_of(compare(graph, [x := normal(1, 4, 50)]))
    fixed = artifact_of(optimized(parse(graph.replace(" n]", " 50]"))))
    assert built.manifest.derived_sizes

    def pooling(artifact):
        profile = Module(artifact, 1).profile({"p0": x}, repeat=1)
        return [each.flops for each in profile if "pool" in each.kernel]

    assert pooling(built) == pooling(fixed) != []
    assert describe(built, {"n": 50})["memory"]["arena_bytes"] >= x.nbytes


def doublings(count):
    steps = " ".join(f"c{n + 1} = Concat<axis = 0>(c{n}, c{n})" for n in range(count))
    return f"(int64[1] i) => (y) <float[2] c0 = {{1, 2}}> {{ {steps} y = Gather(c{count}, i) }}"


def test_folding_makes_no_constant_much_larger_than_the_model_s():
    constants = (node.op for node in optimized(parse(doublings(36))).graph.nodes)
    assert sum(op.array.size for op in constants if isinstance(op, nodes.Constant)) < 10_000
    compare(doublings(16), [ints(70_001)], oracle=giving(np.array([2], np.float32)))


@pytest.mark.parametrize(
    "node",
    [
        "Conv(signal, taps)",
        "MaxPool<kernel_shape = [4000]>(signal)",
        "Conv<pads = [9000000, 0], strides = [3000000]>(taps, taps)",
    ],
)
def test_folding_takes_little_memory_on_its_way_to_a_small_result(node):
    proto = parse(f"(float[1] x) => (y) {{ c = {node} y = Add(c, x) }}")
    for name, length in (("signal", 30_000), ("taps", 4000)):
        proto.graph.initializer.append(numpy_helper.from_array(normal(1, 1, length), name))
    made = [type(node.op) for node in optimized(proto).graph.nodes]
    assert {nodes.Conv, nodes.Pool} & {*made}


def test_a_tensor_beyond_the_limit_is_refused():
    with pytest.raises(ModelError, match=r"more than 2\^48 elements"):
        optimized(parse(doublings(70)))


@pytest.mark.parametrize("size", [5, 2**31 - 1, 2**31, 2**32 + 3])
def test_a_size_that_is_cast_to_i32_wraps(size):
    wrapped = np.array([size]).astype(np.int32)
    compare(
        """(float[n, 0] x) => (narrow, wide, negative) <int32[1] zero = {0}> {
            n = Shape<end = 1>(x)  narrow = Cast<to = 6>(n)  wide = Cast<to = 7>(narrow)
            negative = Less(narrow, zero) }""",
        [np.empty((size, 0), np.float32)],
        oracle=giving(wrapped, wrapped.astype(np.int64), wrapped < 0),
    )


def test_a_shape_that_does_not_fit_in_its_i32_is_an_error():
    model = compare(
        """(float[n, 0] x) => (y) {
            s = Shape(x)  narrow = Cast<to = 6>(s)  wide = Cast<to = 7>(narrow)
            y = ConstantOfShape(wide) }""",
        [normal(3, 0)],
    )
    refuses(model, "does not fit in the int32", x=np.empty((2**32 + 3, 0), np.float32))


def test_a_hash_of_a_size_wraps_as_any_tensor_does():
    def hashed(n):
        return ((n * 6364136223846793005 + 1442695040888963407 + 2**63) % 2**64 - 2**63) % 1000

    graph = """(float[n] x) => (y)
        <int64 a = {6364136223846793005}, int64 c = {1442695040888963407}, int64 m = {1000}> {
        n = Size(x)  p = Mul(n, a)  s = Add(p, c)  y = Mod(s, m) }"""
    for n in (1, 2, 77):
        compare(graph, [normal(n)], oracle=giving(np.array(hashed(n))))


def test_a_size_that_overflows_is_an_error_and_not_a_small_tensor():
    graph = """(float[n, 0] x) => (y) {
        n = Shape<end = 1>(x)  square = Mul(n, n)  y = ConstantOfShape(square) }"""
    compiled = engines(compare(graph, [normal(3, 0)]))[1]
    with pytest.raises(InputError, match=r"beyond 2\^60"):
        compiled({"x": np.empty((2**32, 0), np.float32)})


@pytest.mark.parametrize("step", [2**31, 2**62, 2**63 - 1, -(2**63)])
@pytest.mark.parametrize("rows", ["n", "5"])
def test_a_slice_may_have_any_step(rows, step):
    x, start, end = normal(5, 3, 4), 1, int(math.copysign(2**62, step))
    expected = x[start:end:step].reshape(-1, 6).T[::5]
    compare(
        f"""(float[{rows}, 3, 4] x) => (y) <int64[1] start = {{{start}}}, int64[1] end = {{{end}}},
            int64[1] step = {{{step}}}, int64[1] zero = {{0}}, int64[2] shape = {{-1, 6}},
            int64[1] five = {{5}}, int64[1] six = {{6}}> {{
            a = Slice(x, start, end, zero, step)  b = Reshape(a, shape)  c = Transpose(b)
            y = Slice(c, zero, six, zero, five) }}""",
        [x],
        oracle=giving(expected),
    )
