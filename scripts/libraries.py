"""Runs libraries' first examples on ONNX Runtime, then with `treadle.replace_onnxruntime()`.

    python -m scripts.libraries [NAME...]

Each run is a process of its own. The libraries are not among the
project's dependencies: install rapidocr, magika, silero-vad, piper-tts, fastembed and
optimum-onnx. Times are the best of a few warm calls of the library, with its own work included.
"""

from __future__ import annotations

import multiprocessing
import sys
import timeit
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import treadle

Example = Callable[[], list[Any]]

ENCODER = "Xenova/all-MiniLM-L6-v2"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SENTENCES = ["The loom stood idle through the winter.", "In spring the weavers came back to it."]
#: Of the largest magnitude in a result.
TOLERANCE = 1e-3


def rapidocr() -> Example:
    from PIL import Image, ImageDraw
    from rapidocr import RapidOCR

    image = Image.new("RGB", (800, 200), "white")
    ImageDraw.Draw(image).multiline_text((20, 30), "\n\n".join(SENTENCES), "black", font_size=36)
    engine = RapidOCR()

    def read() -> list[Any]:
        result = engine(image)
        return [result.txts, result.scores, result.boxes]

    return read


def magika() -> Example:
    from magika import Magika

    engine = Magika()
    files = [b"function log(msg) {console.log(msg);}", Path(np.__file__).read_bytes()]

    def identify() -> list[Any]:
        results = [engine.identify_bytes(each) for each in files]
        return [[str(each.output.label) for each in results], [each.score for each in results]]

    return identify


def silero_vad() -> Example:
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    # A buzz through two moving resonances, with pauses, is enough like vowels.
    time = np.arange(6 * 16000) / 16000
    pitch = 120 + 25 * np.sin(3 * time)
    phase = 2 * np.pi * np.cumsum(pitch) / 16000
    formants = 550 + 250 * np.sin(19 * time), 1600 + 600 * np.sin(13 * time)
    buzz = sum(
        np.sin(n * phase) / (1 + ((n * pitch - formant) / 90) ** 2)
        for n in range(1, 30)
        for formant in formants
    )
    wave = torch.tensor(0.1 * buzz * (time % 3 > 1) * np.sin(12 * time) ** 2, dtype=torch.float32)
    model = load_silero_vad(onnx=True)

    def detect() -> list[Any]:
        spans = get_speech_timestamps(wave, model)
        return [[[*each.values()] for each in spans], model.audio_forward(wave, 16000).numpy()]

    return detect


def piper() -> Example:
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    hf_hub_download("rhasspy/piper-voices", f"{VOICE}.json")
    voice = PiperVoice.load(hf_hub_download("rhasspy/piper-voices", VOICE))
    # No two engines draw the same random numbers.
    steady = SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)
    return lambda: [each.audio_float_array for each in voice.synthesize(SENTENCES[0], steady)]


def fastembed() -> Example:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType
    from huggingface_hub import snapshot_download

    folder = snapshot_download(ENCODER, allow_patterns=["*.json", "onnx/model.onnx"])
    TextEmbedding.add_custom_model(ENCODER, PoolingType.MEAN, True, ModelSource(hf=ENCODER), 384)
    model = TextEmbedding(ENCODER, specific_model_path=folder)
    return lambda: list(model.embed(SENTENCES))


def optimum() -> Example:
    from huggingface_hub import snapshot_download
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoTokenizer

    folder = snapshot_download(ENCODER, allow_patterns=["*.json", "onnx/model.onnx"])
    inputs = AutoTokenizer.from_pretrained(folder)(SENTENCES, padding=True, return_tensors="pt")
    model = ORTModelForFeatureExtraction.from_pretrained(folder, subfolder="onnx")
    return lambda: [model(**inputs).last_hidden_state.numpy()]


LIBRARIES = {x.__name__: x for x in (rapidocr, magika, silero_vad, piper, fastembed, optimum)}


def _run(name: str, is_replaced: bool) -> tuple[list[Any], float]:
    if is_replaced:
        treadle.replace_onnxruntime()
    example = LIBRARIES[name]()
    return [*map(np.asarray, example())], min(timeit.repeat(example, number=1, repeat=3))


def _difference(ours: Any, theirs: Any) -> float:
    if ours.shape != theirs.shape or theirs.dtype.kind != "f" or not theirs.size:
        return 0.0 if np.array_equal(ours, theirs) else np.inf
    return float(np.abs(ours - theirs).max() / np.abs(theirs).max())


def _compare(name: str) -> bool:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as new:
        theirs, their_seconds = new.submit(_run, name, False).result()
        ours, our_seconds = new.submit(_run, name, True).result()
    worst = np.max([_difference(*pair) for pair in zip(ours, theirs, strict=True)])
    times = f"{our_seconds * 1e3:.1f} ms, ONNX Runtime {their_seconds * 1e3:.1f} ms"
    print(
        f"{name}: differs by {worst:.1e} in {[each.shape for each in theirs]}; {times}", flush=True
    )
    return bool(worst <= TOLERANCE)


def main(names: list[str]) -> int:
    passed = 0
    for name in names:
        try:
            passed += _compare(name)
        except Exception:
            traceback.print_exc()
    print(f"{passed} of {len(names)} match ONNX Runtime")
    return int(passed < len(names))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(LIBRARIES)))
