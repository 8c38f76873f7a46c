"""Random matrices in every block format, each with its weights in f64, worked out separately."""

import numpy as np

from treadle.graph.blocks import BF16, F16, BlockFormat, BlockMatrix, Blocks, halves
from treadle.ir.dtypes import DType

f16, bf16, f32 = DType.f16, DType.bf16, DType.f32
WHOLE_LEVELS = tuple(float(round(n**3 / 5.1 + 3 * n)) for n in range(-8, 8))

FORMATS = {
    "q4_0": BlockFormat(4, 32, f16, zero=8),
    "q4_1": BlockFormat(4, 32, f16, has_offsets=True),
    "q5_0": BlockFormat(5, 32, f16, zero=16),
    "q5_1": BlockFormat(5, 32, f16, has_offsets=True),
    "q8_0": BlockFormat(8, 32, f16, zero=128),
    "q2_k": BlockFormat(2, 16, f16, has_offsets=True, sub_bits=4, blocks_per_group=16),
    "q3_k": BlockFormat(3, 16, f16, zero=4, sub_bits=6, blocks_per_group=16),
    "q4_k": BlockFormat(4, 32, f16, has_offsets=True, sub_bits=6, blocks_per_group=8),
    "q5_k": BlockFormat(5, 32, f16, has_offsets=True, sub_bits=6, blocks_per_group=8),
    "q6_k": BlockFormat(6, 16, f16, zero=32, sub_bits=8, blocks_per_group=16),
    "iq4_nl": BlockFormat(4, 32, f16, table=WHOLE_LEVELS),
    "iq4_xs": BlockFormat(4, 32, f16, table=WHOLE_LEVELS, sub_bits=6, blocks_per_group=8),
    "bnb4": BlockFormat(4, 64, f32, table=tuple(n**3 / 512 for n in range(-8, 8))),
    "nbits2": BlockFormat(2, 16, f32, has_zero_points=True),
    "nbits4": BlockFormat(4, 128, f32, has_zero_points=True),
    "nbits8": BlockFormat(8, 256, f16, has_zero_points=True),
    "q4": BlockFormat(4, 32, bf16, zero=8),
    "q8": BlockFormat(8, 128, bf16, zero=128),
    "channels": BlockFormat(8, 352, f32, zero=128),
    "f16": F16,
    "bf16": BF16,
}


def random_matrix(form, rows, length, seed=0):
    """A `BlockMatrix`, and the f64 array that it stands for."""
    rng = np.random.default_rng([seed, rows, length])
    if form.is_half:
        array = rng.standard_normal((rows, length)).astype(form.dtype.numpy)
        return halves(array), array.astype(np.float64)
    padded, k = form.padded(length), np.arange(length)

    def integers(bits, span, is_signed=False):
        low = -(1 << bits - 1) if is_signed else 0
        return rng.integers(low, low + (1 << bits), (rows, padded // span))

    def factors(name, size):
        arrays[name] = (rng.standard_normal((rows, padded // form.group)) * size).astype(
            form.dtype.numpy
        )
        result = arrays[name].astype(np.float64)[:, k // form.group]
        if form.sub_bits:
            own = integers(form.sub_bits, form.block, not form.has_offsets)
            arrays[f"sub{name}"] = own.astype(np.int8)
            result *= own[:, k // form.block]
        return result

    codes = integers(form.bits, 1)
    arrays = {"codes": codes.astype(np.uint8)}
    levels = np.array(form.table)[codes[:, k]] if form.table else codes[:, k] - form.zero
    if form.has_zero_points:
        arrays["zero_points"] = integers(form.bits, form.block).astype(np.uint8)
        levels = levels - arrays["zero_points"][:, k // form.block]
    weights = levels * factors("scales", 2.0 ** -(form.bits + form.sub_bits))
    if form.has_offsets:
        weights += factors("offsets", 2.0**-form.sub_bits)

    def read(chosen):
        return Blocks(form, **{name: array[chosen] for name, array in arrays.items()})

    return BlockMatrix(form, (rows, length), read), weights
