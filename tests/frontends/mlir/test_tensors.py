"""Functions on tensors, as models, against NumPy and PyTorch."""

# MLIR has an operation on one line.
# ruff: noqa: E501

import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import treadle
from tests.support.graphs import assert_close, normal

WEIGHTS = normal(6, 4, 3, 3)
NETWORK = f"""
#same = affine_map<(n, c, y, x) -> (n, c, y, x)>
ml_program.global private mutable @global_seed(dense<0> : tensor<i64>) : tensor<i64>
func.func private @relu(%x: tensor<?x6x4x4xf32>) -> tensor<?x6x4x4xf32> {{
  %zero = arith.constant 0.0 : f32
  %y = linalg.generic {{indexing_maps = [#same], iterator_types = ["parallel", "parallel", "parallel", "parallel"]}} outs(%x : tensor<?x6x4x4xf32>) {{
  ^bb0(%a: f32):
    %above = arith.cmpf ugt, %a, %zero : f32
    %chosen = arith.select %above, %a, %zero : f32
    linalg.yield %chosen : f32
  }} -> tensor<?x6x4x4xf32>
  return %y : tensor<?x6x4x4xf32>
}}
func.func @forward(%image: tensor<?x4x8x8xf32>, %dense: tensor<24x5xf32>) -> tensor<?x5xf32> {{
  %zero = arith.constant 0.0 : f32
  %low = arith.constant 0xFF800000 : f32
  %c0 = arith.constant 0 : index
  %n = tensor.dim %image, %c0 : tensor<?x4x8x8xf32>
  %w = arith.constant dense_resource<filters.0> : tensor<6x4x3x3xf32>
  %padded = tensor.pad %image low[0, 0, 1, 1] high[0, 0, 1, 1] {{
  ^bb0(%a: index, %b: index, %c: index, %d: index):
    tensor.yield %zero : f32
  }} : tensor<?x4x8x8xf32> to tensor<?x4x10x10xf32>
  %sums = tensor.splat %zero[%n] : tensor<?x6x4x4xf32>
  %conv = linalg.conv_2d_nchw_fchw {{strides = dense<2> : vector<2xi64>}} ins(%padded, %w : tensor<?x4x10x10xf32>, tensor<6x4x3x3xf32>) outs(%sums : tensor<?x6x4x4xf32>) -> tensor<?x6x4x4xf32>
  %active = call @relu(%conv) : (tensor<?x6x4x4xf32>) -> tensor<?x6x4x4xf32>
  %edged = tensor.pad %active low[0, 0, 1, 1] high[0, 0, 1, 1] {{
  ^bb0(%a: index, %b: index, %c: index, %d: index):
    tensor.yield %low : f32
  }} : tensor<?x6x4x4xf32> to tensor<?x6x6x6xf32>
  %window = tensor.empty() : tensor<3x3xf32>
  %least = tensor.splat %low[%n] : tensor<?x6x2x2xf32>
  %pooled = linalg.pooling_nchw_max {{strides = dense<2> : vector<2xi64>}} ins(%edged, %window : tensor<?x6x6x6xf32>, tensor<3x3xf32>) outs(%least : tensor<?x6x2x2xf32>) -> tensor<?x6x2x2xf32>
  %flat = tensor.collapse_shape %pooled [[0], [1, 2, 3]] : tensor<?x6x2x2xf32> into tensor<?x24xf32>
  %one = arith.constant 1.0 : f32
  %ones = tensor.splat %one[%n] : tensor<?x5xf32>
  %scores = linalg.matmul ins(%flat, %dense : tensor<?x24xf32>, tensor<24x5xf32>) outs(%ones : tensor<?x5xf32>) -> tensor<?x5xf32>
  %soft = linalg.softmax dimension(1) ins(%scores : tensor<?x5xf32>) outs(%ones : tensor<?x5xf32>) -> tensor<?x5xf32>
  return %soft : tensor<?x5xf32>
}}
{{-#
  dialect_resources: {{ builtin: {{ filters.0: "0x04000000{WEIGHTS.tobytes().hex()}" }} }}
#-}}
"""

