"""A stand-in for HIP under a real rocBLAS, which runs each launch in the simulator or an emulator.

What it knows of a kernel's arguments and threads, it reads from the code object's own metadata.
"""

import ctypes
import struct
import subprocess
import traceback
import zipfile
from pathlib import Path

import msgpack

from treadle.gemm.index import read_index
from treadle.ir.device import DeviceKernel, Span
from treadle.objects.elf import ObjectFile

NOT_FOUND, NOT_SUPPORTED, FAILED = 500, 801, 719
_LAUNCH = "void*, " + "unsigned, " * 6 + "size_t, void*, void**, void**"
#: The method that stands in for each function, and the parameters that it needs.
FUNCTIONS = {
    "hipGetDeviceCount": ("count", "int*"),
    "hipGetDevice": ("zero", "int*"),
    "hipRuntimeGetVersion": ("zero", "int*"),
    "hipDeviceGetAttribute": ("attribute", "int*"),
    "hipStreamIsCapturing": ("is_capturing", "void*, int*"),
    "hipGetDeviceProperties": ("old_properties", "void*"),
    "hipGetDevicePropertiesR0600": ("properties", "void*"),
    "hipMalloc": ("allocate", "void**, size_t"),
    "hipFree": ("free", "void*"),
    "hipModuleLoadData": ("load", "void**, void*"),
    "hipModuleGetFunction": ("function", "void**, void*, char*"),
    "hipLaunchKernel": ("launch_built_in", "void*"),
    "hipExtModuleLaunchKernel": ("launch", _LAUNCH),
    "_Z24hipExtModuleLaunchKernelP18ihipModuleSymbol_tjjjjjjmP12ihipStream_tPPvS4_P11ihipEvent_tS6_j": (  # noqa: E501
        "launch",
        _LAUNCH,
    ),
}
#: rocBLAS calls these as it starts and ends, when Python may be gone.
SUCCEEDING = """
    __hipRegisterFatBinary __hipRegisterFunction __hipUnregisterFatBinary hipModuleUnload
    __hipPushCallConfiguration __hipPopCallConfiguration hipGetLastError hipPeekAtLastError
    hipSetDevice hipStreamQuery hipStreamSynchronize
"""
FAILING = """
    hipDeviceGetDefaultMemPool hipEventRecord hipFreeAsync hipMallocAsync hipMemPoolTrimTo hipMemcpy
    hipMemcpy2D hipMemcpy2DAsync hipMemcpyAsync hipMemsetAsync hipPointerGetAttributes
    hipModuleOccupancyMaxActiveBlocksPerMultiprocessor
"""
_HANDLER = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_long), ctypes.c_int
)


def build_library(path):
    """Its soname is its file's name."""
    lines = ["#include <stddef.h>", "int (*handler)(const char *, long *, int);"]
    lines += [f"int {name}() {{ return 0; }}" for name in SUCCEEDING.split()]
    lines += [f"int {name}() {{ return {NOT_SUPPORTED}; }}" for name in FAILING.split()]
    lines += [f'char *hipGetError{each}() {{ return "stand-in"; }}' for each in ("Name", "String")]
    for name, (method, parameters) in FUNCTIONS.items():
        types = parameters.split(", ")
        declared = ", ".join(f"{each} a{n}" for n, each in enumerate(types))
        words = ", ".join(f"(long)a{n}" for n in range(len(types)))
        call = f'handler("{method}", (long[]){{{words}}}, {len(types)})'
        lines.append(f"int {name}({declared}) {{ return {call}; }}")
    # A reference to the C library gives it the table of versions that rocBLAS's symbols ask for.
    lines.append("int puts(const char *); int versioned(void) { return puts(__FILE__); }")
    command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-x", "c", "-", "-o", path]
    subprocess.run(command, input="\n".join(lines).encode(), check=True)


def kernels_of(code):
    """By name. There is a note for each object that was linked."""
    notes = {each.name: each.contents for _, each in ObjectFile(code).sections()}[".note"]
    kernels = {}
    while notes:
        _, size, _, _ = struct.unpack_from("<III8s", notes)
        metadata = msgpack.unpackb(notes[20 : 20 + size], strict_map_key=False)
        kernels |= {each[".name"]: each for each in metadata["amdhsa.kernels"]}
        notes = notes[20 + size + -size % 4 :]
    return kernels


