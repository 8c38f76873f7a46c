"""Measures language models beside llama.cpp, on the same GGUF files. Run nothing else meanwhile.

`llama-perplexity` must be beside `llama-bench`, and so must `llama-quantize` until the files are
made. The tables go to the standard output as Markdown. The exit status is 1 if a target is missed.
"""

import argparse
import os
import pydoc_data.topics
import shlex
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from tempfile import NamedTemporaryFile, TemporaryDirectory

from benchmarks import language_engines as engines
from benchmarks import language_files as files
from benchmarks import models, report
from benchmarks.language_engines import LlamaBench, Treadle
from benchmarks.processes import PAUSE_SECONDS, Contestant, Roof, in_fresh_process
from benchmarks.report import Table


def first_token(options):
    table = Table(
        "First token",
        "From starting `treadle generate` until its first output, on every core: with an empty "
        "compile cache, and then the median of three more times.",
        ("Model", "First time", "Again"),
    )
    for name, path in options.paths.items():
        first, *others = (engines.first_token_seconds(path, options.target) for _ in range(4))
        table.add(name, f"{first:.1f} s", f"{median(others):.2f} s")
        if "360M" in name:
            table.expect(first <= 15, f"{name}: the first token takes {first:.1f} s at first")
            table.expect(median(others) <= 1.5, f"{name}: {median(others):.2f} s to start again")
    return [table]


def accuracy(options):
    table = Table(
        "Accuracy",
        "Mean KL divergence from Transformers in f32, over 254 tokens of Python's manual. The "
        "random model has no original, so there it is Treadle's from llama.cpp's, over 15 tokens.",
        ("Model", "Treadle", "llama.cpp", "Ratio"),
    )
    program, exact = options.llama_bench.with_name("llama-perplexity"), {}
    with NamedTemporaryFile("w") as text:
        print(" ".join(pydoc_data.topics.topics["execmodel"].split()), file=text, flush=True)
        for name, path in options.paths.items():
            chunks = (32, 1) if name == files.RANDOM else (256, 2)
            ids, theirs = engines.llama_predictions(program, path, text.name, *chunks)
            ours = in_fresh_process(engines.treadle_predictions, path, options.target, ids)
            if name == files.RANDOM:
                table.add(name, f"{(apart := engines.divergence(theirs, ours)):.2e}", "", "")
                # Each rounds activations in its own way. Unrelated logits would give about 0.8.
                table.expect(apart < 0.02, f"{name}: the engines disagree")
                continue
            if (original := files.repository(name)) not in exact:
                exact[original] = in_fresh_process(engines.exact_predictions, original, ids)
            ours, theirs = (engines.divergence(exact[original], each) for each in (ours, theirs))
            table.add(name, f"{ours:.2e}", f"{theirs:.2e}", f"{ours / theirs:.2f}")
            table.expect(ours <= 1.1 * theirs, f"{name}: {ours / theirs:.2f} of the divergence")
    return [table]


def speed(options):
    from treadle.targets import parse_target

    table = Table(
        "Speed",
        f"Tokens a second, Treadle / llama.cpp, and the median of {options.rounds} rounds' ratios. "
        f"The prompt has {engines.PROMPT_TOKENS} tokens. Generation is of {engines.NEW_TOKENS}; "
        "only Treadle's includes sampling and text. Its share of the read bandwidth counts the "
        f"file's bytes. Then {engines.SEQUENCES} sequences at once, over one.",
        ("Model", "Threads", "Prompt", "Ratio", "Generation", "Ratio", "Bandwidth", "Together"),
    )
    peaks = Table(
        "Peak memory",
        "Resident, over the runs above, in MiB. Treadle's is with the model in the compile "
        "cache, and less what its imports take.",
        ("Model", "Treadle", "llama.cpp", "Ratio"),
    )
    has_vnni = any("vnni" in each for each in parse_target(options.target).features)
    for name, path in options.paths.items():
        results, ours, theirs = _race(path, options)
        for threads, rounds in results.items():
            cells, prompt = _compared(rounds, "prompt")
            more, generation = _compared(rounds, "generation")
            share = path.stat().st_size * _ratio(rounds["generation"], rounds["bandwidth"])
            together = _ratio(rounds["together"], rounds["generation"])
            table.add(name, threads, *cells, *more, f"{share:.0%}", f"{together:.1f}")
            case, least = f"{name} on {threads}", 0 if "F16" in name else 2 if has_vnni else 1.3
            table.expect(prompt >= least, f"{case}: the prompt is at {prompt:.2f}, below {least}")
            slow = f"{case}: generation is at {generation:.2f}, and {share:.0%} of the bandwidth"
            table.expect(generation >= 1.4 or share >= 0.8, slow)
            table.expect(together >= 3, f"{case}: sequences together are at {together:.1f}")
        peaks.add(name, ours >> 20, theirs >> 20, f"{ours / theirs:.2f}")
        peaks.expect(ours <= 1.1 * theirs, f"{name}: {ours / theirs:.2f} of the memory")
    return [table, peaks]


