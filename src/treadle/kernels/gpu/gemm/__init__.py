"""The GPU's matrix product. It knows nothing of graphs: operands come through callbacks."""

from treadle.kernels.gpu.gemm.choice import choose_tiling
from treadle.kernels.gpu.gemm.kernel import build, count_workgroups
from treadle.kernels.gpu.gemm.tiling import Tiling, shared_bytes, why_invalid
from treadle.kernels.product import Operand, Product

__all__ = [
    "Operand",
    "Product",
    "Tiling",
    "build",
    "choose_tiling",
    "count_workgroups",
    "shared_bytes",
    "why_invalid",
]
