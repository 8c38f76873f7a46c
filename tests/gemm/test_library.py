"""Selection, and calls from NumPy."""

import dataclasses
import shutil
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import treadle
from tests.support.gemm import CUSTOM
from treadle import ArtifactError, InputError, TargetError
from treadle.cli import main
from treadle.gemm.index import Index, read_index
from treadle.gemm.problem import Problem
from treadle.gemm.selection import find_architecture, select

FROZEN = Path(__file__).parents[1] / "fixtures/gemm1"


def numbers(*shape, dtype=np.float32):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype)


@pytest.fixture(scope="module")
def simulated(library):
    return treadle.gemm.load(library, device="sim:check")


def sgemm_table(library):
    return next(table for table in read_index(library).tables if table.kind.types == "S")


@pytest.mark.parametrize(
    ("size", "beta", "row"),
    [
        ((10, 10, 5, 10), 0, (10, 10, 5, 10)),  # exact, with its batch
        ((10, 10, 4, 10), 0, (10, 10, 1, 10)),  # equally near, so the faster
        ((9, 9, 1, 70), 0, (10, 10, 1, 100)),
        ((30, 30, 1, 40), 1, (30, 30, 1, 40)),
        ((30, 30, 1, 40), 0, (10, 10, 1, 10)),  # predicates come before an exact size
        ((500, 500, 1, 32), 0, (200, 200, 1, 64)),
    ],
)
def test_selection(library, size, beta, row):
    table = sgemm_table(library)
    assert select(table, Problem.dense(table.kind, size, beta=beta)).row.size == row


def test_an_equality_table_leaves_other_sizes_to_the_fallback(library):
    table = sgemm_table(library)
    rows = tuple(dataclasses.replace(row, is_exact_only=True) for row in table.rows)
    table = dataclasses.replace(table, rows=rows)
    assert select(table, Problem.dense(table.kind, (10, 10, 1, 10))).row
    assert select(table, Problem.dense(table.kind, (10, 10, 1, 11))).entry == table.solutions[0]


def test_the_nearest_target_id(library):
    table, names = sgemm_table(library), ("gfx906", "gfx906:xnack-", "gfx90a:xnack+")
    index = Index(tuple(dataclasses.replace(table, architecture=name) for name in names), {})
    wanted = "gfx906:sramecc+:xnack+", "gfx906:sramecc+:xnack-", "gfx90a"
    assert tuple(find_architecture(index, each) for each in wanted) == names
    with pytest.raises(TargetError, match="and not for gfx90a:xnack-"):
        find_architecture(index, "gfx90a:xnack-")


def test_the_command_explains(library, monkeypatch, capsys):
    monkeypatch.setattr(
        sys, "argv", ["treadle", "gemm", "select", str(library), "200", "200", "60", "--type", "s"]
    )
    with pytest.raises(SystemExit, match="0"):
        main()
    said = capsys.readouterr().out
    assert "_GSU3_" in said and "the nearest size, at 271.7, is [10, 10, 1, 100]" in said
    assert f"Excluded: {CUSTOM} needs k % 16 == 0" in said and "I8II" not in said


@pytest.mark.parametrize(
    "size", [(9, 11, 7), (9, 11, 101), (29, 31, 40), (0, 3, 2), (3, 2, 0), (150, 150, 16)]
)
def test_products(simulated, size):
    m, n, k = size
    a, b, c = numbers(m, k), numbers(k, n), numbers(m, n)
    np.testing.assert_array_equal(simulated.gemm(a, b, c, 2, 1), 2 * a @ b + c, strict=True)
    np.testing.assert_array_equal(simulated.gemm(a.T, b.T, trans_a=True, trans_b=True), a @ b)


def test_batches_views_and_what_is_not_read(simulated):
    a, b, c = numbers(3, 5, 12)[:, ::-1, ::2], numbers(6, 4), numbers(3, 5, 4)
    np.testing.assert_array_equal(simulated.gemm(a, b, c * np.nan), a @ b)
    np.testing.assert_array_equal(simulated.gemm(a * np.nan, b, c, 0, -0.5), -0.5 * c)


def test_other_types(simulated):
    a, b = numbers(20, 9, dtype=np.int8) * 30, numbers(20, 7, dtype=np.int8) * 30
    expected = -3 * a.T.astype(np.int32) @ b
    np.testing.assert_array_equal(
        simulated.gemm(a, b, alpha=-3, trans_a=True), expected, strict=True
    )
    # In bf16 itself, a sum of ones stops at 256.
    ones = np.ones((2, 1024), ml_dtypes.bfloat16)
    expected = np.full((2, 2), 1024, ones.dtype)
    np.testing.assert_array_equal(simulated.gemm(ones, ones, trans_b=True), expected, strict=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((numbers(2, 3), numbers(2, 3)), r"cannot multiply op\(a\), of shape \(2, 3\)"),
        ((numbers(2, 2, 2), numbers(3, 2, 2)), "cannot multiply"),
        ((numbers(3), numbers(3, 3)), r"a has the shape \(3,\)"),
        ((np.eye(2), np.eye(2)), "no product of float64 by float64, only .*float32 to float32"),
        ((numbers(2, 2), numbers(2, 2), numbers(2, 3)), r"c has the shape \(2, 3\)"),
        ((numbers(2, 2), numbers(2, 2), None, 1, 2), "beta is 2, but there is no c"),
        ((*[numbers(2, 2, dtype=np.int8)] * 2, None, 0.5), "alpha is 0.5. For int8"),
    ],
)
def test_bad_arguments(simulated, arguments, message):
    with pytest.raises(InputError, match=message):
        simulated.gemm(*arguments)


def test_a_changed_number_in_the_index_is_refused(library, tmp_path):
    text = (library / "index.json").read_text()
    (tmp_path / "index.json").write_text(text.replace('"tile": [', '"tile": [1', 1))
    with pytest.raises(ArtifactError, match="does not match its checksum"):
        treadle.gemm.load(tmp_path, device="sim")


def test_a_library_of_the_first_version_still_runs():
    a, b = numbers(9, 70), numbers(70, 10)
    np.testing.assert_array_equal(treadle.gemm.load(FROZEN, device="sim").gemm(a, b), a @ b)


def test_a_library_of_the_second_version_still_runs():
    a, b = numbers(2, 9, 7) + 1j * numbers(9, 7), numbers(7, 10) * np.complex64(2 - 1j)
    library = treadle.gemm.load(FROZEN.with_name("gemm2"), device="sim")
    np.testing.assert_array_equal(library.gemm(a, b, alpha=1j), 1j * a @ b)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("index.json", b'"version": 1', b'"version": 3', "has format version 3"),
        ("index.json", b'"solution": 1', b'"solution": 9', "is damaged"),
        ("index.json", b"{", b"", "is damaged"),
        ("Cijk_Ailk_Bljk_SB_gfx906.ll.zip", b"PK", b"KP", "is not the file that the index lists"),
    ],
)
def test_a_damaged_library(tmp_path, name, old, new, message):
    folder = shutil.copytree(FROZEN, tmp_path / "library")
    (folder / name).write_bytes((folder / name).read_bytes().replace(old, new))
    with pytest.raises(ArtifactError, match=message):
        treadle.gemm.load(folder, device="sim").gemm(numbers(2, 2), numbers(2, 2))
