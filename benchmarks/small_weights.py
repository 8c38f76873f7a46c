"""The files with weights of 4, 8 and 16 bits that the benchmark runs."""

import logging
from dataclasses import dataclass
from functools import cache

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks import models
from benchmarks.workloads import once

SIDE, _BLOCK = 2048, 32
#: The results that are compared with the reference.
CHECKED_COLUMNS = slice(0, SIDE, 67)
#: Several times what a last-level cache holds.
_BYTES = 170e6


@dataclass(frozen=True)
class Products:
    """The sum of one input's products by many random matrices."""

    bits: int
    has_byte_activations: bool

    def __str__(self):
        return f"{self.bits}-bit weights, {'8-bit' if self.has_byte_activations else 'f32'} rows"

    @property
    def count(self):
        return round(_BYTES / self._matrix_bytes)

    @property
    def nbytes(self):
        return self.count * self._matrix_bytes

    @property
    def _matrix_bytes(self):
        return SIDE * SIDE // _BLOCK * (_BLOCK * self.bits // 8 + 4)

    def operations(self, rows):
        return 2 * rows * SIDE * SIDE * self.count

    def inputs(self, rows):
        return np.random.default_rng(rows).standard_normal((rows, SIDE), np.float32)

    def expected(self, rows):
        """The `CHECKED_COLUMNS`, from f64."""
        return (self.inputs(rows) @ _checked_weights(self).T).astype(np.float32)

    def path(self):
        name = f"int{self.bits}{'-bytes' * self.has_byte_activations}"
        return once(models.path("products", name), lambda path: onnx.save(self._model(), path))

    def matrices(self):
        """The codes and the scales of each."""
        random, blocks = np.random.default_rng(self.bits), (SIDE, SIDE // _BLOCK)
        for _ in range(self.count):
            codes = np.frombuffer(random.bytes(SIDE * SIDE * self.bits // 8), np.uint8)
            yield codes.reshape(*blocks, -1), random.standard_normal(blocks, np.float32)

    def _model(self):
        sizes = {"K": SIDE, "N": SIDE, "bits": self.bits, "block_size": _BLOCK}
        settings = {"domain": "com.microsoft", "accuracy_level": 4 * self.has_byte_activations}
        nodes, tensors, total = [], [], "x"
        for n, arrays in enumerate(self.matrices()):
            names = f"codes{n}", f"scales{n}"
            tensors += map(numpy_helper.from_array, arrays, names)
            nodes.append(
                helper.make_node("MatMulNBits", ["x", *names], [f"p{n}"], **sizes, **settings)
            )
            if n:
                nodes.append(helper.make_node("Add", [total, f"p{n}"], [f"sum{n}"]))
            total = nodes[-1].output[0]
        x, y = (
            helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["rows", SIDE])
            for name in ("x", total)
        )
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        graph = helper.make_graph(nodes, "products", [x], [y], tensors)
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


@cache
def _checked_weights(products):
    total = 0
    for packed, scales in products.matrices():
        codes = packed[CHECKED_COLUMNS].astype(np.float64)
        if products.bits == 4:
            codes = np.stack([codes % 16, codes // 16], axis=-1).reshape(*codes.shape[:2], -1)
        total += (codes - 2 ** (products.bits - 1)) * scales[CHECKED_COLUMNS, :, None]
    return total.reshape(-1, SIDE)


def four_bit_minilm():
    def write(path):
        from onnxruntime.quantization import matmul_nbits_quantizer as tool

        tool.logger.setLevel(logging.WARNING)
        model = onnx.load(models.path("minilm"))
        quantizer = tool.MatMulNBitsQuantizer(model, block_size=_BLOCK, accuracy_level=4)
        quantizer.process()
        onnx.save(quantizer.model.model, path)

    return once(models.path("minilm", "nbits"), write)


def half_minilm():
    def write(path):
        from onnxruntime.transformers.onnx_model import OnnxModel

        model = OnnxModel(onnx.load(models.path("minilm")))
        model.convert_float_to_float16(keep_io_types=True)
        model.save_model_to_file(str(path))

    return once(models.path("minilm", "float16"), write)


def weight_bytes(path):
    return sum(numpy_helper.to_array(each).nbytes for each in onnx.load(path).graph.initializer)
