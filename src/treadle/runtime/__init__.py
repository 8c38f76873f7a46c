"""Loads an artifact's code into this process, and calls it."""

import sys

from treadle.runtime.arguments import Arguments
from treadle.runtime.families import check_device, open_device
from treadle.runtime.inputs import Signature
from treadle.runtime.outputs import Destinations

__all__ = ["Arguments", "Destinations", "Signature", "check_device", "open_device"]


def __getattr__(name: str) -> object:
    """Programs for TVM look here for what is `treadle.load`."""
    if name != "load_module":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return sys.modules["treadle"].load
