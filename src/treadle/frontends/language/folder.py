"""A Transformers folder. Only its JSON, its safetensors and its chat template are ever opened."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (With it, safetensors can give NumPy a bfloat16.)

from treadle.errors import ModelError
from treadle.frontends.language.attachments import Vocabulary, reading_tokenizer
from treadle.frontends.language.checkpoint import Checkpoint
from treadle.frontends.language.config import describe, text_settings
from treadle.frontends.language.packages import needed
from treadle.frontends.language.settings import Settings
from treadle.frontends.language.tensors import FLOAT_TYPES, Tensor
from treadle.frontends.names import printable
from treadle.ir.dtypes import Array
from treadle.system.text import read_text

#: GGUF's name for each module.
_MODULES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    **{f"self_attn.{each}_proj": f"attn_{each}" for each in ("q", "k", "v", "qkv")},
    **{f"self_attn.{each}_norm": f"attn_{each}_norm" for each in "qk"},
    **{f"mlp.{each}_proj": f"ffn_{each}" for each in ("gate", "up", "down")},
    "self_attn.o_proj": "attn_output",
    "mlp.gate_up_proj": "ffn_up",
    "input_layernorm": "attn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_NAME = re.compile(r"(?:(?:language_)?model\.)*(?:layers\.(\d+)\.)?(.*)\.(weight|bias)")
_ROLE = re.compile(r"(?!add_).*_token")
_UNUSED = re.compile(r"\.rotary_emb\.inv_freq$|^(model\.)?(vision_tower|multi_modal_projector)\.")


def open_folder(folder: Path) -> Checkpoint:
    if (folder / "adapter_config.json").exists():
        raise ModelError(
            "it has an adapter, in adapter_config.json, which is not supported",
            "Merge it with PEFT's merge_and_unload, and save the result in a new folder.",
        )
    if not (folder / "config.json").exists():
        inside = sorted(folder.glob("*.gguf"))
        remedy = f"Name a file in it, such as {printable(inside[0].name)}." if inside else ""
        raise ModelError("it has no config.json", remedy or "Give a folder of Transformers'.")
    config = _json(folder / "config.json")
    settings = text_settings(config)
    stored = {each.name: each for path in _weight_files(folder) for each in _tensors(path)}
    description = describe(settings, stored)
    if description.family.normalizes_results:
        own = {"post_attention_layernorm": "post_attention_norm"}
        own["pre_feedforward_layernorm"] = "ffn_norm"
    else:
        own = {"post_attention_layernorm": "ffn_norm"}
    tensors = {_gguf_name(name, _MODULES | own): each for name, each in stored.items()}
    if settings.get("tie_word_embeddings", bool, False):
        # A file that has both is used as it is, even if they differ, as in Transformers.
        if output := tensors.get("output.weight"):
            tensors.setdefault("token_embd.weight", output)
    elif "output.weight" not in tensors:
        raise ModelError("it has no lm_head.weight, and tie_word_embeddings is not set")
    return Checkpoint(description, tensors, partial(_vocabulary, folder, config))


def check_family(folder: Path) -> None:
    if config := _json(folder / "config.json"):
        text_settings(config)


def _gguf_name(name: str, modules: dict[str, str]) -> str:
    if not (found := _NAME.fullmatch(name)) or found[2] not in modules:
        return name
    return f"{f'blk.{found[1]}.' if found[1] else ''}{modules[found[2]]}.{found[3]}"


def _weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    if not (index := _json(folder / "model.safetensors.index.json")):
        raise ModelError(
            "it has no model.safetensors",
            "Treadle opens no pickles, such as pytorch_model.bin. Save the model as safetensors.",
        )
    names = sorted(set(map(str, Settings(index).get("weight_map", dict).values())))
    for name in names:
        if Path(name).name != name or not name.endswith(".safetensors"):
            raise ModelError(f"its index names {printable(name)}, not safetensors in the folder")
        if not (folder / name).is_file():
            raise ModelError(f"{printable(name)} is missing", "Download or copy it again.")
    return [folder / name for name in names]


def _tensors(path: Path) -> Iterator[Tensor]:
    safetensors = needed("safetensors")
    try:
        file = safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        raise ModelError(
            f"{printable(path.name)} is truncated or damaged: {printable(str(error))}",
            "Download or copy it again.",
        ) from None
    names = file.keys()
    for name in sorted(each for each in names if not _UNUSED.search(each)):
        part = file.get_slice(name)
        kind, shape = part.get_dtype(), tuple(part.get_shape())
        if kind not in FLOAT_TYPES:
            raise ModelError(
                f"the tensor {printable(name)} has the type {kind}, which is not supported",
                f"Treadle reads safetensors of {', '.join(FLOAT_TYPES)}, and quantized GGUF files.",
            )
        if not (shape and math.prod(shape)):
            raise ModelError(f"the tensor {printable(name)} has the shape {list(shape)}")
        yield Tensor(name, kind, shape, partial(_rows, part, len(shape)))


def _rows(part: Any, rank: int, start: int, stop: int) -> Array:
    rows: Array = part[start:stop] if rank == 2 else part[:]
    return rows


def _vocabulary(folder: Path, config: dict[str, Any]) -> Vocabulary:
    tokenizer = _json(folder / "tokenizer.json")
    options = _json(folder / "special_tokens_map.json") | _json(folder / "tokenizer_config.json")
    named = {name: _text(x) for name, x in options.items() if _ROLE.fullmatch(name) and _text(x)}
    if tokenizer:
        with reading_tokenizer():
            tokenizer["added_tokens"] = _added_tokens(tokenizer, options, named.values())
    stops: set[int] = set()
    for values in (config, _json(folder / "generation_config.json")):
        ids = values.get("eos_token_id")
        stops.update(x for x in (ids if isinstance(ids, list) else [ids]) if isinstance(x, int))
    return Vocabulary(tokenizer or None, _template(folder, options), named, tuple(sorted(stops)))


def _text(token: object) -> str:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else ""


def _added_tokens(
    tokenizer: dict[str, Any], options: dict[str, Any], named: Iterable[str]
) -> list[dict[str, Any]]:
    """The settings beside a `tokenizer.json` can add tokens to it, and make tokens special."""
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    added = {each["content"]: each for each in tokenizer.get("added_tokens") or ()}
    listed = options.get("added_tokens_decoder") or {}
    for number in sorted(listed, key=int):
        token = listed[number]
        old = added.get(token["content"], {**plain, "id": int(number)})
        added[token["content"]] = {**old, **token, "id": old["id"]}
    extra = options.get("extra_special_tokens") or options.get("additional_special_tokens") or ()
    vocabulary = tokenizer["model"]["vocab"]
    for text in (*named, *map(_text, extra.values() if isinstance(extra, dict) else extra)):
        if text in added:
            added[text]["special"] = True
        elif text in vocabulary:
            added[text] = {**plain, "id": vocabulary[text], "content": text, "special": True}
    return list(added.values())


def _template(folder: Path, options: dict[str, Any]) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja")
    template = (_json(folder / "chat_template.json") | options).get("chat_template")
    if isinstance(template, list):
        usual = (x for x in template if isinstance(x, dict) and x.get("name") == "default")
        template = next(usual, {}).get("template")
    return template if isinstance(template, str) else None


def _json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        values = json.loads(read_text(path))
    except FileNotFoundError:
        return {}
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path.name} is not JSON: {error}") from None
    if not isinstance(values, dict):
        raise ModelError(f"{path.name} must hold a JSON object")
    return values
