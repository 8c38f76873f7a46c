"""A GGUF file's vocabulary, as the `tokenizer.json` that it was made from."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from treadle.frontends.language.attachments import Vocabulary
from treadle.frontends.language.settings import Settings

_log = logging.getLogger(__name__)
T = TypeVar("T")

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
#: A file names one end of text, but these end a turn too.
_ENDS = "<|endoftext|> <|end_of_text|> <|eot_id|> <|eom_id|> <|im_end|> <|end|> <end_of_turn>"


class _Splitting(NamedTuple):
    """How a byte-level tokenizer finds words. The file has only a name for it."""

    patterns: tuple[str, ...]
    adds_bos: bool = False
    #: A word that is in the vocabulary is one token, whatever the merges say.
    keeps_words: bool = False
    composes: bool = False


_SUFFIX = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD, _GAPS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = _SUFFIX + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(digits: str) -> tuple[str]:
    return (rf"(?i:{_SUFFIX})|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_GAPS}",)


def _cased_words(digits: str, suffix: str = "") -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return (rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_GAPS}",)


_ONE, _THREE = r"\p{N}", r"\p{N}{1,3}"
_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "default gpt-2 phi-2": _Splitting((_GPT2,)),
        "smollm starcoder refact": _Splitting((_ONE, _GPT2)),
        "llama-bpe llama3 llama-v3": _Splitting(_words(_THREE), adds_bos=True, keeps_words=True),
        "dbrx smaug-bpe": _Splitting(_words(_THREE)),
        "qwen2 deepseek-r1-qwen": _Splitting(_words(_ONE), composes=True),
        "tekken": _Splitting(_cased_words(_ONE), adds_bos=True, keeps_words=True),
        "gpt-4o": _Splitting(_cased_words(_THREE, f"(?i:{_SUFFIX})?")),
        "deepseek-coder": _Splitting(
            (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _ONE)
        ),
    }.items()
    for name in names.split()
}


def vocabulary_of(metadata: Settings) -> Vocabulary:
    prefix = "tokenizer.ggml."
    own = {k.removeprefix(prefix): v for k, v in metadata.values.items() if k.startswith(prefix)}
    settings = Settings(own, prefix)
    kind = settings.choice("model", ("llama", "gpt2", "none", "no_vocab"), "none")
    if kind not in ("llama", "gpt2"):
        return Vocabulary()
    tokens = _list(settings, "tokens", str)
    types = _list(settings, "token_type", int, [_NORMAL] * len(tokens))
    ids = {"bos": 1, "eos": 2} if kind == "llama" and len(tokens) > 2 else {}
    for role in ("bos", "eos", "eot", "eom", "unknown", "padding"):
        if 0 <= (number := settings.get(f"{role}_token_id", int, -1)) < len(tokens):
            ids[role] = number
    if kind == "llama":
        parts, adds_bos = _sentence_pieces(settings, tokens, types), True
    else:
        splitting = _splitting(settings)
        parts, adds_bos = _byte_level(settings, tokens, splitting), splitting.adds_bos
    before, after = (
        [ids[role]] if role in ids and settings.get(f"add_{role}_token", bool, default) else []
        for role, default in (("bos", adds_bos), ("eos", False))
    )
    strips = kind == "llama" and metadata.values.get("general.architecture") == "phi3"
    added = [
        _added(number, text, each != _USER_DEFINED or text in _ENDS.split(), strips)
        for number, (text, each) in enumerate(zip(tokens, types, strict=True))
        if text and each in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    ]
    stops = {ids[role] for role in ("eos", "eot", "eom") if role in ids}
    stops.update(each["id"] for each in added if each["content"] in _ENDS.split())
    names = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}
    return Vocabulary(
        {**parts, "added_tokens": added, "post_processor": _framing(before, after, tokens)},
        metadata.get("tokenizer.chat_template", str, "") or None,
        {f"{name}_token": tokens[ids[role]] for role, name in names.items() if role in ids},
        tuple(sorted(stops)),
    )


def _list(settings: Settings, name: str, kind: type[T], default: list[T] | None = None) -> list[T]:
    """One that has a default must be as long."""
    items = settings.get(name, list, default)
    if (items and type(items[0]) is not kind) or (default and len(items) != len(default)):
        raise settings.refusal(name, f"It must have a {kind.__name__} for each token.")
    return items


def _added(number: int, text: str, is_special: bool, strips: bool) -> dict[str, Any]:
    """With `strips`, as in Phi-3, most of them take the white space that follows."""
    rstrip = strips and text not in ("<unk>", "<s>", "<|endoftext|>")
    flags = {"single_word": False, "lstrip": False, "rstrip": rstrip, "normalized": False}
    return {"id": number, "content": text, "special": is_special, **flags}


def _framing(before: Sequence[int], after: Sequence[int], tokens: Sequence[str]) -> dict[str, Any]:
    def special(ids: Sequence[int]) -> list[dict[str, Any]]:
        return [{"SpecialToken": {"id": tokens[each], "type_id": 0}} for each in ids]

    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    single = [*special(before), first, *special(after)]
    used = {
        tokens[n]: {"id": tokens[n], "ids": [n], "tokens": [tokens[n]]} for n in (*before, *after)
    }
    parts = {"single": single, "pair": [*single, second], "special_tokens": used}
    return {"type": "TemplateProcessing", **parts}


def _splitting(settings: Settings) -> _Splitting:
    if (name := settings.choice("pre", _SPLITTINGS, "default")) == "default":
        _log.warning("The GGUF file does not say how its tokenizer finds words. Assuming GPT-2's.")
    return _SPLITTINGS[name]


def _byte_level(settings: Settings, tokens: Sequence[str], how: _Splitting) -> dict[str, Any]:
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    splits = [
        {"type": "Split", "pattern": {"Regex": each}, "behavior": "Isolated", "invert": False}
        for each in how.patterns
    ]
    steps = [*splits, {**level, "use_regex": False}]
    merges = _list(settings, "merges", str) if "merges" in settings else []
    return {
        "normalizer": {"type": "NFC"} if how.composes else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": _pairs(tokens, merges, ignore_merges=how.keeps_words),
        "decoder": level,
    }


def _sentence_pieces(
    settings: Settings, tokens: Sequence[str], types: Sequence[int]
) -> dict[str, Any]:
    """SentencePiece joins any two neighbours that make a piece, the best score first."""
    scores = _list(settings, "scores", float, [0.0] * len(tokens))
    pieces = {text: n for n, text in enumerate(tokens) if types[n] in (_NORMAL, _USER_DEFINED)}
    merges = [
        (text[:cut], text[cut:])
        for text in sorted(pieces, key=lambda text: (-scores[pieces[text]], len(text)))
        for cut in range(len(text) - 1, 0, -1)
        if text[:cut] in pieces and text[cut:] in pieces
    ]
    unknown = tokens[types.index(_UNKNOWN)] if _UNKNOWN in types else None
    reading: list[dict[str, Any]] = [_replace(" ", _SPACE)]
    writing = [_replace(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if settings.get("add_space_prefix", bool, True):
        reading.insert(0, {"type": "Prepend", "prepend": _SPACE})
        writing.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": reading},
        "model": _pairs(tokens, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True),
        "decoder": {"type": "Sequence", "decoders": writing},
    }


def _pairs(tokens: Sequence[str], merges: Sequence[Any], **options: Any) -> dict[str, Any]:
    vocabulary = {text: number for number, text in enumerate(tokens)}
    return {"type": "BPE", "vocab": vocabulary, "merges": merges, **options}


def _replace(old: str, new: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}
