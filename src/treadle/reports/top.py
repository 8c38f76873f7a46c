"""The best scores of a classifier."""

from __future__ import annotations

import numpy as np

from treadle.ir.dtypes import Array


def top_values(scores: Array, count: int) -> list[tuple[int, float]]:
    """The largest values of the first item of a batch, with their indices in row-major order."""
    values = (scores[:1] if scores.ndim > 1 else scores).astype(np.float64).ravel()
    return [(int(i), float(values[i])) for i in np.argsort(-values, kind="stable")[:count]]
