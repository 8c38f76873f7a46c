"""Treadle and llama.cpp, as the benchmark of language models drives them."""

import importlib
import json
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.probes import memory

PROMPT_TOKENS, NEW_TOKENS, LONG_CONTEXT, SEQUENCES = 512, 64, 4096, 8
#: Where a step is slow: after a long context, and for many sequences.
FEWER_TOKENS = 16
#: llama.cpp's own defaults, although `llama-bench` draws no tokens at all.
_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "seed": 0}


class Treadle:
    """For a `Contestant`. Each measurement is in tokens a second."""

    def __init__(self, path, threads, target):
        for library in ("tokenizers", "treadle.llm.model"):
            importlib.import_module(library)
        from treadle import LanguageModel

        self._pythons_own = memory("VmRSS")
        self._lm = LanguageModel(path, threads=threads, target=target)
        self._ids = np.random.default_rng(0).integers(self._lm.vocabulary_size, size=LONG_CONTEXT)
        self._long = self._lm.sequence()

    def prompt(self):
        sequence, start = self._lm.sequence(), time.perf_counter()
        sequence.extend(self._ids[:PROMPT_TOKENS])
        return PROMPT_TOKENS / (time.perf_counter() - start)

    def generation(self):
        return self._rate(self._lm.generate, self._ids[:1], NEW_TOKENS)

    def together(self):
        return self._rate(self._lm.generate_many, self._ids[:SEQUENCES, None], FEWER_TOKENS)

    def after_long_context(self):
        """The context is read only the first time, and never timed."""
        return self._rate(self._lm.generate, self._ids, FEWER_TOKENS, sequence=self._long)

    def peak_memory(self):
        return memory("VmHWM") - self._pythons_own

    def _rate(self, generate, prompt, tokens, **options):
        generation = generate(prompt, max_tokens=tokens + 1, stop_ids=(), **_SAMPLING, **options)
        list(generation)
        return sum(len(each.ids) - 1 for each in generation.answers) / generation.generation_seconds


class LlamaBench:
    """One run of `llama-bench`, which is held still between its tests so that turns can be taken.

    It goes through the files, for each through `threads`, and for each through the tests.
    """

    def __init__(self, program, paths, threads, *tests):
        lists = (",".join(map(str, each)) for each in (paths, threads))
        self._command = [program, "-m", next(lists), "-t", next(lists), "-r", "1", "-o", "jsonl"]
        self._command += map(str, tests)
        self._process, self.peak_memory = None, 0

    def turn(self, path, threads):
        """The tokens a second of the next test."""
        if self._process is None:
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            self._process = subprocess.Popen(self._command, **pipes)
        self._process.send_signal(signal.SIGCONT)
        if not (line := self._process.stdout.readline()):
            sys.exit(f"This failed: {' '.join(map(str, self._command))}")
        self._process.send_signal(signal.SIGSTOP)
        with suppress(OSError, KeyError):  # It has ended.
            self.peak_memory = memory("VmHWM", self._process.pid)
        result = json.loads(line)
        assert (result["model_filename"], result["n_threads"]) == (str(path), threads), result
        return result["avg_ts"]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        if self._process:
            self._process.kill()
            self._process.communicate()


def first_token_seconds(path, target):
    """From starting the command until its first output."""
    command = [sys.executable, "-m", "treadle", "generate", path, "--target", target]
    command += ["--prompt", "What is the capital of France?", "--max-tokens", "1", "--seed", "0"]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(1)
        seconds, errors = time.perf_counter() - start, process.communicate()[1]
    if process.returncode:
        sys.exit(errors.decode())
    return seconds


def llama_predictions(program, path, text, length, chunks):
    """The ids of chunks of a text, and the log-probabilities after those that `scored` picks."""
    with TemporaryDirectory() as folder:
        saved, sizes = Path(folder, "logits"), ["-c", length, "-b", length, "--chunks", chunks]
        command = [program, "-m", path, "-f", text, "--save-all-logits", saved, *map(str, sizes)]
        subprocess.run([*command, "--no-warmup"], check=True, capture_output=True)
        data = saved.read_bytes()
    length, vocabulary, chunks = np.frombuffer(data, np.int32, 3, len("_logits_")).tolist()
    ids = np.frombuffer(data, np.int32, chunks * length, 20).reshape(chunks, length)
    row = np.dtype([("step", "f4"), ("least", "f4"), ("levels", "u2", vocabulary + vocabulary % 2)])
    rows = np.frombuffer(data, row, offset=20 + ids.nbytes)
    levels = rows["levels"][:, :vocabulary]
    return ids.astype(np.int64), levels * rows["step"][:, None] + rows["least"][:, None]


def scored(logits):
    """As `llama-perplexity` has it: a chunk's second half, but for the last."""
    return logits[len(logits) // 2 : -1]


def treadle_predictions(path, target, ids):
    from treadle import LanguageModel

    lm = LanguageModel(path, target=target)
    if start := lm.encode(""):  # llama-perplexity starts each chunk as a text starts.
        ids[:, 0] = start[0]
    return np.concatenate([scored(lm.sequence().extend(each, all_logits=True)) for each in ids])


def exact_predictions(repository, ids):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32)
    with torch.no_grad():
        return np.concatenate([scored(model(x[None]).logits[0].numpy()) for x in torch.tensor(ids)])


def divergence(exact, logits):
    """The mean Kullback-Leibler divergence. llama.cpp saves nothing below e^-16 of the likeliest
    token, so every distribution is given that floor."""

    def logarithms(row):
        row = np.maximum(row.astype(np.float64) - row.max(), -16)
        return row - np.log(np.exp(row).sum())

    pairs = zip(map(logarithms, exact), map(logarithms, logits), strict=True)
    return float(np.mean([(np.exp(p) * (p - q)).sum() for p, q in pairs]))
