"""Stand-ins for the HIP and CUDA libraries, which check every call and run kernels simulated.

Each is a real shared library with the vendor's prototypes, so an argument of the wrong width or
in the wrong place arrives wrong. It passes what it got to Python.
"""

import ctypes
import re
import subprocess
import threading
from collections import Counter

from tests.support import needs
from treadle.ir.device import Span
from treadle.sim import Simulator

_LAUNCH = "void*, " + "unsigned, " * 7 + "void*, void**, void**"
#: The method that stands in, its HIP and CUDA names, and its parameters.
_FUNCTIONS = [
    ("init", "hipInit", "cuInit", "unsigned"),
    ("count", "hipGetDeviceCount", "cuDeviceGetCount", "int*"),
    ("device", None, "cuDeviceGet", "int*, int"),
    ("attribute", None, "cuDeviceGetAttribute", "int*, int, int"),
    ("retain", None, "cuDevicePrimaryCtxRetain", "void**, int"),
    ("release", None, "cuDevicePrimaryCtxRelease_v2", "int"),
    ("properties", "hipGetDevicePropertiesR0600", None, "void*, int"),
    ("push", None, "cuCtxPushCurrent_v2", "void*"),
    ("pop", None, "cuCtxPopCurrent_v2", "void**"),
    ("set_context", None, "cuCtxSetCurrent", "void*"),
    ("set_device", "hipSetDevice", None, "int"),
    ("get_device", "hipGetDevice", None, "int*"),
    ("load", "hipModuleLoadData", "cuModuleLoadData", "void**, const void*"),
    ("function", "hipModuleGetFunction", "cuModuleGetFunction", "void**, void*, const char*"),
    ("unload", "hipModuleUnload", "cuModuleUnload", "void*"),
    ("allocate", "hipMalloc", "cuMemAlloc_v2", "void**, size_t"),
    ("free", "hipFree", "cuMemFree_v2", "void*"),
    ("upload", "hipMemcpyHtoD", "cuMemcpyHtoD_v2", "void*, const void*, size_t"),
    ("download", "hipMemcpyDtoH", "cuMemcpyDtoH_v2", "void*, void*, size_t"),
    ("copy", "hipMemcpyDtoD", "cuMemcpyDtoD_v2", "void*, void*, size_t"),
    ("launch", "hipModuleLaunchKernel", "cuLaunchKernel", _LAUNCH),
    ("synchronize", "hipDeviceSynchronize", "cuCtxSynchronize", ""),
]
_PRELUDE = """
#include <stdlib.h>
#include <string.h>
/* In a process with no `StandIn`, there is one GPU if STAND_IN_CHIP names the vendor's chip. */
static int alone(const char *name, long *a, int count) {
    const char *chip = getenv("STAND_IN_CHIP");
    if (!chip || chip[0] != CHIP_LETTER) return 100;
    if (!strcmp(name, "count")) *(int *)a[0] = 1;
    if (!strcmp(name, "properties")) strcpy((char *)a[0] + NAME_OFFSET, chip);
    if (!strcmp(name, "attribute"))
        *(int *)a[0] = a[1] == 75 ? atoi(chip + 3) / 10 : atoi(chip + 3) % 10;
    return 0;
}
int (*handler)(const char *, long *, int) = alone;
const char *hipGetErrorName(int status) { return "plantedError"; }
int cuGetErrorName(int status, const char **name) { *name = "plantedError"; return 0; }
"""
_HANDLER = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_long), ctypes.c_int
)
_DEVICE, _CONTEXT, _INVALID = 7, 0xC0DE00000000, 1
#: Of gcnArchName in hipDeviceProp_t, from ROCm 6 on and before.
_NAME_OFFSET, _OLD_NAME_OFFSET = 1160, 396
#: These work on the thread's current device.
_ON_DEVICE = {"load", "function", "unload", "allocate", "free", "launch", "synchronize"}
_ON_DEVICE |= {"upload", "download", "copy"}


def build_library(path, vendor, is_rocm5=False):
    source = f"#define NAME_OFFSET {_OLD_NAME_OFFSET if is_rocm5 else _NAME_OFFSET}\n"
    source += f"#define CHIP_LETTER {'g' if vendor == 'amd' else 's'!r}{_PRELUDE}"
    for method, hip, cuda, parameters in _FUNCTIONS:
        if name := hip if vendor == "amd" else cuda:
            types = list(filter(None, parameters.split(", ")))
            declared = ", ".join(f"{type_} a{n}" for n, type_ in enumerate(types)) or "void"
            words = "".join(f"(long)a{n}, " for n in range(len(types)))
            call = f'handler("{method}", (long[]){{{words}0}}, {len(types)})'
            source += f"int {name}({declared}) {{ return {call}; }}\n"
    source = source.replace("R0600", "") if is_rocm5 else source
    path.parent.mkdir(parents=True, exist_ok=True)
    command = [needs.tool("cc", "gcc"), "-shared", "-fPIC", "-x", "c", "-", "-o", path]
    subprocess.run(command, input=source.encode(), check=True)


