"""What Treadle and its stand-in take CUDA's driver to be, against NVIDIA's own header."""

import ctypes
import re
import subprocess
import sysconfig
from pathlib import Path

import pytest

from tests.support import drivers, needs
from tests.support.driver_library import FUNCTIONS
from treadle.codegen.support.gpu import layout
from treadle.targets import drivers as facts

CUDA = facts.APIS["nvidia"]


@pytest.fixture(scope="module")
def compiler():
    """With this macro, the header declares the older forms of its functions too."""
    found = sorted(Path(sysconfig.get_path("purelib")).glob("nvidia/*/include/cuda.h"))
    header = found[0] if found else needs.missing("needs cuda.h (pip install nvidia-cuda-runtime)")

    def run(*options, source=""):
        command = [needs.tool("cc", "gcc"), "-D__CUDA_API_VERSION_INTERNAL", "-include", header]
        done = subprocess.run(
            [*command, *options, "-xc", "-"], input=source, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def hold(compiler, claims):
    lines = (f'_Static_assert({claim}, "{claim}");' for claim in claims)
    compiler("-fsyntax-only", source="\n".join(["#include <stddef.h>", *lines]))


def test_each_function_has_the_headers_parameters(compiler):
    declared = dict(re.findall(r"CUresult\s+(cu\w+)\(([^)]*)\);", compiler("-E")))
    own = {name: parameters for _, _, name, parameters in FUNCTIONS if name}
    assert set(filter(None, map(CUDA.symbol, layout.FUNCTIONS))) <= own.keys()
    claims = []
    for name, parameters in own.items():
        theirs = [re.sub(r"\w+$", "", each.strip()) for each in declared[name].split(",")]
        pairs = zip(parameters.split(", "), theirs, strict=True)
        claims += [f"sizeof({a}) == sizeof({b}) /* {name} */" for a, b in pairs if a or b]
    hold(compiler, claims)


def test_records_and_constants_are_the_headers(compiler):
    node, config = "CUDA_KERNEL_NODE_PARAMS_v1", "CUlaunchConfig"
    claims = [
        f"offsetof({name}, {field}) == {getattr(record, field).offset}"
        for name, record in ((node, drivers.CudaNode), (config, drivers.LaunchConfig))
        for field, _ in record._fields_
    ]
    claims += [
        f"sizeof({node}) == {ctypes.sizeof(drivers.CudaNode)}",
        "sizeof(CUlaunchAttribute) == 72 && offsetof(CUlaunchAttribute, value) == 8",
        "CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION == 6",
        "sizeof(CUgraphEdgeData) == 8 && offsetof(CUgraphEdgeData, from_port) == 0",
        "offsetof(CUgraphEdgeData, type) == 2 && CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC == 1",
        "CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC == 1 && CU_STREAM_CAPTURE_STATUS_NONE == 0",
        "CU_STREAM_NON_BLOCKING == 1 && CU_EVENT_DISABLE_TIMING == 2",
        f"CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES == {facts.MAX_DYNAMIC_SHARED}",
        f"CUDA_ERROR_OUT_OF_MEMORY == {facts.OUT_OF_MEMORY}",
        f"CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT == {facts.BUFFER_POINTER}",
        f"CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT == {facts.BUFFER_SIZE}",
        f"CU_LAUNCH_PARAM_END_AS_INT == {CUDA.extra_end}",
    ]
    hold(compiler, claims)
