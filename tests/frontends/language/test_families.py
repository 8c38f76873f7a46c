"""Each family's logits against Transformers', from a folder and from a GGUF file."""

import json

import gguf
import numpy as np
import pytest
import torch
import transformers

import treadle
from tests.support.language import (
    edit_config,
    gguf_parts,
    logits_of,
    save_folder,
    tiny_model,
    write_gguf,
)
from treadle.frontends.language.attachments import FACTS, TOKENIZER
from treadle.frontends.language.source import LanguageSource
from treadle.llm.text import Tokenizer

#: More than a page of the cache, and than any window.
IDS = np.random.default_rng(0).integers(0, 320, 70).tolist()
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = {"original_max_position_embeddings": 128}
YARN = {"rope_type": "yarn", "factor": 8.0, **ORIGINAL}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [2.0, 9.0]}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 24, "sliding_window": 9}
FAMILIES = {
    "llama": {
        "rope_parameters": LLAMA3 | ORIGINAL | {"rope_theta": 500.0},
        **dict.fromkeys(("attention_bias", "mlp_bias", "tie_word_embeddings"), True),
    },
    "mistral": {"sliding_window": 7, "head_dim": 12, "num_key_value_heads": 1},
    "qwen2": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "qwen3": {"head_dim": 16, "rope_parameters": YARN},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA
    | {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "phi3": {"rope_parameters": LONGROPE | {"partial_rotary_factor": 0.5}, **ORIGINAL},
}


def assert_matches(lm, model, ids=IDS):
    expected, sequence = logits_of(model, ids), lm.sequence()
    assert expected.std() > 0.5
    np.testing.assert_allclose(sequence.extend(ids, all_logits=True), expected, atol=1e-4, rtol=0)
    sequence.truncate(0)
    np.testing.assert_allclose([sequence.extend([x]) for x in ids], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_folder_in_one_pass_and_token_by_token(kind, tmp_path):
    model = tiny_model(kind, **json.loads(json.dumps(FAMILIES[kind])))
    assert_matches(treadle.LanguageModel(save_folder(model, tmp_path)), model)


def test_a_long_context_gets_the_long_frequencies(tmp_path):
    model = tiny_model("phi3", **json.loads(json.dumps(FAMILIES["phi3"])))
    lm, ids = treadle.LanguageModel(save_folder(model, tmp_path), context=200), IDS * 2
    np.testing.assert_allclose(lm.sequence().extend(ids), logits_of(model, ids)[-1], atol=1e-4)


GGUF_GEMMA = GEMMA | {"query_pre_attn_scalar": 16}
GGUF_YARN = {"type": "yarn", "factor": 8.0, "original_context_length": 128}
GGUF_FAMILIES = {
    "llama": ("llama", FAMILIES["llama"], {}),
    "qwen3": ("qwen3", FAMILIES["qwen3"], {f"rope.scaling.{k}": v for k, v in GGUF_YARN.items()}),
    "gemma2": ("gemma2", GGUF_GEMMA, {"attention.sliding_window": 9}),
    "gemma3": (
        "gemma3_text",
        FAMILIES["gemma3_text"] | GGUF_GEMMA,
        {"attention.sliding_window": 9, "attention.sliding_window_pattern": 2}
        | {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0},
    ),
    "phi3": (
        "phi3",
        FAMILIES["phi3"],
        {"rope.dimension_count": 4, "rope.scaling.original_context_length": 128},
    ),
}


@pytest.mark.parametrize("name", GGUF_FAMILIES)
def test_a_gguf_file(name, tmp_path):
    kind, settings, extra = GGUF_FAMILIES[name]
    model = tiny_model(kind, **json.loads(json.dumps(settings)))
    (metadata, tensors), rotary = gguf_parts(model, name), model.model.rotary_emb
    if name == "llama":
        plain = 500.0 ** -(np.arange(4, dtype=np.float32) / 4)
        tensors["rope_freqs.weight"] = plain / rotary.inv_freq.numpy()
    if name == "phi3":
        extra = extra | {"rope.scaling.attn_factor": rotary.attention_scaling}
        for each in ("short", "long"):
            tensors[f"rope_factors_{each}.weight"] = np.float32(LONGROPE[f"{each}_factor"])
    metadata |= {f"{name}.{key}": value for key, value in extra.items()}
    write_gguf(tmp_path / "m.gguf", name, metadata, tensors, split_max_tensors=12)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) > 1
    assert_matches(treadle.LanguageModel(parts[0]), model)


def test_a_quantized_file_is_used_as_it_is_stored(tmp_path):
    """V has a type of its own, so it is a product of its own. `weights` changes nothing."""
    model = tiny_model("llama", tie_word_embeddings=True)
    kinds = {"v_proj": "Q5_1", "embed_tokens": "Q8_0", "down_proj": "F16", "o_proj": "BF16"}
    metadata, tensors = gguf_parts(model, "llama")
    for (name, weights), key in zip(model.named_parameters(), tensors, strict=True):
        if weights.ndim == 2:
            kind = gguf.GGMLQuantizationType[kinds.get(name.split(".")[-2], "Q4_0")]
            tensors[key] = kind.name, gguf.quantize(tensors[key], kind)
            stored = gguf.quantize(weights.detach().numpy(), kind)
            weights.data = torch.tensor(gguf.dequantize(stored, kind))
    path = write_gguf(tmp_path / "m.gguf", "llama", metadata, tensors)
    assert_matches(treadle.LanguageModel(path, weights="f32"), model)
    expected = logits_of(model, IDS)
    logits = treadle.LanguageModel(path).sequence().extend(IDS, all_logits=True)
    # Activations are rounded to 8 bits. Rounding the weights again would cost ten times as much.
    assert np.linalg.norm(logits - expected) < 0.04 * np.linalg.norm(expected)
    stored = LanguageSource.find(path).checkpoint.tensors["blk.0.ffn_up.weight"]
    np.testing.assert_array_equal(stored.matrix("q8").decode(), stored.values())


@pytest.mark.parametrize(("weights", "error"), [(None, 2e-3), ("q4", 0.5)])
def test_shards_of_bf16_with_weights_converted(weights, error, tmp_path):
    model = tiny_model("qwen2")
    for each in model.parameters():
        each.data = each.data.bfloat16()
    save_folder(model, tmp_path, max_shard_size=20_000)
    expected = logits_of(model.float(), IDS)
    logits = treadle.LanguageModel(tmp_path, weights).sequence().extend(IDS, all_logits=True)
    assert error / 30 < np.linalg.norm(logits - expected) / np.linalg.norm(expected) < error


@pytest.mark.parametrize(
    "scaling",
    [
        {"type": "linear", "factor": 4},
        LLAMA3 | ORIGINAL,
        YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False},
        YARN | {"mscale": 0.7, "mscale_all_dim": 1.3},
        YARN | {"attention_factor": 1.5},
    ],
)
def test_scalings_as_older_configs_spell_them(scaling, tmp_path):
    save_folder(tiny_model("llama", head_dim=64), tmp_path)
    edit_config(tmp_path, rope_parameters=None, rope_scaling=scaling, rope_theta=5e4)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    theirs = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(config)
    ours = LanguageSource.find(tmp_path).checkpoint.description.layers[0].rotary
    np.testing.assert_allclose(ours.frequencies, theirs.inv_freq, rtol=1e-6)
    assert ours.magnitude == pytest.approx(theirs.attention_scaling)