MANY = """
#rows = affine_map<(i, j) -> (i)>
#all = affine_map<(i, j) -> (i, j)>
func.func @main(%x: tensor<?x6xf32>, %ids: tensor<3xi32>, %image: tensor<1x7x7x4xf32>, %w: tensor<2x2x4xf32>, %bytes: tensor<2x3x4xi8>, %at: index)
    -> (tensor<?xi64>, tensor<3x6xf32>, tensor<1x5x5x4xf32>, tensor<2x3x3xi32>, tensor<?x6xf32>, tensor<?x6xf32>, tensor<3xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c3 = arith.constant 3 : index
  %n = tensor.dim %x, %c0 : tensor<?x6xf32>
  %low = arith.constant 0xFF800000 : f32
  %none = arith.constant -1 : i64
  %lows = tensor.splat %low[%n] : tensor<?xf32>
  %nones = tensor.splat %none[%n] : tensor<?xi64>
  %best:2 = linalg.generic {indexing_maps = [#all, #rows, #rows], iterator_types = ["parallel", "reduction"]} ins(%x : tensor<?x6xf32>) outs(%lows, %nones : tensor<?xf32>, tensor<?xi64>) {
  ^bb0(%a: f32, %most: f32, %place: i64):
    %j = linalg.index 1 : index
    %here = arith.index_cast %j : index to i64
    %more = arith.maximumf %a, %most : f32
    %wins = arith.cmpf ogt, %a, %most : f32
    %chosen = arith.select %wins, %here, %place : i64
    linalg.yield %more, %chosen : f32, i64
  } -> (tensor<?xf32>, tensor<?xi64>)
  %empty = tensor.empty() : tensor<3x6xf32>
  %taken = linalg.generic {indexing_maps = [#rows, #all], iterator_types = ["parallel", "parallel"]} ins(%ids : tensor<3xi32>) outs(%empty : tensor<3x6xf32>) {
  ^bb0(%id: i32, %out: f32):
    %i = arith.index_cast %id : i32 to index
    %j = linalg.index 1 : index
    %e = tensor.extract %x[%i, %j] : tensor<?x6xf32>
    linalg.yield %e : f32
  } -> tensor<3x6xf32>
  %zeros = arith.constant dense<0.0> : tensor<1x5x5x4xf32>
  %depthwise = linalg.depthwise_conv_2d_nhwc_hwc {dilations = dense<2> : vector<2xi64>} ins(%image, %w : tensor<1x7x7x4xf32>, tensor<2x2x4xf32>) outs(%zeros : tensor<1x5x5x4xf32>) -> tensor<1x5x5x4xf32>
  %room = tensor.empty() : tensor<2x4x3xi8>
  %turned = linalg.transpose ins(%bytes : tensor<2x3x4xi8>) outs(%room : tensor<2x4x3xi8>) permutation = [0, 2, 1]
  %sevens = arith.constant dense<7> : tensor<2x3x3xi32>
  %squares = linalg.batch_matmul ins(%bytes, %turned : tensor<2x3x4xi8>, tensor<2x4x3xi8>) outs(%sevens : tensor<2x3x3xi32>) -> tensor<2x3x3xi32>
  %part = tensor.extract_slice %x[%at, 0][1, 3][1, 2] : tensor<?x6xf32> to tensor<3xf32>
  %moved = tensor.insert_slice %part into %x[0, %at][1, 3][1, 1] : tensor<3xf32> into tensor<?x6xf32>
  %doubled = scf.for %i = %c0 to %c3 step %c1 iter_args(%y = %x) -> tensor<?x6xf32> {
    %twice = arith.addf %y, %y : tensor<?x6xf32>
    scf.yield %twice : tensor<?x6xf32>
  }
  %diagonal = tensor.generate {
  ^bb0(%i: index):
    %e = tensor.extract %taken[%i, %i] : tensor<3x6xf32>
    %angle = math.atan %e : f32
    tensor.yield %angle : f32
  } : tensor<3xf32>
  return %best#1, %taken, %depthwise, %squares, %moved, %doubled, %diagonal
    : tensor<?xi64>, tensor<3x6xf32>, tensor<1x5x5x4xf32>, tensor<2x3x3xi32>, tensor<?x6xf32>, tensor<?x6xf32>, tensor<3xf32>
}
"""


