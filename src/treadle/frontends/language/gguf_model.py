"""What a GGUF file's metadata says of its decoder."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from treadle.frontends.language import rotary
from treadle.frontends.language.checkpoint import (
    FAMILIES,
    Checkpoint,
    Description,
    Layer,
    check_depth,
    slides,
)
from treadle.frontends.language.gguf_file import read_gguf
from treadle.frontends.language.gguf_tokenizer import vocabulary_of
from treadle.frontends.language.rotary import Rotary
from treadle.frontends.language.settings import Settings
from treadle.frontends.language.tensors import Tensor

_HARMLESS = (
    *("vocab_size", "tensor_data_layout", "pooling_type"),
    *(f"rope.scaling.{name}" for name in ("finetuned", "original_context_length")),
)
#: GGUF does not record that the Gemmas of 27B scale scores by width / heads. Their depths tell.
_LARGE_GEMMAS = {("gemma2", 46), ("gemma3", 62)}


def open_gguf(paths: Sequence[Path]) -> Checkpoint:
    metadata, tensors = read_gguf(paths)
    name = Settings(metadata).choice("general.architecture", FAMILIES)
    prefix, images = f"{name}.", (f"{name}.vision.", f"{name}.mm.")
    own = (key for key in metadata if key.startswith(prefix) and not key.startswith(images))
    settings = Settings({key.removeprefix(prefix): metadata[key] for key in own}, prefix)
    tensors = {key: each for key, each in tensors.items() if not key.startswith(("v.", "mm."))}
    description = _describe(name, settings, tensors)
    settings.refuse_unread(_HARMLESS)
    if name == "llama":
        tensors = {key: _in_halves(key, each, description) for key, each in tensors.items()}
    return Checkpoint(description, tensors, partial(vocabulary_of, Settings(metadata)))


def _describe(name: str, settings: Settings, tensors: dict[str, Tensor]) -> Description:
    family, depth = FAMILIES[name], check_depth(settings.count("block_count"), tensors)
    width, heads = settings.count("embedding_length"), settings.count("attention.head_count")
    head_size = settings.count("attention.key_length", width // heads)
    if settings.count("attention.value_length", head_size) != head_size:
        raise settings.refusal("attention.value_length", f"Keys have {head_size} elements.")
    if not settings.get("attention.causal", bool, True):
        raise settings.refusal("attention.causal", "Treadle runs models that generate text.")
    context = settings.count("context_length")
    elements = settings.count("rope.dimension_count", head_size)
    if name == "llama" and elements != head_size:
        raise settings.refusal("rope.dimension_count", f"A head has {head_size} elements.")
    full = near = _rotary(settings, tensors, elements, context)
    if name == "gemma3":
        near = rotary.plain(settings.number("rope.freq_base_swa", 10_000.0), elements)
    window = settings.count("attention.sliding_window", 4096 if name == "gemma2" else 0, least=0)
    layers = (
        Layer(near, window) if window and has_window else Layer(full)
        for has_window in _pattern(settings, depth, family.full_every)
    )
    scaled_size = width / heads if (name, depth) in _LARGE_GEMMAS else head_size
    score_cap, logit_cap = (50.0, 30.0) if name == "gemma2" else (0.0, 0.0)
    return Description(
        family,
        tuple(layers),
        width,
        settings.count("feed_forward_length"),
        heads,
        settings.count("attention.head_count_kv", heads),
        head_size,
        context,
        settings.number("attention.layer_norm_rms_epsilon"),
        settings.number("attention.scale", scaled_size**-0.5),
        settings.number("attn_logit_softcapping", score_cap),
        settings.number("final_logit_softcapping", logit_cap),
    )


def _pattern(settings: Settings, depth: int, full_every: int) -> list[bool]:
    name = "attention.sliding_window_pattern"
    if not isinstance(settings.values.get(name), list):
        return slides(depth, settings.count(name, full_every, least=0))
    if len(pattern := settings.get(name, list)) != depth:
        raise settings.refusal(name, f"There are {depth} layers.")
    return [bool(each) for each in pattern]


def _rotary(settings: Settings, tensors: dict[str, Tensor], elements: int, context: int) -> Rotary:
    """Takes the tensors of factors out of `tensors`. Llama 3's scaling is one of those."""
    base = settings.number("rope.freq_base", 10_000.0)
    kind = settings.choice("rope.scaling.type", ("none", "linear", "yarn", "longrope"), "linear")
    older = settings.number("rope.scale_linear", 0.0)
    factor = settings.number("rope.scaling.factor", 0.0) or older or 1.0
    original = settings.count("rope.scaling.original_context_length", context)
    turning = rotary.plain(base, elements)
    if kind == "linear":
        turning = turning.slowed(factor)
    elif kind == "yarn":
        fast = settings.number("rope.scaling.yarn_beta_fast", 32.0)
        slow = settings.number("rope.scaling.yarn_beta_slow", 1.0)
        magnitude = settings.number("rope.scaling.yarn_attn_factor", rotary.yarn_magnitude(factor))
        turning = rotary.yarn(base, elements, factor, original, fast, slow).scaled(magnitude)
    if factors := tensors.pop("rope_freqs.weight", None):
        turning = turning.slowed(factors.values())
    names = "rope_factors_short.weight", "rope_factors_long.weight"
    if all(name in tensors for name in names):
        short, long = (tensors.pop(name).values() for name in names)
        turning = rotary.longrope(turning, short, long, original)
    return turning.scaled(settings.number("rope.scaling.attn_factor", 1.0))


def _in_halves(name: str, tensor: Tensor, description: Description) -> Tensor:
    """A Llama's file has the rows of Q and K reordered, so that rotary's pairs are neighbours."""
    rows, size = tensor.shape[0], description.head_size
    if not (".attn_q." in name or ".attn_k." in name) or rows % size:
        return tensor
    return tensor.reordered(np.arange(rows).reshape(-1, size // 2, 2).swapaxes(1, 2).ravel())
