"""Reading the three kinds of file, and what is said of a bad one."""

import re
from pathlib import Path

import pytest

from tests.support.gemm import CONFIG, CUSTOM, LOGIC, SMALL, write
from treadle import ModelError, TargetError
from treadle.gemm.formats import read_source
from treadle.gemm.formats.source import parse_architectures
from treadle.gemm.plan import CustomPolicy, make_plans
from treadle.gemm.problem import ProblemType


def plans_of(*paths, architectures=None):
    targets = architectures and parse_architectures(architectures)
    return make_plans(list(map(read_source, paths)), targets, CustomPolicy())


def test_a_config(tmp_path):
    source = read_source(write(tmp_path, CONFIG))
    [request] = source.requests
    assert request.kind.name == "Cijk_Ailk_Bljk_SB"
    assert request.sizes == [(2048, 2048, 1, 64), (16, 16, 1, 5), (32, 32, 1, 5)]
    assert [(each.parameters.get("DepthU"), each.count) for each in request.candidates] == [
        (4, 2),
        (4096, 2),
        (None, 1),
    ]
    assert source.unused == {"EdgeType", "PrefetchLocalRead", "GlobalParameters.PrintLevel"}


def test_tensiles_defaults_and_the_numbering_without_a_batch(tmp_path):
    text = """BenchmarkProblems:
    - - {DataType: h, HighPrecisionAccumulate: True}
      - ForkParameters:
          - AssertSizeMultiple: [{2: 8}]
          - Groups: [[{DepthU: 8, StaggerU: 0}, {DepthU: 16}]]
        BenchmarkFinalParameters: [ProblemSizes: [Range: [[128, 128, 128, 900], [7], 0]]]
    """
    [request] = read_source(write(tmp_path, text)).requests
    assert request.kind.name == "Cijk_Ailk_Bjlk_HHS_BH"
    assert request.sizes == [(m, 7, 1, m) for m in (128, 256, 512, 896)]
    assert [each.parameters for each in request.candidates] == [
        {"AssertSizeMultiple": ((3, 8),), "DepthU": 8, "StaggerU": 0},
        {"AssertSizeMultiple": ((3, 8),), "DepthU": 16},
    ]


def test_library_logic(tmp_path):
    [request] = read_source(write(tmp_path, LOGIC + "- null\n" * 3 + "- Equality\n")).requests
    assert request.kind == ProblemType("S", "NN") and request.is_exact_only
    assert request.candidates[1].parameters["ThreadTile"] == (1, 1)
    assert request.winners[-1] == ((200, 200, 1, 64), 3, 9.0)


def test_experimental_logic_serves_only_alone(tmp_path):
    text = """
    LibraryType: DecisionTree
    ArchitectureName: gfx90a
    ProblemType: {DataType: 0, TransposeB: false}
    Solutions: [{MacroTile: [48, 16]}]
    """
    [alone] = plans_of(trees := write(tmp_path, text, "trees.yaml"))
    assert alone.sizes and "MT48x16" in min(alone.asked)
    [both] = plans_of(trees, write(tmp_path, LOGIC.replace("[0, 1.0]", "[0, .inf]")))
    assert not both.sizes and "trees.yaml is experimental, and is left out" in both.warnings[0]
    assert both.winners[0][2] == 0


def test_rows_that_lose_their_solution_are_counted(tmp_path):
    [plan] = plans_of(write(tmp_path, LOGIC.replace("GlobalSplitU: 3", "DepthU: 4096")))
    assert "on gfx90a, 2 of 5 rows lost their solution" in plan.warnings[-1]


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ("3, TransposeA: 1, ComplexConjugateA: 1, StridedBatched: 0", "AlikC_Bljk_ZB_GB"),
        ("4", "Ailk_Bljk_HB"),
        ("4, HighPrecisionAccumulate: 1, Fp16AltImpl: 1", "Ailk_Bljk_HHS_BHR"),
        ("0, F32XdlMathOp: 9", "Ailk_Bljk_SB_MX"),
        ("5, DestDataType: 6", "Ailk_Bljk_4xi8II_BH"),
        ("13, DestDataType: 11, StochasticRounding: 1", "Ailk_Bljk_B8F8B8S_BH_SR"),
    ],
)
def test_problem_types(tmp_path, fields, name):
    [request] = read_source(write(tmp_path, LOGIC.replace("Type: 0", f"Type: {fields}"))).requests
    assert request.kind.name == f"Cijk_{name}"


@pytest.mark.parametrize("numbers", ["0011", "3210", "5678"])
def test_a_row_names_a_solution_by_its_place(tmp_path, numbers):
    text = re.sub(r"(?<=SolutionIndex: )\d", lambda own: numbers[int(own[0])], LOGIC)
    [request] = read_source(write(tmp_path, text)).requests
    assert [winner for _, winner, _ in request.winners] == [0, 1, 1, 2, 3]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_byte_order_mark_and_line_endings_make_no_difference(tmp_path, encoding):
    expected = read_source(path := write(tmp_path, CONFIG))
    text = CONFIG.replace("DataType: s", "DataType: S  # é").replace("\n", "\r\n")
    path.write_bytes(text.encode(encoding))
    assert read_source(path) == expected


@pytest.mark.parametrize(("encoding", "line"), [("utf-16", 1), ("cp1252", 2)])
def test_another_encoding_is_named_as_the_cause(tmp_path, encoding, line):
    (path := tmp_path / "input.yaml").write_bytes(f"\n# é\n{CONFIG}".encode(encoding))
    with pytest.raises(ModelError, match=f"line {line} is not UTF-8 text\n  Save the file as"):
        read_source(path)