@pytest.fixture
def written(tmp_path):
    def write(text):
        (tmp_path / "m.mlir").write_text(text)
        return tmp_path / "m.mlir"

    return write


@pytest.mark.parametrize("options", [{}, {"target": "gfx906", "device": "sim"}, {"debug": True}])
def test_a_network_reaches_the_tuned_kernels(written, options):
    module, dense = treadle.compile(written(NETWORK), **options), normal(24, 5) / 8
    for batch in (1, 3):
        x = torch.from_numpy(image := normal(batch, 4, 8, 8))
        x = F.max_pool2d(F.conv2d(x, torch.from_numpy(WEIGHTS), None, 2, 1).relu(), 3, 2, 1)
        expected = (x.flatten(1) @ torch.from_numpy(dense) + 1).softmax(1).numpy()
        assert_close(
            module.run(given := {"image": image, "dense": dense})["result0"], expected, 1e-4
        )
    kernels = " ".join(each.kernel for each in module._artifact.manifest.sites)
    assert "matmul" in kernels and "pool" in kernels
    assert module.profile(given, 1)


def test_check_and_export_take_a_model(written, tmp_path):
    path = written(NETWORK)
    subprocess.run([sys.executable, "-m", "treadle", "check", path], check=True)
    module = treadle.compile(path, input_shapes={"image": (2, 4, 8, 8)})
    assert "[2, 4, 8, 8]" in module.export_library(tmp_path / "libm.a").header.read_text()


def test_reductions_gathers_slices_and_loops(written):
    module, x, ids = treadle.compile(written(MANY)), normal(5, 6), np.array([4, 0, 2], np.int32)
    image, w, bytes_ = normal(1, 7, 7, 4), normal(2, 2, 4), (normal(2, 3, 4) * 40).astype(np.int8)
    given = {"x": x, "ids": ids, "image": image, "w": w, "bytes": bytes_, "at": np.array(2)}
    moved, wide = x.copy(), bytes_.astype(np.int32)
    moved[0, 2:5] = x[2, ::2]
    depthwise = sum(
        image[:, i : i + 5, j : j + 5] * w[i // 2, j // 2] for i in (0, 2) for j in (0, 2)
    )
    squares, diagonal = wide @ wide.swapaxes(1, 2) + 7, np.arctan(x[ids].diagonal())
    expected = x.argmax(1), x[ids], depthwise, squares, moved, 8 * x, diagonal
    for found, wanted in zip(module.run(given).values(), expected, strict=True):
        assert_close(found, wanted)
    for bad, message in [({"ids": ids + 1}, "an index"), ({"at": np.array(4)}, "outside axis 1")]:
        with pytest.raises(treadle.InputError, match=rf"m\.mlir:\d+.*{message}"):
            module.run(given | bad)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("dense_resource<filters.0>", "dense_resource<__elided__>", "__elided__ is missing"),
        ("%one = arith", "vector.print %n : index\n%one = arith", "vector.print is not"),
    ],
)
def test_refusals_point_at_a_line(written, old, new, message):
    with pytest.raises(treadle.ModelError, match=rf"m\.mlir:\d+:\d+: .*{message}"):
        treadle.compile(written(NETWORK.replace(old, new)))


