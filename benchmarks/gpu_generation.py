"""Times a language model's generation on the installed GPU, as a share of its memory's bandwidth.

A token reads every weight once. Its time is that of `generate`, with Python and greedy sampling.
The bandwidth is the best that PyTorch reaches in the same run, by turns with the tokens. The logits
are checked against the NumPy evaluator's. The exit status is 1 if a target is missed.
"""

import argparse
import statistics
import sys
import time

import numpy as np

import treadle
from benchmarks.gpu import burst
from benchmarks.report import Table, milliseconds
from treadle.frontends.language.decoder import decoder_model
from treadle.frontends.language.source import LanguageSource
from treadle.graph.evaluator import evaluate
from treadle.graph.nodes import Constant, Packed
from treadle.plan.sizes import bytes_of
from treadle.targets import installed

ROUNDS, TOKENS, PROMPT, CHECKED = 7, 64, 512, 40
#: The tokens before those that are timed, and the least share of the bandwidth.
CONTEXTS = {16: 0.4, 1024: None, 4096: None}
#: The norm of the logits' error over their own. Rounding rows to bytes costs a few percent.
TOLERANCE = 0.1


def bandwidth(torch, block):
    """In bytes a second: the better of a sum, which only reads, and a copy."""
    first, second = block.chunk(2)
    return block.nbytes / min(burst(torch, block.sum), burst(torch, lambda: first.copy_(second)))


def error_of(lm, model, ids):
    """After a prompt, after a few tokens more, and after each of two, as all have other kernels."""
    positions, ends = np.arange(len(ids)), [len(ids) - n for n in (5, 2, 1, 0)]
    inputs = {"ids": np.array(ids), "positions": positions, "sequences": 0 * positions}
    inputs |= {"table": np.zeros((1, 1), np.int64), "rows": np.array(ends) - 1}
    for name, value in zip(model.input_names, model.graph.inputs, strict=True):
        if name not in inputs:
            inputs[name] = np.zeros((1, *value.shape[1:]), value.dtype.numpy)
    exact, sequence = evaluate(model, inputs)["logits"], lm.sequence()
    logits = np.stack([sequence.extend(ids[len(sequence) : end]) for end in ends])
    return float((np.linalg.norm(logits - exact, axis=1) / np.linalg.norm(exact, axis=1)).max())


def seconds_of(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def token_seconds(lm, sequence, prompt):
    """The sequence holds the prompt from the last round, so only its last token is read again."""
    stream = lm.generate(prompt, sequence=sequence, max_tokens=TOKENS, temperature=0, stop_ids=())
    return seconds_of(lambda: list(stream)) / TOKENS


def measure(torch, chip, source):
    lm = treadle.LanguageModel(source, target=chip)
    model = decoder_model(LanguageSource.find(source).checkpoint, None, None, False)
    size = sum(bytes_of(node.outputs[0]) for node in model.graph.nodes if is_weights(node))
    ids = np.random.default_rng(0).integers(lm.vocabulary_size, size=max(CONTEXTS)).tolist()
    error = error_of(lm, model, ids[:CHECKED])
    caption = f"{source}: {size / 1e6:.0f} MB of weights. The logits are off by {error:.1%}."
    header = "Work", "Time", "Tokens a second", "Bandwidth", "Share", "Must"
    table = Table(f"{torch.cuda.get_device_name()} ({chip})", caption, header)
    table.expect(error <= TOLERANCE, "the logits differ")
    block = torch.ones(1 << 29, device="cuda")
    for context, must in CONTEXTS.items():
        sequence, prompt = lm.sequence(), ids[:context]
        rounds = [
            (token_seconds(lm, sequence, prompt), bandwidth(torch, block))
            for _ in range(1 + ROUNDS)
        ]
        seconds, rate = map(statistics.median, zip(*rounds[1:], strict=True))
        share = statistics.median(size / own / best for own, best in rounds[1:])
        figures = milliseconds(seconds), f"{1 / seconds:.0f}", f"{rate / 1e12:.2f} TB/s"
        table.add(
            f"A token, after {context}", *figures, f"{share:.0%}", (must and f"{must:.0%}") or ""
        )
        table.expect(
            share >= (must or 0), f"a token after {context} has {share:.0%} of the bandwidth"
        )
    sequences = [lm.sequence() for _ in range(8)]
    passes = [
        (
            "A token for each of 8 sequences",
            8,
            lambda: lm.extend(dict.fromkeys(sequences, ids[:1])),
        ),
        (f"A prompt of {PROMPT}", PROMPT, lambda: lm.sequence().extend(ids[:PROMPT])),
    ]
    for name, tokens, call in passes:
        seconds = statistics.median([seconds_of(call) for _ in range(3 + ROUNDS)][3:])
        table.add(name, milliseconds(seconds), f"{tokens / seconds:.0f}", "", "", "")
    return table


def is_weights(node):
    return isinstance(node.op, Packed | Constant)


def main(arguments=None):
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu_generation", description=__doc__
    )
    parser.add_argument(
        "model", nargs="?", default="zoo:llama-3.2-1b-q4_0", help="with tied embeddings"
    )
    options = parser.parse_args(arguments)
    if not (chips := installed.amd_chips() or installed.nvidia_chips()):
        sys.exit("Nothing was measured: this machine has no AMD or NVIDIA GPU.")
    import torch

    if not torch.cuda.is_available():
        sys.exit("Nothing was measured: this PyTorch was not built for the GPU.")
    table = measure(torch, chips[0], options.model)
    print(table, *(f"- Missed: {miss}" for miss in table.missed), sep="\n")
    return 1 if table.missed else 0


if __name__ == "__main__":
    sys.exit(main())