def _race(path, options):
    """Each thread count's measurements, round by round, and the two engines' peak memory."""
    order, results = options.threads * options.rounds, defaultdict(lambda: defaultdict(list))
    with ExitStack() as stack:
        prompts, steps = (
            stack.enter_context(LlamaBench(options.llama_bench, [path], order, "-p", p, "-n", n))
            for p, n in ((engines.PROMPT_TOKENS, 0), (0, engines.NEW_TOKENS))
        )
        ours = _started(stack, path, options, "prompt")
        for threads in order:
            rounds = results[threads]
            for test, theirs in (("prompt", prompts), ("generation", steps)):
                rounds[f"their {test}"].append(theirs.turn(path, threads))
                rounds[test].append(_turn(ours[threads], test))
            rounds["together"].append(_turn(ours[threads], "together"))
            rounds["bandwidth"].append(_turn(options.roofs[threads], "turn"))
        return results, max(x.call("peak_memory") for x in ours.values()), prompts.peak_memory


def long_context(options):
    table = Table(
        f"Generation after {engines.LONG_CONTEXT:,} tokens",
        f"Tokens a second, as for speed, over {engines.FEWER_TOKENS} tokens.",
        ("Model", "Threads", "Treadle / llama.cpp", "Ratio"),
    )
    # llama-bench reads the context once for all files of a shape, with the first count of threads.
    order = sorted(options.threads, reverse=True) * options.rounds
    tests = "-p", 0, "-n", engines.FEWER_TOKENS, "-d", engines.LONG_CONTEXT
    with LlamaBench(options.llama_bench, options.paths.values(), order, *tests) as theirs:
        for name, path in options.paths.items():
            results = defaultdict(lambda: defaultdict(list))
            with ExitStack() as stack:
                ours = _started(stack, path, options, "after_long_context")
                for threads in order:
                    results[threads]["their steps"].append(theirs.turn(path, threads))
                    results[threads]["steps"].append(_turn(ours[threads], "after_long_context"))
            for threads in options.threads:
                cells, ratio = _compared(results[threads], "steps")
                table.add(name, threads, *cells)
                table.expect(ratio >= 1.4, f"{name} on {threads}: {ratio:.2f} after a long context")
    return [table]


def _started(stack, path, options, warm_up):
    contestants = {}
    for threads in options.threads:
        contestants[threads] = stack.enter_context(
            Contestant(Treadle, path, threads, options.target)
        )
        contestants[threads].call(warm_up)
    return contestants


def _turn(contestant, method):
    result = contestant.call(method)
    time.sleep(PAUSE_SECONDS)
    return result


def _ratio(above, below):
    return median(a / b for a, b in zip(above, below, strict=True))


def _compared(rounds, test):
    ours, theirs = rounds[test], rounds[f"their {test}"]
    ratio = _ratio(ours, theirs)
    return (f"{median(ours):.0f} / {median(theirs):.0f}", f"{ratio:.2f}"), ratio


#: The first is timed from an empty cache, and fills it for the others.
SECTIONS = {"start": first_token, "accuracy": accuracy, "speed": speed, "long": long_context}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.language", description=__doc__)
    parser.add_argument("llama_bench", type=Path, help="the path of a native llama-bench")
    parser.add_argument("--folder", type=Path, default=models.FOLDER, help="for the GGUF files")
    parser.add_argument("--models", nargs="+", choices=files.NAMES, default=files.NAMES)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--target", default="cpu", help="x86-64-v3, for a peer built for AVX2")
    options = parser.parse_args()
    options.llama_bench = options.llama_bench.absolute()
    options.folder.mkdir(parents=True, exist_ok=True)
    place = options.folder, options.llama_bench.parent
    options.paths = {name: files.prepare(name, *place) for name in options.models}
    command = shlex.join(["python", "-m", "benchmarks.language", *sys.argv[1:]])
    print(f"# Language models\n\n`{command}` on {report.machine(('treadle',))}\n", flush=True)

    missed = []
    with TemporaryDirectory(dir=options.folder) as cache, ExitStack() as stack:
        os.environ["TREADLE_CACHE_DIR"] = cache
        for path in options.paths.values() if "start" not in options.sections else ():
            engines.first_token_seconds(path, options.target)
        options.roofs = {}
        for threads in options.threads if "speed" in options.sections else ():
            options.roofs[threads] = stack.enter_context(
                Contestant(Roof, "BandwidthMeter", threads)
            )
            options.roofs[threads].call("warm_up")
        for section in (each for name, each in SECTIONS.items() if name in options.sections):
            for table in section(options):
                print(table, flush=True)
                missed += table.missed
    print("".join(f"- Missed: {each}\n" for each in missed) or "Every target is met.")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
