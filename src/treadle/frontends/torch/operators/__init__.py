"""Importing this package fills the table of ATen operators."""

from treadle.frontends.torch.operators import (  # noqa: F401
    attention,
    bessel,
    bits,
    complex,
    counting,
    indexing,
    layers,
    linalg,
    ordering,
    pointwise,
    pooling,
    random,
    reductions,
    sampling,
    segments,
    shapes,
    special,
)
