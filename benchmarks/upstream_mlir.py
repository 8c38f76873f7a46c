"""Runs MLIR's own integration tests, and judges what they print with FileCheck.

It takes LLVM's folder `mlir/test/Integration`. A test that expects a crash, or reads what a failed
check writes, is right if the call raises. Those for a GPU run on the target, in the simulator.
"""

import argparse
import contextlib
import io
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import treadle
from benchmarks import code_objects
from benchmarks.report import Table

FOLDERS = "Dialect/Linalg/CPU", "Dialect/Mem[rR]ef", "GPU/CUDA", "GPU/ROCM"
#: Outside comments, an operation or a type of one of these puts a test out of scope.
FOREIGN = r"(\b|x)(async|amdgpu|nvgpu|nvvm|rocdl|complex|sparse_tensor|arm_s[mv]e)[.<]"


def judge(path, target, checker):
    text = path.read_text()
    if re.search(FOREIGN, re.sub(r"//.*", "", text)):
        return "other dialects", ""
    on_gpu = {"target": target, "device": "sim:check"} if "GPU" in path.parts else {}
    entry, printed = re.search(r"(?: -e |--entry-point=|entry_point} = )(\w+)", text), io.StringIO()
    expects_fault = bool(re.search(r"RUN:.*(not --crash|generate-runtime-verification)", text))
    try:
        module = treadle.compile(path, **on_gpu)
        with contextlib.redirect_stdout(printed):
            module.call(
                entry[1] if entry else "main" if "main" in module.functions else module.entry_name
            )
    except (treadle.ModelError, treadle.InputError) as error:
        cause = str(error).splitlines()[0].replace(f"{path.parent}/", "")
        is_fault = isinstance(error, treadle.InputError) or "Keep it from 0" in str(error)
        is_located = re.search(r"\.mlir:\d+", cause)
        return (
            "wrong" if not is_located else "passes" if expects_fault and is_fault else "refused",
            cause,
        )
    with tempfile.TemporaryFile("w+") as file:
        file.write(printed.getvalue())
        file.seek(0)
        done = subprocess.run([checker, path], stdin=file, capture_output=True, text=True)
    return ("wrong", done.stderr.splitlines()[0]) if done.returncode else ("passes", "")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.upstream_mlir", description=__doc__)
    parser.add_argument("tests", type=Path)
    parser.add_argument("--folders", nargs="+", default=FOLDERS)
    parser.add_argument("--target", default="sm_80")
    options = parser.parse_args()
    if not (checker := code_objects.find_tool("FileCheck")):
        return "needs FileCheck: apt-get install llvm-22-tools"
    table, counts = Table("MLIR's integration tests", "", ("Test", "Result", "Cause")), Counter()
    for path in sorted(
        x for folder in options.folders for x in options.tests.glob(f"{folder}/*.mlir")
    ):
        result, cause = judge(path, options.target, checker)
        counts[result] += 1
        table.add(path.relative_to(options.tests), result, cause)
    print(table, ", ".join(f"{result}: {count}" for result, count in counts.items()), sep="\n")
    return 1 if counts["wrong"] else 0


if __name__ == "__main__":
    sys.exit(main())
