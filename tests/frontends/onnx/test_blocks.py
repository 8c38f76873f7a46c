"""Quantized weights from ONNX, against ONNX Runtime, and that they stay small."""

import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx.numpy_helper import from_array

import treadle
from tests.frontends.onnx import engines
from tests.support.graphs import assert_close, normal
from treadle.errors import ModelError
from treadle.frontends.onnx.importer import import_model
from treadle.graph.passes import optimize
from treadle.plan.program import plan
from treadle.targets import parse_target

RNG = np.random.default_rng(0)
NUMPY = {name: helper.tensor_dtype_to_np_dtype(getattr(TensorProto, name)) for name in (
    "INT4", "UINT4", "INT2", "INT8", "UINT8"
)}  # fmt: skip
MICROSOFT = "MatMulNBits", "MatMulBnb4", "GatherBlockQuantized"


def node(kind, inputs, output="y", **attributes):
    domain = "com.microsoft" if kind in MICROSOFT else ""
    return helper.make_node(kind, inputs.split(","), [output], domain=domain, **attributes)


def model_of(nodes, given, **constants):
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in given.items()
    ]
    tensors = [from_array(np.asarray(x), name) for name, x in constants.items() if x is not None]
    graph = helper.make_graph(nodes, "g", inputs, [onnx.ValueInfoProto(name="y")], tensors)
    opsets = [helper.make_opsetid("", 25), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=11)


def random_bytes(*shape):
    return RNG.integers(0, 256, shape, np.uint8)


def integers(kind, *shape):
    bits = int(kind[-1])
    return (RNG.integers(0, 1 << bits, shape) - (kind[0] == "I") * (1 << bits - 1)).astype(
        NUMPY[kind]
    )


def weight_bytes(model, target="cpu"):
    graph = optimize(import_model(model), "default")
    return plan(graph, parse_target(target), "default").weight_bytes


def compare(model, given, tolerance=1e-5, judge=engines.onnx_runtime, engine=engines.evaluated):
    assert_close(engine(model)(given)["y"], judge(model)(given)["y"], tolerance)


