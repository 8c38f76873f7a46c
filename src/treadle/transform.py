"""The settings of TVM's passes, which its programs wrap around `build`."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from treadle.schedule.refusals import refusal

__all__ = ["PassContext"]


def PassContext(
    opt_level: int = 2, config: Mapping[str, Any] | None = None, **others: object
) -> AbstractContextManager[None]:
    """It has no effect, as its settings change only speed. A pass of your own is refused."""
    if (config or {}).get("tir.add_lower_pass") or others.get("instruments"):
        cause = "Treadle has no TensorIR for a pass or an instrument to work on."
        raise refusal("add a pass", cause, "Make the change in the schedule.")
    return nullcontext()
