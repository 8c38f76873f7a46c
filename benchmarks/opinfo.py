"""Runs PyTorch's own `OpInfo` samples in f32 through `torch.compile`, with no fallback.

    python -m benchmarks.opinfo                      # every operator, on a seeded few samples each
    python -m benchmarks.opinfo --samples 0          # on every sample: about an hour
    python -m benchmarks.opinfo --evaluate           # NumPy runs the imported graph: no compile
    python -m benchmarks.opinfo --again refused wrong
    python -m benchmarks.opinfo --only median cdist

Verdicts are kept in build/opinfo, so a run goes on where the last one stopped. `--fresh` forgets
them. The exit status is 1 if any result is wrong.

An operator matches if all of its chosen samples do. One that PyTorch cannot trace as one graph is
not counted, because no back end compiles it. A result that differs from eager mode in f32 may still
match eager mode in f64, and its line then says so. Where a sample draws random numbers, only shapes
and types can be compared, and the verdict is "random".
"""

import argparse
import collections
import contextlib
import gc
import json
import logging
import os
import random
import sys
import tempfile
import time
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch.testing._internal import common_methods_invocations as opinfo
from torch.utils._pytree import tree_map_only

from treadle.graph.evaluator import evaluate

#: Those of Inductor's own run of these samples.
TOLERANCE = {"rtol": 1.3e-5, "atol": 1.5e-5}
#: A trace has a fixed cost, so this many samples share one.
SAMPLES_PER_GRAPH = 8
#: From the best to the worst. An operator has the worst of its graphs'.
VERDICTS = "matches", "random", "not counted", "refused", "wrong", "crashed"
#: Their results are whatever the memory held.
UNINITIALIZED = "empty", "resize_"
RECORDS = Path(__file__).parents[1] / "build" / "opinfo"


def evaluated(source, **options):
    model = source.load()
    return SimpleNamespace(
        run=lambda inputs, stream: {name: x.copy() for name, x in evaluate(model, inputs).items()}
    )


def samples_of(op, count, seed):
    torch.manual_seed(seed)
    samples = [
        (each.input, each.args, each.kwargs) for each in op.sample_inputs("cpu", torch.float)
    ]
    return random.Random(seed).sample(samples, min(count or len(samples), len(samples)))


def run(op, samples, **keywords):
    """Eagerly, or with the keywords of `torch.compile`."""
    operator = op.get_op()

    def function(samples):
        return [operator(first, *others, **named) for first, others, named in samples]

    if keywords:
        torch._dynamo.reset_code(function.__code__)
        function = torch.compile(function, fullgraph=True, dynamic=False, **keywords)
    return function(tree_map_only(torch.Tensor, _copy, samples))


def _copy(x):
    """A view stays as it is, since the operator may address the memory around it."""
    return x if x._is_view() else x.clone()


def draws(op, sample):
    state = torch.get_rng_state()
    run(op, [sample])
    return not torch.get_rng_state().equal(state)


def judge(op, samples):
    """The verdict, and the error behind it."""
    try:
        expected, is_random = run(op, samples), [draws(op, each) for each in samples]
    except Exception as error:
        return "not counted", error
    try:
        actual = run(op, samples, backend="treadle", options={"fallback": False})
    except Exception as error:
        try:
            run(op, samples, backend="aot_eager")
        except Exception as cause:
            return "not counted", cause
        return "refused", error
    remark = ""
    for sample, ours, theirs, is_drawn in zip(samples, actual, expected, is_random, strict=True):
        if is_drawn or any(word in op.name for word in UNINITIALIZED):
            ours, theirs = tree_map_only(torch.Tensor, torch.zeros_like, (ours, theirs))
        if error := difference(ours, theirs):
            if not is_exact(op, sample, ours, theirs):
                return "wrong", error
            remark = "(eager mode in f64, not in f32)"
    return "random" if any(is_random) else "matches", remark