def test_the_text_part_of_a_gemma_that_also_sees(tmp_path):
    text = tiny_model("gemma3_text", **GEMMA)
    eyes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    eyes |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(text_config=text.config, vision_config=eyes)
    whole = transformers.Gemma3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    assert_matches(treadle.LanguageModel(save_folder(whole, tmp_path)), text)


def test_an_output_layer_is_tied_only_if_it_equals_the_embeddings(tmp_path):
    """Fine-tuning can untie them, and leave the setting as it was."""
    model, sizes = tiny_model("llama", tie_word_embeddings=False), []
    for change in (0, 1):
        model.lm_head.weight.data = model.model.embed_tokens.weight.data.clone()
        model.lm_head.weight.data[-1] += change
        edit_config(save_folder(model, tmp_path), tie_word_embeddings=True)
        lm = treadle.LanguageModel(tmp_path)
        theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        logits = lm.sequence().extend(IDS, all_logits=True)
        np.testing.assert_allclose(logits, logits_of(theirs, IDS), atol=1e-4, rtol=0)
        treadle.LanguageModel(tmp_path, "q8").save(tmp_path / "model.trd")
        sizes.append((tmp_path / "model.trd").stat().st_size)
    assert sizes[0] < sizes[1]


def test_tokens_that_only_the_tokenizers_settings_add(tmp_path):
    save_folder(tiny_model("llama"), tmp_path)
    tokenizer = json.loads((tmp_path / "tokenizer.json").read_text())
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer | {"added_tokens": []}))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": {"__type": "AddedToken", "content": "<s>"},
        "eos_token": "[END]",
        "additional_special_tokens": ["<|im_start|>"],
        "added_tokens_decoder": {
            "321": {"content": "[END]", "special": True},
            "320": {"content": "<b>", "special": False, "rstrip": True},
        },
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    vocabulary = LanguageSource.find(tmp_path).checkpoint.vocabulary().attachments(9)
    ours, text = Tokenizer(vocabulary[TOKENIZER]), "<s><|im_start|>a<b>  c[END]<|im_end|>"
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert (ids := ours.encode(text)) == theirs.encode(text)
    assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    assert 321 in json.loads(vocabulary[FACTS])["stop_ids"]
