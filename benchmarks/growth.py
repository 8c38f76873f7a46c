"""How compile time and memory grow with a graph, and whether memory stays flat in long use.

`python -m benchmarks.growth` prints both. Times are processor time, with the workers' included.
"""

import os
import resource
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx.parser

from benchmarks.processes import in_fresh_process

NODES = (500, 5000)


def _layers(count):
    """A deep residual network."""
    steps = (
        f"m{n} = MatMul(t{n}, w) r{n} = Relu(m{n}) a{n} = Add(r{n}, t{n}) t{n + 1} = Softmax(a{n})"
        for n in range(count // 4)
    )
    return steps, [f"t{count // 4}"]


def _elementwise(count):
    """One chain, all of which could be fused."""
    steps = (f"a{n} = Mul(t{n}, t0) t{n + 1} = Sub(w0, a{n})" for n in range(count // 2))
    return ["w0 = Abs(t0)", *steps], [f"t{count // 2}"]


def _outputs(count):
    steps = (f"t{n + 1} = Softmax(t{n})" for n in range(count))
    return steps, [f"t{n + 1}" for n in range(count)]


def _slots(count):
    """Every tensor of the first half is alive until the second half reads it."""
    half = count // 3
    down = (f"t{n + 1} = Softmax(t{n})" for n in range(half))
    up = (f"a{n} = Add(u{n + 1}, t{n}) u{n} = Softmax(a{n})" for n in reversed(range(half)))
    return [*down, f"u{half} = Neg(t{half})", *up], ["u0"]


def _checks(count):
    """Each step reads indices from its data, which must be checked."""
    steps = (
        f"i{n} = Cast<to = 7>(t{n}) g{n} = GatherElements(t{n}, i{n}) "
        f"a{n} = Add(g{n}, t{n}) t{n + 1} = Softmax(a{n})"
        for n in range(count // 4)
    )
    return steps, [f"t{count // 4}"]


GRAPHS = {each.__name__[1:]: each for each in (_layers, _elementwise, _outputs, _slots, _checks)}


def model(kind, count):
    steps, outputs = GRAPHS[kind](count)
    return onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 18]> '
        f"graph (float[rows, 8] t0) => ({', '.join(outputs)}) "
        f"<float[8, 8] w = {{{', '.join(['0.5'] * 64)}}}> {{ {' '.join(steps)} }}"
    )


def compile_cost(kind, count):
    """Seconds, and the peak MiB of the largest process."""
    import treadle
    from treadle.codegen.processes import spares

    def usage():
        return [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]

    proto, before = model(kind, count), usage()
    with TemporaryDirectory() as cache:
        os.environ["TREADLE_CACHE_DIR"] = cache
        treadle.compile(proto)
    spares.dismiss()  # A process is counted once it has ended.
    seconds = [sum(each.ru_utime + each.ru_stime for each in at) for at in (before, usage())]
    return seconds[1] - seconds[0], max(each.ru_maxrss for each in usage()) / 1024


def kibibytes_gained(action, times):
    """The growth of the resident set, after a tenth as many calls to warm up."""

    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() // 1024

    for number in range(times // 10):
        action(number)
    before = resident()
    for number in range(times):
        action(number)
    return resident() - before


def long_use():
    """KiB gained over 10,000 runs of changing sizes, and over 200 loads that each run once."""
    import treadle

    module = treadle.compile(model("checks", 8), threads=2)
    inputs = [{"t0": np.zeros((rows, 8), np.float32)} for rows in (1, 7, 300, 5000)]
    with TemporaryDirectory() as folder:
        module.save(path := f"{folder}/model.trd")
        return (
            kibibytes_gained(lambda n: module.run(inputs[n % 3]), 10_000),
            kibibytes_gained(lambda _: treadle.load(path).run(inputs[-1]), 200),
        )


def main():
    for kind in GRAPHS:
        costs = ((count, *in_fresh_process(compile_cost, kind, count)) for count in NODES)
        print(kind, *("{} nodes: {:.1f} s, {:.0f} MiB".format(*each) for each in costs), sep="  ")
    print("10,000 runs: {:+} KiB  200 loads: {:+} KiB".format(*in_fresh_process(long_use)))


if __name__ == "__main__":
    main()
