"""Python's launches, the generated C and `--benchmark`, against a stand-in for HIP."""

import ctypes
import dataclasses
import gc
import shutil
import struct
import subprocess
import types

import numpy as np
import pytest

from tests.support import needs
from tests.support.drivers import build_library
from tests.support.gemm import CUSTOM, CUSTOM_ARGUMENTS, LOGIC, LibraryStandIn, write
from treadle import ModelError, gemm
from treadle.gemm.elements import TYPES
from treadle.gemm.index import read_index
from treadle.gemm.launch import launch, workspace_bytes
from treadle.gemm.problem import Problem, ProblemType
from treadle.gemm.selection import select
from treadle.gemm.timing import validate_customs
from treadle.ir.device import Span

SGEMM = ProblemType("S", "NN")


class CProblem(ctypes.Structure):
    _fields_ = (
        *[(name, ctypes.c_int) for name in ("types", "trans_a", "trans_b")],
        *[(name, ctypes.c_int64) for name in ("m", "n", "batch", "k")],
        *[(name, ctypes.c_double) for name in ("alpha", "beta")],
        *[(name, ctypes.c_void_p) for name in "abcd"],
        *[(prefix + name, ctypes.c_int64) for prefix in ("ld", "stride_") for name in "abcd"],
        ("workspace", ctypes.c_void_p),
        ("workspace_bytes", ctypes.c_size_t),
        *[(name, ctypes.c_double) for name in ("alpha_im", "beta_im")],
        *[(name, ctypes.c_int) for name in ("has_tables", "is_stochastic")],
        ("seed", ctypes.c_uint32),
    )


def in_c(kind, problem, **pointers):
    flags = list(TYPES).index(kind.types), *map("NTC".index, kind.transposes)
    fields = dataclasses.asdict(problem) | pointers
    for name in ("alpha", "beta"):
        fields |= {name: fields[name].real, f"{name}_im": fields[name].imag}
    is_stochastic = kind.mode == "StochasticRounding"
    return ctypes.pointer(
        CProblem(*flags, **fields, has_tables=kind.has_tables, is_stochastic=is_stochastic)
    )


@pytest.fixture(scope="module")
def rocm(tmp_path_factory, library, other_types):
    """A ROCm folder that has the stand-in, and the library's C linked with that."""
    folder = tmp_path_factory.mktemp("rocm")
    (folder / "lib").mkdir()
    build_library(hip := folder / "lib/libamdhip64.so", "amd")
    for source, name in ((library, "libgemm.so"), (other_types, "libtypes.so")):
        options = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", "-shared", "-fPIC"]
        command = [needs.tool("cc", "gcc"), *options, source / "treadle_gemm.c", hip]
        subprocess.run([*command, "-o", folder / name], check=True)
    return folder


@pytest.fixture
def hip(rocm, library, monkeypatch):
    monkeypatch.setenv("ROCM_PATH", str(rocm))
    stand_in = LibraryStandIn(rocm / "lib/libamdhip64.so", library)
    yield stand_in
    gc.collect()
    assert (stand_in.complaints, stand_in.names, stand_in.blocks) == ([], {}, {})


@pytest.fixture
def native(rocm, library, hip):
    """The C library and its handle."""
    c, handle = ctypes.CDLL(str(rocm / "libgemm.so")), ctypes.c_void_p()
    c.treadle_gemm_select.restype = ctypes.c_char_p
    assert c.hipInit(0) == 0
    assert c.treadle_gemm_open(bytes(library), b"gfx906", ctypes.byref(handle)) == -1
    assert c.treadle_gemm_open(bytes(library), b"gfx90a:sramecc+:xnack-", ctypes.byref(handle)) == 0
    yield c, handle
    c.treadle_gemm_close(handle)


def test_python_loads_a_code_object_once_and_when_it_is_needed(library, hip):
    loaded = gemm.load(library)
    assert not hip.calls
    hip.chips.insert(0, "gfx1036")
    for k in (7, 101):
        a, b = np.full((9, k), 2, np.float32), np.full((k, 5), 3, np.float32)
        np.testing.assert_array_equal(loaded.gemm(a, b), a @ b)
    assert hip.calls["load"] == 1 and len(set(hip.launched)) == 3
    assert hip.current == [0], "the caller's device is still the current one"


