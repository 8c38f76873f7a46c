"""Makes the GGUF files that both engines run."""

import subprocess

import numpy as np

RANDOM = "Llama-3.2-1B-Q4_K_M"
NAMES = [f"SmolLM2-{size}-{kind}" for size in ("135M", "360M") for kind in ("Q4_0", "Q8_0", "F16")]
NAMES.append(RANDOM)


def repository(name):
    return f"HuggingFaceTB/{name.rpartition('-')[0]}-Instruct"


def prepare(name, folder, tools):
    """`tools` is the folder of llama.cpp's programs."""
    path, draft = folder / f"{name}.gguf", folder / f"{name}.draft"
    if not path.exists():
        stem, _, kind = name.rpartition("-")
        if name == RANDOM:
            _write(draft, f"zoo:{name.lower()}")
        elif kind == "F16":
            _write(draft, f"hf://{repository(name)}")
        else:
            halves = prepare(f"{stem}-F16", folder, tools)
            command = [tools / "llama-quantize", halves, draft, kind]
            subprocess.run(command, check=True, capture_output=True)
        draft.rename(path)
    return path


def _write(path, source):
    import gguf

    from treadle.frontends.language.source import LanguageSource

    checkpoint = LanguageSource.find(source).checkpoint
    model, writer = checkpoint.description, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(len(model.layers))
    writer.add_context_length(model.context)
    writer.add_embedding_length(model.width)
    writer.add_feed_forward_length(model.inner_width)
    writer.add_head_count(model.heads)
    writer.add_head_count_kv(model.kv_heads)
    writer.add_layer_norm_rms_eps(model.epsilon)
    base = float(model.layers[0].rotary.frequencies[-1]) ** (1 / (2 / model.head_size - 1))
    writer.add_rope_freq_base(round(base, -2))
    _add_vocabulary(writer, checkpoint)
    for name, tensor in checkpoint.tensors.items():
        kind, rows = None, tensor.shape[0]
        if tensor.is_quantized:
            kind, data = gguf.GGMLQuantizationType[tensor.type], tensor.read(0, rows)
        else:
            data = tensor.values().astype(np.float16 if len(tensor.shape) == 2 else np.float32)
        if ".attn_q." in name or ".attn_k." in name:  # Rotary's pairs become neighbours.
            data = data[np.arange(rows).reshape(-1, 2, model.head_size // 2).swapaxes(1, 2).ravel()]
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_vocabulary(writer, checkpoint):
    vocabulary, size = checkpoint.vocabulary(), checkpoint.tensors["token_embd.weight"].shape[0]
    pairs = vocabulary.tokenizer["model"]
    tokens = sorted(pairs["vocab"], key=pairs["vocab"].get)
    if pairs.get("byte_fallback"):
        words = [f"w{number}" for number in range(size - len(tokens) - 3)]
        writer.add_tokenizer_model("llama")
        writer.add_token_list(["<unk>", "<s>", "</s>", *tokens, *words])
        writer.add_token_types([2, 3, 3, *[6] * len(tokens), *[1] * len(words)])
        return
    special = {each["id"] for each in vocabulary.tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([3 if number in special else 1 for number in range(size)])
    writer.add_token_merges(pairs["merges"])
    writer.add_bos_token_id(tokens.index(vocabulary.named_tokens["bos_token"]))
    writer.add_eos_token_id(vocabulary.stop_ids[0])
    writer.add_chat_template(vocabulary.chat_template)
