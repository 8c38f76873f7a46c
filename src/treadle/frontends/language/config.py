"""What a Transformers folder's `config.json` says of its decoder."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from treadle.frontends.language import rotary
from treadle.frontends.language.checkpoint import FAMILIES, Description, Layer, check_depth, slides
from treadle.frontends.language.rotary import Rotary
from treadle.frontends.language.settings import Settings
from treadle.frontends.language.tensors import Tensor
from treadle.ir.dtypes import Array

_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "num_key_value_heads": 32}
_GEMMA = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_CAPS = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
_GEMMA3 = "gemma3", {**_GEMMA, "max_position_embeddings": 131072, "rope_theta": 1e6}
#: Each `model_type` has a family, and values that its files may leave out.
_TYPES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("llama", {"max_position_embeddings": 2048}),
    "mistral": (
        "llama",
        {"max_position_embeddings": 131072, "sliding_window": 4096, "num_key_value_heads": 8},
    ),
    "qwen2": ("qwen2", _QWEN),
    "qwen3": ("qwen3", {**_QWEN, "head_dim": 128}),
    "gemma2": ("gemma2", {**_GEMMA, **_CAPS, "max_position_embeddings": 8192}),
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3,
    "phi3": ("phi3", {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}),
}
_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new"), "gelu_tanh"),
    "gelu": "gelu",
}
_FULL, _SLIDING = "full_attention", "sliding_attention"


def text_settings(config: Mapping[str, Any]) -> Settings:
    """Those of the part that reads text, with their defaults."""
    whole = Settings(config)
    kind = whole.choice("model_type", _TYPES)
    whole.refuse("quantization_config", "is_encoder_decoder")
    own = whole.get("text_config", dict, {}) if kind == "gemma3" else config
    return Settings({**_TYPES[kind][1], **own, "model_type": kind})


def describe(settings: Settings, tensors: Mapping[str, Tensor]) -> Description:
    settings.refuse("use_bidirectional_attention", "rope_interleaved", "per_layer_config")
    if not settings.get("is_causal", bool, True):
        raise settings.refusal("is_causal", "Treadle runs models that generate text.")
    kind = settings.get("model_type", str)
    name = _TYPES[kind][0]
    is_gemma = name.startswith("gemma")
    key, usual = ("hidden_activation", "gelu_pytorch_tanh") if is_gemma else ("hidden_act", "silu")
    activation = _ACTIVATIONS[settings.choice(key, _ACTIVATIONS, usual)]
    width, heads = settings.count("hidden_size"), settings.count("num_attention_heads")
    head_size = settings.count("head_dim", width // heads)
    context = settings.count("max_position_embeddings")
    depth = check_depth(settings.count("num_hidden_layers"), tensors)
    full, near = _rotaries(name, settings, head_size)
    layers = tuple(Layer(near, n) if n else Layer(full) for n in _windows(kind, settings, depth))
    if name == "gemma3":
        settings.refuse("attn_logit_softcapping")
    return Description(
        replace(FAMILIES[name], activation=activation),
        layers,
        width,
        settings.count("intermediate_size"),
        heads,
        settings.count("num_key_value_heads", heads),
        head_size,
        # Those who add YaRN to a model often leave its length as it was.
        max(context, _stretched_context(settings)),
        settings.number("rms_norm_eps", 1e-6),
        (settings.number("query_pre_attn_scalar") if is_gemma else head_size) ** -0.5,
        settings.number("attn_logit_softcapping", 0.0) if is_gemma else 0.0,
        settings.number("final_logit_softcapping", 0.0) if is_gemma else 0.0,
        norm_offset=float(is_gemma),
    )


def _windows(kind: str, settings: Settings, depth: int) -> list[int]:
    """0 for a layer that has none."""
    window, is_qwen = settings.count("sliding_window", 0, least=0), kind.startswith("qwen")
    if kind == "llama" or (is_qwen and not settings.get("use_sliding_window", bool, False)):
        window = 0
    if "layer_types" in settings:
        types = settings.get("layer_types", list)
        if len(types) != depth or any(each not in (_FULL, _SLIDING) for each in types):
            cause = f"Each of the {depth} layers must have {_FULL} or {_SLIDING}."
            raise settings.refusal("layer_types", cause)
        return [window * (each == _SLIDING) for each in types]
    if is_qwen:
        first = settings.count("max_window_layers", 28, least=0)
        return [window * (number >= first) for number in range(depth)]
    full_every = FAMILIES[_TYPES[kind][0]].full_every
    if kind.startswith("gemma3"):
        full_every = settings.count("sliding_window_pattern", full_every)
    return [window * each for each in slides(depth, full_every)]


def _scaling(settings: Settings) -> Settings:
    return settings.section("rope_scaling" if "rope_scaling" in settings else "rope_parameters")


def _stretched_context(settings: Settings) -> int:
    own = _scaling(settings)
    if "yarn" not in (own.values.get("rope_type"), own.values.get("type")):
        return 0
    return int(own.number("factor", 0.0) * own.count("original_max_position_embeddings", 1))


def _rotaries(name: str, settings: Settings, head_size: int) -> tuple[Rotary, Rotary]:
    """For the layers that see everything, and for those that have a window."""
    own, base = _scaling(settings), settings.number("rope_theta", 10_000.0)
    if name != "gemma3":
        return (_rotary(name, own, settings, base, head_size),) * 2
    nested = settings.section("rope_parameters")
    if _FULL in nested:
        own = Settings(nested.get(_FULL, dict) | settings.get("rope_scaling", dict, {}))
    near_base = settings.number("rope_local_base_freq", 10_000.0)
    return (
        _rotary(name, own, settings, base, head_size),
        _rotary(name, nested.section(_SLIDING), settings, near_base, head_size),
    )


def _rotary(name: str, own: Settings, model: Settings, base: float, head_size: int) -> Rotary:
    kinds = "default", "linear", "llama3", "yarn", "longrope", "su"
    kind = own.choice("rope_type" if "rope_type" in own else "type", kinds, "default")
    if kind == "su" or (name == "phi3" and kind == "yarn"):
        kind = "longrope"
    base, part = own.number("rope_theta", base), "partial_rotary_factor"
    share = own.number(part, model.number(part, 1.0))
    if share != 1 and name != "phi3":
        raise (own if part in own else model).refusal(part, "Only Phi-3 turns part of a head.")
    elements, context = int(head_size * share), model.count("max_position_embeddings")
    key = "original_max_position_embeddings"
    original = model.count(key, own.count(key, context), least=2)
    factor = own.number("factor", None if kind in ("linear", "llama3") else context / original)
    turning = rotary.plain(base, elements)
    if kind == "linear":
        turning = turning.slowed(factor)
    elif kind == "llama3":
        low, high = own.number("low_freq_factor"), own.number("high_freq_factor")
        turning = rotary.llama3(turning, factor, original, low, high)
    elif kind == "yarn":
        fast, slow = own.number("beta_fast", 32.0), own.number("beta_slow", 1.0)
        whole_pairs = own.get("truncate", bool, True)
        turning = rotary.yarn(base, elements, factor, original, fast, slow, whole_pairs)
        above, below = own.number("mscale", 0.0), own.number("mscale_all_dim", 0.0)
        above, below = (above, below) if above and below else (1.0, 0.0)
        usual = rotary.yarn_magnitude(factor, above) / rotary.yarn_magnitude(factor, below)
        turning = turning.scaled(own.number("attention_factor", usual))
    elif kind == "longrope":
        short, long = (_factors(own, f"{each}_factor") for each in ("short", "long"))
        usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
        turning = rotary.longrope(turning, short, long, original)
        turning = turning.scaled(own.number("attention_factor", usual))
    own.refuse_unread(("type", "finetuned"))
    return turning


def _factors(settings: Settings, name: str) -> Array:
    if not all(type(each) in (int, float) for each in settings.get(name, list)):
        raise settings.refusal(name, "It must be a list of numbers.")
    return np.array(settings.values[name], np.float32)