def test_c_selects_as_python_does(library, native):
    (c, handle), random, chosen = native, np.random.default_rng(0), set()
    for table in read_index(library).tables:
        for _ in range(1000):
            m, n, k = map(int, random.choice([0, 1, 10, 30, 40, 55, 64, 200, 2**31 - 1], 3))
            size = m, n, int(random.choice([1, 5])), k
            problem = Problem.dense(table.kind, size, *map(int, random.integers(0, 2, 2)))
            strides = {f"stride_{each}": min(problem.steps(each)[1], 1 << 40) for each in "abcd"}
            problem = dataclasses.replace(problem, **strides)
            chosen.add(name := select(table, problem).entry.name)
            assert c.treadle_gemm_select(handle, in_c(table.kind, problem)) == name.encode()
    assert len(chosen) == 6
    problem = Problem.dense(SGEMM, (4, 4, 1, 4))
    assert c.treadle_gemm(handle, in_c(ProblemType("D", "NN"), problem), None) == -1
    assert c.treadle_gemm(handle, in_c(SGEMM, dataclasses.replace(problem, lda=3)), None) == -2


@pytest.mark.parametrize(("kind", "k"), [(SGEMM, 7), (SGEMM, 101), (ProblemType("I8II", "TN"), 9)])
def test_c_computes_with_leading_dimensions(native, hip, kind, k):
    (c, handle), size, random = native, (9, 11, 2, k), np.random.default_rng(0)
    memory, views, steps = {}, {}, {}
    for gap, (name, (rows, columns)) in enumerate(kind.stored_shapes(size).items()):
        dtype = kind.element(name).numpy
        memory[name] = random.integers(-4, 5, (2, columns + 1, rows + gap)).astype(dtype)
        views[name] = memory[name][:, :columns, :rows].mT
        steps |= {f"ld{name}": rows + gap, f"stride_{name}": memory[name][0].size}
    left = views["a"].mT if kind.trans_a else views["a"]
    expected = 2 * left.astype(int) @ views["b"] - 3 * views["c"]
    problem = Problem(*size, **steps, alpha=2, beta=-3)
    needed = c.treadle_gemm_workspace_bytes(handle, in_c(kind, problem))
    assert needed == (k == 101) * 3 * 9 * 11 * 2 * 4
    memory["workspace"] = np.zeros(needed + 1, np.uint8)
    pointers = {name: hip.place(array.nbytes) for name, array in memory.items()}
    for name, array in memory.items():
        hip.simulator.upload(pointers[name], array.ctypes.data, array.nbytes)
    if needed:
        assert c.treadle_gemm(handle, in_c(kind, problem, **pointers), None) == -3
    assert (
        c.treadle_gemm(handle, in_c(kind, problem, **pointers, workspace_bytes=needed), None) == 0
    )
    assert c.hipDeviceSynchronize() == 0
    hip.simulator.download(memory["d"].ctypes.data, pointers["d"], memory["d"].nbytes)
    hip.blocks.clear()
    np.testing.assert_array_equal(views["d"], expected)
    assert not hip.calls["set_device"]


def test_c_packs_the_other_types_as_python_does(rocm, other_types):
    hip = LibraryStandIn(rocm / "lib/libamdhip64.so", other_types, simulates=False)
    c, handle = ctypes.CDLL(str(rocm / "libtypes.so")), ctypes.c_void_p()
    assert c.hipInit(0) == 0
    assert c.treadle_gemm_open(bytes(other_types), b"gfx90a", ctypes.byref(handle)) == 0
    pointers = {"a": 64, "b": 128, "c": 192, "d": 256, "workspace": 320}
    spans = {name: Span(name, address, 0) for name, address in pointers.items()}
    for table in read_index(other_types).tables:
        kind, expected = table.kind, []
        scalars = (2j, 1 + 3j) if kind.is_complex else (2, 3)
        problem = dataclasses.replace(Problem.dense(kind, (70, 9, 2, 5), *scalars), seed=7)
        entry = select(table, problem).entry
        recorder = types.SimpleNamespace(launch=lambda *call, calls=expected: calls.append(call))
        launch(recorder, kind, entry, problem, spans)
        size = workspace_bytes(kind, entry, problem)
        given = in_c(kind, problem, **pointers, workspace_bytes=size)
        assert c.treadle_gemm_workspace_bytes(handle, given) == size
        assert c.treadle_gemm(handle, given, None) == 0
        for (grid, packed), (_, count, words) in zip(hip.custom_launches, expected, strict=True):
            numbers = [getattr(each, "address", each) for each in words]
            assert (grid[0], packed) == (count, struct.pack(f"<{len(words)}q", *numbers))
        hip.custom_launches.clear()
    c.treadle_gemm_close(handle)


