"""Small inputs for the GEMM library generator, and a stand-in HIP that takes its code objects."""

import ctypes
import re
import subprocess
import zipfile
from pathlib import Path

from tests.support import needs
from tests.support.drivers import StandIn
from treadle.gemm.arguments import parameters_of
from treadle.gemm.index import read_index
from treadle.ir.device import DeviceKernel
from treadle.targets import parse_target

CUSTOM = "Hand_MT32x16x8_GRVW2_SU4_SUS64_WGM4"

SMALL = """\
architectures: gfx90a
problems:
  - type: s
    parameters:
      WorkGroup: [8, 8, 1]
      ThreadTile: [[1, 1], [2, 2]]
      DepthU: 4
"""

CONFIG = f"""\
GlobalParameters:
  PrintLevel: 1
BenchmarkProblems:
  - - OperationType: GEMM
      DataType: s
      TransposeB: False
      Batched: True
    - BenchmarkCommonParameters:
        - EdgeType: [ShiftPtr]
        - WorkGroup: [[8, 8, 1]]
      ForkParameters:
        - PrefetchLocalRead: [0, 1]
        - ThreadTile: [[2, 2]]
        - DepthU: [4, 4096]
      CustomKernels: [{CUSTOM}]
      BenchmarkFinalParameters:
        - ProblemSizes:
            - Exact: [2048, 2048, 1, 64]
            - Range: [[16, 16, 32], 0, [1], [5]]
LibraryLogic:
  ArchitectureName: gfx90a
"""

LOGIC = f"""\
- {{MinimumRequiredVersion: 4.33.0}}
- a schedule
- {{Architecture: gfx90a, CUCount: 104}}
- [Device 7400]
- {{OperationType: GEMM, DataType: 0, Batched: true, TransposeB: false, TLUA: true}}
- - &small {{SolutionIndex: 0, WorkGroup: [8, 8, 1], ThreadTile: [1, 1], DepthU: 4, LSCA: 8}}
  - {{<<: *small, SolutionIndex: 1, GlobalSplitU: 3}}
  - {{<<: *small, SolutionIndex: 2, AssertSizeMultiple: {{3: 8}}, AssertBetaValue: 1}}
  - {{SolutionIndex: 3, CustomKernelName: {CUSTOM}}}
- [2, 3, 0, 1]
- - [[10, 10, 1, 10], [0, 1.0]]
  - [[10, 10, 5, 10], [1, 0.5]]
  - [[10, 10, 1, 100], [1, 2.0]]
  - [[30, 30, 1, 40], [2, 3.0]]
  - [[200, 200, 1, 64], [3, 9.0]]
- null
"""

#: Each argument's name and `struct` format, as Tensile's kernels declare them.
CUSTOM_ARGUMENTS = [
    *[(name, "Q") for name in ["sizeA", "sizeB", "D", "C", "A", "B"]],
    *[(name, "f") for name in ["alpha", "beta"]],
    *[(f"stride{name}", "I") for name in ["D0", "D1", "C0", "C1", "A0", "A1", "B0", "B1"]],
    *[(f"Sizes{name}", "I") for name in ["Free0", "Free1", "Free2", "Sum0"]],
    *[(name, "I") for name in ["OrigStaggerUIter", "NumWorkGroups0", "NumWorkGroups1"]],
    *[(name, "I") for name in ["NumFullBlocks", "WgmRemainder1", "MagicNumberWgmRemainder1"]],
    ("padding", "I"),
]