def n_bits(bits=4, block=32, zeros=None, g_idx=None, depth=200, dtype=np.float32, **changes):
    columns, blocks = 48, -(-depth // block)
    points = {
        None: None,
        "packed": random_bytes(columns, -(-blocks * bits // 8)),
        "float": (normal(columns, blocks) + 7).astype(dtype),
    }
    given = {"x": normal(2, 3, depth, dtype=dtype)}
    constants = {
        "w": random_bytes(columns, blocks, block * bits // 8),
        "s": normal(columns * blocks, dtype=dtype) / 64,
        "z": points[zeros],
        "g": g_idx,
        "b": normal(columns, dtype=dtype),
    }
    constants |= {name: changes.pop(name) for name in constants if name in changes}
    names = ",".join(name * (x is not None) for name, x in constants.items())
    attributes = {"K": depth, "N": columns, "bits": bits, "block_size": block, **changes}
    return model_of([node("MatMulNBits", f"x,{names}", **attributes)], given, **constants), given


@pytest.mark.parametrize(
    ("bits", "block", "zeros"),
    [(4, 32, None), (4, 16, "packed"), (4, 64, "float"), (2, 32, "packed"), (8, 256, "packed")],
)
def test_matmul_n_bits(bits, block, zeros):
    compare(*n_bits(bits, block, zeros), engine=engines.compiled)


def test_matmul_n_bits_in_f16():
    compare(*n_bits(dtype=np.float16), 2e-3, engine=engines.compiled)


@pytest.mark.parametrize("is_even", [True, False])
def test_g_idx_gives_each_position_its_block(is_even):
    owners = RNG.permutation(np.arange(192) // 32) if is_even else RNG.integers(0, 6, 192)
    model, given = n_bits(zeros="float", g_idx=owners.astype(np.int32), depth=192)
    compare(model, given, engine=engines.compiled)


@pytest.mark.parametrize(("level", "is_allowed"), [(0, False), (1, False), (3, False), (4, True)])
def test_only_accuracy_level_4_lets_activations_be_rounded(level, is_allowed):
    graph = import_model(n_bits(accuracy_level=level)[0]).graph
    (matrix,) = (each.op.matrix for each in graph.nodes if hasattr(each.op, "matrix"))
    assert matrix.format.byte_activations == is_allowed


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"block_size": 24}, "block size of its weights, 'w', is 24"),
        ({"w": random_bytes(48, 7, 15)}, r"'w', has the shape \[48, 7, 15\].*needs \[48, 7, 16\]"),
        ({"s": normal(48, 6)}, r"its scales, 's', has the shape \[48, 6\]"),
        ({"s": normal(7, 48)}, r"its scales, 's', has the shape \[7, 48\].*needs \[48, 7\]"),
        ({"z": random_bytes(48, 7)}, r"its zero points, 'z', has .* needs \[48, 4\]"),
        ({"g": np.full(200, 7, np.int32)}, "its g_idx, 'g', must be from 0 to 6"),
        ({"b": normal(47)}, "its bias, 'b', has the shape"),
        ({"weight_prepacked": 1}, "'w', are in the layout of one GPU's kernel"),
    ],
)
def test_an_error_names_the_tensor(changes, message):
    with pytest.raises(ModelError, match=message):
        import_model(n_bits(**changes)[0])


@pytest.mark.parametrize(("kind", "depth"), [(0, 128), (1, 128), (1, 96), (0, 37)])
def test_matmul_bnb4(kind, depth):
    given, count = {"x": normal(3, depth)}, 21 * depth
    product = node("MatMulBnb4", "x,w,s", K=depth, N=21, block_size=64, quant_type=kind)
    w, s = random_bytes(-(-count // 2)), normal(-(-count // 64))
    compare(model_of([product], given, w=w, s=s), given)


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(
    ("kind", "bits"), [("INT4", 4), ("UINT4", 4), ("UINT8", 2), ("UINT8", 4), ("UINT8", 8)]
)
def test_gather_block_quantized(kind, bits, has_zeros):
    given, per_byte = {"i": np.array([[0, 69], [-3, 70]])}, 8 // bits if kind == "UINT8" else 1
    w, z = integers(kind, 70, 96 // per_byte), integers(kind, 70, -(-3 // per_byte))
    lookup = node("GatherBlockQuantized", "w,i,s" + ",z" * has_zeros, bits=bits, block_size=32)
    compare(model_of([lookup], given, w=w, s=normal(70, 3), z=z), given)


def dequantized(kind, shape, axis, block, reader, given, **attributes):
    """A block of 0 is a channel, and an axis of None the whole tensor."""
    sizes = () if axis is None else (shape[axis],)
    if block:
        sizes = tuple(-(-n // block) if a == axis % len(shape) else n for a, n in enumerate(shape))
    nodes = [
        node("DequantizeLinear", "q,s,z", "w", axis=axis or 0, block_size=block),
        node(reader, "w,x" if reader == "Gather" else "x,w", **attributes),
    ]
    q, z = integers(kind, *shape), integers(kind, *sizes)
    return model_of(nodes, given, q=q, s=normal(*sizes) / 8, z=z)


@pytest.mark.parametrize(
    ("kind", "shape", "axis", "block", "reader", "x", "attributes"),
    [
        ("INT4", (256, 64), 0, 32, "MatMul", (3, 256), {}),
        ("UINT4", (250, 63), 0, 64, "MatMul", (3, 250), {}),
        ("INT2", (256, 64), 0, 64, "MatMul", (3, 256), {}),
        ("INT4", (64, 256), -1, 128, "Gemm", (3, 256), {"transB": 1}),
        ("INT4", (256, 64), 1, 0, "MatMul", (3, 256), {}),
        ("INT8", (256, 64), 0, 0, "MatMul", (3, 256), {}),
        ("UINT8", (256, 64), None, 0, "MatMul", (3, 256), {}),
        ("INT8", (2, 128, 64), 1, 32, "MatMul", (2, 3, 128), {}),
        ("INT8", (64, 32, 3, 3), 0, 0, "Conv", (1, 32, 5, 5), {}),
        ("UINT4", (32, 64, 3, 3), 1, 32, "Conv", (1, 64, 5, 5), {}),
        ("INT4", (64, 256), 1, 32, "Gather", None, {}),
    ],
)
def test_dequantized_weights_stay_small(kind, shape, axis, block, reader, x, attributes):
    given = {"x": normal(*x) if x else np.array([63, 0, -2])}
    model = dequantized(kind, shape, axis, block, reader, given, **attributes)
    compare(model, given, judge=engines.reference, engine=engines.compiled)
    assert weight_bytes(model) < 1.15 * sum(len(each.raw_data) for each in model.graph.initializer)


@pytest.mark.parametrize(("shape", "block"), [((7, 9), 0), ((100, 60), 5)])
def test_narrow_weights_that_cannot_be_packed(shape, block):
    given = {"x": normal(2, shape[0])}
    compare(dequantized("INT4", shape, 0, block, "MatMul", given), given, judge=engines.reference)


def test_bad_narrow_tensors(tmp_path):
    given = {"x": normal(2, 256)}
    model = dequantized("INT4", (256, 64), 0, 32, "MatMul", given)
    model.graph.node[0].attribute[1].i = 64
    with pytest.raises(
        ModelError, match=r"'s', has .* axis 0 of 'q' in blocks of 64 needs \[4, 64"
    ):
        import_model(model)
    model.graph.initializer[0].raw_data = model.graph.initializer[0].raw_data[:-1]
    with pytest.raises(ModelError, match="tensor 'q' do not fit"):
        treadle.compile(model)
    negating = [node("Neg", "z")]
    with pytest.raises(ModelError, match="'z' has 4-bit elements, which only casts"):
        import_model(model_of(negating, given, s=normal(), z=integers("INT4")))


def test_narrow_weights_in_external_data(tmp_path):
    given = {"x": normal(2, 256)}
    model = dequantized("INT4", (256, 64), 0, 32, "MatMul", given)
    expected = engines.reference(model)(given)["y"]
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True)
    assert_close(treadle.compile(tmp_path / "model.onnx").run(given)["y"], expected, 1e-5)


def test_a_table_of_bytes_that_is_also_the_output_layer_is_stored_once():
    given, q = {"i": np.array([5, 511])}, random_bytes(512, 256)
    nodes = [
        node("Gather", "q,i", "rows"),
        node("DequantizeLinear", "rows,s,z", "x"),
        node("Transpose", "q", "turned"),
        node("DequantizeLinear", "turned,s,z", "w"),
        node("Relu", "x", "h"),
        node("MatMul", "h,w"),
    ]
    model = model_of(nodes, given, q=q, s=np.float32(0.01), z=np.uint8(131))
    compare(model, given, judge=engines.reference, engine=engines.compiled)
    assert weight_bytes(model) < 1.05 * q.nbytes


@pytest.mark.parametrize("form", ["DequantizeLinear", "MatMulInteger", "Cast"])
def test_compiling_makes_no_wide_copy_of_the_weights(form):
    size, layers, nodes = 512, 16, []
    weights = {f"q{n}": integers("INT8", size, size) for n in range(layers)}
    for n in range(layers):
        x, y = f"x{n}", f"x{n + 1}" if n + 1 < layers else "y"
        if form == "MatMulInteger":
            nodes += [
                node("QuantizeLinear", f"{x},s", f"b{n}"),
                node(form, f"b{n},q{n}", f"i{n}"),
                node("Cast", f"i{n}", y, to=TensorProto.FLOAT),
            ]
            continue
        if form == "Cast":
            weights[f"q{n}"] = weights[f"q{n}"].astype(np.float16)
        widening = {"to": TensorProto.FLOAT} if form == "Cast" else {}
        nodes += [
            node(form, f"q{n}" + ",s" * (form != "Cast"), f"w{n}", **widening),
            node("MatMul", f"{x},w{n}", y),
        ]
    model = model_of(nodes, {"x0": normal(4, size)}, s=np.float32(0.1), **weights)
    own = sum(each.nbytes for each in weights.values())
    tracemalloc.start()
    try:
        assert weight_bytes(model) < 1.05 * own
        # The model's own bytes are copied out of the message, and integer kernels hold theirs.
        assert tracemalloc.get_traced_memory()[1] < 0.9 * 4 * layers * size**2
    finally:
        tracemalloc.stop()