def signature_of(code, vendor):
    """The threads, the bytes of arguments and each one's offset and size, by the code's account."""
    if vendor == "nvidia":
        ptx = code.decode()
        sizes = [int(bits) // 8 for bits in re.findall(r"\.param \.[ub](\d+) ", ptx)]
        places = [(sum(sizes[:n]), size) for n, size in enumerate(sizes)]
        return int(re.search(r"\.reqntid (\d+)", ptx)[1]), sum(sizes), places
    command = [needs.tool("llvm-readelf-22", "llvm-22"), "--notes", "-"]
    notes = subprocess.run(command, input=code, capture_output=True, check=True).stdout.decode()
    keys = "max_flat_workgroup_size", "kernarg_segment_size", "offset", "size"
    [threads], [total], *places = (map(int, re.findall(rf"\.{k}: +(\d+)", notes)) for k in keys)
    return threads, total, list(zip(*places, strict=True))


def _word(address, kind=ctypes.c_int64):
    return kind.from_address(address)


class StandIn:
    """Answers for the library at `path`. `failing` gives the status of methods that must fail."""

    def __init__(self, path, target, kernels=()):
        self.vendor, self.simulator = target.gpu.vendor, Simulator(target)
        self.calls, self.failing, self.complaints = Counter(), {}, []
        self.blocks, self.modules, self.uploaded, self.retained = {}, {}, [], 0
        #: HIP's devices. Only the last is simulated.
        self.chips, self._thread = [target.cpu], threading.local()
        self.serve(kernels)
        self._handler = _HANDLER(self._handle)
        slot = ctypes.c_void_p.in_dll(ctypes.CDLL(str(path)), "handler")
        slot.value = ctypes.cast(self._handler, ctypes.c_void_p).value

    def serve(self, kernels):
        """These are the kernels that may be loaded."""
        self.kernels = kernels
        self.simulator.load(kernels)
        self._signatures = {k.name: signature_of(k.code, self.vendor) for k in kernels}

    @property
    def current(self):
        """This thread's device, or its stack of contexts."""
        return vars(self._thread).setdefault("current", [0])

    def _handle(self, name, words, count):
        name = name.decode()
        self.calls[name] += 1
        try:
            assert name == "init" or self.calls["init"], "the driver was not initialized"
            if name in _ON_DEVICE:
                own = len(self.chips) - 1 if self.vendor == "amd" else _CONTEXT
                assert self.current[-1] == own, "the device is not current"
            return self.failing.get(name) or getattr(self, name)(*words[:count]) or 0
        except Exception as error:
            self.complaints.append(f"{name}: {error!r}")
            return _INVALID

    def init(self, flags):
        assert flags == 0

    def count(self, result):
        _word(result, ctypes.c_int).value = len(self.chips)

    def properties(self, record, number):
        name = f"{self.chips[number]}:sramecc+:xnack-\0".encode()
        ctypes.memset(record, 0xAA, 1472)
        ctypes.memmove(record + _NAME_OFFSET, name, len(name))

    def device(self, result, ordinal):
        assert ordinal == 0
        _word(result, ctypes.c_int).value = _DEVICE

    def retain(self, result, device):
        assert device == _DEVICE
        _word(result).value, self.retained = _CONTEXT, self.retained + 1

    def release(self, device):
        assert device == _DEVICE
        self.retained -= 1

    def get_device(self, result):
        _word(result, ctypes.c_int).value = self.current[-1]

    def set_device(self, number):
        assert number in range(len(self.chips))
        self.current[-1] = number

    def set_context(self, context):
        self.current[-1] = context

    def push(self, context):
        self.current.append(context)

    def pop(self, result):
        _word(result).value = self.current.pop()

    def load(self, result, image):
        # An ELF file tells its own length, and PTX ends with a zero.
        if self.vendor == "amd":
            length = _word(image + 0x28).value + 64 * _word(image + 0x3C, ctypes.c_uint16).value
        code = ctypes.string_at(image, length if self.vendor == "amd" else -1)
        _word(result).value = handle = self.calls["load"] << 40
        [self.modules[handle]] = [kernel for kernel in self.kernels if kernel.code == code]

    def function(self, result, module, name):
        assert ctypes.string_at(name).decode() == self.modules[module].name
        _word(result).value = module + 1

    def unload(self, module):
        del self.modules[module]

    def allocate(self, result, size):
        assert size > 0
        _word(result).value = address = self.simulator.allocate(size)
        self.blocks[address] = size

    def free(self, address):
        del self.blocks[address]
        self.simulator.free(address)

    def upload(self, address, source, size):
        self.uploaded.append(size)
        self.simulator.upload(address, source, size)

    def download(self, destination, address, size):
        self.simulator.download(destination, address, size)

    def copy(self, address, source, size):
        self.simulator.copy(address, source, size)

    def synchronize(self):
        self.simulator.synchronize()

    def launch(self, function, workgroups, *rest):
        kernel, extra = self.modules[function - 1], rest[-1]
        threads, total, places = self._signatures[kernel.name]
        assert total <= 4096 and (self.vendor != "amd" or workgroups * threads < 1 << 32)
        assert workgroups > 0 and rest[:-1] == (1, 1, threads, 1, 1, 0, 0, 0)
        first, buffer, second, size, end = _word(extra, ctypes.c_int64 * 5)
        assert (first, second, end) == (1, 2, 3 if self.vendor == "amd" else 0)
        assert _word(size).value == total
        if len(places) < len(kernel.parameters):
            assert places == [(0, 8)]
            table = (ctypes.c_int64 * len(kernel.parameters))()
            self.download(ctypes.addressof(table), _word(buffer).value, ctypes.sizeof(table))
            buffer, places = ctypes.addressof(table), [(8 * n, 8) for n in range(len(table))]
        arguments = []
        for (name, is_pointer), (offset, width) in zip(kernel.parameters, places, strict=True):
            value = int.from_bytes(ctypes.string_at(buffer + offset, width), "little", signed=True)
            if is_pointer:
                assert value % 64 == 0
                [end] = [at + n for at, n in self.blocks.items() if at <= value < at + n]
            arguments.append(Span(name, value, end - value) if is_pointer else value)
        self.simulator.launch(kernel.name, workgroups, arguments)
