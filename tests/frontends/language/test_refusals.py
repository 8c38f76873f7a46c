"""Files that are damaged, or that ask for what Treadle does not do."""

import json
import shutil
import sys

import numpy as np
import pytest
import safetensors.numpy

import treadle
from tests.support.language import edit_config, gguf_parts, save_folder, tiny_model, write_gguf
from treadle.frontends.language.source import LanguageSource


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama")


@pytest.fixture(scope="module")
def original(model, tmp_path_factory):
    return save_folder(model, tmp_path_factory.mktemp("original"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def assert_refused(source, message):
    with pytest.raises(treadle.ModelError, match=message):
        treadle.LanguageModel(source)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "model_type = 'mamba' is not supported\n.* llama, mistral"),
        ({"hidden_act": "relu2"}, "hidden_act = 'relu2'"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config = .*awq"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "rope_parameters.rope_type = 'dynamic'"),
        ({"rope_scaling": {"mrope_section": [1, 3]}}, "rope_scaling.mrope_section"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "layer_types = .*linear"),
        ({"num_attention_heads": "4"}, "num_attention_heads = '4'.*\n.*int"),
        ({"num_key_value_heads": 3}, "4 heads cannot share 3"),
        ({"num_hidden_layers": 3}, "no tensor for blk.2.attn_norm.weight"),
        ({"num_hidden_layers": 10**9}, "should have 1000000000 layers"),
        ({"num_hidden_layers": 1}, r"tensor model\.layers\.1\..* has no use"),
        ({"intermediate_size": 60}, r"gate_proj.weight has the shape \[64, 32\].*\[60, 32\]"),
    ],
)
def test_a_setting_is_refused_by_name(folder, changes, message):
    edit_config(folder, **changes)
    assert_refused(folder, message)


def test_a_folders_weights(folder):
    path = folder / "model.safetensors"
    tensors = safetensors.numpy.load_file(path)
    safetensors.numpy.save_file(tensors | {"lm_head.weight": np.ones((320, 32), np.int8)}, path)
    assert_refused(folder, "lm_head.weight has the type I8")
    path.write_bytes(safetensors.numpy.save(tensors)[:-1])
    assert_refused(folder, "model.safetensors is truncated")
    path.rename(folder / "pytorch_model.bin")
    assert_refused(folder, "no model.safetensors\n.*no pickles")
    index = {"weight_map": {"lm_head.weight": "../other.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_refused(folder, r"index names \.\./other.safetensors")
    (folder / "config.json").write_text("{")
    assert_refused(folder, "config.json is not JSON")
    (folder / "adapter_config.json").write_text("{}")
    assert_refused(folder, "has an adapter.*\n.*merge_and_unload")


@pytest.mark.parametrize(
    ("architecture", "settings", "tensors", "message"),
    [
        ("rwkv6", {}, {}, "general.architecture = 'rwkv6'"),
        ("llama", {"llama.expert_count": 8}, {}, "llama.expert_count = 8"),
        ("llama", {"llama.attention.causal": False}, {}, "llama.attention.causal = False"),
        ("llama", {"llama.rope.scaling.type": "ntk"}, {}, "llama.rope.scaling.type = 'ntk'"),
        ("llama", {"tokenizer.ggml.model": "t5"}, {}, "tokenizer.ggml.model = 't5'"),
        ("llama", {}, {"x": ("IQ2_XXS", np.zeros((1, 66), np.uint8))}, "x has the type IQ2_XXS"),
        ("llama", {}, {"blk.0.ssm_a": np.zeros(4, np.float32)}, "blk.0.ssm_a has no use"),
    ],
)
def test_a_gguf_files_contents(model, architecture, settings, tensors, message, tmp_path):
    metadata, own = gguf_parts(model, "llama")
    path = write_gguf(tmp_path / "m.gguf", architecture, metadata | settings, own | tensors)
    assert_refused(path, message)


def test_a_gguf_file_cut_anywhere(model, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", "llama", *gguf_parts(model, "llama"))
    whole = path.read_bytes()
    for length in (*range(4, 2000, 37), len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(treadle.ModelError, match=f"is truncated: it has {length:,} bytes"):
            _ = LanguageSource.find(path).checkpoint
    path.write_bytes(b"<html>")
    assert_refused(path, "not a GGUF file")


def test_a_damaged_header_is_never_a_crash(model, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", "llama", *gguf_parts(model, "llama"))
    whole, random, refused = path.read_bytes(), np.random.default_rng(0), 0
    for at in random.integers(4, 1600, 300):
        path.write_bytes(whole[:at] + random.bytes(1) + whole[at + 1 :])
        try:
            _ = LanguageSource.find(path).checkpoint
        except treadle.ModelError:
            refused += 1
    assert refused > 100


def test_a_split_file_needs_all_its_parts(model, tmp_path):
    write_gguf(tmp_path / "m.gguf", "llama", *gguf_parts(model, "llama"), split_max_tensors=12)
    first, second = sorted(tmp_path.iterdir())
    second.unlink()
    assert_refused(first, "m-00002-of-00002.gguf: No such file")
    assert_refused(first.rename(tmp_path / "m.gguf"), "split into 2 files, of which 1")


def test_sources_that_are_not_there(tmp_path, folder, monkeypatch):
    assert_refused("Qwen/Qwen3-0.6B", "no such file or folder\n.*hf://OWNER/NAME")
    assert_refused("hf://Qwen", "not the address of a language model")
    assert_refused("zoo:resnet18", "no built-in language model")
    assert_refused(tmp_path, "no config.json")
    assert_refused(folder / "model.safetensors", "not a GGUF file\n.*a Transformers folder")
    (tmp_path / "page.gguf").write_text("<!DOCTYPE html>")
    assert_refused(tmp_path / "page.gguf", "not a GGUF file\n.*Download or copy it again")
    monkeypatch.setitem(sys.modules, "safetensors", None)
    assert_refused(folder, r"safetensors package.*\n.*treadle\[llm\]")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert_refused("hf://OWNER/NAME", r"^this needs the huggingface_hub .*\n.*treadle\[llm\]")
