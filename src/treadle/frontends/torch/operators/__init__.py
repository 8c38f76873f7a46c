"""Importing this package fills the table of ATen operators."""

from treadle.frontends.torch.operators import (  # noqa: F401
    attention,
    indexing,
    layers,
    pointwise,
    reductions,
    shapes,
)
