"""A function on tensors, as a graph. Importing a module here registers its rules."""

from treadle.frontends.mlir.syntax import MODULES
from treadle.frontends.mlir.tensors import control, scalars, structured, torch, views
from treadle.frontends.mlir.tensors.importer import RULES, import_model

__all__ = ["SUPPORTED", "control", "import_model", "scalars", "structured", "torch", "views"]

_AROUND = "func.func func.return linalg.yield scf.condition scf.yield tensor.yield tm_tensor.yield"

SUPPORTED = frozenset({*RULES, *_AROUND.split(), MODULES[0]})
