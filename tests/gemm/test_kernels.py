"""From Tensile's parameters to code, and that code against NumPy."""

import dataclasses
import re

import pytest

from treadle.codegen.backend import compile_function
from treadle.codegen.lower import lower_to_llvm
from treadle.gemm.arguments import second_kernels
from treadle.gemm.derive import departures, derive
from treadle.gemm.formats.parameters import USED
from treadle.gemm.geometry import RejectedError, geometry
from treadle.gemm.index import Entry
from treadle.gemm.kernel import PartSums, build_kernel
from treadle.gemm.problem import ProblemType
from treadle.gemm.validation import Subject, validate
from treadle.targets import parse_target

TARGET, SGEMM = parse_target("gfx90a"), ProblemType("S", "NN")
BASE = {"WorkGroup": (8, 8, 1), "DepthU": 4, "GlobalReadVectorWidth": 1, "StaggerU": 2}
DGEMM = {
    "DepthU": 16,
    "GlobalReadVectorWidth": 2,
    "StaggerU": 4,
    "StaggerUStride": 128,
    "WorkGroupMapping": 4,
}
CHANGES = [
    {},
    {"MacroTile": (8, 16)},
    {"MacroTile0": 16, "MacroTile1": 8},
    {"ThreadTile": (2, 2)},
    {"WorkGroup": (16, 4, 1)},
    {"DepthU": 8},
    {"MatrixInstruction": (16, 16, 4, 1), "ThreadTile": (1, 16)},
    {"MatrixInstruction": (16, 16, 4, 1), "ThreadTile": (1, 16), "WavefrontSize": 32},
    {"MatrixInstruction": (16, 16, 4, 1, 1, 2, 1, 1, 1)},
    {"GlobalReadVectorWidth": 2},
    {"GlobalLoadVectorWidthA": 2},
    {"GlobalLoadVectorWidthB": 2},
    {"VectorWidth": 2},
    {"StoreVectorWidth": 1},
    {"StaggerU": 4},
    {"StaggerUStride": 64},
    {"WorkGroupMapping": 3},
    {"WorkGroupMapping": -3},
    {"PrefetchGlobalRead": 0},
    {"PrefetchGlobalRead": 2},
    {"1LDSBuffer": 1},
    {"LdsPad": 1},
    {"LdsPadA": 1},
    {"LdsPadB": 1},
    {"LdsPad": 1, "LdsBlockSizePerPad": 256},
    {"LdsPad": 1, "LdsBlockSizePerPadA": 256},
    {"LdsPad": 1, "LdsBlockSizePerPadB": 256},
    {"GlobalSplitU": 2},
    {"LocalSplitU": 2},
    *[{f"Assert{size}ElementMultiple": 4} for size in ("Free0", "Free1", "Summation")],
    *[{f"AssertSize{how}": ((3, 64),)} for how in ("Equal", "GreaterThan", "LessThan", "Multiple")],
    *[{f"AssertStride{matrix}Equal": ((1, 64),)} for matrix in "ABCD"],
    *[{name: 1} for name in ("AssertAlphaValue", "AssertBetaValue", "AssertCEqualsD")],
]


def test_every_parameter_changes_the_machine_code_and_the_name():
    others = {"CustomKernelName", "DirectToVgprA", "DirectToVgprB"}
    assert {name for each in CHANGES for name in each} == USED.keys() - others
    solutions = [derive(BASE | each, SGEMM, TARGET) for each in CHANGES]
    codes = [compile_function(build_kernel(each, "kernel"), TARGET).code for each in solutions]
    assert [each for each, code in zip(CHANGES, codes, strict=True) if codes.count(code) > 1] == []
    assert len({each.name for each in solutions}) == len(CHANGES)


def test_both_forms_of_a_matrix_instruction():
    kind = ProblemType("D", "NN")
    nine = derive(DGEMM | {"MatrixInstruction": (16, 16, 4, 1, 1, 2, 8, 4, 1)}, kind, TARGET)
    four = {"MatrixInstruction": (16, 16, 4, 1), "ThreadTile": (2, 128), "WorkGroup": (64, 4, 1)}
    assert derive(DGEMM | four, kind, TARGET) == nine
    assert nine.name.startswith("Cijk_Ailk_Bljk_DB_MT128x128x16_MI16x16x4x1_GRVW2_SU4_SUS128_WGM4_")
    assembly = compile_function(build_kernel(nine, "kernel"), TARGET, want_text=True).assembly
    assert "v_mfma_f64_16x16x4" in assembly and "global_load_dwordx4" in assembly
    assert re.search(r"\.private_segment_fixed_size: 0\b", assembly)


def test_an_instruction_of_several_blocks_keeps_its_tile():
    tiling = derive({"MatrixInstruction": (32, 32, 1, 2, 2, 1, 2, 2, 1)}, SGEMM, TARGET).tiling
    assert (tiling.unit, tiling.tile, tiling.threads) == ((32, 32, 2), (64, 128), 128)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"MacroTile": (30, 32)}, "MacroTile is 30x32, but the threads cover 24x32"),
        ({"MatrixInstruction": (32, 32, 8, 1)}, r"\[32, 32, 8, 1\] is not available for f32"),
        ({"GlobalReadVectorWidth": 8}, "a vector of 8 f32 is over 16 bytes"),
        ({"DepthU": 6, "LocalSplitU": 4}, "the depth 6 is not a multiple of 4"),
        ({"DepthU": 512}, "bytes of shared memory, and gfx90a has 65536"),
        ({"LocalSplitU": 2, "WorkGroup": (8, 8, 4)}, "WorkGroup's third number is 4"),
        ({"AssertStrideAEqual": ((0, 2),)}, "1 apart"),
        ({"AssertSizeEqual": ((0, 6),), "AssertFree0ElementMultiple": 4}, "no size has m % 4"),
    ],
)
def test_rejections(changes, reason):
    with pytest.raises(RejectedError, match=reason):
        derive(BASE | changes, SGEMM, TARGET)