def test_a_custom_kernel_is_validated_on_a_gpu(library, hip):
    """This one does nothing."""
    [table] = [table for table in read_index(library).tables if table.kind == SGEMM]
    with pytest.raises(ModelError, match=f"kernel {CUSTOM} for gfx90a is wrong at the size"):
        validate_customs(table, library)


@pytest.mark.parametrize("is_cut", [False, True])
def test_c_refuses_a_code_object_that_is_not_its_own(library, native, hip, tmp_path, is_cut):
    (c, _), handle = native, ctypes.c_void_p()
    for path in library.glob("*.hsaco"):
        code = bytearray(path.read_bytes())
        code[len(code) // 2] ^= not is_cut
        (tmp_path / path.name).write_bytes(code[:-1] if is_cut else code)
    assert c.treadle_gemm_open(bytes(tmp_path), b"gfx90a:xnack-", ctypes.byref(handle)) == 0
    problem = in_c(SGEMM, Problem.dense(SGEMM, (9, 11, 1, 7)), a=64, b=64, d=64)
    assert c.treadle_gemm(handle, problem, None) == -5 and not hip.calls["load"]
    c.treadle_gemm_close(handle)


def test_a_custom_kernel_gets_tensiles_arguments(library, native, hip):
    m, n, k = 200, 170, 48
    arrays = [np.zeros((2, *shape), np.float32) for shape in ((m, k), (k, n), (m, n))]
    gemm.load(library).gemm(*arrays, alpha=2, beta=3)
    [(grid, packed)] = hip.custom_launches
    names, codes = zip(*CUSTOM_ARGUMENTS, strict=True)
    found = dict(zip(names, struct.unpack_from("<" + "".join(codes), packed), strict=True))
    pointers = {name.lower(): found.pop(name) for name in "ABCD"}
    assert grid == (7, 11, 2, 64, 1, 1)
    assert list(found.values()) == [
        *(m * k, k * n, 2, 3),
        *(m, m * n, m, m * n, m, m * k, k, k * n),
        *(m, n, 2, k),
        *(1, 7, 11, 2, 3, 2**31 // 3 + 1, 0),
    ]
    (c, handle), problem = native, Problem.dense(SGEMM, (m, n, 2, k), 2, 3)
    assert c.treadle_gemm(handle, in_c(SGEMM, problem, **pointers), None) == 0
    assert hip.custom_launches[1] == (grid, packed)


@pytest.mark.parametrize(
    ("n", "batch", "is_custom"),
    [
        (16 * 65_535, 1, True),
        (16 * 65_535 + 1, 1, False),
        (200, 65_535, True),
        (200, 65_536, False),
    ],
)
def test_a_generated_kernel_takes_a_grid_past_65535(library, native, n, batch, is_custom):
    (c, handle), problem = native, Problem.dense(SGEMM, (200, n, batch, 64))
    [table] = [table for table in read_index(library).tables if table.kind == SGEMM]
    name = select(table, problem).entry.name
    assert (name == CUSTOM) == is_custom
    assert c.treadle_gemm_select(handle, in_c(SGEMM, problem)) == name.encode()


def test_timing_records_the_winners(library, hip, tmp_path, monkeypatch):
    def clock():
        """Only the custom kernel and those with GlobalSplitU are quick."""
        return sum(
            1e-9 if name == CUSTOM else 1e-8 if "GSU" in name else 1e-6 for name in hip.launched
        )

    monkeypatch.setattr("treadle.runtime.timing.perf_counter", clock)
    folder = shutil.copytree(library, tmp_path / "library")
    options = {"custom_kernels": library.parent, "benchmark": True}
    assert not gemm.build(write(tmp_path, LOGIC), folder, **options).warnings
    [table] = read_index(folder).tables
    assert {row.ranked_by for row in table.rows} == {"device"} and len(table.rows) == 5
    for row in table.rows:
        assert (CUSTOM if row.size[3] == 64 else "GSU3") in table.solutions[row.solution].name

    for failing, cause in (("load", "the GPU is another chip"), ("init", "no AMD GPU can be used")):
        hip.failing = {failing: 100}
        [warning] = gemm.build(tmp_path / "input.yaml", folder, **options).warnings
        assert cause in warning
        assert {row.ranked_by for row in read_index(folder).tables[0].rows} == {"file"}
