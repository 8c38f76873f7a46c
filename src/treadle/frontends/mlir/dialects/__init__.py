"""The rule for each operation. Importing a module here registers its rules."""

from treadle.frontends.mlir.dialects import (
    affine,
    arith,
    cf,
    func,
    gpu,
    linalg,
    math,
    memref,
    scf,
    transfers,
    vector,
)
from treadle.frontends.mlir.syntax import FUNCTIONS, MODULES
from treadle.frontends.mlir.translator import RULES

__all__ = [
    "SUPPORTED",
    "affine",
    "arith",
    "cf",
    "func",
    "gpu",
    "linalg",
    "math",
    "memref",
    "scf",
    "transfers",
    "vector",
]

#: The operation around each of these translates it.
_TERMINATORS = """
    affine.yield cf.br cf.cond_br cf.switch func.return gpu.return gpu.terminator gpu.yield
    linalg.yield llvm.return memref.alloca_scope.return scf.condition scf.forall.in_parallel
    scf.reduce scf.reduce.return scf.yield vector.yield
"""

SUPPORTED = frozenset({*RULES, *_TERMINATORS.split(), *FUNCTIONS, *MODULES, "memref.global"})