class StandIn:
    def __init__(self, path, folder, device):
        self.device, self.target = device, device.target
        #: Device memory by address, the kernels that were launched, and what went wrong.
        self.spans, self.launched, self.faults = {}, [], []
        self.built_in_launches = 0
        self._modules, self._functions, self._loaded = [], [], set()
        self._archives = {}
        for table in read_index(Path(folder)).tables:
            if table.architecture == self.target.name:
                path_of = Path(folder, table.llvm_ir)
                with zipfile.ZipFile(path_of) as archive:
                    self._archives |= dict.fromkeys(archive.namelist(), path_of)
        self._handler, library = _HANDLER(self._handle), ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
        address = ctypes.cast(self._handler, ctypes.c_void_p).value
        ctypes.c_void_p.in_dll(library, "handler").value = address

    def _handle(self, method, words, count):
        try:
            return getattr(self, method.decode())(*words[:count]) or 0
        except Exception:
            self.faults.append(traceback.format_exc())
            return FAILED

    def count(self, result):
        ctypes.c_int.from_address(result).value = 1

    def zero(self, result):
        ctypes.c_int.from_address(result).value = 0

    def attribute(self, result):
        """Only that of the compute units matters."""
        ctypes.c_int.from_address(result).value = self.target.gpu.compute_units

    def is_capturing(self, _, result):
        self.zero(result)

    def properties(self, record, size=1472, name=1160, units=388):
        ctypes.memset(record, 0, size)
        ctypes.memmove(record + name, self.target.name.encode(), len(self.target.name))
        self.attribute(record + units)

    def old_properties(self, record):
        self.properties(record, 792, 396, 336)

    def allocate(self, result, size):
        ctypes.c_void_p.from_address(result).value = address = self.device.allocate(size)
        self.spans[address] = Span("rocBLAS's workspace", address, size)

    def free(self, address):
        if address:
            self.device.free(self.spans.pop(address).address)

    def load(self, result, image):
        # An ELF file ends with its section headers.
        start, each, count = struct.unpack("<40xQ10xHH", ctypes.string_at(image, 62))
        code = ctypes.string_at(image, start + each * count)
        self._modules.append((code, kernels_of(code)))
        ctypes.c_void_p.from_address(result).value = len(self._modules)

    def function(self, result, module, name):
        code, kernels = self._modules[module - 1]
        if not (kernel := kernels.get(ctypes.string_at(name).decode())):
            return NOT_FOUND
        self._functions.append((code, kernel))
        ctypes.c_void_p.from_address(result).value = len(self._functions)
        return 0

    def launch_built_in(self, _):
        """rocBLAS does some products without Tensile, by code that the simulator cannot run."""
        self.built_in_launches += 1

    def launch(self, function, x, y, z, *rest):
        """Its grid counts threads."""
        (code, kernel), (*threads, shared, _, _, extra) = self._functions[function - 1], rest
        name, workgroup = kernel[".name"], kernel[".max_flat_workgroup_size"]
        _, buffer, _, size, _ = (ctypes.c_int64 * 5).from_address(extra)
        passed = ctypes.string_at(buffer, ctypes.c_size_t.from_address(size).value)
        assert threads == [workgroup, 1, 1] and x % workgroup == 0 and not shared
        self.launched.append(name)
        if hasattr(self.device, "launch_packed"):
            self.device.load([DeviceKernel(name, workgroup, (), code, "")])
            self.device.launch_packed(name, (x // workgroup, y, z), passed)
        else:
            self._simulate(kernel, (x // workgroup, y, z), passed)

    def _simulate(self, kernel, grid, passed):
        name, workgroup = kernel[".name"], kernel[".max_flat_workgroup_size"]
        assert f"{name}.ll" in self._archives, f"{name} is assembly, which needs --emulator"
        assert kernel[".kernarg_segment_size"] <= len(passed), "it reads more than it is passed"
        parameters, words = [], []
        for argument in kernel[".args"]:
            assert argument[".size"] == 8
            (word,) = struct.unpack_from("<q", passed, argument[".offset"])
            is_pointer = argument[".value_kind"] == "global_buffer"
            parameters.append((f"argument {len(words)}", is_pointer))
            words.append(self._span_from(word) if is_pointer else word)
        if name not in self._loaded:
            with zipfile.ZipFile(self._archives[f"{name}.ll"]) as archive:
                text = archive.read(f"{name}.ll").decode()
            self.device.load([DeviceKernel(name, workgroup, tuple(parameters), b"", text)])
            self._loaded.add(name)
        self.device.launch_grid(name, grid, words)

    def _span_from(self, address):
        if address in self.spans:
            return self.spans[address]
        for span in self.spans.values():
            if 0 < (skipped := address - span.address) < span.size:
                return Span(span.name, address, span.size - skipped)
        return Span("nothing", address, 0)
