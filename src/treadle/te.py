"""Tensor expressions and their schedules, named as in TVM 0.19, and all of `tir`."""

from treadle import tir
from treadle.driver.intrinsic_check import check_intrin
from treadle.kernels.micro import matmul_intrin
from treadle.schedule.axis import reduce_axis, thread_axis
from treadle.schedule.device.matrix import matrix_intrin
from treadle.schedule.language.buffers import ExternOp, extern
from treadle.schedule.language.declared import DeclaredIntrinsic, decl_tensor_intrin
from treadle.schedule.language.schedule import Schedule, create_schedule
from treadle.schedule.language.stages import TensorStage
from treadle.schedule.language.tensor import (
    ComputeOp,
    PlaceholderOp,
    ScanOp,
    Tensor,
    compute,
    placeholder,
    scan,
)
from treadle.tir import *  # noqa: F403

__all__ = [
    "ComputeOp",
    "ExternOp",
    "PlaceholderOp",
    "ScanOp",
    "Schedule",
    "Stage",
    "Tensor",
    "TensorIntrin",
    "check_intrin",
    "compute",
    "create_schedule",
    "decl_tensor_intrin",
    "extern",
    "matmul_intrin",
    "matrix_intrin",
    "placeholder",
    "reduce_axis",
    "scan",
    "thread_axis",
]
__all__ += tir.__all__

Stage, TensorIntrin = TensorStage, DeclaredIntrinsic