def custom_kernel(arguments=CUSTOM_ARGUMENTS):
    """Assembly for gfx90a that has the right interface, and does nothing."""
    lines, offset = [], 0
    for name, code in arguments:
        size = 8 if code == "Q" else 4
        kind = "global_buffer, .address_space: global" if name in "ABCD" else "by_value"
        lines.append(
            f"      - {{.name: {name}, .size: {size}, .offset: {offset}, .value_kind: {kind}}}"
        )
        offset += size
    declared = "\n".join(lines)
    return f"""\
.amdgcn_target "amdgcn-amd-amdhsa--gfx90a"
.text
.protected {CUSTOM}
.globl {CUSTOM}
.p2align 8
.type {CUSTOM},@function
{CUSTOM}:
  s_endpgm
.rodata
.p2align 6
.amdhsa_kernel {CUSTOM}
  .amdhsa_accum_offset 4
  .amdhsa_next_free_vgpr 4
  .amdhsa_next_free_sgpr 8
.end_amdhsa_kernel
.amdgpu_metadata
---
custom.config:
  ProblemType: {{OperationType: GEMM, DataType: S, TransposeB: False, Batched: True}}
  WorkGroup: [8, 8, 1]
  ThreadTile: [4, 2]
  DepthU: 8
  GlobalReadVectorWidth: 2
  StaggerU: 4
  StaggerUStride: 64
  WorkGroupMapping: 4
  AssertSizeMultiple: {{3: 16}}
amdhsa.version: [1, 1]
amdhsa.kernels:
  - .name: {CUSTOM}
    .symbol: {CUSTOM}.kd
    .args:
{declared}
    .group_segment_fixed_size: 0
    .kernarg_segment_align: 8
    .kernarg_segment_size: {offset + -offset % 8}
    .max_flat_workgroup_size: 64
    .private_segment_fixed_size: 0
    .sgpr_count: 8
    .vgpr_count: 4
    .wavefront_size: 64
...
.end_amdgpu_metadata
"""


def write(folder, text, name="input.yaml"):
    (path := Path(folder, name)).write_text(text)
    return path


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def _signatures(code_object):
    """Like `drivers.signature_of`, for each kernel of a code object."""
    command = [needs.tool("llvm-readelf-22", "llvm-22"), "--notes", code_object]
    notes = subprocess.run(command, capture_output=True, check=True, text=True).stdout
    for note in notes.split("amdhsa.kernels:")[1:]:
        keys = "max_flat_workgroup_size", "kernarg_segment_size", "offset", "size"
        [threads], [total], *places = (map(int, re.findall(rf"\.{k}: +(\d+)", note)) for k in keys)
        yield (
            re.search(r"\.symbol: +(\w+)", note)[1],
            (threads, total, list(zip(*places, strict=True))),
        )


class LibraryStandIn(StandIn):
    """It simulates the generated kernels of a library for gfx90a, and records other launches."""

    def __init__(self, path, folder, simulates=True):
        super().__init__(path, parse_target("gfx90a"))
        self.codes = {
            file.read_bytes(): dict(_signatures(file)) for file in folder.glob("*gfx90a.hsaco")
        }
        self._signatures = {name: each for own in self.codes.values() for name, each in own.items()}
        self.generated, self.launched, self.custom_launches, self.names = {}, [], [], {}
        for table in read_index(folder).tables * simulates:
            archive = zipfile.ZipFile(folder / table.llvm_ir)
            for member in archive.namelist():
                name, text = member.removesuffix(".ll"), archive.read(member).decode()
                self.generated[name] = DeviceKernel(
                    name, self._signatures[name][0], parameters_of(table.kind), b"", text
                )
        self.simulator.load(list(self.generated.values()))

    def load(self, result, image):
        [code] = [code for code in self.codes if ctypes.string_at(image, 64) == code[:64]]
        assert ctypes.string_at(image, len(code)) == code
        ctypes.c_int64.from_address(result).value = handle = self.calls["load"] << 40
        self.names[handle] = list(self.codes[code])

    def function(self, result, module, name):
        name = ctypes.string_at(name).decode()
        ctypes.c_int64.from_address(result).value = handle = (
            module + 2 * self.names[module].index(name) + 2
        )
        self.modules[handle - 1] = self.generated.get(name)

    def unload(self, module):
        del self.names[module]

    def launch(self, function, *rest):
        if kernel := self.modules[function - 1]:
            self.launched.append(kernel.name)
            return super().launch(function, *rest)
        assert rest[0] * rest[3] < 1 << 32 and max(rest[1:3]) <= 65_535
        _, buffer, _, size, _ = (ctypes.c_int64 * 5).from_address(rest[-1])
        name = self.names[function >> 40 << 40][function % (1 << 40) // 2 - 1]
        total = self._signatures[name][1]
        assert ctypes.c_size_t.from_address(size).value == total
        self.launched.append(name)
        self.custom_launches.append((rest[:6], ctypes.string_at(buffer, total)))
