"""Builds a shared library with HIP's or CUDA's prototypes, which passes each call on to Python.

An argument of the wrong width or in the wrong place therefore arrives wrong.
"""

import re
import subprocess

from tests.support import needs

_LAUNCH = "void*, " + "unsigned, " * 7 + "void*, void**, void**"
_ASYNC = "void*, void*, size_t, void*"
_NODE = "void**, void*, void**, size_t, void*"


def _both(method, name, parameters, cuda_suffix=""):
    return method, f"hip{name}", f"cu{name}{cuda_suffix}", parameters


#: The method that stands in, its HIP and CUDA names, and its parameters.
FUNCTIONS = [
    _both("init", "Init", "unsigned"),
    ("count", "hipGetDeviceCount", "cuDeviceGetCount", "int*"),
    ("device", None, "cuDeviceGet", "int*, int"),
    ("attribute", None, "cuDeviceGetAttribute", "int*, int, int"),
    ("retain", None, "cuDevicePrimaryCtxRetain", "void**, int"),
    ("release", None, "cuDevicePrimaryCtxRelease_v2", "int"),
    ("properties", "hipGetDevicePropertiesR0600", None, "void*, int"),
    ("push", None, "cuCtxPushCurrent_v2", "void*"),
    ("pop", None, "cuCtxPopCurrent_v2", "void**"),
    ("set_device", "hipSetDevice", None, "int"),
    ("get_device", "hipGetDevice", None, "int*"),
    _both("load", "ModuleLoadData", "void**, const void*"),
    _both("function", "ModuleGetFunction", "void**, void*, const char*"),
    ("set_attribute", None, "cuFuncSetAttribute", "void*, int, int"),
    _both("unload", "ModuleUnload", "void*"),
    ("allocate", "hipMalloc", "cuMemAlloc_v2", "void**, size_t"),
    ("free", "hipFree", "cuMemFree_v2", "void*"),
    ("pin", "hipHostMalloc", "cuMemHostAlloc", "void**, size_t, unsigned"),
    ("unpin", "hipHostFree", "cuMemFreeHost", "void*"),
    _both("upload", "MemcpyHtoDAsync", _ASYNC, "_v2"),
    _both("download", "MemcpyDtoHAsync", _ASYNC, "_v2"),
    _both("copy", "MemcpyDtoDAsync", _ASYNC, "_v2"),
    ("launch", "hipModuleLaunchKernel", "cuLaunchKernel", _LAUNCH),
    ("launch_with", None, "cuLaunchKernelEx", "void*, void*, void**, void**"),
    ("synchronize", "hipDeviceSynchronize", "cuCtxSynchronize", ""),
    ("new_stream", "hipStreamCreateWithFlags", "cuStreamCreate", "void**, unsigned"),
    _both("end_stream", "StreamDestroy", "void*", "_v2"),
    _both("wait", "StreamSynchronize", "void*"),
    _both("is_capturing", "StreamIsCapturing", "void*, int*"),
    _both("follow", "StreamWaitEvent", "void*, void*, unsigned"),
    ("new_event", "hipEventCreateWithFlags", "cuEventCreate", "void**, unsigned"),
    _both("end_event", "EventDestroy", "void*", "_v2"),
    _both("record", "EventRecord", "void*, void*"),
    _both("elapsed", "EventElapsedTime", "float*, void*, void*"),
    _both("new_graph", "GraphCreate", "void**, unsigned"),
    _both("end_graph", "GraphDestroy", "void*"),
    _both("add_kernel", "GraphAddKernelNode", _NODE),
    _both("add_event", "GraphAddEventRecordNode", _NODE),
    ("add_edges", None, "cuGraphAddDependencies_v2", "void*, void**, void**, void*, size_t"),
    _both("instantiate", "GraphInstantiateWithFlags", "void**, void*, unsigned long long"),
    _both("update", "GraphExecKernelNodeSetParams", "void*, void*, void*"),
    _both("replay", "GraphLaunch", "void*, void*"),
    _both("end_executable", "GraphExecDestroy", "void*"),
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
#: Of gcnArchName in hipDeviceProp_t, from ROCm 6 on and before.
NAME_OFFSET, _OLD_NAME_OFFSET = 1160, 396


def build_library(path, vendor, is_rocm5=False):
    source = f"#define NAME_OFFSET {_OLD_NAME_OFFSET if is_rocm5 else NAME_OFFSET}\n"
    source += f"#define CHIP_LETTER {'g' if vendor == 'amd' else 's'!r}{_PRELUDE}"
    for method, hip, cuda, parameters in FUNCTIONS:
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
