"""What LLVM's and NVIDIA's own tools make of compiled kernels."""

import re
import shutil
import subprocess
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from treadle.targets import parse_target

#: By vendor: each tool, and where to get it.
TOOLS = {
    "amd": dict.fromkeys(("llvm-readelf", "llvm-objdump"), "apt-get install llvm-22"),
    "nvidia": {"ptxas": "pip install nvidia-cuda-nvcc"},
}


class Rejected(Exception):
    """A tool could not read a kernel."""


@dataclass(frozen=True)
class Usage:
    kernel: str
    registers: int
    #: Whether any register is spilled, or any stack memory is used.
    spills: bool


def find_tool(name):
    """An LLVM that is older than the compiler's cannot decode the newest chips."""
    wheels = Path(sysconfig.get_path("purelib")).glob(f"nvidia/*/bin/{name}")
    return shutil.which(f"{name}-22") or shutil.which(name) or next(wheels, None)


def missing_tools(chips):
    vendors = dict.fromkeys(parse_target(chip).gpu.vendor for chip in chips)
    needed = {tool: remedy for vendor in vendors for tool, remedy in TOOLS[vendor].items()}
    return {tool: remedy for tool, remedy in needed.items() if not find_tool(tool)}


def read(kernels, target):
    reader = _read_code_object if target.gpu.vendor == "amd" else _assemble_ptx
    with TemporaryDirectory() as folder:
        usages = []
        for kernel in kernels:
            file = Path(folder, kernel.name)
            file.write_bytes(kernel.code.rstrip(b"\0") if reader is _assemble_ptx else kernel.code)
            usages.append(reader(file, target.cpu))
        return usages


def instructions(kernel, target, pattern):
    """The address and the 32-bit words of each instruction whose mnemonic matches."""
    with TemporaryDirectory() as folder:
        (file := Path(folder, kernel.name)).write_bytes(kernel.code)
        listing = _run("llvm-objdump", file, "--disassemble", f"--mcpu={target.cpu}")
    found = re.findall(rf"^\s*(?:{pattern})\b.*// (\w+):((?: \w{{8}})+)", listing, re.M)
    return [(int(address, 16), len(words.split())) for address, words in found]


def _read_code_object(file, chip):
    notes = _run("llvm-readelf", file, "--notes")
    listing = _run("llvm-objdump", file, "--disassemble", f"--mcpu={chip}")
    if "s_endpgm" not in listing or re.search(r"<unknown>|\.long", listing):
        raise Rejected(f"llvm-objdump cannot decode all of {file.name}")

    def field(name):
        return _number(rf"\.{name}: +(\d+)", notes, file)

    spilled = map(field, ("vgpr_spill_count", "sgpr_spill_count", "private_segment_fixed_size"))
    return Usage(file.name, field("vgpr_count"), any(spilled))


def _assemble_ptx(file, chip):
    report = _run("ptxas", file, "--verbose", f"--gpu-name={chip}", "-o", f"{file}.cubin")
    spilled = [_number(rf"(\d+) bytes {kind}", report, file) for kind in ("stack", "spill stores")]
    return Usage(file.name, _number(r"Used (\d+) registers", report, file), any(spilled))


def _number(pattern, text, file):
    if not (found := re.search(pattern, text)):
        raise Rejected(f"the report on {file.name} has nothing like {pattern!r}")
    return int(found[1])


def _run(tool, file, *arguments):
    result = subprocess.run([find_tool(tool), *arguments, file], capture_output=True, text=True)
    if result.returncode:
        raise Rejected(f"{tool} rejects {file.name}: {result.stderr.strip()}")
    return result.stdout + result.stderr
