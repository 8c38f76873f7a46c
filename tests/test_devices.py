"""A quick part of `python -m benchmarks.devices`."""

import ctypes

import pytest

from benchmarks import code_objects, devices, emulator
from tests.support import needs
from tests.support.graphs import artifact_of, model_of
from treadle.graph import ops
from treadle.ir.device import DeviceKernel
from treadle.targets import parse_target


def need_tools(*chips):
    for tool, remedy in code_objects.missing_tools(chips).items():
        needs.missing(f"needs {tool} ({remedy})")


def row_of(name, model, chip, inputs=None):
    need_tools(chip)
    table = devices.new_table()
    devices.add_rows(table, name, model, devices.parse_arguments(["--chips", chip]), inputs)
    assert table.missed == []
    return dict(zip(table.header, *table.rows, strict=True))


def test_squeezenet_on_an_amd_gpu():
    model, _ = devices.model_and_inputs("squeezenet1.1")
    assert float(row_of("squeezenet1.1", model, "gfx906")["Error"]) < 1e-4


def test_the_pretrained_minilm_on_an_nvidia_gpu():
    model = str(needs.download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    inputs = devices.models.inputs("minilm", batch=2, tokens=9, padded=True)
    assert float(row_of("minilm", model, "sm_80", inputs)["Error"]) < 1e-4


@pytest.mark.parametrize("chip", ["gfx906", "sm_80"])
def test_broken_code_is_rejected(chip):
    need_tools(chip)
    with pytest.raises(code_objects.Rejected, match="broken"):
        code_objects.read([DeviceKernel("broken", 64, (), b"not code", "")], parse_target(chip))


def test_the_emulator_is_given_the_code_and_its_arguments():
    """The emulator itself is no part of the project."""
    need_tools("gfx1100")
    model, launches = model_of(ops.softmax, (1, 4099)), []
    (kernel,) = artifact_of(model, "gfx1100", back_end=True).kernels

    def run_asm(code, size, *grid, rsrc2, user_data, **_):
        arguments = (ctypes.c_int64 * 2).from_address(user_data[0] | user_data[1] << 32)
        launches.append((ctypes.string_at(code, size), grid[:4], rsrc2 >> 15 & 511, arguments[:]))

    device = emulator.Emulator(parse_target("gfx1100"), run_asm)
    device.load([kernel])
    device.launch(kernel.name, 3, [7, 9])
    ((code, grid, shared_units, arguments),) = launches
    assert code[:32] in kernel.code and (grid, arguments) == ((3, 1, 1, kernel.workgroup), [7, 9])
    invalidation = (0xE0AC0000).to_bytes(4, "little")
    assert shared_units > 0 and invalidation in kernel.code and invalidation not in code
