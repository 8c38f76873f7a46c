"""What a language model's artifact holds besides its program."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import field
from typing import Any

from treadle.errors import ModelError
from treadle.frozen import frozen

#: Their names. A model may have no tokenizer.
FACTS, TOKENIZER = "language.json", "tokenizer.json"
#: The tokenizer drops this from a text, once it has looked for special tokens. So one that has it
#: inside stays text. These are code points that Unicode keeps for a program's own use.
GUARD = "\ufdd0\ufdd1"
_MARKER = re.compile("<[|\uff5c].*[|\uff5c]>")


@frozen
class Facts:
    #: The most tokens that the model is made for.
    context: int
    stop_ids: tuple[int, ...]
    chat_template: str | None
    #: The template's variables, each with its text.
    named_tokens: tuple[tuple[str, str], ...]


@frozen
class Vocabulary:
    """What turns text into ids and back."""

    #: As in `tokenizer.json`.
    tokenizer: dict[str, Any] | None = None
    chat_template: str | None = None
    #: The template's variables, such as `bos_token`.
    named_tokens: Mapping[str, str] = field(default_factory=dict)
    #: Each of these ends a text or a turn.
    stop_ids: tuple[int, ...] = ()

    def attachments(self, context: int) -> dict[str, bytes]:
        members, stop_ids, named = {}, set(self.stop_ids), self.named_tokens
        if self.tokenizer:
            with reading_tokenizer():
                members[TOKENIZER] = json.dumps(
                    prepared(self.tokenizer, self.chat_template or "")
                ).encode()
                added = self.tokenizer.get("added_tokens", ())
                stop_ids.update(x["id"] for x in added if x["content"] == named.get("eos_token"))
        variables = tuple(sorted(named.items()))
        facts = Facts(context, tuple(sorted(stop_ids)), self.chat_template, variables)
        return {FACTS: json.dumps(vars(facts), indent=1).encode(), **members}


@contextmanager
def reading_tokenizer() -> Iterator[None]:
    """Its JSON may have any structure."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ModelError(f"its tokenizer is damaged ({error!r})") from None


def is_marker(token: str, template: str) -> bool:
    """Whether an added token gives a chat its structure. Not all of those are called special."""
    return bool(_MARKER.fullmatch(token)) or (len(token.strip()) > 1 and token in template)


def prepared(tokenizer: Mapping[str, Any], template: str = "") -> dict[str, Any]:
    """A `tokenizer.json` that knows of guards, and never cuts or pads a text."""
    removal = {"type": "Replace", "pattern": {"String": GUARD}, "content": ""}
    steps = [each for each in (removal, tokenizer.get("normalizer")) if each]
    added = [
        {**each, "normalized": False}
        if each.get("special") or is_marker(each["content"], template)
        else each
        for each in tokenizer.get("added_tokens", ())
    ]
    changes = {"normalizer": {"type": "Sequence", "normalizers": steps}, "added_tokens": added}
    return {**tokenizer, **changes, "truncation": None, "padding": None}
