"""Exported libraries for a GPU: on stand-in drivers, and on a real one where there is one."""

import ctypes
import subprocess
from ctypes import byref, c_int64, c_void_p

import numpy as np
import pytest

from tests.export.test_state import EMBEDDINGS, LAYERS, language_model
from tests.runtime.conftest import driver, driver_folders  # noqa: F401
from tests.runtime.on_stand_in import built, compare
from tests.runtime.test_state import totals
from tests.support import c_programs
from tests.support.foreign import Foreign
from tests.support.graphs import artifact_of, assert_close, normal
from treadle import Module
from treadle.export.records import DTYPE_CODES, Status
from treadle.ir.dtypes import DType
from treadle.targets import installed, parse_target

X = normal(3, 40)


class Tensor(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("dtype", c_int64), ("rank", c_int64), ("shape", c_void_p))


class Library:
    """Calls a `libmodel.so` as C would."""

    def __init__(self, artifact, folder, **options):
        self.c = ctypes.CDLL(
            str(Module(artifact).export_library(folder / "libmodel.so", **options).library)
        )

    def __getattr__(self, name):
        function = getattr(self.c, f"model_{name}")
        function.restype = ctypes.c_char_p if name == "error" else c_int64
        return lambda *words: function(*(c_int64(x) if isinstance(x, int) else x for x in words))

    def call(self, model, inputs, stream=None):
        """Gives the status and the list of outputs. An input is an array, or a `Foreign`."""
        given, outputs, shapes = (Tensor * len(inputs))(), (Tensor * 2)(), []
        for tensor, x in zip(given, inputs, strict=True):
            array, data = (x, x.ctypes.data) if isinstance(x, np.ndarray) else (x.array, x.address)
            shapes.append(np.array(array.shape, np.int64))
            tensor.__init__(data, DTYPE_CODES[DType.of(array)], array.ndim, shapes[-1].ctypes.data)
        if stream is None:
            return self.run(model, given, outputs), outputs
        return self.run_on_stream(model, given, outputs, stream), outputs


def read(outputs):
    """A stand-in's memory is the host's."""
    shapes = ((c_int64 * each.rank).from_address(each.shape)[:] for each in outputs)
    arrays = (ctypes.cast(each.data, ctypes.POINTER(ctypes.c_float)) for each in outputs)
    return {
        f"y{n}": np.ctypeslib.as_array(*x) for n, x in enumerate(zip(arrays, shapes, strict=True))
    }


@pytest.fixture
def export(driver, driver_folders, tmp_path, monkeypatch):  # noqa: F811
    path = driver_folders[driver.vendor] / "lib/libamdhip64.so"
    monkeypatch.setattr(installed, "usual_libraries", lambda _: ["libnone.so", str(path)])

    def exported(artifact, **options):
        driver.serve(artifact.kernels)
        return Library(artifact, tmp_path, **options)

    exported.driver = driver
    return exported


def test_it_runs_on_the_host_and_on_streams_and_says_what_fails(export):
    stand_in = export.driver
    stand_in.chips *= 2
    library = export(stand_in.artifact)
    model = library.create(0)
    for x in (X, X, X, normal(600, 40)):
        status, outputs = library.call(model, [x])
        assert status == Status.OK
        compare(read(outputs), x)
    assert (stand_in.calls["replay"], stand_in.used) == (3, {0})

    for stream in (stand_in.stream(), 0):
        for offset in (0, 4, 0):
            status, outputs = library.call(model, [Foreign(stand_in, X, stream, offset)], stream)
            assert status == Status.OK and stand_in.pending
        stand_in.stream(stream).finish()
        compare(read(outputs), X)
    stand_in.stream(captured := stand_in.stream()).is_capturing = True
    for stream, message in ((captured, b"being captured"), (2, b"per-thread"), (-1, b"per-thread")):
        assert library.call(model, [X], stream)[0] == Status.BAD_INPUT
        assert message in library.error(model)
    for failing, status, message in [
        ({"upload": 719}, Status.INTERNAL_ERROR, b"gave the error 719."),
        ({"download": 719}, Status.INTERNAL_ERROR, b"MemcpyDtoHAsync"),
        ({"allocate": 2}, Status.OUT_OF_MEMORY, b"out of memory"),
    ]:
        stand_in.failing = failing
        assert library.call(model, [normal(90 if "allocate" in failing else 3, 40)])[0] == status
        assert message in library.error(model)
    stand_in.failing = {}
    compare(read(library.call(model, [X])[1]), X)
    library.destroy(model)

    for name in ("init", "load", "function", "allocate", "upload"):
        stand_in.failing = {name: 100}
        model = library.create(0)
        stand_in.failing = {}
        assert library.call(model, [X])[0] == Status.WRONG_PROCESSOR
        assert b"error 100. The library needs a GPU that runs code for" in library.error(model)
        library.destroy(model)
    stand_in.used.clear()
    compare(read(library.call(model := library.create_on(1), [X])[1]), X)
    library.destroy(model)
    assert stand_in.used == {1}


