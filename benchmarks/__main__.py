"""Measures Treadle beside ONNX Runtime and OpenVINO. Run nothing else at the same time.

The tables go to the standard output as Markdown, and progress to the standard error. The exit
status is 1 if a target is missed.
"""

import argparse
import importlib
import os
import shlex
import sys
from tempfile import TemporaryDirectory

from benchmarks import accuracy, avx2, models, overhead, pytorch, report, speed, startup, weights
from benchmarks.processes import in_fresh_process
from benchmarks.workloads import WORKLOADS


def _later(module, function):
    """A section that imports Treadle, which a peer's process must not."""
    return lambda options: getattr(importlib.import_module(f"benchmarks.{module}"), function)(
        options
    )


SECTIONS = {
    "speed": speed.speed,
    "accuracy": accuracy.accuracy,
    "symbolic": speed.symbolic,
    "avx2": avx2.avx2,
    "weights": weights.weights,
    "compile": startup.cold_compile,
    "load": startup.load,
    "zoo": accuracy.zoo,
    "overhead": overhead.overhead,
    "pytorch": pytorch.pytorch,
    "operators": _later("operators.race", "operators"),
    "attention": _later("attention", "attention"),
    "widths": _later("widths", "widths"),
}


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    sections = parser.add_argument_group("sections", "With none of these, all are run.")
    for name in SECTIONS:
        sections.add_argument(f"--{name}", dest="sections", action="append_const", const=name)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--only", nargs="+", metavar="TEXT", help="the operators whose names hold one of these"
    )
    parser.add_argument("--threads", nargs="+", type=positive, default=[1, 2])
    parser.add_argument("--rounds", type=positive, default=7)
    parser.add_argument(
        "--exporter",
        choices=models.EXPORTERS,
        default=models.EXPORTERS[0],
        help="whose file Treadle is timed on",
    )
    return parser.parse_args()


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main():
    options = parse_arguments()
    # In a process of its own, so that PyTorch's threads and memory are gone before any timing.
    sections = options.sections or list(SECTIONS)
    uses_workloads = not {"weights", "operators"}.issuperset(sections)
    used = {WORKLOADS[name].model for name in options.models if uses_workloads}
    used.update(weights.MODELS if "weights" in sections else ())
    needed = [name for name in models.NAMES if name in used]
    if not all(map(models.is_prepared, needed)):
        in_fresh_process(models.prepare, needed)
    options.pretrained = [name for name in options.models if name in models.NAMES]
    command = shlex.join(["python", "-m", "benchmarks", *sys.argv[1:]])
    print(f"# Benchmarks\n\n`{command}` on {report.machine()}\n", flush=True)

    missed = []
    # The sections share their builds, and leave the user's cache alone.
    with TemporaryDirectory(dir=models.FOLDER.parent) as cache:
        os.environ["TREADLE_CACHE_DIR"] = cache
        for name in sections:
            print(f"{name}:", file=sys.stderr)
            table = SECTIONS[name](options)
            if table.rows:
                print(table, flush=True)
            missed += table.missed

    print("## Targets\n")
    for miss in dict.fromkeys(missed):
        print(f"- Missed: {miss}")
    if not missed:
        print("Every target that was measured is met.")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
