"""The files that rocBLAS reads. `benchmarks/rocblas.py` has a real one load them."""

import shutil
import struct

import msgpack
import numpy as np
import pytest

from benchmarks.rocblas_hip import kernels_of
from tests.support.gemm import CUSTOM, LOGIC, contents, custom_kernel, write
from treadle import ArtifactError, InputError, TargetError, gemm
from treadle.gemm.arguments import pack, second_kernels
from treadle.gemm.formats.source import parse_architectures
from treadle.gemm.index import read_index
from treadle.gemm.plan import CustomPolicy, make_plans
from treadle.gemm.problem import Problem, ProblemType
from treadle.gemm.ranking import table_rows
from treadle.gemm.solution import along_depth
from treadle.gemm.stages import Unit
from treadle.ir.device import Span
from treadle.kernels.gpu.gemm import why_invalid

STEM = "TensileLibrary_Cijk_Ailk_Bljk_SB_gfx90a"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rocblas")
    write(folder, custom_kernel(), f"{CUSTOM}.s")
    built = gemm.build(
        write(folder, LOGIC), folder / "out", format="rocblas", custom_kernels=folder
    )
    assert "rocBLAS will find no kernel for 99 kinds of product" in built.warnings[0]
    return folder / "out"


def test_the_index_leads_to_every_kernel(folder):
    files = contents(folder)
    master = msgpack.unpackb(files["TensileLibrary_lazy_gfx90a.dat"])
    [(operation, by_type)] = master["library"]["rows"][0]["library"]["map"].items()
    assert operation == "Contraction_l_Ailk_Bljk_Cijk_Dijk"
    assert by_type["rows"][0]["library"] == {"type": "Placeholder", "value": STEM}
    table = msgpack.unpackb(files[f"{STEM}.dat"])
    assert [each["index"] for each in table["solutions"]] == list(range(5))
    for solution in table["solutions"]:
        mapping = solution["sizeMapping"]
        kernels = kernels_of(files[STEM + (".hsaco" if mapping["sourceKernel"] else ".co")])
        assert kernels[solution["name"]][".max_flat_workgroup_size"] == mapping["workGroup"][0]
        if mapping["globalSplitU"] > 1:
            assert {"Cijk_S_PostGSU3", "Cijk_S_PostGSU3_VW2"} <= kernels.keys()
    assert b"BetaValue" not in files[f"{STEM}.dat"], "rocBLAS's cache of choices ignores beta"
    exact, near, general = (row["library"] for row in table["library"]["rows"])
    assert sorted(row["key"] for row in exact["table"]) == [[10, 10, 1, 10], [10, 10, 5, 10]]
    assert (len(near["table"]), general["index"]) == (5, 0)
    assert "treadle_gemm.c" not in files


@pytest.mark.parametrize("k", [7, 101])
def test_treadle_calls_it_too(folder, k):
    a, b = np.random.default_rng(0).integers(-4, 5, (2, 3, 19, k)).astype(np.float32)
    library = gemm.load(folder, device="sim:check")
    np.testing.assert_array_equal(library.gemm(a, b.mT, alpha=2), 2 * a @ b.mT)


@pytest.mark.parametrize(
    ("kind", "layout", "middle"),
    [
        (ProblemType("S", "NN", convention="rocblas"), "4Q2f", (2, 3)),
        (ProblemType("S", "NN", convention="rocblas5"), "8Q2f", (5, 6, 7, 8, 2, 3)),
        (ProblemType("HHH", "NN", True, convention="rocblas"), "8Q2e", (5, 6, 7, 8, 2, 3)),
        (ProblemType("Z", "NN", convention="rocblas"), "4Q4d", (2, 0, 3, 0)),
    ],
)
def test_tensiles_arguments(kind, layout, middle):
    problem = Problem(*range(30, 34), *range(20, 28), alpha=2, beta=3, offsets=(5, 6, 7, 8))
    words = pack(kind, problem, {name: Span(name, n, 0) for n, name in enumerate("dcab", 10)})
    packed = struct.pack(f"<{len(words)}q", *[getattr(each, "address", each) for each in words])
    expected = *range(10, 14), *middle, *range(20, 28), *range(30, 34)
    assert struct.unpack_from(f"<{layout}12I", packed) == expected


def test_the_second_kernels_that_tensile_may_ask_for():
    kind = ProblemType("D", "NN", True, convention="rocblas")
    assert second_kernels(kind, 20) == {
        "Cijk_D_GB_PostGSU4_mod16": 256,
        "Cijk_D_GB_PostGSU4_mod16_VW2": 512,
    }
    assert second_kernels(kind, 128)["Cijk_D_GB_PostGSU64_mod64_VW2_R4"] == 128
    assert list(second_kernels(ProblemType("I8II", "NN", convention="rocblas"), 4)) == [
        "Cijk_I_PostGSU"
    ]


def test_every_chip_has_a_default_library():
    targets = parse_architectures("all")
    plans = make_plans([], targets, CustomPolicy(), "rocblas5", has_defaults=True)
    assert len(plans) == len(targets) * 2 * (9 * 4 + 2 * 9)
    for plan in plans:
        for each in plan.solutions.values():
            assert not why_invalid(
                each.tiling, plan.kind.dtype, along_depth(plan.kind), plan.target
            )
    unit = Unit.of(plans[0])
    unit.kernel_of = {name: name for name in unit.recipes}
    rows = table_rows(plans[0], list(map(unit.entry, plans[0].solutions)))
    assert {row.solution for row in rows} == set(range(len(plans[0].solutions)))


def test_a_folder_changes_its_format(library, tmp_path):
    path = write(tmp_path, "{architectures: gfx90a, problems: [{type: i8, transposes: TN}]}")
    gemm.build(path, shutil.copytree(library, tmp_path / "out"), format="rocblas5", jobs=1)
    assert read_index(tmp_path / "out").tables[0].kind.convention == "rocblas5"
    assert all(n.startswith(("Tensile", "index", "report")) for n in contents(tmp_path / "out"))


def test_what_is_refused(tmp_path):
    write(tmp_path, "AMD's", "TensileLibrary_lazy_gfx906.dat")
    with pytest.raises(ArtifactError, match="belongs to a library that Treadle did not build"):
        gemm.build([], tmp_path, "gfx906", format="rocblas")
    with pytest.raises(TargetError, match="one library for gfx906:xnack- and gfx906"):
        gemm.build([], tmp_path, "gfx906:xnack-,gfx906", format="rocblas")
    with pytest.raises(InputError, match="needs a file, or for the default library `--arch`"):
        gemm.build([], tmp_path)
    with pytest.raises(InputError, match="unknown format 'hipblas'"):
        gemm.build([], tmp_path, "gfx906", format="hipblas")