GUARDED = """
func.func private @check(%holds: i1) {
  cf.assert %holds, "too large"
  return
}
func.func public @main(%x: tensor<?xi32>, %limit: i32) -> (tensor<5xi32>, tensor<?xi32>, tensor<?xi32>) {
  %c0 = arith.constant 0 : index
  %nine = arith.constant 9 : i32
  %n = tensor.dim %x, %c0 : tensor<?xi32>
  %any = ub.poison : tensor<5xi32>
  %padded = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>], iterator_types = ["parallel"]} outs(%any : tensor<5xi32>) {
  ^bb0(%out: i32):
    %i = linalg.index 0 : index
    %inside = arith.cmpi slt, %i, %n : index
    %chosen = scf.if %inside -> (i32) {
      %e = tensor.extract %x[%i] : tensor<?xi32>
      scf.yield %e : i32
    } else {
      scf.yield %nine : i32
    }
    %small = arith.cmpi slt, %chosen, %nine : i32
    scf.if %inside {
      func.call @check(%small) : (i1) -> ()
    }
    linalg.yield %chosen : i32
  } -> tensor<5xi32>
  %doubled = scf.while (%y = %x) : (tensor<?xi32>) -> tensor<?xi32> {
    %first = tensor.extract %y[%c0] : tensor<?xi32>
    %more = arith.cmpi slt, %first, %limit : i32
    scf.condition(%more) %y : tensor<?xi32>
  } do {
  ^bb0(%y: tensor<?xi32>):
    %twice = arith.addi %y, %y : tensor<?xi32>
    scf.yield %twice : tensor<?xi32>
  }
  %powers = math.ipowi %x, %x : tensor<?xi32>
  return %padded, %doubled, %powers : tensor<5xi32>, tensor<?xi32>, tensor<?xi32>
}
"""


def test_a_branch_in_a_body_guards_its_reads_and_assertions(written):
    module, x = treadle.compile(written(GUARDED)), np.array([3, -1, -2, 8], np.int32)
    for limit, factor in (0, 1), (20, 8):
        found = [each.tolist() for each in module.run({"x": x, "limit": np.int32(limit)}).values()]
        assert found == [[*x, 9], [*x * factor], [27, -1, 0, 8**8]]
    with pytest.raises(treadle.InputError, match="too large"):
        module.run({"x": x + 1, "limit": np.int32(0)})


OF_TORCH = """
!rows = tensor<2x4x?xf32>
func.func @main(%x: !rows, %keep: tensor<2x4x4xi1>, %bias: tensor<2x4x4xf32>) -> (!rows, !rows, !rows) {
  %kept = tm_tensor.attention ins(%x, %x, %x, %keep : !rows, !rows, !rows, tensor<2x4x4xi1>) outs(%x : !rows) -> !rows
  %biased = tm_tensor.attention {scale = 0.75 : f64} ins(%x, %x, %x, %bias : !rows, !rows, !rows, tensor<2x4x4xf32>) outs(%x : !rows) -> !rows
  %last = tensor.empty() : tensor<2x4xf32>
  %sums:2 = tm_tensor.scan dimension(2) inclusive(true) ins(%x : !rows) outs(%x, %last : !rows, tensor<2x4xf32>) {
  ^bb0(%a: f32, %b: f32):
    %sum = arith.addf %a, %b : f32
    tm_tensor.yield %sum : f32
  } -> !rows, tensor<2x4xf32>
  return %kept, %biased, %sums#0 : !rows, !rows, !rows
}
"""


def test_attention_and_scans_of_torch_mlir(written):
    given = {"x": normal(2, 4, 6), "keep": normal(2, 4, 4) > 0, "bias": normal(2, 4, 4)}
    given["keep"][0, 1] = False
    x, keep, bias = map(torch.from_numpy, given.values())
    attend = F.scaled_dot_product_attention
    expected = attend(x, x, x, keep), attend(x, x, x, bias, scale=0.75), x.cumsum(2)
    results = treadle.compile(written(OF_TORCH)).run(given).values()
    for found, wanted in zip(results, expected, strict=True):
        assert_close(found, wanted.numpy(), 1e-4)


def test_poison_in_a_function_can_be_filled_in(written):
    text = """func.func @f(%x: f32) -> f32 {
      %none = ub.poison : vector<2xf32>
      %one = vector.insert %x, %none[1] : f32 into vector<2xf32>
      %y = vector.extract %one[1] : f32 from vector<2xf32>
      return %y : f32
    }"""
    assert treadle.compile(written(text)).call("f", 2.5) == 2.5
