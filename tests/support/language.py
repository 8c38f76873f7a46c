"""Tiny random language models from Transformers, as folders and as GGUF files."""

import json

import gguf
import numpy as np
import tokenizers
import torch
import transformers

SIZES = {
    "vocab_size": 320,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
SPECIALS = ["<s>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TEXTS = [
    "The capital of France is Paris, isn't it? IT'S 1234567 km away.",
    "  two spaces,\ttabs\n\nand lines \r\n   end  ",
    "naïve cafe\u0301, 日本語, нещо, 🦙🚀 and 3.14159",
    "def f(x):\n    return x**2  # HTTPServer camelCase\n",
    " ",
    "",
]


def tiny_model(kind, **settings):
    """Every weight matters: none is zero or one, and attention is far from even."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for name, weights in model.named_parameters():
            weights.normal_(float("norm" in name), 0.3 if weights.ndim == 1 else 0.2)
    return model.eval()


def logits_of(model, ids):
    with torch.no_grad():
        return model(torch.tensor([list(ids)])).logits[0].float().numpy()


def tiny_tokenizer():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=SIZES["vocab_size"],
        special_tokens=SPECIALS,
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(TEXTS, trainer)
    return tokenizer


def save_folder(model, folder, **options):
    model.save_pretrained(folder, **options)
    tiny_tokenizer().save(str(folder / "tokenizer.json"))
    settings = {"chat_template": TEMPLATE, "bos_token": "<s>", "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def gguf_parts(model, architecture):
    """The settings and the tensors, as llama.cpp's converter spells them."""
    config = model.config
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    turning = config.rope_parameters.get("full_attention", config.rope_parameters)
    settings = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": size,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(turning["rope_theta"]),
    }
    (number,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(number, config.num_hidden_layers), {}
    for name, weights in model.named_parameters():
        values = weights.detach().numpy()
        if architecture.startswith("gemma") and "norm" in name:
            values = values + 1
        if architecture == "llama" and ("q_proj" in name or "k_proj" in name):
            pairs = values.reshape(-1, 2, size // 2, *values.shape[1:])
            values = pairs.swapaxes(1, 2).reshape(values.shape)
        tensors[names.get_name(name, (".weight", ".bias"))] = values
    return {f"{architecture}.{key}": value for key, value in settings.items()}, tensors


def write_gguf(path, architecture, metadata, tensors, **options):
    """A tensor is an array, or a type's name and its bytes."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        kind, data = tensor if isinstance(tensor, tuple) else (None, tensor)
        kind = kind and gguf.GGMLQuantizationType[kind]
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def byte_level_metadata(tokenizer, pre):
    description = json.loads(tokenizer.to_str())
    tokens = [tokenizer.id_to_token(number) for number in range(tokenizer.get_vocab_size())]
    types = {x["id"]: 3 if x["special"] else 4 for x in description["added_tokens"]}
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [types.get(number, 1) for number in range(len(tokens))],
        "tokenizer.ggml.merges": [" ".join(each) for each in description["model"]["merges"]],
    }
