"""Runs PyTorch's own `OpInfo` samples in f32 through `torch.compile`, with no fallback.

    python -m benchmarks.opinfo                                # every operator and sample: hours
    python -m benchmarks.opinfo --operators 80 --samples 3     # a seeded part
    python -m benchmarks.opinfo --only median cdist

An operator matches if all of its chosen samples do. One that PyTorch cannot trace as one graph is
not counted, because no back end compiles it. A result that differs from eager mode in f32 may still
match eager mode in f64, and its line then says so. The exit status is 1 if any result is wrong.
"""

import argparse
import collections
import logging
import random
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_map_only

#: Those of Inductor's own run of these samples.
TOLERANCE = {"rtol": 1.3e-5, "atol": 1.5e-5}
#: A trace has a fixed cost, so this many samples share one.
SAMPLES_PER_GRAPH = 8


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

    torch.compiler.reset()
    if keywords:
        function = torch.compile(function, fullgraph=True, dynamic=False, **keywords)
    return function(tree_map_only(torch.Tensor, _copy, samples))


def _copy(x):
    """A view stays as it is, since the operator may address the memory around it."""
    return x if x._is_view() else x.clone()


def judge(op, samples):
    """The verdict, and the error behind it."""
    try:
        expected = run(op, samples)
    except Exception as error:
        return "not counted", error
    try:
        actual = run(op, samples, backend="treadle", options={"fallback": False})
    except Exception as error:
        try:
            run(op, samples, backend="aot_eager")
        except Exception:
            return "not counted", error
        return "refused", error
    if op.has_nondeterministic_output or "empty" in op.name:
        actual, expected = tree_map_only(torch.Tensor, torch.zeros_like, (actual, expected))
    if (error := difference(actual, expected)) and not is_exact(op, samples, actual):
        return "wrong", error
    return "matches", error and "(eager mode in f64, not in f32)"


def difference(actual, expected, **keywords):
    try:
        torch.testing.assert_close(actual, expected, equal_nan=True, **TOLERANCE, **keywords)
    except (AssertionError, TypeError) as error:
        return error
    return ""


def is_exact(op, samples, actual):
    """Whether it is eager mode's own rounding that differs."""
    wide = tree_map_only(
        torch.Tensor, lambda x: x.double() if x.dtype is torch.float else x, samples
    )
    return not difference(actual, run(op, wide), check_dtype=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--operators", type=int, help="how many to draw (default: all)")
    parser.add_argument("--samples", type=int, help="how many to draw for each (default: all)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="these operators")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    chosen = [op for op in op_db if op.supports_dtype(torch.float, "cpu")]
    chosen = [op for op in chosen if not options.only or op.full_name in options.only]
    print(f"PyTorch {torch.__version__} has {len(chosen)} such operators.")
    random.Random(options.seed).shuffle(chosen)
    counts = collections.Counter()
    for op in chosen[: options.operators]:
        samples = samples_of(op, options.samples, options.seed)
        verdict, error = "not counted", "it has no samples"
        for start in range(0, len(samples), SAMPLES_PER_GRAPH):
            verdict, error = judge(op, samples[start : start + SAMPLES_PER_GRAPH])
            if verdict != "matches":
                break
        counts[verdict] += 1
        print(f"{verdict:12}{op.full_name}  {' '.join(str(error).split())[:240]}", flush=True)
    counted = counts.total() - counts["not counted"]
    print(f"{counts['matches']} of {counted} match: {dict(counts)}")
    return bool(counts["wrong"])


if __name__ == "__main__":
    sys.exit(main())