@pytest.mark.parametrize(
    ("types", "given", "changed"),
    [
        ("S", {"MatrixInstruction": (16, 16, 4, 1, 1, 4, 4, 2, 2), "DepthU": 32}, []),
        (
            "S",
            {"MatrixInstruction": (4, 4, 1, 16, 16, 1, 1, 4, 1)},
            ["MatrixInstruction", "WorkGroup"],
        ),
        ("S", {"MacroTile": (128, 128), "DepthU": 64, "LdsPad": 4}, ["DepthU"]),
        ("S", {"MacroTile": (128, 128), "DepthU": 128, "DirectToVgprA": 1}, ["DepthU"]),
        ("F8SS", {"MatrixInstruction": (32, 32, 16, 1, 1, 1, 1, 2, 2)}, ["MatrixInstruction"]),
    ],
)
def test_what_fits_in_tensile_keeps_its_tile(types, given, changed):
    solution, shape = derive(given, ProblemType(types, "NN"), TARGET), geometry(given)
    assert departures(given, solution) == changed
    assert (solution.tile[:2], solution.tiling.threads) == (shape.tile, 256)


def subject(types, transposes, changes, **options):
    kind = ProblemType(types, transposes, **options)
    solution = derive(BASE | {"ThreadTile": (2, 2)} | changes, kind, TARGET)
    tiling, name, parts = solution.tiling, solution.name, solution.global_split
    recipes = {name: solution} | {
        name: PartSums(kind, count) for name, count in second_kernels(kind, parts).items()
    }
    texts = {
        name: lower_to_llvm(build_kernel(each, name), TARGET, "default")
        for name, each in recipes.items()
    }
    entry = Entry(name, name, "", solution.tile, tiling.threads, parts, solution.conditions)
    return Subject(kind, entry, tiling.mapping, texts)


def test_every_type_and_transposition_against_numpy():
    fixed = {"AssertSizeEqual": ((0, 20),), "AssertStrideAEqual": ((1, 64),), "AssertCEqualsD": 1}
    subjects = [
        subject(
            "S", "NT", {"PrefetchGlobalRead": 2, "WorkGroupMapping": -3, "GlobalReadVectorWidth": 2}
        ),
        subject("D", "TN", {"GlobalSplitU": 3, "LocalSplitU": 2, "AssertFree0ElementMultiple": 2}),
        subject("HHS", "TT", {"MatrixInstruction": (16, 16, 16, 1, 1, 1, 2, 2, 1), "DepthU": 16}),
        subject("HSS", "NN", fixed | {"AssertBetaValue": -1}),
        subject("BBS", "NN", {"AssertSummationElementMultiple": 2, "GlobalReadVectorWidth": 4}),
        subject("I8II", "TN", {"PrefetchGlobalRead": 0, "GlobalReadVectorWidth": 4}),
    ]
    assert validate(TARGET, subjects) == [5] * len(subjects)


def test_complex_packed_and_8_bit_types_in_each_convention():
    matrix, split = {"MatrixInstruction": (16, 16, 4, 1, 1, 1, 1, 2, 1)}, {"GlobalSplitU": 2}
    padded = {"LdsPad": 1, "LdsBlockSizePerPad": 512}
    subjects = [
        subject(
            "C",
            "NC",
            {"GlobalReadVectorWidth": 2} | padded | {"AssertBetaValue": -1},
            has_tables=True,
        ),
        subject("C", "CN", matrix | split | padded, convention="rocblas", has_tables=True),
        subject("Z", "TT", {}, convention="rocblas5"),
        subject("4xi8II", "NT", split, convention="rocblas5"),
        subject("4xi8II", "TN", {"GlobalReadVectorWidth": 2}),
        subject("HHH", "NT", {}, convention="rocblas"),
        subject("F8B8B8S", "TN", {"GlobalReadVectorWidth": 4} | split, has_tables=True),
        subject("F8F8S", "NT", {}, convention="rocblas", mode="StochasticRounding"),
    ]
    assert validate(TARGET, subjects) == [5] * len(subjects)


def test_the_simulator_bounds_what_a_table_leads_to():
    doubles = subject("D", "NN", {}, has_tables=True)
    floats = dataclasses.replace(doubles, kind=ProblemType("S", "NN", has_tables=True))
    [verdict] = validate(TARGET, [floats])
    assert "out-of-bounds access" in verdict and "of the buffer 'b', which has 4 bytes" in verdict


def test_validation_finds_faults():
    right = subject("S", "NN", {"AssertSummationElementMultiple": 4})
    unchecked = dataclasses.replace(right, entry=dataclasses.replace(right.entry, predicates=()))
    [verdict] = validate(TARGET, [unchecked])
    assert re.match(r"at the size \[1, 1, 1, 1\]: 1 elements of D differ from NumPy's", verdict)
