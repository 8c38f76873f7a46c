"""The costs before the first result: compiling, loading and memory."""

from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks import engines, models, probes
from benchmarks.accuracy import expect_accurate
from benchmarks.engines import ONNX_RUNTIME, TREADLE, Setup
from benchmarks.processes import in_fresh_process
from benchmarks.report import Table
from benchmarks.speed import fixed_setup
from treadle.debug.check import relative_error

_COMPILE_TARGET_SECONDS = {"resnet50": 5, "bert-base": 8}
_MOST_LOAD_ROUNDS = 3
#: The heading, and the unit, of each field of `probes.Start`.
_LOAD_COLUMNS = {
    "load": ("Load, ms", 1e-3),
    "import_and_load": ("With import, ms", 1e-3),
    "first_run": ("First run, ms", 1e-3),
    "model_memory": ("Peak, MiB", 2**20),
    "peak_memory": ("With library, MiB", 2**20),
}


def cold_compile(options):
    table = Table(
        "Cold compile",
        "A fresh process with an empty cache, from before `import treadle` to a module that is "
        "ready to run. Symbolic dimensions stay symbolic.",
        ("Model", "Time", "Target"),
    )
    for name in options.pretrained:
        path = models.path(name, models.exporter_of(name, options.exporter))
        with TemporaryDirectory(dir=models.FOLDER.parent) as cache:
            seconds = in_fresh_process(probes.cold_compile, str(path), cache)
        target = _COMPILE_TARGET_SECONDS.get(name)
        table.add(name, f"{seconds:.1f} s", f"{target} s" if target else "")
        if target:
            table.expect(
                seconds <= target, f"{name}: compiles in {seconds:.1f} s, above {target} s"
            )
    return table


def load(options):
    rounds, threads = min(options.rounds, _MOST_LOAD_ROUNDS), max(options.threads)
    table = Table(
        "Loading and memory",
        "Treadle with a saved artifact / ONNX Runtime with the ONNX file, in fresh processes with "
        f"the files in the page cache. Threads: {threads}. Medians of {rounds} rounds. Memory is "
        "the peak resident set over two runs. Treadle's load reads and checks every weight.",
        ("Model", *(heading for heading, _ in _LOAD_COLUMNS.values())),
    )
    for name in options.pretrained:
        ours, theirs = _start_ups(table, name, options.exporter, threads, rounds)
        cells = []
        for field, (heading, unit) in _LOAD_COLUMNS.items():
            mine, peers = (
                median(getattr(s, field) for s in each) / unit for each in (ours, theirs)
            )
            cells.append(f"{mine:.0f} / {peers:.0f}")
            if field != "first_run":
                miss = f'{name}: "{heading}" is {mine:.0f}, above ONNX Runtime\'s {peers:.0f}'
                table.expect(mine <= peers, miss)
        table.add(name, *cells)
    return table


def _start_ups(table, name, exporter, threads, rounds):
    """Treadle's measurements in each round, and ONNX Runtime's."""
    expected = models.reference(name)["plain"]
    path, inputs = models.path(name, models.exporter_of(name, exporter)), models.inputs(name)
    with TemporaryDirectory(dir=models.FOLDER.parent) as folder:
        artifact = str(Path(folder, f"{name}.trd"))
        engines.treadle_module(fixed_setup(TREADLE, path, inputs, threads)).save(artifact)
        setups = (
            Setup(TREADLE, artifact, threads),
            fixed_setup(ONNX_RUNTIME, path, inputs, threads),
        )
        starts = [], []
        for _ in range(rounds):
            for setup, results in zip(setups, starts, strict=True):
                start, output = in_fresh_process(probes.start_up, setup, inputs)
                error = relative_error(output, expected)
                expect_accurate(table, error, f"{name} in {setup.engine}, after loading")
                results.append(start)
    return starts
