"""Times f16 products and models on the installed GPU, beside PyTorch, which calls its BLAS.

Inputs and outputs stay on the device. The two take turns, round after round, at a burst of calls
and then a wait, and a ratio is the median of the rounds'. The models have random weights. The
table goes to the standard output as Markdown, and the exit status is 1 if a target is missed.
"""

import argparse
import copy
import statistics
import sys
import time

import treadle
from benchmarks import models
from benchmarks.report import Table, milliseconds
from treadle.targets import installed

ROUNDS, BURST = 9, 20
SIZE = 4096
#: The least ratio to eager PyTorch, by the batch.
MUST = {1: 1.5, 32: 0.9}
#: Of the largest element of the same computation in f32.
TOLERANCE = 2e-2


def product(torch):
    class Product(torch.nn.Module):
        def forward(self, a, b):
            return a @ b

    return Product(), tuple(torch.randn(SIZE, SIZE) / 8 for _ in "ab")


def network(torch, name, batch):
    import transformers

    config = transformers.ResNetConfig(num_labels=1000) if name == "resnet50" else None
    model = models.torch_model(name, config or transformers.BertConfig())
    return model, tuple(map(torch.from_numpy, models.inputs(name, batch, padded=True).values()))


def cases(torch):
    """Each has a name, its least ratio, and what makes its module and inputs."""
    yield f"{SIZE}³ product", 0.8, lambda: product(torch)
    for name in ("resnet50", "bert-base"):
        for batch, must in MUST.items():
            yield f"{name}, batch {batch}", must, lambda n=name, b=batch: network(torch, n, b)


def burst(torch, call):
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(BURST):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / BURST


def engines(torch, chip, model, inputs):
    """Treadle's call, and PyTorch's. For images PyTorch gets both of its layouts."""
    model, inputs = model.half(), tuple(x.half() if x.is_floating_point() else x for x in inputs)
    module = treadle.compile(model, chip, example_inputs=inputs)
    eager, inputs = copy.deepcopy(model).cuda(), [x.cuda() for x in inputs]
    named = {info.name: x for info, x in zip(module.inputs, inputs, strict=True)}
    theirs = [lambda: eager(*inputs)]
    if inputs[0].dim() == 4:
        last = copy.deepcopy(eager).to(memory_format=torch.channels_last)
        pixels = inputs[0].contiguous(memory_format=torch.channels_last)
        theirs.append(lambda: last(pixels))
    wide = [x.float() if x.is_floating_point() else x for x in inputs]
    exact = copy.deepcopy(eager).float()(*wide)
    return lambda: module.run(named)[module.outputs[0].name], theirs, exact


def measure(torch, chip, only=""):
    header = "f16", "Treadle", "PyTorch", "Ratio", "Must", "Treadle's error", "PyTorch's error"
    caption = f"PyTorch {torch.__version__}, eager. Errors are relative to the largest f32 result."
    table = Table(f"{torch.cuda.get_device_name()} ({chip})", caption, header)
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    for name, must, make in cases(torch):
        if only not in name:
            continue
        torch.manual_seed(0)
        ours, theirs, exact = engines(torch, chip, *make())
        results = torch.from_dlpack(ours()), theirs[0]()
        errors = [float((each - exact).abs().max() / exact.abs().max()) for each in results]
        rounds = [[burst(torch, call) for call in (ours, *theirs)] for _ in range(1 + ROUNDS)]
        pairs = [(own, min(others)) for own, *others in rounds[1:]]
        ratio = statistics.median(other / own for own, other in pairs)
        times = (milliseconds(statistics.median(each)) for each in zip(*pairs, strict=True))
        table.add(name, *times, f"{ratio:.2f}", must, *(f"{error:.0e}" for error in errors))
        table.expect(ratio >= must, f"{name} is {ratio:.2f} times as fast as PyTorch")
        table.expect(errors[0] <= TOLERANCE, f"the result of {name} differs")
    return table


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--only", default="", help="the rows whose names have this text")
    options = parser.parse_args(arguments)
    if not (chips := installed.amd_chips() or installed.nvidia_chips()):
        sys.exit("Nothing was measured: this machine has no AMD or NVIDIA GPU.")
    import torch

    if not torch.cuda.is_available():
        sys.exit("Nothing was measured: this PyTorch was not built for the GPU.")
    with torch.no_grad():
        table = measure(torch, chips[0], options.only)
    print(table, *(f"- Missed: {miss}" for miss in table.missed), sep="\n")
    return 1 if table.missed else 0


if __name__ == "__main__":
    sys.exit(main())