def difference(actual, expected):
    try:
        torch.testing.assert_close(actual, expected, equal_nan=True, **TOLERANCE)
    except (AssertionError, TypeError) as error:
        return error
    return ""


def is_exact(op, sample, actual, expected):
    """Whether it is eager mode's own rounding that differs."""
    wide = tree_map_only(
        torch.Tensor, lambda x: x.double() if x.dtype is torch.float else x, sample
    )
    try:
        (exact,) = run(op, [wide])
        exact = torch.utils._pytree.tree_map(lambda x, like: x.to(like.dtype), exact, expected)
    except Exception:
        return False
    return not difference(actual, exact)


def record_of(op, options):
    samples = samples_of(op, options.samples, options.seed)
    starts = range(0, len(samples), SAMPLES_PER_GRAPH)
    found = [judge(op, samples[n : n + SAMPLES_PER_GRAPH]) for n in starts]
    verdict, error = max(
        found or [("not counted", "it has no samples")],
        key=lambda each: (VERDICTS.index(each[0]), bool(each[1])),
    )
    return {"verdict": verdict, "samples": len(samples), "why": " ".join(str(error).split())[:400]}


def summarize(records, operators):
    counts = collections.Counter(each["verdict"] for each in records)
    counted = [each for each in records if each["verdict"] != "not counted"]
    print(f"PyTorch {torch.__version__}: {len(records)} of {operators} operators, {dict(counts)}")
    print(
        f"Of {len(counted)} that are counted, on {sum(each['samples'] for each in counted)} "
        f"samples, {counts['matches'] / max(len(counted), 1):.1%} match, and "
        f"{(counts['matches'] + counts['random']) / max(len(counted), 1):.1%} match or are random."
    )
    return bool(counts["wrong"] or counts["crashed"])


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--samples", type=int, default=5, help="for each operator; 0 is all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--evaluate", action="store_true", help="import graphs, and compile none")
    parser.add_argument("--only", nargs="+", default=(), metavar="NAME", help="run these again")
    parser.add_argument("--again", nargs="+", default=(), choices=VERDICTS, metavar="VERDICT")
    parser.add_argument("--fresh", action="store_true", help="forget the verdicts of earlier runs")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after so long")
    return parser.parse_args()


def main():
    options = parse_options()
    deadline = time.monotonic() + options.seconds
    kind = "evaluated" if options.evaluate else "compiled"
    path = RECORDS / f"{torch.__version__}-{kind}-{options.samples}-{options.seed}.json"
    records = json.loads(path.read_text()) if path.exists() and not options.fresh else {}

    def keep(name, record):
        records[name] = record
        RECORDS.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".new").write_text(json.dumps(records))
        path.with_suffix(".new").replace(path)

    def is_wanted(name):
        if options.only or options.again:
            return name in options.only or records.get(name, {}).get("verdict") in options.again
        return name not in records

    operators = [op for op in opinfo.op_db if op.supports_dtype(torch.float, "cpu")]
    evaluator = mock.patch("treadle.integrations.torch_graph.compile", evaluated)
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, TREADLE_CACHE_DIR=cache),
        # As in Inductor's own run. No back end can trace the setting of a seed.
        mock.patch.object(opinfo, "wrapper_set_seed", lambda op, *a, **k: op(*a, **k)),
        evaluator if options.evaluate else contextlib.nullcontext(),
    ):
        for op in operators:
            if is_wanted(op.full_name) and time.monotonic() < deadline:
                start = time.monotonic()
                keep(op.full_name, {"verdict": "crashed", "samples": 0, "why": "the run ended"})
                keep(op.full_name, record := record_of(op, options))
                seconds = time.monotonic() - start
                print(f"{record['verdict']:12}{seconds:4.1f} s  {op.full_name}  {record['why']}")
    return summarize(list(records.values()), len(operators))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)
    sys.stdout.reconfigure(line_buffering=True)
    # The collector would else walk all of PyTorch again and again.
    gc.freeze()
    gc.set_threshold(50_000)
    sys.exit(main())