def test_quoted_numbers_and_no_break_spaces(tmp_path):
    expected = read_source(path := write(tmp_path, CONFIG))
    path.write_bytes(CONFIG.replace("DepthU: [4,", "DepthU:\xa0['4',").encode())
    assert read_source(path) == expected


def test_a_repeated_key_is_a_warning(tmp_path):
    source = read_source(write(tmp_path, SMALL + "      DepthU: 8\n"))
    assert source.requests[0].candidates[0].parameters["DepthU"] == 8
    assert source.warnings == [f"{source.name}:8: DepthU is given again. The last counts."]


ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(12))
WIDE = "".join(
    f"      {name}: {list(range(100))}\n" for name in ("LdsPadA", "LdsPadB", "MaxOccupancy")
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CONFIG.replace("[4, 4096]", "[4, 4096"), r":15: broken YAML: .* from line 14"),
        (
            CONFIG.replace("DepthU", "DeptU"),
            r":14: unknown parameter: 'DeptU'. Did you mean DepthU\?",
        ),
        (CONFIG.replace("TransposeB", "transposeb"), r":6: .* Did you mean TransposeB\?"),
        (CONFIG.replace("ForkParameters", "ForkParams"), r":11: .* Did you mean ForkParameters\?"),
        (CONFIG.replace("4096", "deep"), r":14: DepthU must be a whole number .*, not 'deep'"),
        (
            CONFIG.replace("[[2, 2]]", "[[2]]"),
            r":13: ThreadTile must be a list of 2 numbers, not \[2\]",
        ),
        (
            CONFIG.replace("Type: s", "Type: I"),
            r":5: the data type I \(int32\) is not supported",
        ),
        (CONFIG.replace("Batched", "UseInitialStridesAB"), r":7: UseInitialStridesAB: True is not"),
        (
            CONFIG.replace("[16, 16, 32]", "[1, 1, 2000000000]"),
            r":19: this makes 2,000,000,001 sizes",
        ),
        (CONFIG.replace(CUSTOM, "../kernel"), r":15: each of CustomKernels must be a name"),
        (LOGIC.replace("DataType: 0", "DataType: 9"), r":5: the data type X \(xfloat32\)"),
        (LOGIC.replace("Type: 0", "Type: 2, ComplexConjugateB: 1"), ":5: ComplexConjugateB needs"),
        (
            LOGIC.replace("Type: 0", "Type: 10, DestDataType: 1"),
            ":5: the DestDataType D .* F8. Use",
        ),
        ("LibraryType: DecisionTree", ":1: the problem type has no DataType"),
        (SMALL + "    batches: lists", ":8: batches must be one of strided, pointers"),
        (
            LOGIC.replace("DepthU", "DephtU"),
            r":6: unknown parameter: 'DephtU'. Did you mean DepthU\?",
        ),
        (LOGIC.replace("[3, 9.0]", "[4, 9.0]"), r":15: no solution has the index 4"),
        (LOGIC[: LOGIC.index("- [2, 3")], r":1: library logic is a list of at least 8 items"),
        (SMALL + WIDE, r":4: the fork space has 2,000,000 solutions, and the limit .* 100,000"),
        (ALIASES, r":8: with its aliases expanded this has 21,111,111 nodes"),
        ("a: &a [*a]", r":1: the alias \*a has no anchor"),
        ("[" * 100 + "]" * 100, "nested over 64 deep"),
        ("\0", "it is not YAML text"),
        ("", "the file must be a Tensile config, library logic or the short form, not nothing"),
        (SMALL.replace("gfx90a", "gfx90b"), r":1: unknown GPU 'gfx90b'. Treadle"),
        (SMALL.partition("\n")[2], "names no architecture. Give one"),
    ],
    ids=lambda value: "" if "\n" in value else value[:30].strip("\0"),
)
def test_a_bad_file(tmp_path, text, message):
    with pytest.raises(ModelError, match=r"input\.yaml.*" + message):
        plans_of(write(tmp_path, text))


def test_lists_of_architectures():
    names = [each.name for each in parse_architectures("gfx906:xnack-; GFX90a,gfx1030;")]
    assert names == ["gfx906:xnack-", "gfx90a", "gfx1030"]
    with pytest.raises(TargetError, match="'sm_80' is not an AMD GPU"):
        parse_architectures("sm_80")


def test_a_chip_takes_another_chips_logic_only_if_it_has_none(tmp_path):
    other = LOGIC.replace("gfx90a", "gfx906").replace("DepthU: 4", "DepthU: 2")
    files = write(tmp_path, LOGIC), write(tmp_path, other, "other.yaml")
    plans = plans_of(*files, architectures="gfx900,gfx906:xnack-,gfx90a")
    assert [plan.candidates for plan in plans] == [8, 4, 4]
    assert "was tuned for 'gfx90a', and not for gfx900" in plans[0].warnings[0]
    assert [any("MT8x8x2" in name for name in plan.solutions) for plan in plans[1:]] == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("name", "chip", "solutions", "sizes"),
    [
        ("rocblas_sgemm_example.yaml", None, 1536, 76),
        ("ck_dgemm_90a_nn.yaml", "gfx90a", 1, 7),
        ("navi33_Cijk_Ailk_Bljk_SB.yaml", None, 1, 1),
        ("aldebaran_Cijk_Alik_Bjlk_DB.yaml", None, 14, 66),
    ],
)
def test_amds_own_files(name, chip, solutions, sizes):
    folder = Path(__file__).parents[3] / "shared" / "tensile"
    if not folder.parent.is_dir():  # Nothing can install these, so CI cannot insist on them.
        pytest.skip("needs files from Tensile and rocBLAS, which are not in this repository")
    [plan] = plans_of(Path(folder, name), architectures=chip)
    assert (plan.candidates, len(plan.sizes) + len(plan.winners)) == (solutions, sizes)
    assert not plan.rejected
