"""Times from process start, beside those of another tree.

Both trees run under this Python, in turns, on the same two cores.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import onnx

from benchmarks import models, overhead
from benchmarks.accuracy import expect_accurate
from benchmarks.report import Table, machine
from treadle.debug.check import relative_error

_ROOT = Path(__file__).parents[1]
_CORES = 2
_TARGETS = {"resnet50": 0.5, "bert-base": 0.5}
_TINY = "one Relu"
_FURTHER = 10
#: Each prints when it started, or 0 for with its process, and when it was done. All processes
#: share the monotonic clock.
_COMPILE = """
import sys, time, treadle
module = treadle.compile(sys.argv[1])
print(0, time.monotonic())
import numpy
assert treadle.__file__.startswith(sys.argv[2]), treadle.__file__
numpy.save("output", next(iter(module.run(dict(numpy.load("inputs.npz"))).values())))
"""
_COMPILE_MORE = f"""
import sys, time, onnx, treadle
model = onnx.load(sys.argv[1])
treadle.compile(model).save("tiny.trd")
start = time.monotonic()
for columns in range(9, 9 + {_FURTHER}):
    for info in (*model.graph.input, *model.graph.output):
        info.type.tensor_type.shape.dim[1].dim_value = columns
    treadle.compile(model)
print(start, start + (time.monotonic() - start) / {_FURTHER})
"""
_LOAD = """
import time, treadle
treadle.load("tiny.trd")
print(0, time.monotonic())
"""


class Tree:
    """Runs programs on one copy of the source, in a folder of its own."""

    def __init__(self, source, folder):
        self.source, self.folder = str(source.resolve()), folder
        folder.mkdir()

    def seconds(self, program, model=""):
        """With an empty cache."""
        with TemporaryDirectory(dir=self.folder) as cache:
            environment = os.environ | {"PYTHONPATH": self.source, "TREADLE_CACHE_DIR": cache}
            environment.pop("PYTHONDONTWRITEBYTECODE", None)
            command = [sys.executable, "-c", program, model, self.source]
            born = time.monotonic()
            printed = subprocess.check_output(command, cwd=self.folder, env=environment, text=True)
        start, stop = map(float, printed.split())
        return stop - (start or born)


def _source_of(baseline, folder):
    if (Path(baseline) / "src" / "treadle").is_dir():
        return Path(baseline) / "src"
    archive = subprocess.check_output(["git", "archive", baseline, "src"], cwd=_ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder / "src"


def _race(table, what, trees, rounds, program, model=""):
    """Each tree goes first in every other round."""
    times = {tree: [] for tree in trees}
    for turn in range(rounds):
        for tree in trees[:: -1 if turn % 2 else 1]:
            times[tree].append(tree.seconds(program, model))
    ratios = [ours / theirs for ours, theirs in zip(*times.values(), strict=True)]
    ratio = f"**{median(ratios):.2f}** ({min(ratios):.2f} to {max(ratios):.2f})"
    table.add(what, *(f"{median(each):.3f} s" for each in times.values()), ratio)
    return median(ratios)


def compare(baseline, names, rounds, folder):
    table = Table(
        "Cold start",
        f"From process start, with an empty cache, on {_CORES} cores, against {baseline}. Medians "
        f"of {rounds} rounds. A further compile is timed by itself.",
        ("Work", "This tree", "Baseline", "Ratio"),
    )
    trees = [
        Tree(_ROOT / "src", folder / "ours"),
        Tree(_source_of(baseline, folder), folder / "theirs"),
    ]
    onnx.save(overhead.one_node("rows"), tiny := folder / "tiny.onnx")
    for tree in trees:
        tree.seconds(_COMPILE_MORE.replace(f"9 + {_FURTHER}", "9"), tiny)  # It writes bytecode.
    for name in names:
        if name == _TINY:
            expected = np.ones((3, 8), np.float32)
            path, inputs = tiny, {"x": expected}
        else:
            path, inputs = models.path(name), models.inputs(name)
            expected = models.reference(name)["plain"]
        for tree in trees:
            np.savez(tree.folder / "inputs.npz", **inputs)
        ratio = _race(table, f"Compile {name}", trees, rounds, _COMPILE, path.resolve())
        table.expect(ratio <= _TARGETS.get(name, 1), f"{name}: {ratio:.2f} of the baseline's time")
        for tree in trees:
            error = relative_error(np.load(tree.folder / "output.npy"), expected)
            expect_accurate(table, error, f"{name} by {tree.source}")
        if name == _TINY:
            _race(table, "Compile a further one", trees, rounds, _COMPILE_MORE, tiny)
            _race(table, "Load its artifact", trees, 5 * rounds, _LOAD)
    return table


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", help="a git revision, or a folder that has src/treadle")
    parser.add_argument("--models", nargs="+", default=[*_TARGETS, _TINY], metavar="NAME")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    models.prepare([name for name in options.models if name != _TINY])
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:_CORES])
    with TemporaryDirectory(dir=models.FOLDER.parent) as folder:
        table = compare(options.baseline, options.models, options.rounds, Path(folder).resolve())
    print(machine(["treadle"]), table, *(f"Missed: {each}" for each in table.missed), sep="\n\n")


if __name__ == "__main__":
    main()
