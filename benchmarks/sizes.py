"""What open sizes and depth cost in compile time. `python -m benchmarks.sizes` prints it.

Each compile has a fresh process and an empty cache, and its result is checked.
"""

import os
import resource
import time
from dataclasses import replace
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import onnx

from benchmarks import breadth, engines, models
from benchmarks.chains import CHAINS
from benchmarks.processes import in_fresh_process
from benchmarks.report import Table, machine
from treadle.debug.check import relative_error

ROUNDS = 3
_MOST_OPEN_COST, _MOST_OVER_RESNET, _MOST_GROWTH = 2, 5, 15


def _detr():
    path = models.FOLDER / "detr-open.onnx"
    if not path.exists():
        shapes = {"pixels": ("batch", 3, "height", "width")}
        recipe = replace(breadth.RECIPES["detr"], shapes=shapes)
        breadth.export(recipe, partial := path.with_suffix(".part"), height=240, width=320)
        partial.rename(path)
    return path, {"pixels": np.random.default_rng(0).standard_normal((1, 3, 480, 640), "f4")}


def _piper():
    """Its noise is replaced with zeros, so that two engines can be compared."""
    from huggingface_hub import hf_hub_download

    file = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    model = onnx.load(hf_hub_download("rhasspy/piper-voices", file))
    for node in model.graph.node:
        if node.op_type == "RandomNormalLike":
            node.CopyFrom(onnx.helper.make_node("Sub", [node.input[0]] * 2, node.output, node.name))
    onnx.save(model, path := models.FOLDER / "piper.onnx")
    phonemes = np.random.default_rng(0).integers(1, 100, (1, 50))
    scales = np.array([0.667, 1, 0.8], "f4")
    return path, {"input": phonemes, "input_lengths": np.array([50]), "scales": scales}


def _kokoro():
    from huggingface_hub import hf_hub_download

    random = np.random.default_rng(0)
    return hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"), {
        "input_ids": random.integers(1, 100, (1, 20)),
        "style": random.standard_normal((1, 256), "f4") / 10,
        "speed": np.ones(1, "f4"),
    }


MODELS = {"detr": _detr, "piper": _piper, "kokoro": _kokoro}


def compiled(model, inputs, is_fixed=False):
    """Seconds, the peak MiB of the largest process, and the first output."""
    with TemporaryDirectory(dir=models.FOLDER.parent) as cache:
        os.environ["TREADLE_CACHE_DIR"] = cache
        import treadle

        shapes = {name: x.shape for name, x in inputs.items()} if is_fixed else None
        start = time.perf_counter()
        module = treadle.compile(model, input_shapes=shapes)
        seconds = time.perf_counter() - start
        from treadle.codegen.processes import spares

        spares.dismiss()  # A process is counted once it has ended.
        usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        memory = max(each.ru_maxrss for each in usages) / 1024
        return seconds, memory, next(iter(module.run(inputs).values()))


def _unoptimized(path, inputs):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(str(path), options).run(None, inputs)[0]


def open_sizes():
    table = Table(
        "Open sizes",
        f"Seconds to compile, and medians of each round's ratio, over {ROUNDS} rounds. The error "
        "against ONNX Runtime is the larger of the two builds', and then ONNX Runtime's own "
        "without its optimizations.",
        ("Model", "Open", "Fixed", "Open / fixed", "Open / ResNet-50", "Error"),
    )
    models.prepare(["resnet50"])
    resnet = str(models.path("resnet50")), models.inputs("resnet50")
    for name, prepare in MODELS.items():
        path, inputs = prepare()
        expected = engines.onnxruntime_session(str(path), threads=1).run(None, inputs)[0]
        own_error = relative_error(_unoptimized(path, inputs), expected)
        builds = (str(path), inputs), (str(path), inputs, True), resnet
        rounds = [[in_fresh_process(compiled, *each) for each in builds] for _ in range(ROUNDS)]
        error = max(relative_error(output, expected) for _, _, output in rounds[0][:2])
        seconds = np.array([[result[0] for result in each] for each in rounds])
        over_fixed, over_resnet = np.median(seconds[:, :1] / seconds[:, 1:], 0)
        times = (f"{median(seconds[:, n]):.1f} s" for n in range(2))
        errors = f"{error:.1e} / {own_error:.1e}"
        table.add(name, *times, f"{over_fixed:.2f}", f"{over_resnet:.2f}", errors)
        table.expect(over_fixed <= _MOST_OPEN_COST, f"{name}: open sizes cost {over_fixed:.2f}x")
        if name == "piper":
            table.expect(over_resnet <= _MOST_OVER_RESNET, f"{name}: {over_resnet:.2f}x ResNet-50")
    return table


def depth():
    table = Table(
        "Depth",
        "Each chain at one depth and at ten times that. Memory is the largest process's peak.",
        ("Chain", "Blocks", "Seconds", "MiB"),
    )
    for name, chain in CHAINS.items():
        counts, costs = (chain.depth, 10 * chain.depth), []
        for count in counts:
            inputs, expected = chain.case(count)
            *cost, output = in_fresh_process(compiled, chain.model(count), inputs)
            table.expect(relative_error(output, expected) < 1e-4, f"{name}: wrong at {count}")
            costs.append(cost)
        seconds, memory = zip(*costs, strict=True)
        cells = "{:,}, {:,}".format(*counts), "{:.1f}, {:.1f}".format(*seconds)
        table.add(name, *cells, "{:.0f}, {:.0f}".format(*memory))
        growth = max(seconds[1] / seconds[0], memory[1] / memory[0])
        table.expect(growth <= _MOST_GROWTH, f"{name}: ten times the depth costs {growth:.1f}x")
    return table


def main():
    models.FOLDER.mkdir(parents=True, exist_ok=True)
    tables = depth(), open_sizes()
    print(machine(), "", *tables, *(miss for each in tables for miss in each.missed), sep="\n")


if __name__ == "__main__":
    main()