@pytest.mark.parametrize("driver", ["sm_90"], indirect=True)
def test_a_state_is_written_where_it_is(export):
    library = export(artifact_of(totals(), "sm_90", back_end=True))
    model, x, row = library.create(0), np.float32([[1, 2]]), np.array(0)
    total = np.float32([[10, 20]])
    assert library.call(model, [x, row, total])[0] == Status.OK
    assert total.tolist() == [[11, 22]]
    *inputs, state = (Foreign(export.driver, each) for each in (x, row, total))
    assert library.call(model, [*inputs, state], 0)[0] == Status.OK
    assert state.numpy().tolist() == [[12, 24]]
    assert (
        library.call(model, [*inputs, Foreign(export.driver, total, offset=4)], 0)[0]
        == Status.BAD_INPUT
    )
    library.destroy(model)


@pytest.mark.parametrize("driver", ["sm_90"], indirect=True)
def test_a_sequences_cache_stays_on_the_device_and_outlives_its_model(export):
    library = export(artifact_of(language_model(), "sm_90", back_end=True), context=700)
    ids, sequence = np.random.default_rng(0).integers(0, 192, 66), library.sequence_new()
    for start, stop in ((0, 63), (63, 66)):
        model, logits = library.create(0), ctypes.POINTER(ctypes.c_float)()
        arguments = ids[start:].ctypes.data, stop - start, byref(logits)
        assert library.sequence_extend(model, sequence, *arguments) == Status.OK
        expected = sum(layer.reference(EMBEDDINGS[ids[:stop]])[-1, :6] for layer in LAYERS)
        assert_close(np.float32(logits[:192]), expected.ravel(), 1e-4)
        library.destroy(model)
    assert sorted(export.driver.uploaded)[-3] < 4096, "all but the weights are ids and positions"
    library.sequence_free(sequence)


def test_the_example_says_that_the_driver_is_missing(tmp_path, monkeypatch):
    monkeypatch.setattr(installed, "CUDA_LIBRARIES", ["libnone.so"])
    export = Module(built("sm_90")).export_library(tmp_path / "libmodel.a")
    command = c_programs.build(parse_target("cpu"), export.example, export.library)
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == Status.WRONG_PROCESSOR
    assert done.stderr == "NVIDIA's driver, libnone.so, cannot be loaded. Install it.\n"


@pytest.mark.gpu
def test_a_c_program_on_a_real_gpu(tmp_path):
    if not (chips := installed.usable_chips("nvidia") or installed.usable_chips("amd")):
        pytest.skip("needs a GPU")
    export = Module(built(chips[0])).export_library(tmp_path / "libmodel.so")
    outputs, _ = c_programs.run(parse_target("cpu"), export.library, [X])
    compare({f"y{n}": each for n, each in enumerate(outputs)}, X)

    module = Module(artifact_of(language_model(), chips[0], back_end=True))
    export = module.export_library(tmp_path / "libmodel.so", context=700)
    command, ids = c_programs.build(parse_target("cpu"), export.example, export.library), [0]
    for _ in range(8):
        ids.append(sum(layer.reference(EMBEDDINGS[ids])[-1, :6] for layer in LAYERS).argmax())
    assert list(map(int, subprocess.check_output(command).split())) == ids[1:]
