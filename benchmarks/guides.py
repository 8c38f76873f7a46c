"""Runs TVM 0.19's guides to `te`, with `treadle` in place of `tvm` in their import lines.

Without a GPU, the two convolutions take minutes in the simulator.
"""

import argparse
import re
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.report import Table

SCHEDULES = "schedule_primitives reduction scan tuple_inputs extern_op tensorize tedd"
GUIDES = {
    "tensor_expr_get_started": "tutorial",
    **dict.fromkeys(SCHEDULES.split(), "how_to/work_with_schedules"),
    **dict.fromkeys(
        ("opt_gemm", "opt_conv_cuda", "opt_conv_tensorcore"), "how_to/optimize_operators"
    ),
}


def ported(text):
    text = re.sub(r"^(\s*)import tvm$", r"\1import treadle as tvm", text, flags=re.MULTILINE)
    return re.sub(r"^(\s*(?:import|from)) tvm\b", r"\1 treadle", text, flags=re.MULTILINE)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.guides", description=__doc__)
    parser.add_argument("tvm", type=Path, help="the folder of a checkout of v0.19.0")
    parser.add_argument("--only", nargs="+", choices=GUIDES, default=GUIDES)
    options = parser.parse_args()
    table = Table("TVM's guides", "Only their imports are changed.", ("Guide", "Seconds", "Result"))
    for name in options.only:
        text = (options.tvm / "gallery" / GUIDES[name] / f"{name}.py").read_text()
        start = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-"], input=ported(text), capture_output=True, text=True
        )
        result = done.stderr.strip().splitlines()[-1] if done.returncode else "runs"
        table.add(name, f"{time.perf_counter() - start:.0f}", result)
    print(table)


if __name__ == "__main__":
    main()
