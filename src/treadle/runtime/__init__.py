"""Loads an artifact's code into this process, and calls it."""

from treadle.runtime.arguments import Arguments
from treadle.runtime.families import check_device, open_device
from treadle.runtime.inputs import Signature
from treadle.runtime.outputs import Destinations

__all__ = ["Arguments", "Destinations", "Signature", "check_device", "open_device"]
