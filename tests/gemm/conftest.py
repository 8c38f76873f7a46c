"""Libraries that several tests read."""

import pytest

from tests.support.gemm import CUSTOM, LOGIC, custom_kernel, write
from treadle import gemm


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    """`LOGIC` with its custom kernel, and the fallbacks of two more problem types."""
    folder = tmp_path_factory.mktemp("gemm")
    write(folder, custom_kernel(), f"{CUSTOM}.s")
    others = (
        "architectures: gfx90a\nproblems: [{type: i8, transposes: TN}, {type: b, transposes: NT}]"
    )
    files = write(folder, LOGIC), write(folder, others, "others.yaml")
    gemm.build(files, folder / "library", custom_kernels=folder, strict=True, jobs=1)
    return folder / "library"


OTHER_TYPES = """\
LibraryLogic: {ArchitectureName: gfx90a}
BenchmarkProblems:
  - - {DataType: C, TransposeA: True, ComplexConjugateA: True, StridedBatched: False}
    - ForkParameters: [{WorkGroup: [8, 8, 1], ThreadTile: [1, 1], DepthU: 2, GlobalSplitU: 2}]
  - - {DataType: 4xi8}
    - CustomKernels: []
  - - {DataType: F8B8, DestDataType: B8}
    - CustomKernels: []
  - - {DataType: F8, StochasticRounding: True}
    - CustomKernels: []
"""


@pytest.fixture(scope="session")
def other_types(tmp_path_factory):
    folder = tmp_path_factory.mktemp("types")
    gemm.build(write(folder, OTHER_TYPES), folder / "library", jobs=1)
    return folder / "library"
